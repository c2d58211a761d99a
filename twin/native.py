"""Build and load the twin's C++ library."""

import ctypes
import importlib.metadata
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

KNOWN_MLX = "0.32.5"
SOURCES = Path(__file__).parent
LIBRARY = SOURCES / f"libtwin-{KNOWN_MLX}.so"


class UnavailableError(Exception):
    """The twin cannot run on this machine."""


def _doubles(names):
    return [(name, ctypes.c_double) for name in names.split()]


class Settings(ctypes.Structure):
    _fields_ = _doubles(
        "dry in_flight buffer_kernels buffer_elements working_set_bytes lag_seconds"
        " flops_per_second bytes_per_second fresh_bytes_per_second"
        " kernel_seconds encode_seconds wait_seconds shader_seconds fill_tokens"
    )


class Counts(ctypes.Structure):
    _fields_ = _doubles("kernels waits flops matmul_bytes other_bytes fresh_bytes python_seconds")


def check():
    """Raise unless this is a machine and an MLX that the twin was written for."""
    if sys.platform != "linux":
        raise UnavailableError("The Metal twin is made from MLX's Linux build. A Mac needs none.")
    if (found := importlib.metadata.version("mlx")) != KNOWN_MLX:
        raise UnavailableError(
            f"The Metal twin knows MLX {KNOWN_MLX}, and this is {found}. Install"
            f" mlx[cpu]=={KNOWN_MLX}, or check the rules in docs/twin.md against the new source"
            " and change KNOWN_MLX in twin/native.py."
        )


def build():
    check()
    sources = sorted(SOURCES.glob("*.cpp"))
    newest = max(path.stat().st_mtime for path in [*sources, SOURCES / "twin.h"])
    mlx = _mlx_folder()
    is_new = LIBRARY.exists() and LIBRARY.stat().st_mtime > newest
    if is_new and bytes(mlx / "lib") in LIBRARY.read_bytes():  # The checkout may have moved.
        return
    if not shutil.which("g++"):
        raise UnavailableError("The Metal twin needs g++. Run scripts/setup dev.")
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", mlx / "include"]
    libraries = ["-L", mlx / "lib", f"-Wl,-rpath,{mlx / 'lib'}", "-lmlx", "-ldl"]
    subprocess.run(["g++", *options, *sources, *libraries, "-o", LIBRARY], check=True)


@cache
def library():
    if "mlx.core" in sys.modules:
        raise UnavailableError("Start the Metal twin before MLX is imported.")
    build()
    loaded = ctypes.CDLL(str(LIBRARY), ctypes.RTLD_GLOBAL)
    loaded.twin_clock.restype = loaded.twin_footprint.restype = ctypes.c_double
    return loaded


def settings():
    return Settings.in_dll(library(), "twin_settings")


def counts():
    """Totals since the start, and the modelled `seconds`."""
    seconds, totals = clock(), Counts.in_dll(library(), "twin_counts")
    return {name: getattr(totals, name) for name, _ in Counts._fields_} | {"seconds": seconds}


def clock(sleep=0.0):
    """The modelled time in seconds, after letting `sleep` of them pass."""
    return library().twin_clock(ctypes.c_double(sleep))


def footprint():
    """MLX's share of the process's footprint, which lags behind what MLX has freed."""
    clock()
    return int(library().twin_footprint())


def _mlx_folder():
    return Path(importlib.metadata.distribution("mlx").locate_file("mlx"))
