"""Errors that are meant for users: a message and an exit code, never a traceback."""

import difflib
import shlex
from collections.abc import Iterable, Sequence

on_command_line = False
"""Whether messages name flags rather than settings. `cli.main` sets this while it runs."""

_LONGEST_QUOTE = 300


class MlxtuneError(Exception):
    """A run could not finish."""

    exit_code = 1


class InputError(MlxtuneError, ValueError):
    """A setting, a data file, a model or an adapter is wrong. The message says how to fix it."""

    exit_code = 2


class OutOfMemoryError(MlxtuneError):
    """A run cannot fit, or it stopped with a checkpoint to resume from."""

    exit_code = 75


class DoesNotFitError(OutOfMemoryError):
    """The plan refused a run before its first step."""


class WatchdogError(OutOfMemoryError):
    """macOS kept ending the GPU's work, and the run stopped with a checkpoint to resume from."""


class TerminatedError(MlxtuneError):
    """SIGTERM or SIGHUP ended a run, which was saved."""

    exit_code = 143


class SilentRankError(MlxtuneError):
    """Another rank does not answer. One of MLX's streams is left waiting for it."""


def as_option(name: str) -> str:
    """Return what turns a setting on: a flag on the command line, or a keyword in Python."""
    return "--" + name.replace("_", "-") if on_command_line else f"{name}=True"


def how_to_name_model(name: str) -> str:
    """Return what makes a run use this model, whichever one it was trained on."""
    return f"--model {shlex.quote(name)}" if on_command_line else "allow_changed_base=True"


def near_miss(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """Return the known name that `name` is probably a misspelling of, if there is one."""
    matches = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def first_line(error: BaseException) -> str:
    """Return the start of another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    line = lines[0].rstrip(".") if lines else type(error).__name__
    if len(line) > _LONGEST_QUOTE:
        return line[:_LONGEST_QUOTE] + "..."
    return line


def format_list(names: Sequence[str], shown: int = 5, total: int | None = None) -> str:
    """List the first few names, and say how many more there are.

    Lines of one file share its name, as in `train.jsonl:3, 8`.
    """
    total = total or len(names)
    more = f" and {total - shown:,} more" if total > shown else ""
    parts = []
    previous_file = None
    for name in names[:shown]:
        file, _, line = name.rpartition(":")
        parts.append(line if file and file == previous_file else name)
        previous_file = file
    return ", ".join(parts) + more
