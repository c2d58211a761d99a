"""What the operating system says about memory. This is all the platform-specific code."""

import ctypes
import os
import sys
from functools import cache

import psutil

_RUSAGE_INFO_V4 = 4
_RUSAGE_WORDS = 37  # struct rusage_info_v4 is 296 bytes,
_PHYS_FOOTPRINT = 9  # and ri_phys_footprint is at byte 72.


def process_bytes() -> int:
    """What this process is charged for: on macOS, the figure that Activity Monitor shows.

    The resident size will not do there, as it leaves out compressed pages and Metal's buffers.
    """
    if sys.platform == "darwin":
        usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
        if _libc().proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V4, usage) == 0:
            return int(usage[_PHYS_FOOTPRINT])
    return int(psutil.Process().memory_info().rss)


def available_bytes() -> int:
    return int(psutil.virtual_memory().available)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
