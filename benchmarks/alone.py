"""Run a function in a fresh process, so that its memory is its own."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def alone(function, *arguments):
    """Calls `function(scratch_folder, *arguments)`."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, Path(scratch), *arguments).result()
