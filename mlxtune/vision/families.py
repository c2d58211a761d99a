"""The vision models that the tests cover, and the little that is particular to each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx


@dataclass(frozen=True)
class Family:
    """What is particular to a family. The defaults are the safe ones, for one that is not known.

    `projector` is the path of the module between the tower and the language model. `embedded` is
    what the whole model does to its output, given the image's grid. `marker` is the processor's
    name for the text that a chat template writes for an image.
    """

    projector: str | None = None
    is_causal: bool = False
    marker: str = "image_token"
    embedded: Callable[[Any, mx.array, Any], mx.array] = lambda whole, features, grid: features


def _out_of_windows(whole: Any, features: mx.array, grid: Any) -> mx.array:
    """Put Qwen2.5-VL's features from the order of its windows back into that of the image."""
    return features[mx.argsort(whole.vision_tower.get_window_index(mx.array(grid[None]))[0])]


def _unscaled(whole: Any, features: mx.array, grid: Any) -> mx.array:
    """Divide by the scale, rounded to bfloat16, with which Gemma multiplies all embeddings."""
    return features / mx.array(features.shape[-1] ** 0.5, mx.bfloat16).astype(features.dtype)


PROVEN = {
    "idefics3": Family("connector", is_causal=True),
    "smolvlm": Family("connector", is_causal=True),
    "qwen2_5_vl": Family("vision_tower.merger", is_causal=True, embedded=_out_of_windows),
    "qwen3_vl": Family("vision_tower.merger", is_causal=True),
    "qwen3_5": Family("vision_tower.merger", is_causal=True),
    "gemma3": Family("multi_modal_projector", marker="boi_token", embedded=_unscaled),
}
