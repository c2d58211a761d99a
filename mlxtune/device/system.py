"""What the operating system says about memory. This is all the platform-specific code."""

import ctypes
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

_RUSAGE_INFO_V4 = 4
_RUSAGE_WORDS = 37  # struct rusage_info_v4 is 296 bytes,
_PHYS_FOOTPRINT = 9  # ri_phys_footprint is at byte 72,
_HIGHEST_FOOTPRINT = 30  # and ri_lifetime_max_phys_footprint at byte 240.
_NORMAL_PRESSURE = 1
_CRITICAL_PRESSURE = 4
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


def process_bytes() -> int:
    """Return what this process is charged for: on macOS, the figure that Activity Monitor shows.

    The resident size will not do there, as it leaves out compressed pages and Metal's buffers.
    """
    return _darwin_usage(_PHYS_FOOTPRINT) or int(_process().memory_info().rss)


def highest_process_bytes() -> int:
    """Return the system's own high-water mark of `process_bytes`."""
    highest_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _darwin_usage(_HIGHEST_FOOTPRINT) or 1024 * highest_kib


def available_bytes() -> int:
    """Return how much memory other programs have left.

    macOS keeps little memory free, and makes room by compressing and by dropping caches. So there
    its own verdict counts, which is the colour of Activity Monitor's memory pressure.
    """
    memory = psutil.virtual_memory()
    pressure = _darwin_figure("memorystatus_vm_pressure_level")
    if not pressure:
        return int(memory.available)
    if pressure == _NORMAL_PRESSURE:
        return int(memory.total) - process_bytes()
    percent = 0 if pressure >= _CRITICAL_PRESSURE else _darwin_figure("memorystatus_level")
    return int(memory.total) * percent // 100


def ceiling_bytes() -> int:
    """Return the most that this process can have: the RAM, or less under a cgroup or `ulimit`."""
    limits = [int(psutil.virtual_memory().total)]
    if sys.platform == "linux":
        limits += _cgroup_limits()
        used = _process().memory_info()
        for kind, mapped in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
            limit, _ = resource.getrlimit(kind)
            if limit != resource.RLIM_INFINITY:
                limits.append(limit - mapped + used.rss)
    return min(limits)


def trim() -> None:
    """Have `malloc` give back the freed memory that it holds, which would pass for growth."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)
    elif hasattr(_libc(), "malloc_zone_pressure_relief"):
        _libc().malloc_zone_pressure_relief(None, ctypes.c_size_t(0))


@contextmanager
def awake() -> Iterator[None]:
    """Keep a Mac from sleeping. The helper also ends by itself if this process is killed."""
    caffeinate = shutil.which("caffeinate")
    if not caffeinate:
        yield
        return
    with subprocess.Popen([caffeinate, "-i", "-w", str(os.getpid())]) as helper:
        try:
            yield
        finally:
            helper.terminate()


def _darwin_usage(word: int) -> int | None:
    """Read one word of this process's `rusage_info_v4`, or None on another system."""
    usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
    if sys.platform == "darwin":
        _libc().proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V4, usage)
    return int(usage[word]) or None


def _darwin_figure(name: str) -> int:
    """Read one of the kernel's integers, or 0 on another system."""
    value = ctypes.c_int()
    length = ctypes.c_size_t(ctypes.sizeof(value))
    if sys.platform == "darwin":
        key = f"kern.{name}".encode()
        _libc().sysctlbyname(key, ctypes.pointer(value), ctypes.pointer(length), None, 0)
    return value.value


def _cgroup_limits() -> list[int]:
    """Read the memory limits of this process's cgroup and its ancestors, in version 2 or 1."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    limits = []
    for line in lines:
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                limits.append(int((_CGROUPS / controller / folder / name).read_text()))
    return limits


def _process() -> Any:
    return _process_with_id(os.getpid())


_process_with_id = cache(psutil.Process)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
