"""Real leaks in real runs are named; healthy runs are left alone."""

import re
from collections import deque
from itertools import groupby
from pathlib import Path

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm import load
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset, TextDataset
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxtune
from mlxtune.device import system
from mlxtune.output.report.history import History
from mlxtune.output.report.verdict import judge
from mlxtune.session import loss_runner, updates
from tests import faults, tiny
from tests.runs import metrics, of_kind


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, fault in faults.FAULTS.items() if fault.cause != "host"])
def test_a_leak_is_named(name, train, config, one_block):
    fault = faults.FAULTS[name]
    settings = {"iters": fault.start + fault.within, "steps_per_eval": faults.STEPS_PER_EVAL}
    [alarm] = of_kind(
        train(model=one_block, batch_size=1, **settings, **fault.arguments()), "alarm"
    )
    assert (alarm.cause, alarm.phase) == (fault.cause, fault.phase)
    assert fault.rate is None or alarm.bytes_per_iter == pytest.approx(fault.rate, rel=0.2)
    assert fault.start <= alarm.since_iter < alarm.iter
    assert alarm.iters_left > 0
    assert re.search(fault.holder, alarm.holder)
    assert f"It is held by {alarm.holder}." in alarm.message
    assert metrics(config["adapter_path"], "alarm")[0]["cause"] == fault.cause


@pytest.mark.parametrize(
    ("phase", "owner", "name"),
    [("step", loss_runner.LossRunner, "forward_backward"), ("optimizer", updates.Updater, "apply")],
)
def test_a_leak_inside_the_trainer_is_placed(train, monkeypatch, phase, owner, name):
    original = getattr(owner, name)
    kept = []

    def leaking(*arguments):
        kept.append(faults.megabyte())
        return original(*arguments)

    monkeypatch.setattr(owner, name, leaking)
    [alarm] = of_kind(train(iters=20), "alarm")
    assert alarm.phase == phase
    assert alarm.holder.startswith("kept in ")


def test_a_leak_on_the_host_has_its_rate_and_the_time_left(train, monkeypatch, one_block):
    grown = []

    def footprint():
        return 10**9 + sum(grown) + mx.get_active_memory() + mx.get_cache_memory()

    def leak(event):
        if event.event == "step":
            grown.append(300_000)

    monkeypatch.setattr(system, "process_bytes", footprint)
    [alarm] = of_kind(train([leak], model=one_block, iters=200, memory_budget="2GB"), "alarm")
    assert (alarm.cause, alarm.phase) == ("host", "callback")
    assert alarm.bytes_per_iter == pytest.approx(300_000)
    assert alarm.iters_left == pytest.approx((1e9 - alarm.iter * 300_000) / 300_000, rel=0.05)


def test_a_healthy_run_raises_no_alarm(train, one_block):
    rows = tiny.texts(99) + tiny.texts(1, 600, 600)
    settings = {"steps_per_eval": 9, "save_every": 13, "grad_accumulation_steps": 3}
    assert not of_kind(train(model=one_block, train_data=rows, iters=150, **settings), "alarm")


def last_twenty(kept, step):
    kept[:] = [*kept[-19:], mx.array(step.loss)]


def emptied_every_fifty(kept, step):
    kept.append(faults.megabyte())
    if step.iter % 50 == 0:
        kept.clear()


@pytest.mark.slow
@pytest.mark.parametrize(("history", "by"), [(last_twenty, 30), (emptied_every_fifty, 50)])
def test_the_alarm_for_a_history_is_withdrawn(config, one_block, capsys, history, by):
    kept, events = [], []

    def keep(event):
        if event.event == "step":
            history(kept, event)

    mlxtune.train(config | {"model": one_block, "iters": 140}, [keep, events.append])
    [alarm], [all_clear] = of_kind(events, "alarm"), of_kind(events, "all_clear")
    assert alarm.iter < all_clear.iter <= by
    assert f"Iter {all_clear.iter}: memory alarm withdrawn." in capsys.readouterr().out
    verdict = judge(History.read(Path(config["adapter_path"])))
    assert (verdict.is_healthy, verdict.headline) == (True, "Healthy.")


def test_a_leak_that_follows_a_withdrawn_alarm_is_named():
    watch, history, leaked, standing = mlxtune.MemoryWatch(), deque(maxlen=20), [], []
    for iteration in range(80):
        history.append(mx.array(1.0))
        if iteration >= 60:
            leaked.append(faults.megabyte())
        watch.step()
        standing.append([alarm.cause for alarm in watch.alarms])
    assert [causes for causes, _ in groupby(standing)] == [[], ["buffers"], [], ["arrays"]]
    assert watch.alarms[0].holder.startswith("leaked in test_")


def test_memory_watch_in_anyones_loop(caplog):
    watch, kept = mlxtune.MemoryWatch("8GB"), []
    for length in np.random.default_rng(0).integers(10, 10**6, 60).tolist():
        with watch.phase("work"):
            faults.evaluated(mx.ones(length) * 2)
        assert watch.step() is None
    while not watch.step() and len(kept) < 20:
        with watch.phase("logging"):
            kept.append(faults.megabyte())
    assert [(alarm.cause, alarm.phase) for alarm in watch.alarms] == [("arrays", "logging")]
    assert "1.00 MB an iteration in logging" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("leaks", [True, False])
def test_memory_watch_in_mlx_lms_trainer(one_block, tmp_path, leaks, whole_heap):
    model, tokenizer = load(one_block)
    model.freeze()
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1, "dropout": 0})
    kept, watch = [], mlxtune.MemoryWatch()

    def batches(**arguments):
        for batch in trainer.iterate_batches(**arguments):
            if leaks:
                kept.append(faults.megabyte())
            yield batch

    data = CacheDataset(TextDataset(tiny.texts(40, 10, 30), tokenizer))
    settings = trainer.TrainingArgs(iters=60, steps_per_report=2, adapter_file=tmp_path / "a")
    options = {"iterate_batches": batches, "training_callback": watch}
    trainer.train(model, optim.Adam(1e-3), data, args=settings, **options)
    found = [(alarm.cause, round(alarm.bytes_per_iter, -5)) for alarm in watch.alarms]
    assert found == ([("arrays", 1e6)] if leaks else [])
