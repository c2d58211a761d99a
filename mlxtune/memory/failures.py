"""The errors with which MLX runs out of something, each explained in its own terms."""

import re
from dataclasses import dataclass

from mlxtune.text import size


@dataclass(frozen=True)
class Failure:
    """What happened, and what helps once leaner plans have not."""

    what: str
    remedy: str


_LESS = "Close other programs, or lower max_seq_length."
_WATCHDOG = (
    "Set AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1 in the environment (the screen may stutter), or let"
    " the display sleep."
)
_KNOWN = {
    r"allocate (\d+) bytes which is greater than the maximum allowed buffer size of (\d+)": (
        "one array of {} is larger than Metal's largest buffer, {}",
        "Free memory does not help with that: lower max_seq_length.",
    ),
    r"Unable to allocate (\d+) bytes": ("the system refused {} more", _LESS),
    r"Resource limit \(\d+\) exceeded": (
        "Metal has too many live buffers, however few bytes they hold",
        "Look for arrays kept at every step, or a compiled function that sees ever new shapes.",
    ),
    r"Impacting Interactivity": (
        "macOS ended GPU work that held up the display, which is no lack of memory",
        _WATCHDOG,
    ),
    r"Command buffer execution failed.*Timeout": (
        "the GPU's watchdog ended work that took too long, which is no lack of memory",
        _WATCHDOG,
    ),
    r"Insufficient Memory|OutOfMemory|out of memory": ("the GPU ran out of memory", _LESS),
}


def recognize(error: BaseException) -> Failure | None:
    """None for an error that a leaner plan cannot cure."""
    if isinstance(error, MemoryError):
        return Failure("the system refused more memory", _LESS)
    for pattern, (what, remedy) in _KNOWN.items():
        if isinstance(error, RuntimeError) and (match := re.search(pattern, str(error))):
            return Failure(what.format(*(size(int(count)) for count in match.groups())), remedy)
    return None
