"""Bring the settings that an earlier release stored up to date, so that they mean the same."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mlxtune.places import CHECKPOINT_FILE

_WITHOUT_MASKING = ("dpo", "orpo", "kto", "grpo")


def from_format_1(stored: dict[str, Any], run: Path) -> dict[str, Any]:
    """Convert the contents of an `adapter_config.json` from format 1 to format 2."""
    values = {"group_by_length": False, "vision": False} | stored  # From before those settings.
    values |= _defaults_of_format_1(stored)
    if stored.get("optimizer") == "adafactor" and "weight_decay" not in stored:
        # Runs from before that setting existed let Adafactor choose its own rate.
        arguments = dict(stored.get("optimizer_config") or {})
        arguments["adafactor"] = {"relative_step": True} | (arguments.get("adafactor") or {})
        values["optimizer_config"] = arguments
    values["run_record"] = {
        "base": {"weights": _weights_in_checkpoint(run)},
        "prompt_format": {"strings_by_objective": True},
        "began_in_format_1": True,
    }
    return values


def _defaults_of_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the changes that make these settings train as under the defaults of format 1."""
    masks = settings.get("objective") not in _WITHOUT_MASKING
    changes: dict[str, Any] = {"mask_prompt": bool(settings.get("mask_prompt")) if masks else None}
    if (settings.get("lora_parameters") or {}).get("dropout"):
        changes["disable_dropout"] = False
    return changes


def _weights_in_checkpoint(run: Path) -> str | None:
    """Return the base model's fingerprint, which format 1 has only in the checkpoint.

    A damaged checkpoint gives None. It is reported when the run is resumed.
    """
    with (
        suppress(OSError, SafetensorError, ValueError, KeyError, TypeError),
        safe_open(run / CHECKPOINT_FILE, "numpy") as file,
    ):
        return json.loads(file.metadata()["state"])["identity"]["model"]
    return None
