"""An image with more than 8 bits for a pixel keeps its levels."""

import io

import numpy as np
import pytest
from PIL import Image

from mlxtune.vision import images

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def as_tiff(levels):
    """Pillow writes every 32-bit integer as signed, so the tag that says so is changed."""
    Image.fromarray(levels).save(file := io.BytesIO(), "TIFF")
    tag = b"\x53\x01\x03\x00\x01\x00\x00\x00"
    content = file.getvalue()
    return content.replace(tag + b"\x02", tag + b"\x01") if levels.dtype == np.uint32 else content


@pytest.mark.parametrize(
    ("kind", "lowest", "highest", "brightest"),
    [
        ("float32", 0, 1, 255),
        ("float32", 0, 0.4, 102),
        ("float32", 0, 1.02, 255),
        ("float32", 0, 1e-4, 255),
        ("float32", 0, 200, 200),
        ("float32", -1000, 3000, 255),
        ("int32", 0, 200, 200),
        ("int32", 0, 100 * 257, 100),
        ("int32", 0, 10**6, 255),
        ("int32", 0, 2**31 - 1, 255),
        ("uint32", 0, 2**32 - 1, 255),
        (">u2", 0, 100 * 257, 100),
    ],
)
def test_a_ramp_stays_a_ramp(kind, lowest, highest, brightest):
    content = as_tiff((lowest + RAMP * (highest - lowest)).astype(kind))
    from_python = images.located(Image.open(io.BytesIO(content)), None)
    for each in (content, from_python):
        assert np.abs(np.array(images.decoded(each))[..., 0] - RAMP * brightest).max() <= 1.01


def test_pixels_without_a_value_are_black_and_spoil_no_others():
    levels = RAMP.astype(np.float32)
    levels[3, :2] = np.nan, np.inf
    found = np.array(images.decoded(as_tiff(levels)))[..., 0]
    assert (found[3, 0], found[3, 1], found[3, 2], found[-1, -1]) == (0, 255, 50, 255)
