"""Run a function in a fresh process, so that its memory and its cache are its own."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def alone(function, *arguments):
    """Calls `function(scratch_folder, *arguments)`."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_with_empty_cache, function, Path(scratch), *arguments).result()


def _with_empty_cache(function, scratch, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MLXTUNE_CACHE"] = cache
        return function(scratch, *arguments)
