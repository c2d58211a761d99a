"""However a run is interrupted, what it saves is a state that training reached."""

import inspect
import itertools
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.engine.trees import Parameters
from mlxtune.errors import TerminatedError
from mlxtune.session.reference import Reference
from mlxtune.session.updates import Updater
from tests.oracle import error
from tests.runs import metrics, of_kind, weights
from tests.training.test_resume import TOLERANCE, PowerCutError, assert_same_run, fail_at

PAIRS = [{"prompt": "q" * n, "chosen": "yes" * n, "rejected": "no" * n} for n in (2, 3, 4)]


@pytest.fixture
def config(config, one_block):
    settings = {"model": one_block, "data": None, "val_batches": 0, "batch_size": 1, "iters": 3}
    return config | settings | {"lora_parameters": {"keys": ["q_proj"], "dropout": 0.3}}


@pytest.fixture
def dpo(train):
    def run(callbacks=(), **changes):
        return train(callbacks, train_data=PAIRS, objective="dpo", neftune_alpha=5, **changes)

    return run


def assert_same_adapter(folder, calm):
    assert error(weights(folder), weights(calm)) <= TOLERANCE


class AtLine:
    """A callback that interrupts the run at one line of some functions.

    It counts a line once for each caller, from the end of the first iteration on.
    """

    def __init__(self, functions, number, interrupt):
        self.codes = {inspect.unwrap(function).__code__ for function in functions}
        self.number, self.interrupt, self.seen = number, interrupt, set()

    def __call__(self, event):
        if (event.event, event.iter) == ("step", 1):
            sys.settrace(lambda frame, *_: self.trace if frame.f_code in self.codes else None)

    def trace(self, frame, kind, _):
        place = frame.f_code, frame.f_lineno, frame.f_back.f_code
        if kind == "line" and place not in self.seen:
            self.seen.add(place)
            if len(self.seen) == self.number:
                self.interrupt()
        return self.trace


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


def raise_error():
    raise PowerCutError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("functions", "interrupt"),
    [
        ((Reference.added_to, Parameters.put, Parameters.restored), send_sigterm),
        ((Parameters.restored, Updater.apply), raise_error),
    ],
    ids=["signal", "exception"],
)
def test_an_interruption_at_any_line_saves_a_trained_state(dpo, tmp_path, functions, interrupt):
    for done in (1, 2):
        dpo(adapter_path=str(tmp_path / f"calm-{done}"), iters=done)
    tracer = sys.gettrace()
    for number in itertools.count(1):
        folder = tmp_path / str(number)
        # An exception in an update saves nothing, so an earlier save has to be there.
        settings = {"iters": 2, "save_every": 1 if interrupt is raise_error else 100}
        try:
            dpo([AtLine(functions, number, interrupt)], adapter_path=str(folder), **settings)
            break
        except (TerminatedError, PowerCutError):
            calm = tmp_path / f"calm-{len(metrics(folder, 'step'))}"
        finally:
            sys.settrace(tracer)
        for name in ("adapters.safetensors", "checkpoint.safetensors"):
            found, expected = weights(folder, name), weights(calm, name)
            assert all(mx.allclose(found[k], v, TOLERANCE, TOLERANCE) for k, v in expected.items())
    assert number > 15


def test_dpo_with_noise_resumes_exactly_although_a_row_is_scored_already(
    dpo, tmp_path, monkeypatch
):
    dpo(adapter_path=str(tmp_path / "calm"))
    sums, calls = Reference.added_to, itertools.count(1)

    def interrupted(*arguments):
        found = sums(*arguments)
        if next(calls) == 2:
            raise PowerCutError
        return found

    monkeypatch.setattr(Reference, "added_to", interrupted)
    with pytest.raises(PowerCutError):
        dpo()
    dpo(resume=True)
    assert_same_adapter(tmp_path / "run", tmp_path / "calm")


def zero_a_block(file):
    whole = file.read_bytes()
    start = len(whole) // 3
    file.write_bytes(whole[:start] + bytes(len(whole) - start - 1) + whole[-1:])


def change_a_number(file):
    with closing(sqlite3.connect(file)) as table, table:
        table.execute("UPDATE sums SET sums = '[1.0, 2.0]'")


def overwrite_with_text(file):
    file.write_text("x" * 999)


def test_a_damaged_table_of_the_reference_is_rebuilt(dpo, tmp_path, caplog):
    dpo(adapter_path=str(tmp_path / "calm"), iters=6)
    dpo(adapter_path=str(tmp_path / "half"))
    for number, damage in enumerate([zero_a_block, change_a_number, overwrite_with_text]):
        folder = shutil.copytree(tmp_path / "half", tmp_path / str(number))
        damage(folder / "reference.sqlite")
        caplog.clear()
        dpo(adapter_path=str(folder), iters=6, resume=True)
        assert caplog.text.count("reference.sqlite is damaged") == 1
        assert_same_adapter(folder, tmp_path / "calm")


def test_damaged_weights_of_the_reference_are_refused(dpo, tmp_path):
    def damage(event):
        if event.event == "step":
            zero_a_block(tmp_path / "run" / "reference.safetensors")

    for settings in ({"callbacks": [damage]}, {"resume": True}):
        with pytest.raises(mlxtune.InputError, match=r"reference.safetensors.*damaged.*checksum"):
            dpo(**settings)
        assert len(metrics(tmp_path / "run", "step")) == 1


def test_a_callbacks_exception_loses_no_step_of_a_streamed_update(train, data_folder, tmp_path):
    settings = {"data": data_folder, "offload": "all", "grad_accumulation_steps": 4, "iters": 8}
    settings |= {"val_batches": 1}
    train(adapter_path=str(tmp_path / "calm"), **settings)
    seen = []
    with pytest.raises(PowerCutError):
        train([fail_at(2), seen.append], **settings)
    train([seen.append], resume=True, **settings)
    assert [step.iter for step in of_kind(seen, "step")] == list(range(1, 9))
    assert_same_run(tmp_path / "run", tmp_path / "calm")


def at_second_step(action):
    def callback(event):
        if (event.event, event.iter) == ("step", 2):
            action()

    return [callback]


def test_a_run_whose_folder_is_deleted_is_saved_in_a_new_one(train, data_folder, tmp_path, caplog):
    folder, settings = tmp_path / "run", {"data": data_folder, "iters": 5}
    train(adapter_path=str(tmp_path / "calm"), **settings)
    with pytest.raises(mlxtune.MlxtuneError, match="run was deleted or moved") as raised:
        train(at_second_step(lambda: shutil.rmtree(folder)), save_every=2, **settings)
    assert "room" not in f"{raised.value}{caplog.text}"
    assert "saved at iteration 2" in caplog.text
    assert (folder / "adapter_config.json").exists()
    assert [step.iter for step in of_kind(train(resume=True, **settings), "step")] == [3, 4, 5]
    assert_same_adapter(folder, tmp_path / "calm")


def test_a_folder_that_has_taken_its_place_is_left_alone(train, data_folder, tmp_path, caplog):
    def replace_folder():
        shutil.rmtree(folder)
        folder.mkdir()

    folder = tmp_path / "run"
    with pytest.raises(mlxtune.MlxtuneError, match="deleted or moved"):
        train(at_second_step(replace_folder), data=data_folder, save_every=1)
    assert not list(Path(folder).iterdir())
    assert "could not be saved" in caplog.text
    assert "is saved" not in caplog.text


def test_dpo_without_its_folder_is_not_said_to_resume(dpo, tmp_path, caplog):
    with pytest.raises(mlxtune.MlxtuneError, match="deleted or moved"):
        dpo(at_second_step(lambda: shutil.rmtree(tmp_path / "run")))
    assert "reference is gone" in caplog.text
    assert "continues it" not in caplog.text
    assert weights(tmp_path / "run")
