"""Count the arithmetic of matrix products, which unlike time has no noise. Only on Linux's CPU."""

import ctypes
import math
import os
import subprocess
import sys
from pathlib import Path

from mlxtune.device import backend


def count_in_new_processes(scratch):
    """Build the counter, and have each process that starts from here on load it."""
    if sys.platform == "linux" and backend.on_cpu():
        library = scratch / "count_flops.so"
        source = Path(__file__).with_name("count_flops.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        os.environ["LD_PRELOAD"] = str(library)


def so_far():
    """Return the operations of this process, or NaN where they are not counted."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "counted_flops"):
        return math.nan
    return ctypes.c_longlong.in_dll(process, "counted_flops").value
