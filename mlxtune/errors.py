"""Errors that are meant for users: a message and an exit code, never a traceback."""

import difflib
import shlex
from collections.abc import Iterable, Sequence

on_command_line = False
"""`cli.main` sets this while it runs."""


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


def switch(name: str) -> str:
    """How the user turns a setting on: with a flag on the command line, or in Python's config."""
    return "--" + name.replace("_", "-") if on_command_line else f"{name}=True"


def naming_the_model(name: str) -> str:
    """How the user says that a run is to be used on this model, whatever it was trained on."""
    return f"--model {shlex.quote(name)}" if on_command_line else "allow_changed_base=True"


def near_miss(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The known name that `name` is probably a misspelling of."""
    return next(iter(difflib.get_close_matches(name, list(known), 1, cutoff)), None)


def first_line(error: BaseException) -> str:
    """What another library had to say, short enough to quote."""
    lines = str(error).strip().splitlines()
    line = lines[0].rstrip(".") if lines else type(error).__name__
    return line[:300] + "..." * (len(line) > 300)


def format_list(names: Sequence[str], shown: int = 5, total: int | None = None) -> str:
    """The first few of many names, and how many more there are. Lines of a file share its name."""
    total = total or len(names)
    more = f" and {total - shown:,} more" if total > shown else ""
    parts, file = [], None
    for name in names[:shown]:
        start, _, line = name.rpartition(":")
        parts.append(line if start and start == file else name)
        file = start
    return ", ".join(parts) + more
