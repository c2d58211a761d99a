"""Bring the settings that an earlier release stored up to date, so that they mean the same."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mlxtune.places import CHECKPOINT_FILE

_WITHOUT_MASKING = ("dpo", "orpo", "kto", "grpo")


def from_format_1(stored: dict[str, Any], run: Path) -> dict[str, Any]:
    """The contents of an `adapter_config.json` of format 1, as format 2 would have them."""
    values = {"group_by_length": False, "vision": False} | stored  # From before those settings.
    values |= defaults_of_format_1(stored)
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


def defaults_of_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """The changes with which these settings train what they did under the defaults of format 1."""
    masks = settings.get("objective") not in _WITHOUT_MASKING
    changes: dict[str, Any] = {"mask_prompt": bool(settings.get("mask_prompt")) if masks else None}
    if (settings.get("lora_parameters") or {}).get("dropout"):
        changes["disable_dropout"] = False
    return changes


def _weights_in_checkpoint(run: Path) -> str | None:
    """The base's fingerprint, which only the checkpoint had. Resuming reports a damaged one."""
    with (
        suppress(OSError, SafetensorError, ValueError, KeyError, TypeError),
        safe_open(run / CHECKPOINT_FILE, "numpy") as file,
    ):
        return json.loads(file.metadata()["state"])["identity"]["model"]
    return None
