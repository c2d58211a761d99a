"""The tokens that stand for images.

A model has one placeholder for all images. Here each image has a token of its own, made from a
digest of its contents and repeated at each of its positions. So whatever compares, hashes or stores
tokens tells images apart, and needs to know nothing else about them.
"""

from typing import Any

import numpy as np

# Two flags in a token's high bits. The bits below them come from the digest.
_IMAGE = 1 << 62
_INDIVISIBLE = 1 << 61


def token_for(digest: bytes, is_indivisible: bool) -> int:
    """Return the token for the image with this digest.

    An image `is_indivisible` if its positions attend to each other in both directions.
    """
    flags = _IMAGE | _INDIVISIBLE if is_indivisible else _IMAGE
    return flags | (int.from_bytes(digest) % _INDIVISIBLE)


def is_image(tokens: np.ndarray) -> np.ndarray:
    """Tell for each token whether it stands for an image."""
    return tokens >= _IMAGE


def as_tokens(ids: Any) -> np.ndarray:
    """Convert ids to an array: of int64 if there is an image among them, and else of int32."""
    wide = np.asarray(ids, np.int64)
    return wide if is_image(wide).any() else wide.astype(np.int32)


def images_in(tokens: np.ndarray) -> list[int]:
    """Return the token of each image, once and in order."""
    return list(dict.fromkeys(tokens[is_image(tokens)].tolist()))


def is_tied_to_previous(tokens: np.ndarray) -> np.ndarray:
    """Tell for each position whether it has to run in the same tile as the one before it."""
    tied = np.zeros(tokens.shape, bool)
    later = tokens[..., 1:]
    tied[..., 1:] = (later == tokens[..., :-1]) & (later >= (_IMAGE | _INDIVISIBLE))
    return tied
