"""Turn a rendered chat with images into tokens, as the model's processor would."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.template import IMAGE_TAG, Chat
from mlxtune.text import count

if TYPE_CHECKING:
    from mlxtune.vision.image_registry import ImageRegistry

TokenAt = Callable[[int, bool], int]
"""Maps a place in a text to one in its tokens, rounding down or up."""

Encode = Callable[[str], tuple[list[int], TokenAt]]


def encoded_with_images(
    text: str, chat: Chat, image_registry: "ImageRegistry", encode: Encode
) -> tuple[list[int], TokenAt, np.ndarray]:
    """Also gives the tokens that belong to an image, with those that frame it.

    Markers are expanded in the text, since a tokenizer may join their ends with their neighbours.
    """
    tags = (tag for message in chat for tag in IMAGE_TAG.findall(message["content"]))
    pictures, processor = (
        [image_registry.pictures.get(int(tag, 16)) for tag in tags],
        image_registry.processor,
    )
    first, *pieces = text.split(processor.marker)
    known = [picture for picture in pictures if picture]
    if len(pieces) != len(known) or len(known) != len(pictures):
        raise RecordError(
            f"the chat has {count(len(known), 'image')}, but under the chat template its text has"
            f" {processor.marker} {count(len(pieces), 'time')}. Give an image for each, and use a"
            " template that writes images in every message that has one."
        )
    texts = [picture.layout.text for picture in known]
    ids, within = encode(first + "".join(a + b for a, b in zip(texts, pieces, strict=True)))
    lengths = (len(processor.marker) + len(piece) for piece in pieces[:-1])
    starts = list(accumulate(lengths, initial=len(first)))[: len(pieces)]
    growth = list(accumulate((len(t) - len(processor.marker) for t in texts), initial=0))

    def token_at(place: int, up: bool) -> int:
        return within(place + growth[bisect_left(starts, place)], up)

    tokens = np.array(ids, np.int64)
    framed = np.isin(tokens, processor.delimiters)
    for start in starts:
        framed[token_at(start, False) : token_at(start + len(processor.marker), True)] = True
    own = [picture.token for picture in known for _ in range(picture.layout.count)]
    if len(own) != (at := tokens == processor.placeholder).sum():
        raise RecordError("a message spells the model's placeholder for an image. Remove it.")
    tokens[at] = own
    return tokens.tolist(), token_at, np.flatnonzero(framed)
