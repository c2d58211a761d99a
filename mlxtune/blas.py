"""Give MLX's Linux build a fast BLAS. Importing this module does it.

The wheel bundles the reference BLAS, which is about 20 times slower than OpenBLAS. A library
loaded globally takes its place, but only if that happens before `mlx.core` is imported.
"""

import ctypes
import sys


def _load() -> str | None:
    """Load OpenBLAS. Returns what the user should do if matrix products will stay slow."""
    if sys.platform != "linux" or hasattr(ctypes.CDLL(None), "cblas_sgemm"):
        return None
    if "mlx.core" in sys.modules:
        return "import mlxtune before mlx, so that it can load OpenBLAS"
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    except OSError:
        return "install OpenBLAS (Debian and Ubuntu: apt install libopenblas0-pthread)"
    return None


REMEDY = _load()
