"""What an encoder does about images, whether or not its model is loaded to take them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from mlxtune import notices
from mlxtune.config import Config, Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.image_fields import ignored_keys, names_images, with_tags
from mlxtune.data.encode.image_text import Encode, TokenAt, encoded_with_images
from mlxtune.data.encode.messages import Chat
from mlxtune.data.encode.row_notices import Refusal, RowNotice
from mlxtune.data.encode.template import IMAGE_MARK, image_tag
from mlxtune.errors import InputError, format_list
from mlxtune.image_tokens import images_in
from mlxtune.model.source import ModelSource

if TYPE_CHECKING:
    from mlxtune.vision.image_registry import ImageRegistry

Model = TypeVar("Model", bound=ModelSource)

_WITHOUT = "To leave images out, set vision: false."
_EMPTY_PLACE = RowNotice(
    f"In {{rows}}, {IMAGE_MARK} has no image to stand for, so it is trained as text. Add the image,"
    " unless that is what you want."
)
_FURTHER_FRAMES = RowNotice(
    "An image in {rows} has several frames or pages, and only the first is used."
)


class Images:
    """What an encoder does about images while its model is loaded for text.

    They `are_wanted` if the model has a vision tower, unless the config rules them out. The first
    one is then an error, after which `were_met` is true, so that the caller can start again with
    the model loaded for images.
    """

    allow_caching = True
    """Whether the same file always gives the same rows."""

    def __init__(self, model: ModelSource, are_allowed: bool) -> None:
        self.are_wanted = are_allowed and model.has_tower
        self.were_met = False
        self._model_name = model.name
        self._are_unseen = are_allowed and not model.has_tower
        self.key = [self.are_wanted, self._are_unseen]

    def model_for(self, model: Model, config: Config) -> Model:
        """Return the model in the form that takes the encoder's rows."""
        return model

    def completed(self, config: Config) -> Config:
        """Return the config with `vision` set, if the rows need it."""
        if config.image_processor_kwargs and config.trains:
            notices.warn(
                "no-images", "image_processor_kwargs has no effect, because there are no images."
            )
        return config

    def record_notices(self, record: Any, features: Features) -> tuple[RowNotice, ...]:
        """Return a notice for what the model will not get of a record's images."""
        if self._are_unseen and names_images(record, features):
            refusal = Refusal(
                f"There is an image in {{rows}}, and {self._model_name} cannot see it. Use a"
                f" vision model, named in the config. {_WITHOUT}"
            )
            return (refusal,)
        if self.are_wanted and (keys := ignored_keys(record, features)):
            notice = RowNotice(
                f"In {{rows}}, an image part has {format_list(keys)}, which is not used. All images"
                " are sized by the model's processor. image_processor_kwargs changes that, as in"
                " {max_pixels: 200704}."
            )
            return (notice,)
        return ()

    def chat_notices(self, chat: Chat) -> tuple[RowNotice, ...]:
        """Return a notice if a mark is left in the chat, since its image may have been lost."""
        if self.are_wanted and any(IMAGE_MARK in message["content"] for message in chat):
            return (_EMPTY_PLACE,)
        return ()

    def image_notices(self, images: Sequence[int]) -> tuple[RowNotice, ...]:
        """Return a notice for what is not used of the images with these tokens."""
        return ()

    def taken_out(self, record: Any, features: Features, folder: Path) -> tuple[Any, list[int]]:
        """Return the record with a tag in place of each image, and the images' tokens."""
        if not self.are_wanted:
            return record, []
        return with_tags(record, features, partial(self._add, folder))

    def tags(self, images: Sequence[Any]) -> str:
        """Return the text that stands for these images in a message."""
        return "".join(image_tag(self._add(Path(), image)) for image in images)

    def tokenize(
        self, text: str, chat: Chat, encode: Encode
    ) -> tuple[list[int], TokenAt, np.ndarray]:
        """Tokenize a chat's text. Also return the places of the tokens that belong to images."""
        tokens, token_at = encode(text)
        return tokens, token_at, np.zeros(0, int)

    def check_known(self, tokens: np.ndarray) -> None:
        """Refuse a token that stands for an image which has not been read."""
        unknown = [token for token in images_in(tokens) if not self._is_known(token)]
        if unknown:
            raise RecordError(
                f"token {unknown[0]} is no token id, nor that of an image which this trainer has"
                " read. Give the row as messages."
            )

    def uncut_length(self, tokens: np.ndarray, limit: int) -> int:
        """Return how many tokens are within the limit, less any image that would be cut."""
        return limit

    def with_placeholders(self, tokens: np.ndarray) -> np.ndarray:
        """Return the tokens with the model's own placeholder for each position of an image."""
        return tokens

    def _is_known(self, token: int) -> bool:
        return False

    def _add(self, folder: Path, image: Any) -> int:
        """Read an image whose path may be relative to `folder`, and return its token."""
        self.were_met = True
        raise RecordError(
            "this has an image, but the model was loaded for text, because the rows that were"
            " known then had none. Set vision: true."
        )


class _RegisteredImages(Images):
    """The same for a model that is loaded for images, which are kept in its registry."""

    allow_caching = False  # An image may change while its row does not.

    def __init__(self, model: ModelSource, are_allowed: bool, registry: "ImageRegistry") -> None:
        super().__init__(model, are_allowed)
        self._registry = registry

    def model_for(self, model: Model, config: Config) -> Model:
        return model.for_images(config, self._registry)

    def completed(self, config: Config) -> Config:
        return config.model_copy(update={"vision": True})

    def image_notices(self, images: Sequence[int]) -> tuple[RowNotice, ...]:
        if any(self._registry.pictures[token].has_frames for token in images):
            return (_FURTHER_FRAMES,)
        return ()

    def taken_out(self, record: Any, features: Features, folder: Path) -> tuple[Any, list[int]]:
        try:
            return super().taken_out(record, features, folder)
        except RecordError as error:
            if self._registry.pictures:
                raise
            # No image has been read yet, so the field may mean something else.
            raise RecordError(f"{error} {_WITHOUT}") from None

    def tokenize(
        self, text: str, chat: Chat, encode: Encode
    ) -> tuple[list[int], TokenAt, np.ndarray]:
        return encoded_with_images(text, chat, self._registry, encode)

    def uncut_length(self, tokens: np.ndarray, limit: int) -> int:
        for picture, places in self._registry.within(tokens[:limit]):
            if len(places) < picture.layout.count:
                return max(1, int(places[0]))
        return limit

    def with_placeholders(self, tokens: np.ndarray) -> np.ndarray:
        return self._registry.with_placeholders(tokens)

    def _is_known(self, token: int) -> bool:
        return token in self._registry.pictures

    def _add(self, folder: Path, image: Any) -> int:
        try:
            return self._registry.add(image, folder).token
        except InputError as error:
            raise RecordError(f"{_name(image)} {error}") from None


def images_for(model: ModelSource, config: Config) -> Images:
    """Return the handling of images that suits the way in which the model is loaded."""
    are_allowed = config.vision is not False
    if model.image_registry:
        return _RegisteredImages(model, are_allowed, model.image_registry)
    return Images(model, are_allowed)


def check_all_placed(images: Sequence[int], sides: Sequence[np.ndarray]) -> None:
    """Refuse a row if one of its `images` is in the tokens of none of its `sides`."""
    placed = {image for tokens in sides for image in images_in(tokens)}
    if not placed.issuperset(images):
        raise RecordError(
            "the row has an image, but no message of the user's that could hold it. Give it"
            f" messages, or a prompt and a completion. {_WITHOUT}"
        )


def _name(image: Any) -> str:
    """Name an image in a message, by its path or address if that is short."""
    name = (image.get("path") or image.get("url")) if isinstance(image, dict) else image
    is_short = isinstance(name, str | Path) and 0 < len(str(name)) <= 300
    return f"the image {name}" if is_short and not str(name).startswith("data:") else "an image"
