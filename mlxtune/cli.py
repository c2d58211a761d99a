"""The command line: arguments in, an exit code out. `commands/table.py` lists the commands."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from mlxtune import errors, notices
from mlxtune.commands.table import COMMANDS, parse
from mlxtune.errors import MlxtuneError, first_line
from mlxtune.text import printable

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit code."""
    _make_output_safe()
    arguments = parse(sys.argv[1:] if argv is None else argv)
    # With these, Python starts the same command again.
    arguments.python_arguments = sys.orig_argv[1:] if argv is None else ["-m", "mlxtune", *argv]
    command = COMMANDS[arguments.command]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would say that PyTorch is absent.
    from mlxtune.output.terminal import printing_notices  # Too slow to import for `--help`.

    try:
        errors.on_command_line = True
        with printing_notices():
            for short, flag in arguments.abbreviations.items():
                notices.warn("flag-abbreviated", f"{short} is read as {flag}.")
            code = command.run(arguments)
        if command.fails_if_output_is_lost:
            sys.stdout.flush()
        return code
    except MlxtuneError as error:
        _print_error(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As with `| head`.
        return 1
    except OSError as error:
        what = error.filename or "Reading or writing failed"
        why = error.strerror or first_line(error)
        _print_error(f"{what}: {why}. Check the disk, and where the output goes.")
        return 1
    finally:
        errors.on_command_line = False
        _discard_unwritable_output()


def _make_output_safe() -> None:
    """Prepare for a stream that is closed from the start, or cannot show some characters."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", encoding="utf-8"))
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _print_error(message: str) -> None:
    with suppress(OSError):
        print(f"error: {printable(message)}", file=sys.stderr)


def _discard_unwritable_output() -> None:
    """Send it to the null device, or Python's last flush would fail and replace the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
