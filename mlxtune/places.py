"""Where files go: the names in a run's folder that several commands know, and the cache."""

import os
from pathlib import Path

SETTINGS_FILE = "adapter_config.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
ROWS_FILE = "rows.safetensors"
TEMPLATE_FILE = "trained_template.jinja"
REPORT_FILE = "report.html"
COMPARISON_FILE = "comparison.html"
EVALUATION_FILE = "evaluation.json"
BEST_FOLDER = "best"
TENSORBOARD_FOLDER = "tensorboard"
FROZEN_FOLDER = "frozen"  # In the cache.
PROFILES_FOLDER = "profiles"  # In the cache.


def cache_folder() -> Path:
    """Return the folder for all that is kept between runs.

    Scratch files go there too, since the system's temporary folder may be in RAM.
    """
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MLXTUNE_CACHE") or base / "mlxtune")
