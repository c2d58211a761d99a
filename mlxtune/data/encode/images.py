"""What an encoder does about images, whether or not its model is loaded to take them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode.errors import RecordError, Refusal
from mlxtune.data.encode.image_fields import ignored_keys, names_images, with_tags
from mlxtune.data.encode.template import IMAGE_MARK, Chat, image_tag
from mlxtune.errors import InputError, format_list
from mlxtune.image_tokens import images_in
from mlxtune.model.source import ModelSource

_WITHOUT = "To leave images out, set vision: false."
_EMPTY_PLACE = (
    f"In {{rows}}, {IMAGE_MARK} has no image to stand for, so it is trained as text. Add the image,"
    " unless that is what you want."
)
_FURTHER_FRAMES = "An image in {rows} has several frames or pages, and only the first is used."


class Images:
    """They `are_wanted` if the model has a vision tower, unless the config rules them out.

    Without an album the first one is an error, after which `were_met` is true.
    """

    def __init__(self, model: ModelSource, are_allowed: bool) -> None:
        self.are_wanted, self.were_met = are_allowed and model.has_tower, False
        self._image_registry, self._model_name = model.image_registry, model.name
        self._are_unseen = are_allowed and not model.has_tower
        self.key = [self.are_wanted, self._are_unseen]

    def notices(self, record: Any, features: Features) -> tuple[str, ...]:
        """For what the model will not get of a record's images."""
        if self._are_unseen and names_images(record, features):
            return (
                Refusal(
                    f"There is an image in {{rows}}, and {self._model_name} cannot see it. Use a"
                    f" vision model, named in the config. {_WITHOUT}"
                ),
            )
        if self.are_wanted and (keys := ignored_keys(record, features)):
            return (
                f"In {{rows}}, an image part has {format_list(keys)}, which is not used."
                " All images are"
                " sized by the model's processor. image_processor_kwargs changes that, as in"
                " {max_pixels: 200704}.",
            )
        return ()

    def taken_out(self, record: Any, features: Features, folder: Path) -> tuple[Any, list[int]]:
        """The record with a tag in place of each image, and their tokens."""
        if not self.are_wanted:
            return record, []
        try:
            return with_tags(record, features, partial(self._add, folder))
        except RecordError as error:
            is_first = (
                self._image_registry and not self._image_registry.pictures
            )  # The field may mean another thing.
            raise RecordError(f"{error} {_WITHOUT}" if is_first else str(error)) from None

    def tags(self, images: Sequence[Any]) -> str:
        """The text that stands for these images in a message."""
        return "".join(image_tag(self._add(Path(), image)) for image in images)

    def account_for(self, images: Sequence[int], sides: Sequence[np.ndarray]) -> tuple[str, ...]:
        """Refuses a row whose tokens lack one of its images. Returns any notices."""
        if {*images} - {image for tokens in sides for image in images_in(tokens)}:
            raise RecordError(
                "the row has an image, but no message of the user's that could hold it. Give it"
                f" messages, or a prompt and a completion. {_WITHOUT}"
            )
        assert self._image_registry
        return (_FURTHER_FRAMES,) * any(self._image_registry.pictures[n].has_frames for n in images)

    def empty_places(self, chat: Chat) -> tuple[str, ...]:
        """A notice if a mark is left in the chat, since its image may have been lost."""
        is_left = self.are_wanted and any(IMAGE_MARK in message["content"] for message in chat)
        return (_EMPTY_PLACE,) * is_left

    def check_known(self, tokens: np.ndarray) -> None:
        image_registry = self._image_registry
        if unknown := [
            n for n in images_in(tokens) if not image_registry or n not in image_registry.pictures
        ]:
            raise RecordError(
                f"token {unknown[0]} is no token id, nor that of an image which this trainer has"
                " read. Give the row as messages."
            )

    def uncut_length(self, tokens: np.ndarray, limit: int) -> int:
        """How many tokens are within the limit, less any image that would be cut."""
        for picture, own in (
            self._image_registry.within(tokens[:limit]) if self._image_registry else ()
        ):
            if len(own) < picture.layout.count:
                return max(1, int(own[0]))
        return limit

    def with_placeholders(self, tokens: np.ndarray) -> np.ndarray:
        return self._image_registry.with_placeholders(tokens) if self._image_registry else tokens

    def _add(self, folder: Path, image: Any) -> int:
        if not self._image_registry:
            self.were_met = True
            raise RecordError(
                "this has an image, but the model was loaded for text, because the rows that were"
                " known then had none. Set vision: true."
            )
        try:
            return self._image_registry.add(image, folder).token
        except InputError as error:
            raise RecordError(f"{_name(image)} {error}") from None


def _name(image: Any) -> str:
    name = image.get("path") or image.get("url") if isinstance(image, dict) else image
    is_short = isinstance(name, str | Path) and 0 < len(str(name)) <= 300
    return f"the image {name}" if is_short and not str(name).startswith("data:") else "an image"
