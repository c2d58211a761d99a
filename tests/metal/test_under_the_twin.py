"""The twin has to be loaded before MLX, so the tests under it run in processes of their own."""

import importlib.metadata
import subprocess
import sys

import pytest

from tests.programs import missing
from twin import native

OF_PEAKS_AND_PLANS = [
    "tests/engine/test_attention.py",
    "tests/engine/test_memory.py",
    "tests/memory/test_plan.py",
    "tests/metal/rules.py",
    "tests/metal/real_size.py",
    "tests/metal/branches.py",
    "tests/metal/profiles.py",
    "tests/metal/experts.py",
]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="A Mac needs no twin.")


@pytest.mark.slow
@pytest.mark.parametrize("in_flight", [1, 10])
def test_under_the_twin(in_flight):
    try:
        native.check()
    except native.UnavailableError as reason:
        missing(str(reason))
    options = ["-q", "-p", "no:cacheprovider", "-p", "twin.plugin", f"--in-flight={in_flight}"]
    command = [sys.executable, "-m", "pytest", *options, *OF_PEAKS_AND_PLANS]
    if in_flight == 1:
        command += ["-m", "not worst_case"]
    found = subprocess.run(command, capture_output=True, text=True)
    assert found.returncode == 0, found.stdout + found.stderr


def test_an_mlx_that_it_does_not_know_is_named(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.99.0")
    with pytest.raises(native.UnavailableError, match=r"knows MLX 0\.32\.5, and this is 0\.99\.0"):
        native.build()
