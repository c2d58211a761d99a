"""A pytest plugin with what makes the tests faster, and changes nothing that they check."""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from mlxtune.leaks import heap
from mlxtune.plan.measured_costs import MeasuredCosts
from mlxtune.training.folder import RunFolder

_HEADER = "mlx/backend/cpu/compiled_preamble.h"
_OPTIONS = ["-std=c++17", "-O3", "-fPIC", "-w"]  # A precompiled header needs those that MLX uses.
_MEASURED = {}
_AT_THE_START_OF_A_PROCESS = """
import os, sys
sys.modules["torch"] = None  # Users have none, and it is slow to import.
is_report_of_a_run = sys.orig_argv[1:5] == ["-P", "-m", "mlxtune", "report"]
if is_report_of_a_run and "MLXTUNE_TEST_WITHOUT_REPORTS" in os.environ:
    os._exit(0)
"""


def pytest_configure(config):
    if sys.platform != "linux":
        return
    # MLX wakes its worker thread for each operation. Under this policy the thread does not take
    # the core each time, and on one core the two do not wait for each other's wake-ups.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    compiler = shutil.which("g++")
    if worker:
        cores = sorted(os.sched_getaffinity(0))
        number = int(worker.removeprefix("gw"))
        os.sched_setaffinity(0, [cores[number % len(cores)]])
    elif compiler:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        _precompile(Path(folder.name), compiler)


def _precompile(folder, compiler):
    """Precompile MLX's header, and put a g++ that finds it first on the PATH.

    MLX has g++ compile some 200 kernels, each of which would spend a second on that header.
    """
    include = Path(next(iter(find_spec("mlx").submodule_search_locations)), "include")
    target = folder / f"{_HEADER}.gch"
    target.parent.mkdir(parents=True)
    command = [compiler, *_OPTIONS, f"-I{include}", "-xc++-header", include / _HEADER, "-o", target]
    if subprocess.run(command, capture_output=True).returncode == 0:
        (folder / "g++").write_text(f'#!/bin/sh\nexec "{compiler}" "-I{folder}" "$@"\n')
        (folder / "g++").chmod(0o755)
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session", autouse=True)
def lighter_processes(tmp_path_factory):
    """Have each Python that a test starts skip PyTorch, and a report that nobody asked for."""
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(_AT_THE_START_OF_A_PROCESS)
    paths = [str(site), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(scope="module", autouse=True)
def without_earlier_objects():
    """Keep the garbage collector from walking through PyTorch and the earlier tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def reports():
    """Ask for this to have a run write its report, which takes two seconds."""


@pytest.fixture
def fresh_probes():
    """Ask for this to have every run measure its plan, even if an earlier one has."""


@pytest.fixture
def whole_heap():
    """Ask for this to have the search for a leak's holder go on through all the libraries."""


@pytest.fixture(autouse=True)
def without_what_is_not_asked_for(request, monkeypatch):
    """Take the three shortcuts above, apart from those whose fixture the test asks for."""
    if "reports" not in request.fixturenames:
        monkeypatch.setattr(RunFolder, "_write_report", lambda _: None)
        monkeypatch.setenv("MLXTUNE_TEST_WITHOUT_REPORTS", "1")
    if "fresh_probes" not in request.fixturenames:
        for name in ("step", "score"):
            monkeypatch.setattr(MeasuredCosts, name, _measured_once(getattr(MeasuredCosts, name)))
    if "whole_heap" not in request.fixturenames:
        monkeypatch.setattr(heap, "_children", _outside_libraries(heap._children))


def _measured_once(measure):
    """Wrap a method of `MeasuredCosts`, so that tests with the same model and shape share it."""

    def remembered(probe, plan, shape, room):
        engine = probe._engine
        model = (
            probe._kinds,
            probe._input_bytes,
            engine.support,
            engine.loader.streamed,
            engine.boundary,
            probe._scorer.positions,
        )
        key = repr(
            [model, list(engine.split.outer.get()), plan, shape.rows, shape.width, shape.shared]
        )
        if room.safe < 10**9 or probe._is_retiming:
            return measure(probe, plan, shape, room)
        if key not in _MEASURED:
            _MEASURED[key] = measure(probe, plan, shape, room)
        return _MEASURED[key]

    return remembered


def _outside_libraries(children):
    """Wrap the heap's walk to skip libraries and pytest, which are most of it and hold no leak."""

    def fewer(value):
        is_library = type(value) is heap.Scope and not value.is_users and not value.place
        if is_library or type(value) in (pytest.Config, pytest.Session):
            return []
        return children(value)

    return fewer
