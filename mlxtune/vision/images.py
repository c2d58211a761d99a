"""Read an image as users have it, and decode it to upright RGB. No URL is fetched."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mlxtune.errors import InputError, first_line

MAX_BYTES = 64_000_000
MAX_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")  # Some others start a program.
_TOO_LARGE = f"has over {MAX_PIXELS // 10**6} megapixels. Scale it down."
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap the width and the height.
_USUAL_WHITES = (1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_DARKEST_SHARE = 1 / 32  # Of white. An image that is all darker would be left with 8 levels.


class ImageError(InputError):
    """An image cannot be used. The message is what follows the image's name in a sentence."""


def located(given: Any, folder: Path) -> Path | bytes:
    """Return the image's file or its contents. A relative path starts at `folder`."""
    if isinstance(given, Mapping):  # As datasets, OpenAI and Anthropic write it.
        if given.get("type") == "base64":
            return _from_base64(str(given.get("data")))
        return located(given.get("bytes") or given.get("path") or given.get("url"), folder)
    if isinstance(given, Image.Image):
        _check_size(given)
        with _decoding(), io.BytesIO() as file:
            _upright(given).save(file, "PNG", compress_level=1)
            return file.getvalue()
    if isinstance(given, bytes):
        return given
    text = str(given).strip() if isinstance(given, str | Path) else ""
    if not text:
        raise ImageError("should be a file's path, a data URI or the bytes of an image.")
    return _from_text(text, folder)


def _from_text(text: str, folder: Path) -> Path | bytes:
    """Read a data URI, a file's URL or a path."""
    if text[:5].lower() == "data:":
        return _from_base64(text.partition(",")[2])
    if text.startswith("file://"):
        return Path(url2pathname(urlparse(text).path))
    if re.match(r"\w+://", text):
        raise ImageError("is a URL, and mlxtune fetches none. Download it, and give its path.")
    return (Path.home() / text[2:] if text.startswith("~/") else folder / text).absolute()


def contents(source: Path | bytes) -> bytes:
    """Return the bytes of an image, unless they are too many."""
    try:
        if isinstance(source, Path) and not source.is_file():
            raise ImageError(f"is missing: there is no file {source}. Check the path.")
        size = len(source) if isinstance(source, bytes) else source.stat().st_size
        if size > MAX_BYTES:
            raise ImageError(f"is larger than {MAX_BYTES // 10**6} MB. Scale it down.")
        return source if isinstance(source, bytes) else source.read_bytes()
    except OSError as error:
        raise ImageError(f"cannot be read: {error.strerror}. Check its path.") from None


def inspected(content: bytes) -> tuple[tuple[int, int], bool]:
    """Return the image's upright size, and whether it has further frames.

    It is decoded too, to see that it can be.
    """
    with _decoding():
        image = _opened(content)
        width, height = image.size
        # A phone's JPEG may have a depth map as its second frame.
        has_frames = getattr(image, "is_animated", False) and image.format != "MPO"
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        if is_turned and image.format != "TIFF":  # A TIFF turns itself.
            width, height = height, width
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        image.load()
    return (width, height), has_frames


def decoded(content: bytes) -> Image.Image:
    """Decode an image to upright RGB."""
    with _decoding():
        return _upright(_opened(content))


def _opened(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    _check_size(image)
    return image


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(_TOO_LARGE)


def _upright(image: Image.Image) -> Image.Image:
    """Turn an image upright and into RGB. What is transparent becomes white."""
    tags = getattr(image, "tag_v2", None)
    is_unsigned = tags is not None and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,)
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        levels = np.asarray(image)
        if image.mode == "I" and is_unsigned:  # Pillow reads them as signed.
            levels = levels.view(np.uint32)
        image = Image.fromarray(_in_8_bits(levels))
    if image.mode.startswith("I;16"):  # Converting would clip it to the darkest 256 levels.
        image = image.convert("I").point(lambda level: level / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(levels: np.ndarray) -> np.ndarray:
    """Scale floats or 32-bit integers, whose files do not say which level is white.

    It is the lowest usual white that holds them all. If they are negative, or would then be almost
    black, they are stretched from their own lowest to their highest.
    """
    levels = levels.astype(np.float32)
    finite = levels[np.isfinite(levels)]
    lowest, highest = (finite.min(), finite.max()) if finite.size else (0, 0)
    black = 0
    white = next((usual for usual in _USUAL_WHITES if highest <= usual), highest)
    if lowest < highest and (lowest < 0 or highest < white * _DARKEST_SHARE):
        black, white = lowest, highest
    shares = np.nan_to_num((levels - black) / (white - black)).clip(0, 1)
    return np.rint(255 * shares).astype(np.uint8)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise ImageError(f"is not valid base64 ({first_line(error)}). Encode it again.") from None


@contextmanager
def _decoding() -> Iterator[None]:
    """Turn any failure of Pillow's into an `ImageError`, and silence its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise ImageError(
            f"is in none of the formats {', '.join(_FORMATS)}. Convert it, or remove the row."
        ) from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise ImageError(f"is damaged ({first_line(error)}). Replace it.") from None
