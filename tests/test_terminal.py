"""What people see, in a pipe and on a terminal."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

COMMAND = [sys.executable, "-m", "mlxtune", "lora", "-c"]


def test_a_pipe_gets_plain_lines_as_they_happen(config_file):
    command = [*COMMAND, config_file(iters=10**6, steps_per_report=2, save_every=10**6)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        lines = (line for line in run.stdout if line.startswith("Iter"))
        first, second = next(lines), next(lines)
        run.kill()
    assert re.fullmatch(r"Iter 0: validation loss [\d.]+ \(.*\)\n", first)
    assert re.fullmatch(r"Iter 2: loss [\d.]+, rate \S+, [\d,.]+ tokens/s, peak .*B\)?\n", second)


def test_a_terminal_gets_a_progress_bar(config_file):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    run = subprocess.Popen([*COMMAND, config_file(iters=20)], stdout=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert run.wait() == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert re.search(r"━ +\d+/20 [\d:]+ left  loss [\d.]+  [\d,.]+ tokens/s  peak [\d.]+ .?B", text)


@pytest.mark.parametrize(
    ("command", "slow"),
    [([], "pydantic"), (["export"], "pydantic"), (["lora"], "pydantic.plugin._loader")],
)
def test_help_waits_for_no_slow_import(command, slow):
    python = [sys.executable, "-X", "importtime", "-m", "mlxtune"]
    done = subprocess.run([*python, *command, "--help"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "mlxtune.cli" in imported
    assert not imported & {"mlx.core", "numpy", slow}
