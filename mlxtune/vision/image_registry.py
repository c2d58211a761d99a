"""The images that a run has met, by their tokens. None of them stays in memory."""

import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mlxtune.errors import InputError, MlxtuneError
from mlxtune.image_tokens import is_image, token_for
from mlxtune.vision import images
from mlxtune.vision.processor import ImageLayout, Processor


@dataclass(frozen=True, slots=True)
class RegisteredImage:
    """`place` is its file. For one that came inside the data, it is a range of the album's file."""

    token: int
    layout: ImageLayout
    has_frames: bool
    place: Path | range


class ImageRegistry:
    """Equal contents are one picture, wherever they come from."""

    def __init__(self, processor: Processor) -> None:
        self.processor, self.pictures = processor, dict[int, RegisteredImage]()
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, given: Any, folder: Path) -> RegisteredImage:
        """Raises an `ImageError` if it could not be trained on."""
        content = images.contents(source := images.located(given, folder))
        if (token := self._token(content)) not in self.pictures:
            size, has_frames = images.inspected(content)
            if not (layout := self.processor.layout(size)).count:
                raise images.ImageError("gets no token from the model's processor. Enlarge it.")
            place = source if isinstance(source, Path) else self._keep(content)
            self.pictures[token] = RegisteredImage(token, layout, has_frames, place)
        return self.pictures[token]

    def image(self, picture: RegisteredImage) -> Image.Image:
        if isinstance(place := picture.place, range):
            return images.decoded(os.pread(self._file.fileno(), len(place), place.start))
        try:
            if self._token(content := images.contents(place)) == picture.token:
                return images.decoded(content)
        except images.ImageError:
            pass
        raise InputError(f"{place} was changed or removed during the run. Put the original back.")

    def within(self, tokens: np.ndarray) -> Iterator[tuple[RegisteredImage, np.ndarray]]:
        """Each image of a row with its positions. The last may lack some, if the row is cut."""
        left = np.flatnonzero(is_image(tokens))
        while len(left):
            picture = self.pictures[int(tokens[left[0]])]
            own, left = np.split(left, [picture.layout.count])
            yield picture, own

    def with_placeholders(self, tokens: np.ndarray) -> np.ndarray:
        """As the model's tokenizer would give them."""
        return np.where(is_image(tokens), self.processor.placeholder, tokens).astype(np.int32)

    def _token(self, content: bytes) -> int:
        return token_for(hashlib.sha256(content).digest(), not self.processor.family.is_causal)

    def _keep(self, content: bytes) -> range:
        try:
            with self._lock:
                start = self._file.tell()
                self._file.write(content)
                self._file.flush()
        except OSError as error:
            raise MlxtuneError(
                f"The data's images could not be copied to {tempfile.gettempdir()}:"
                f" {error.strerror}. Make room, or give them as paths."
            ) from None
        return range(start, start + len(content))
