"""A model's processor, which turns an image into pixels and into the text of its placeholders."""

import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mlx_vlm import utils
from PIL import Image

from mlxtune.errors import InputError, first_line, format_list, near_miss
from mlxtune.vision.families import PROVEN, Family
from mlxtune.vision.images import ImageError

_OPENING = ("vision_start_token_id", "image_start_token_id")
_CLOSING = ("vision_end_token_id", "image_end_token_id")


@dataclass(frozen=True)
class ImageLayout:
    """What an image of some size becomes: a `text` with `count` placeholders, and pixels.

    Where positions have three dimensions, `grid` counts its patches in each.
    """

    text: str
    count: int
    pixel_shape: tuple[int, ...]
    grid: np.ndarray | None


class Processor:
    """mlx-vlm's processor for one model.

    A chat template writes the `marker` for an image, perhaps between some `delimiters`.
    """

    def __init__(
        self, folder: Path, config: dict[str, Any], options: dict[str, Any], trust_remote_code: bool
    ) -> None:
        self.options = options
        self.family = PROVEN.get(config["model_type"], Family())
        try:
            utils.get_model_and_args(config)  # This registers mlx-vlm's own processor.
            self._inner = utils.load_processor(folder, False, trust_remote_code=trust_remote_code)
            self.tokenizer = self._inner.tokenizer
            image_processor = self._inner.image_processor
            self.marker = str(getattr(self._inner, self.family.marker))
            self.placeholder = self.tokenizer.convert_tokens_to_ids(str(self._inner.image_token))
        except Exception as error:  # Each processor fails in its own way.
            raise InputError(
                f"{folder}: mlx-vlm has no processor for this model that mlxtune can use"
                f" ({first_line(error)}). Check that its files are complete, or choose a model that"
                " docs/vision.md lists."
            ) from None
        if options:
            self._inner.image_processor = _with_options(image_processor, options)
        opening = [config[key] for key in _OPENING if config.get(key)]
        closing = [config[key] for key in _CLOSING if config.get(key)]
        self.delimiters = opening + closing
        decode = self.tokenizer.decode
        self.delimited = decode(opening) + self.marker + decode(closing)
        self._layouts: dict[tuple[int, int], ImageLayout] = {}
        self._lock = threading.Lock()  # A stream is read in a thread of its own.

    def __call__(self, image: Image.Image, text: str) -> dict[str, Any]:
        """Return the model's arguments for an image and a text with one marker."""
        try:
            with self._lock:
                found = dict(utils.process_inputs(self._inner, [text], [image], padding=False))
        except Exception as error:
            raise ImageError(
                f"has {image.width} x {image.height} pixels, and the model's processor rejects it"
                f" ({first_line(error)}). Resize it, or check image_processor_kwargs."
            ) from None
        found.pop("attention_mask", None)
        return found

    def layout(self, size: tuple[int, int]) -> ImageLayout:
        """Find out what an image of this size becomes, by processing a blank one."""
        if size not in self._layouts:
            found = self(Image.new("RGB", size, "grey"), self.marker)
            ids = np.array(found["input_ids"])[0].tolist()
            if ids[0] == self.tokenizer.bos_token_id:  # Some processors always add it.
                ids = ids[1:]
            grid = found.get("image_grid_thw")
            self._layouts[size] = ImageLayout(
                text=sys.intern(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)),
                count=ids.count(self.placeholder),
                pixel_shape=np.shape(found["pixel_values"]),
                grid=None if grid is None else np.array(grid)[0],
            )
        return self._layouts[size]


def _with_options(processor: Any, options: dict[str, Any]) -> Any:
    """Return a copy of an image processor with the user's `image_processor_kwargs`."""
    settings = processor.to_dict()
    unknown = [name for name in options if name not in settings]
    if unknown:
        meant = near_miss(unknown[0], settings)
        hint = f"Did you mean {meant}?" if meant else f"It has {format_list(sorted(settings), 30)}."
        raise InputError(
            f"image_processor_kwargs: this model's processor has no setting {unknown[0]}. {hint}"
        )
    for name, value in options.items():
        if isinstance(settings[name], bool) and not isinstance(value, bool):
            raise InputError(f"image_processor_kwargs: {name} should be true or false.")
    try:
        return type(processor).from_dict(settings | options)
    except Exception as error:
        raise InputError(f"image_processor_kwargs: {first_line(error)}. Correct it.") from None
