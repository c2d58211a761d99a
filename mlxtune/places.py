"""Where files go that are not part of a run."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """For tokenized rows and scratch files. The temporary folder may be in RAM, so not there."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MLXTUNE_CACHE") or base / "mlxtune")
