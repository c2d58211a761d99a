"""Keep each measurement of a block in the cache's folder, for later runs on this machine."""

import hashlib
import json
import math
import time
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from mlxtune import notices
from mlxtune.atomic import write_json
from mlxtune.errors import MlxtuneError
from mlxtune.places import PROFILES_FOLDER, cache_folder
from mlxtune.plan.measured_profile import Ending, Measurement

FORMAT_VERSION = 1  # Part of a file's name too, so raise it with any change to what is timed.
_TRUSTED_SECONDS = 30 * 24 * 3600


def path_for(block: str) -> Path:
    """Return the file for this device, this MLX and a `block`'s description."""
    device = mx.device_info()
    facts = FORMAT_VERSION, device.get("device_name"), device.get("memory_size"), version("mlx")
    key = hashlib.sha256(ascii((facts, block)).encode()).hexdigest()[:24]
    return cache_folder() / PROFILES_FOLDER / f"{key}.json"


def read(path: Path) -> Measurement | None:
    """Return the measurement, or None if it is missing, damaged or more than a month old."""
    try:
        is_old = time.time() - path.stat().st_mtime > _TRUSTED_SECONDS
        stored = json.loads(path.read_bytes())
        if is_old or stored["format_version"] != FORMAT_VERSION:
            return None
        seconds = {int(tile): float(took) for tile, took in stored["seconds"].items()}
        found = Measurement(seconds, Ending(stored["ending"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    are_times = all(0 < took < math.inf for took in seconds.values())
    return found if are_times and found.has_no_gaps else None


def write(path: Path, measurement: Measurement) -> None:
    """Store a measurement. A run goes on if that fails."""
    stored = {
        "format_version": FORMAT_VERSION,
        "seconds": measurement.seconds,
        "ending": measurement.ending.value,
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, stored)
    except (OSError, MlxtuneError):
        notices.warn(
            "profile-not-stored",
            f"The GPU's profile could not be stored in {path.parent}, so the next run measures it"
            " again. Make that folder writable, or name another in MLXTUNE_CACHE.",
        )
