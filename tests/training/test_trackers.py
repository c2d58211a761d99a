"""`report_to`, with the real clients, offline."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.event_file_writer import EventFileWriter

import mlxtune
from tests.runs import metrics, of_kind
from tests.training.test_resume import PowerCutError, fail_at

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline"}


def test_tensorboard_has_every_iteration_once_across_a_resume(train, config):
    checkpoint = Path(config["adapter_path"], "checkpoint.safetensors")
    kept = []

    def keep_the_checkpoint(event):
        if event.event == "save":
            kept.append(checkpoint.read_bytes())

    with pytest.raises(PowerCutError):
        train([keep_the_checkpoint, fail_at(4, "step")], report_to="tensorboard", save_every=2)
    checkpoint.write_bytes(kept[0])  # A real power cut leaves no time for a last save.
    resumed = train(report_to=["TensorBoard"], resume=True)
    assert [step.iter for step in of_kind(resumed, "step")] == [3, 4]
    found = EventAccumulator(f"{config['adapter_path']}/tensorboard").Reload()
    steps = metrics(config["adapter_path"], "step")
    for tag, field in (("train_loss", "loss"), ("memory/peak_bytes", "peak_bytes")):
        assert [point.step for point in found.Scalars(tag)] == [1, 2, 3, 4]
        assert [p.value for p in found.Scalars(tag)] == pytest.approx([s[field] for s in steps])
    assert [point.step for point in found.Scalars("val_loss")] == [0, 4]


@pytest.mark.slow
def test_wandb_and_swanlab_store_the_figures(config_file, config, tmp_path):
    """In a process of its own, as they start services, and keep settings in the home folder."""
    file = config_file(report_to="wandb, swanlab", project_name="tests")
    environment = os.environ | OFFLINE | {"HOME": str(tmp_path)}
    command = [sys.executable, "-m", "mlxtune", "lora", "-c", file]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0
    assert "goes on without" not in done.stderr
    folder = Path(config["adapter_path"])
    [wandb] = folder.glob("wandb/offline-*/*.wandb")
    [swanlab] = folder.glob("swanlog/*/*.swanlab")
    for step in metrics(folder, "step"):
        assert json.dumps(step["loss"]).encode() in wandb.read_bytes()
        assert struct.pack("<d", step["loss"]) in swanlab.read_bytes()
    assert all(b"memory/process_bytes" in file.read_bytes() for file in (wandb, swanlab))


@pytest.mark.parametrize(
    ("method", "error"),
    [("__init__", OSError), ("add_event", OSError), ("add_event", SystemExit), ("close", OSError)],
)
def test_a_trackers_failure_does_not_end_the_run(train, monkeypatch, caplog, method, error):
    def fail(*_, **__):
        raise error("No space left")

    monkeypatch.setattr(EventFileWriter, method, fail)
    assert of_kind(train(report_to="tensorboard", iters=2, val_batches=0), "end")
    assert caplog.text.count("The run goes on without tensorboard: No space left") == 1


def test_a_tracker_that_does_not_import_does_not_end_the_run(train, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, EventFileWriter.__module__, None)
    assert of_kind(train(report_to="tensorboard", iters=1, val_batches=0), "end")
    assert caplog.text.count("The run goes on without tensorboard") == 1


def test_a_missing_tracker_is_refused_unless_a_run_resumes(train, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(mlxtune.InputError, match=r"pip install 'mlxtune\[wandb\]'"):
        train(report_to="wandb,none", iters=1)
    assert of_kind(train(report_to="wandb,swanlb", iters=1, resume=True), "end")
    assert "pip install 'mlxtune[wandb]'" in caplog.text
    assert "swanlb is not a tracker" in caplog.text
