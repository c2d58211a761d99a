"""Programs that are not Python packages. `scripts/setup dev` installs them where it can."""

import os
import shutil
from pathlib import Path

import pytest

_OWN = os.pathsep.join(map(str, Path(__file__).parent.parent.glob(".tools/*/bin")))


def program(*names):
    """The first of `names` that is there."""
    for name in names:
        if found := shutil.which(name, path=f"{_OWN}{os.pathsep}{os.environ['PATH']}"):
            return found
    missing(f"{names[0]} is missing.")


def missing(reason):
    """CI fails, and other runs skip the test."""
    (pytest.fail if os.environ.get("MLXTUNE_NO_SKIPS") else pytest.skip)(reason)
