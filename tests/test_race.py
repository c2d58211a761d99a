"""The race that ends `mlxtune doctor`: it compares like work, and outlives a trainer's failure."""

import dataclasses
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
import yaml
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlxtune.commands.bench import isolation
from mlxtune.commands.doctor import command, race, race_workload
from mlxtune.commands.doctor.device_checks import Finding
from mlxtune.commands.doctor.race import Entry
from mlxtune.commands.doctor.race_worker import MLX_LM, MLX_LM_CHECKPOINTED, MLXTUNE, Figures
from mlxtune.commands.doctor.race_workload import FIRST_ADAPTERS_FILE, MODEL_FOLDER, RaceWorkload
from mlxtune.config import LoraParameters
from tests.oracle import padded, plain_loss
from tests.programs import missing
from twin import native

SMALL = RaceWorkload({"num_hidden_layers": 4, "hidden_size": 128}, bits=None, rows=4, tokens=128)
FIGURES = Figures(
    step_bytes=10**8,
    process_bytes=10**9,
    seconds=0.5,
    first_loss=12.0,
    last_loss=11.0,
    trained_tokens=2048,
    trainable_parameters=1000,
)

# Python runs this as it starts, so each of the race's workers is under the twin too.
START_THE_TWIN = """
import threading, time
import twin
from twin import native

twin.start(dry=True, mac="M3 Pro", gibibytes=8)
clock, sleep = native.clock, time.sleep


def main_threads_clock(seconds=0.0):  # The twin's clock follows a single thread.
    if threading.current_thread() is threading.main_thread():
        return clock(seconds)
    sleep(seconds)
    return 0.0


native.clock = main_threads_clock
twin.modelled_time().start()
"""
PRINT_A_RACE = """
import dataclasses, json, pathlib, sys
from mlxtune.commands.doctor import race

print(json.dumps(dataclasses.asdict(race.run(pathlib.Path(sys.argv[1])))))
"""


@pytest.fixture
def doctor(cli, monkeypatch, tmp_path):
    """Run a doctor that has one check and the race. Returns the exit code, output and race."""
    *_, last = command.checks(tmp_path)
    checks = {
        "sound": lambda: Finding(True, "All is well."),
        last: partial(race.run, tmp_path / "race"),
    }
    monkeypatch.setattr(command, "checks", lambda _: checks)
    monkeypatch.setattr(race_workload, "for_this_device", lambda: SMALL)

    def run():
        code, shown, _ = cli("doctor", "--json", tmp_path / "doctor.json")
        return code, shown, json.loads((tmp_path / "doctor.json").read_text())["checks"][-1]

    return run


def before_workers(monkeypatch, change):
    """Call `change` with the name and the arguments of each trainer, before its worker starts."""
    run_worker = isolation.run_worker

    def changed(module, arguments, timeout):
        change(arguments[0], arguments)
        run_worker(module, arguments, timeout)

    monkeypatch.setattr(isolation, "run_worker", changed)


def first_loss_by_mlx_lm(folder):
    model, tokenizer = mlx_lm.load(str(folder / MODEL_FOLDER))
    linear_to_lora_layers(model, SMALL.blocks, LoraParameters().model_dump())
    model.load_weights(str(folder / FIRST_ADAPTERS_FILE), strict=False)
    return float(plain_loss(model, *padded(tokenizer, SMALL.records())))


def summary_of_the_workflow(shown, folder):
    """Run the workflow's own step on what doctor has printed."""
    jobs = yaml.safe_load(Path(".github/workflows/checks.yml").read_text())["jobs"]
    [script] = [step["run"] for step in jobs["doctor"]["steps"] if "SUMMARY" in step.get("run", "")]
    (folder / "doctor.txt").write_text(shown)
    environment = os.environ | {"GITHUB_STEP_SUMMARY": "summary.md"}
    subprocess.run(["bash", "-c", script], cwd=folder, env=environment, check=True)
    return (folder / "summary.md").read_text()


@pytest.mark.slow
def test_all_trainers_do_the_same_work_and_end_the_pasted_block(doctor, tmp_path):
    code, shown, found = doctor()
    assert code == 0, shown
    assert found["name"] == "race against mlx-lm"
    ours, plain, checkpointed = (Figures(**entry["figures"]) for entry in found["trainers"])
    first_loss = first_loss_by_mlx_lm(tmp_path / "race")
    for figures in (ours, plain, checkpointed):
        assert figures.first_loss == pytest.approx(first_loss, rel=1e-5)
        assert figures.last_loss == pytest.approx(plain.last_loss, rel=1e-5)
        assert figures.trained_tokens == 4 * SMALL.rows * SMALL.tokens
    assert plain.last_loss < first_loss - 0.01
    assert checkpointed.step_bytes < plain.step_bytes

    pasted = shown.split("```")[1]
    names = [line.split("  ")[0] for line in pasted.splitlines()[-4:]]
    assert names == ["Trainer", MLXTUNE, MLX_LM, MLX_LM_CHECKPOINTED]
    assert summary_of_the_workflow(shown, tmp_path) == f"```{pasted}```\n"


@pytest.mark.slow
def test_other_adapters_show_in_the_first_loss(doctor, monkeypatch, tmp_path):
    def drop_the_adapters(name, _):
        if name == MLX_LM_CHECKPOINTED:
            mx.save_safetensors(str(tmp_path / "race" / FIRST_ADAPTERS_FILE), {})

    before_workers(monkeypatch, drop_the_adapters)
    code, _, found = doctor()
    assert code == 1
    assert f"mlxtune and {MLX_LM_CHECKPOINTED} differ in their first loss" in found["detail"]


@pytest.mark.slow
def test_a_trainer_that_fails_or_does_not_fit_loses_nothing_else(doctor, monkeypatch, tmp_path):
    def spoil(name, arguments):
        if name == MLXTUNE:
            arguments[2] = str(tmp_path / "Tax Returns")  # The folder.
        elif name == MLX_LM:
            arguments[3] = "1000"  # The budget.

    before_workers(monkeypatch, spoil)
    code, shown, found = doctor()
    pasted = shown.split("```")[1]
    assert code == 1
    assert "passed  sound" in pasted
    assert "mlxtune failed: " in pasted
    assert "mlx-lm did not fit: it needed more than 1.00 KB." in pasted
    assert found["trainers"][2]["figures"]["step_bytes"] > 0
    assert "Tax" not in shown + json.dumps(found)


def test_a_trainer_that_hangs_is_ended(doctor, monkeypatch):
    monkeypatch.setattr(race, "_TIMEOUT_SECONDS", 0)
    code, _, found = doctor()
    assert code == 1
    assert found["detail"].count("failed: it did not finish in") == 3


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"trained_tokens": 2052}, "tokens: 2,048 and 2,052"),
        ({"trainable_parameters": 500}, "trainable parameters: 1,000 and 500"),
        ({"first_loss": 12.01}, "first loss: 12.0000 and 12.0100"),
        ({"first_loss": float("nan")}, "first loss: 12.0000 and nan"),
    ],
)
def test_unlike_work_is_not_compared(change, said):
    theirs = dataclasses.replace(FIGURES, **change)
    found = race.judge(SMALL, [Entry(MLXTUNE, FIGURES), Entry(MLX_LM, theirs)])
    assert (found.ok, found.detail) == (False, f"mlxtune and mlx-lm differ in their {said}.")


@pytest.mark.parametrize("out_of_memory", [True, False])
def test_losing_passes_and_so_does_a_mode_that_is_too_large(out_of_memory):
    better = dataclasses.replace(FIGURES, step_bytes=5 * 10**7, seconds=0.4)
    entries = [
        Entry(MLXTUNE, FIGURES),
        Entry(MLX_LM, failure="it ended", out_of_memory=out_of_memory),
        Entry(MLX_LM_CHECKPOINTED, better),
    ]
    found = race.judge(SMALL, entries)
    assert found.ok == out_of_memory
    assert "takes 0.5 times mlxtune's step memory and 0.80 times its time" in found.detail
    assert not race.judge(SMALL, entries[:2]).ok


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="A Mac needs no twin.")
def test_the_race_for_a_gpu_fits_a_mac_of_8_gb(tmp_path):
    try:
        native.check()
    except native.UnavailableError as reason:
        missing(str(reason))
    (tmp_path / "sitecustomize.py").write_text(START_THE_TWIN)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path.cwd())])}
    program = [sys.executable, "-c", PRINT_A_RACE, tmp_path / "race"]
    done = subprocess.run(program, env=environment, capture_output=True, text=True)
    (tmp_path / "race" / MODEL_FOLDER / "model.safetensors").unlink(missing_ok=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    work = RaceWorkload(**found["workload"])
    assert work.bits == 4
    assert [entry["failure"] for entry in found["trainers"]] == [None] * 3
    ours, plain, checkpointed = (Figures(**entry["figures"]) for entry in found["trainers"])
    assert work.rows * work.tokens >= 2 * ours.tile_tokens
    for figures in (ours, plain, checkpointed):
        assert figures.process_bytes < 4 * 2**30  # The other half is for macOS and other programs.
    assert plain.process_bytes > plain.step_bytes  # Its buffer cache is kept.
