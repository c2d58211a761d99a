"""Check a family that the tests do not cover, by sending one image down both paths."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from PIL import Image

from mlxtune.device import failures
from mlxtune.engine.modality import forward
from mlxtune.engine.patches import intercept, original
from mlxtune.errors import InputError, first_line

_BLOCKS = 4  # Only the weights of so many are read.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.03
_UNDERSTOOD = {
    "inputs_embeds",
    "position_ids",
    "rope_deltas",
    "visual_pos_masks",
    "deepstack_visual_embeds",
}


def check_images(ours: nn.Module) -> None:
    """Refuse a model that reads an image in another way than it does under mlx-vlm.

    This reads weights of its `whole` model, so `ours` should be a copy that is let go.
    """
    try:
        reason = _find_mismatch(ours)
    except Exception as failure:  # Model code may raise anything when taken apart.
        if failures.recognize(failure):
            raise
        reason = f"it raised {type(failure).__name__} on a sample image ({first_line(failure)})"
    if reason:
        raise InputError(
            f"{ours.model_type} models cannot be trained on images, because {reason}. Choose a"
            " model that docs/vision.md lists."
        )


def _find_mismatch(ours: nn.Module) -> str | None:
    """Say how our path differs from mlx-vlm's on a sample image, if it does."""
    whole = ours.whole
    image_registry = ours.tower.image_registry
    processor = image_registry.processor
    picture = image_registry.add(Image.effect_mandelbrot((168, 112), (-2, -1, 1, 1), 50), Path())
    text = f"Look at {processor.delimited} and describe it."
    inputs = processor(image_registry.image(picture), text)
    ids = np.array(inputs["input_ids"])
    expanded = text.replace(processor.marker, picture.layout.text)
    our_ids = processor.tokenizer.encode(expanded, add_special_tokens=False)
    if ids[0].tolist() not in (our_ids, [processor.tokenizer.bos_token_id, *our_ids]):
        return "its processor gives an image other tokens within a text than alone"
    given = whole.get_input_embeddings(**inputs).to_dict()
    if unknown := sorted({name for name in given if given[name] is not None} - _UNDERSTOOD):
        return f"its blocks also need {' and '.join(unknown)}"
    del given
    expected = _hidden_state(whole, partial(whole, mask=None, **inputs))
    ids = np.where(ids == processor.placeholder, picture.token, ids)
    [images] = ours.image_inputs([(ids, ids.shape[1])], are_blank=False)
    found = _hidden_state(whole, partial(forward, ours, ids, None, images))
    tolerance = _TOLERANCE if found.dtype == mx.float32 else _HALF_PRECISION_TOLERANCE
    expected = expected.astype(mx.float32)
    if not mx.linalg.norm(found - expected) <= tolerance * mx.linalg.norm(expected):
        return "its blocks then give other values than under mlx-vlm"
    return None


def _hidden_state(whole: nn.Module, run: Callable[[], object]) -> mx.array:
    """Return the lazy output of one of the first blocks, as `run` calls it."""
    outputs = []

    def note(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outputs.append(original(block, *args, **kwargs))
        return outputs[0]

    with intercept(whole.layers[:_BLOCKS][-1:], note):
        run()
    return tree_flatten(outputs)[0][1]
