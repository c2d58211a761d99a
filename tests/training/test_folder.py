"""What a run writes, and what it does with files that are there already."""

import resource
import signal
from pathlib import Path

import pytest

import mlxtune
from tests import tiny
from tests.oracle import error
from tests.runs import contents, metrics, of_kind, weights

STEP_FIELDS = {
    *("event", "iter", "loss", "learning_rate", "tokens", "seq_len", "seconds"),
    *("peak_bytes", "active_bytes", "cache_bytes", "process_bytes"),
}


def test_metrics_hold_every_event_as_it_happens(train, config):
    folder = config["adapter_path"]

    def is_written(event):
        assert metrics(folder)[-1]["event"] == event.event

    events = train([is_written], iters=5, steps_per_eval=2)
    assert [line["loss"] for line in metrics(folder, "step")] == [
        step.loss for step in of_kind(events, "step")
    ]
    assert all(line.keys() >= STEP_FIELDS for line in metrics(folder, "step"))
    assert [line["iter"] for line in metrics(folder, "validation")] == [0, 2, 4, 5]
    assert metrics(folder)[0]["format_version"] == 1


def test_the_peak_is_each_iterations_own(train):
    records = tiny.texts(3, 20, 20) + tiny.texts(1, 300, 300)
    steps = of_kind(train(train_data=records, batch_size=1, iters=8), "step")
    short, long = ([s.peak_bytes for s in steps if s.seq_len == n] for n in (20, 300))
    assert 2 * max(short) < min(long)


def test_numbered_saves(train, config):
    train(iters=5, save_every=2)
    names = sorted(path.name for path in Path(config["adapter_path"]).glob("*adapters.safetensors"))
    assert names == [f"{n}adapters.safetensors" for n in ("0000002_", "0000004_", "")]


def test_a_second_run_starts_from_the_first_and_sets_it_aside(train, config, caplog):
    folder = Path(config["adapter_path"])
    first = of_kind(train(save_every=2), "validation")[-1]
    trained = weights(folder)
    events = train(resume_adapter_file=str(folder / "adapters.safetensors"), iters=1)
    assert of_kind(events, "validation")[0].loss == first.loss
    assert error(weights(folder / "earlier-1"), trained) == 0
    assert len(metrics(folder / "earlier-1", "step")) == 4
    assert len(metrics(folder, "step")) == 1
    assert not list(folder.glob("0*"))
    assert "earlier-1" in caplog.text


def test_a_mistake_leaves_the_earlier_run_in_place(train, config):
    train()
    before = contents(config["adapter_path"])
    with pytest.raises(mlxtune.InputError):
        train(lora_parameters={"keys": ["nothing"]})
    assert contents(config["adapter_path"]) == before


def test_testing_alone_scores_the_adapter_and_moves_nothing(train, config):
    [after_training] = of_kind(train(train=True, test=True), "test")
    before = contents(config["adapter_path"])
    [alone] = train(test=True)
    [base] = train(test=True, adapter_path="")
    assert alone.loss == pytest.approx(after_training.loss, rel=1e-5)
    assert base.loss > alone.loss
    assert contents(config["adapter_path"]) == before


def test_a_save_that_fails_midway_leaves_the_previous_one_whole(train, config):
    folder, limits = Path(config["adapter_path"]), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(event):
        if event.event == "save":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(mlxtune.MlxtuneError, match="could not be written"):
            train([fill_the_disk], save_every=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert error(weights(folder), weights(folder, "0000002_adapters.safetensors")) == 0
    assert not list(folder.glob(".partial*"))
