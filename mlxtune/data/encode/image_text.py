"""Turn a rendered chat with images into tokens, as the model's processor would."""

from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.messages import Chat
from mlxtune.data.encode.template import IMAGE_TAG
from mlxtune.text import count

if TYPE_CHECKING:
    from mlxtune.vision.image_registry import ImageRegistry

TokenAt = Callable[[int, bool], int]
"""Maps a place in a text to one in its tokens, rounding up if its second argument is true."""

Encode = Callable[[str], tuple[list[int], TokenAt]]


def encoded_with_images(
    text: str, chat: Chat, image_registry: "ImageRegistry", encode: Encode
) -> tuple[list[int], TokenAt, np.ndarray]:
    """Tokenize a chat's text. Also return where its images are, with the tokens that frame them.

    Markers are expanded in the text, since a tokenizer may join their ends with their neighbours.
    """
    processor = image_registry.processor
    marker = processor.marker
    tags = (tag for message in chat for tag in IMAGE_TAG.findall(message["content"]))
    pictures = [image_registry.pictures.get(int(tag, 16)) for tag in tags]
    known = [picture for picture in pictures if picture]
    first, *pieces = text.split(marker)
    if len(pieces) != len(known) or len(known) != len(pictures):
        raise RecordError(
            f"the chat has {count(len(known), 'image')}, but under the chat template its text has"
            f" {marker} {count(len(pieces), 'time')}. Give an image for each, and use a"
            " template that writes images in every message that has one."
        )

    expanded = first
    starts = []  # Where each marker is in the text.
    growth = [0]  # How much longer the expanded text is, after so many markers.
    for picture, piece in zip(known, pieces, strict=True):
        starts.append(len(expanded) - growth[-1])
        growth.append(growth[-1] + len(picture.layout.text) - len(marker))
        expanded += picture.layout.text + piece
    ids, token_in_expanded = encode(expanded)

    def token_at(place: int, round_up: bool) -> int:
        return token_in_expanded(place + growth[bisect_left(starts, place)], round_up)

    tokens = np.array(ids, np.int64)
    is_of_image = np.isin(tokens, processor.delimiters)
    for start in starts:
        is_of_image[token_at(start, False) : token_at(start + len(marker), True)] = True
    is_placeholder = tokens == processor.placeholder
    image_tokens = [picture.token for picture in known for _ in range(picture.layout.count)]
    if len(image_tokens) != is_placeholder.sum():
        raise RecordError("a message spells the model's placeholder for an image. Remove it.")
    tokens[is_placeholder] = image_tokens
    return tokens.tolist(), token_at, np.flatnonzero(is_of_image)
