"""Build a vision model with mlx-vlm. Nothing is read from disk until it is evaluated."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import mlx.nn as nn
from mlx_vlm import utils

from mlxtune.errors import InputError, first_line
from mlxtune.model import weights
from mlxtune.vision.image_registry import ImageRegistry
from mlxtune.vision.language import VisionModel


def language_side(
    folder: Path | None,
    config: dict[str, Any],
    image_registry: ImageRegistry,
    trust_remote_code: bool,
) -> VisionModel:
    """Without a `folder` it has only the shapes and types of its weights."""
    load = partial(_load, folder, trust_remote_code) if folder else partial(hollow_whole, config)
    try:
        model = VisionModel(load(), load, image_registry)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{config['model_type']} models cannot be trained on images, because mlx-vlm builds"
            f" them in an unusual way ({first_line(error)}). Choose one that docs/vision.md lists."
        ) from None
    weights.freeze(model)
    return model


def hollow_whole(config: dict[str, Any]) -> nn.Module:
    """Only its language model is quantized, as `mlx_vlm.convert` leaves it."""
    home, settings = utils.get_model_and_args(config)[0], copy.deepcopy(config)
    settings.setdefault("text_config", {})
    shape = home.ModelConfig.from_dict(settings)
    whole = home.Model(utils.update_module_configs(shape, home, settings, ["text", "vision"]))
    weights.as_stored(whole, config, within="language_model.")
    return whole


def _load(folder: Path, trust_remote_code: bool) -> nn.Module:
    with weights.read_by("mlx-vlm", folder) as plain:
        return utils.load_model(plain, lazy=True, trust_remote_code=trust_remote_code)
