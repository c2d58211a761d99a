"""Build a vision model with mlx-vlm. Nothing is read from disk until it is evaluated."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.nn as nn
from mlx_vlm import utils

from mlxtune.errors import InputError, first_line
from mlxtune.layers import as_stored, freeze
from mlxtune.vision.image_registry import ImageRegistry
from mlxtune.vision.language import VisionModel


def language_side(
    load: Callable[[], nn.Module], model_type: str, image_registry: ImageRegistry
) -> VisionModel:
    """Build the frozen language side of the whole model that each call of `load` makes anew."""
    try:
        model = VisionModel(load(), load, image_registry)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{model_type} models cannot be trained on images, because mlx-vlm builds"
            f" them in an unusual way ({first_line(error)}). Choose one that docs/vision.md lists."
        ) from None
    freeze(model)
    return model


def load_whole(folder: Path, trust_remote_code: bool) -> nn.Module:
    """Load mlx-vlm's whole model, with its tower, lazily."""
    return utils.load_model(folder, lazy=True, trust_remote_code=trust_remote_code)


def hollow_whole(config: dict[str, Any]) -> nn.Module:
    """Build mlx-vlm's whole model with only the shapes and types of its weights.

    Only its language model is quantized, as `mlx_vlm.convert` leaves it.
    """
    package = utils.get_model_and_args(config)[0]
    settings = copy.deepcopy(config)
    settings.setdefault("text_config", {})
    shape = package.ModelConfig.from_dict(settings)
    whole = package.Model(utils.update_module_configs(shape, package, settings, ["text", "vision"]))
    as_stored(whole, config, within="language_model.")
    return whole
