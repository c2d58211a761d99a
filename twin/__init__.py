"""A twin of MLX's Metal back end, made from its Linux build. docs/twin.md describes it.

Call `twin.start()` before MLX is imported. The package does not ship this.
"""

from twin.mac import MACS, Mac, configure, modelled_time, start
from twin.native import UnavailableError, clock, counts

__all__ = [
    "MACS",
    "Mac",
    "UnavailableError",
    "clock",
    "configure",
    "counts",
    "modelled_time",
    "start",
]
