"""The images that a run has met, by their tokens. None of them stays in memory."""

import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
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
    """What is known of an image without reading it. The code calls one a picture.

    `place` is its file. For one that came inside the data, it is a range of the registry's file.
    """

    token: int
    layout: ImageLayout
    has_frames: bool
    place: Path | range


class ImageRegistry:
    """A run's `pictures`, by their tokens. Equal contents are one, wherever they come from."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.pictures: dict[int, RegisteredImage] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, given: Any, folder: Path) -> RegisteredImage:
        """Register an image as a row gives it. One that is of no use raises an `ImageError`."""
        source = images.located(given, folder)
        content = images.contents(source)
        token = self._token(content)
        if token not in self.pictures:
            size, has_frames = images.inspected(content)
            layout = self.processor.layout(size)
            if not layout.count:
                raise images.ImageError("gets no token from the model's processor. Enlarge it.")
            place = source if isinstance(source, Path) else self._keep(content)
            self.pictures[token] = RegisteredImage(token, layout, has_frames, place)
        return self.pictures[token]

    def image(self, picture: RegisteredImage) -> Image.Image:
        """Read and decode a picture. Raises if its file has other contents than it had."""
        place = picture.place
        if isinstance(place, range):
            return images.decoded(os.pread(self._file.fileno(), len(place), place.start))
        with suppress(images.ImageError):
            content = images.contents(place)
            if self._token(content) == picture.token:
                return images.decoded(content)
        raise InputError(f"{place} was changed or removed during the run. Put the original back.")

    def within(self, tokens: np.ndarray) -> Iterator[tuple[RegisteredImage, np.ndarray]]:
        """Yield each image of a row with its positions. If the row is cut, the last lacks some."""
        left = np.flatnonzero(is_image(tokens))
        while len(left):
            picture = self.pictures[int(tokens[left[0]])]
            own, left = np.split(left, [picture.layout.count])
            yield picture, own

    def with_placeholders(self, tokens: np.ndarray) -> np.ndarray:
        """Put the model's own placeholder in place of each image's token."""
        return np.where(is_image(tokens), self.processor.placeholder, tokens).astype(np.int32)

    def _token(self, content: bytes) -> int:
        return token_for(hashlib.sha256(content).digest(), not self.processor.family.is_causal)

    def _keep(self, content: bytes) -> range:
        """Append the content to the registry's file, and return where it lies."""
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
