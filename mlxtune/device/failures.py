"""The errors with which MLX or the GPU fails through no fault of the program, each explained."""

import re
from dataclasses import dataclass
from typing import Literal

from mlxtune.text import size

Kind = Literal["memory", "watchdog", "gpu"]

# The GPU's driver reads this once, as the process starts.
RELAX_WATCHDOG = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"


@dataclass(frozen=True)
class Failure:
    """What happened, and what helps once trying again has not."""

    kind: Kind
    what: str
    remedy: str


_LESS = "Close other programs, or lower max_seq_length."
_RELAX = (
    f"Set {RELAX_WATCHDOG}=1 in the environment (the screen may stutter), or let the display sleep."
)
_KNOWN: dict[str, tuple[Kind, str, str]] = {
    r"allocate (\d+) bytes which is greater than the maximum allowed buffer size of (\d+)": (
        "memory",
        "one array of {} is larger than Metal's largest buffer, {}",
        "Free memory does not help with that: lower max_seq_length.",
    ),
    r"Unable to allocate (\d+) bytes": ("memory", "the system refused {} more", _LESS),
    r"Resource limit \(\d+\) exceeded": (
        "memory",
        "Metal has too many live buffers, however few bytes they hold",
        "Look for arrays kept at every step, or a compiled function that sees ever new shapes.",
    ),
    r"Insufficient Memory|OutOfMemory|out of memory": (
        "memory",
        "the GPU ran out of memory",
        _LESS,
    ),
    r"Impacting ?Interactivity": (
        "watchdog",
        "macOS ended GPU work that held up the display, which is no lack of memory",
        _RELAX,
    ),
    r"Command buffer execution failed.*Timeout": (
        "watchdog",
        "the GPU's watchdog ended work that took too long, which is no lack of memory",
        _RELAX,
    ),
    r"Command buffer execution failed:? *(.{0,200}?)\.?$": (
        "gpu",
        "the GPU failed with '{}'",
        "Close other programs that use the GPU. If it happens again, restart the Mac.",
    ),
}


def recognize(error: BaseException) -> Failure | None:
    """Explain a failure of the device. An error that would only come again, as a bug, gets None."""
    if isinstance(error, MemoryError):
        return Failure("memory", "the system refused more memory", _LESS)
    if not isinstance(error, RuntimeError):
        return None
    for pattern, (kind, what, remedy) in _KNOWN.items():
        if match := re.search(pattern, str(error)):
            details = [size(int(part)) if part.isdigit() else part for part in match.groups()]
            return Failure(kind, what.format(*details), remedy)
    return None
