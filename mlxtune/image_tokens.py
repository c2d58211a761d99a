"""The tokens that stand for images.

A model has one placeholder for all images. Here each image has a token of its own, made from a
digest of its contents and repeated at each of its positions. So whatever compares, hashes or stores
tokens tells images apart, and needs to know nothing else about them.
"""

from typing import Any

import numpy as np

_IMAGE, _INDIVISIBLE = 1 << 62, 1 << 61


def token_for(digest: bytes, is_indivisible: bool) -> int:
    """An image `is_indivisible` if its positions attend to each other in both directions."""
    return _IMAGE | _INDIVISIBLE * is_indivisible | int.from_bytes(digest) % _INDIVISIBLE


def is_image(tokens: np.ndarray) -> np.ndarray:
    return tokens >= _IMAGE


def as_tokens(ids: Any) -> np.ndarray:
    """Only a sequence with images needs eight bytes for a token."""
    wide = np.asarray(ids, np.int64)
    return wide if is_image(wide).any() else wide.astype(np.int32)


def images_in(tokens: np.ndarray) -> list[int]:
    """The token of each image, once and in order."""
    return list(dict.fromkeys(tokens[is_image(tokens)].tolist()))


def is_tied_to_previous(tokens: np.ndarray) -> np.ndarray:
    """The positions that have to run in the same tile as the one before them."""
    tied = np.zeros(tokens.shape, bool)
    later = tokens[..., 1:]
    tied[..., 1:] = (later == tokens[..., :-1]) & (later >= _IMAGE | _INDIVISIBLE)
    return tied
