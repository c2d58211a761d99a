"""Run a function, or a command of mlxtune or mlx-lm, in a process of its own."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def in_own_process(function, *arguments):
    """Call `function(scratch_folder, *arguments)` with fresh memory and an empty mlxtune cache."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_with_empty_cache, function, Path(scratch), *arguments).result()


def _with_empty_cache(function, scratch, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MLXTUNE_CACHE"] = cache
        return function(scratch, *arguments)


def mlxtune_command(*arguments):
    """Run a command as a user would, and return its standard output."""
    return _python("-m", "mlxtune", *arguments)


def mlxtune_eval(*arguments):
    """Run `mlxtune eval`, and return its JSON. The first of the `results` is the base model's."""
    return json.loads(mlxtune_command("eval", *arguments, "--json"))


def mlx_lm_command(*arguments):
    """Run one of mlx-lm's commands with the BLAS that mlxtune loads, and return its output."""
    code = "import mlxtune, runpy; runpy.run_module('mlx_lm', run_name='__main__')"
    return _python("-c", code, *arguments)


def _python(*arguments):
    """Return standard output. Standard error shows only if the command fails."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr or f"{' '.join(command)} ended with {done.returncode}.")
    return done.stdout
