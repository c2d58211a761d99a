"""No state of standard output ends in a traceback, or costs a run."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

import mlxtune
from tests.runs import metrics


def test_training_with_standard_output_closed(config_file, config, one_block):
    command = ["sh", "-c", '"$@" >&-', "sh", sys.executable, "-m", "mlxtune", "lora", "-c"]
    done = subprocess.run([*command, config_file(model=one_block)], stderr=subprocess.PIPE)
    assert done.returncode == 0, done.stderr
    assert metrics(config["adapter_path"], "end")[0]["iter"] == 4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Only Linux has a device that is full.")
@pytest.mark.parametrize("buffer", [1, 2**20])
def test_output_to_a_full_disk(cli, config_file, monkeypatch, buffer):
    with Path("/dev/full").open("w", buffering=buffer) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        code, _, said = cli("data", "-c", config_file(), "--jsonl")
    assert code == 1
    assert "No space left on device" in said


def test_a_terminal_that_cannot_show_a_path(cli, config, tmp_path, monkeypatch):
    run = tmp_path / "\u65e5\u672c"
    terminal = io.TextIOWrapper(io.BytesIO(), "latin-1")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert mlxtune.train(config | {"adapter_path": run, "save_every": 2}).iters == 4
    assert cli("report", run)[0] == 0
    shown = terminal.buffer.getvalue()
    assert b"\\u65e5\\u672c/adapters.safetensors" in shown
    assert b"\\u65e5\\u672c/report.html" in shown
