"""Wherever the GPU fails, the run ends as an undisturbed one would, or is saved and explained."""

import itertools
import os
import shutil
from pathlib import Path

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.device.failures import RELAX_WATCHDOG
from mlxtune.engine import Support, check
from mlxtune.session.checkpoint import Checkpoint
from mlxtune.session.loss_runner import LossRunner
from tests import tiny
from tests.failing_gpu import ERRORS, NO_MEMORY, REFUSED, VICTIM, WATCHDOG, FailingGpu
from tests.oracle import error
from tests.runs import metrics, of_kind, weights


def only_call(number):
    return lambda call: call == number


def every_call(_):
    return True


def each_call_in_turn(train, tmp_path, settings, first, last, message, late):
    """Fails each call from the step of iteration `first` to that of `last`, in a run of its own.

    Yields each run's folder and events, beside those of the undisturbed run.
    """
    calm = tmp_path / "calm", train(adapter_path=str(tmp_path / "calm"), **settings)
    for call in itertools.count(1):
        with pytest.MonkeyPatch.context() as patches:
            gpu = FailingGpu(patches, only_call(call), message, late)
            gpu.is_armed = first is None

            def disarm(event, gpu=gpu):
                if event.event in ("step", "plan") and event.iter >= last:
                    gpu.is_armed = False

            folder = tmp_path / str(call)
            events = train([gpu.after(first), disarm], adapter_path=str(folder), **settings)
        if not gpu.failures:
            assert call > 20
            return
        yield (folder, events), calm


def plans(events):
    return {
        (plan.recompute, plan.part_tokens, plan.tile_tokens) for plan in of_kind(events, "plan")
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("message", "late"), [(WATCHDOG, False), (VICTIM, True), (NO_MEMORY, True)]
)
def test_a_failure_anywhere_in_an_iteration(train, tmp_path, one_block, message, late):
    """The iteration accumulates, updates, validates and saves."""
    settings = {"model": one_block, "iters": 3, "grad_accumulation_steps": 2, "val_batches": 1}
    settings |= {"steps_per_eval": 2, "save_every": 2}
    settings |= {"lora_parameters": {"dropout": 0.1, "keys": ["q_proj", "up_proj"]}}
    for (folder, events), calm in each_call_in_turn(train, tmp_path, settings, 1, 3, message, late):
        assert [step["iter"] for step in metrics(folder, "step")] == [1, 2, 3], folder
        assert [score["iter"] for score in metrics(folder, "validation")] == [0, 2, 3], folder
        if message == NO_MEMORY:  # Another plan rounds otherwise.
            assert error(weights(folder), weights(calm[0])) < 1e-3, folder
        else:
            assert plans(events) == plans(calm[1]), folder
            for name in ("adapters", "0000002_adapters", "best/adapters"):
                found, expected = (
                    mx.load(f"{run}/{name}.safetensors") for run in (folder, calm[0])
                )
                assert error(found, expected) == 0, folder


@pytest.mark.slow
def test_a_failure_anywhere_in_loading_and_planning(train, tmp_path, one_block, fresh_probes):
    settings = {"model": one_block, "iters": 1, "val_batches": 0}
    settings |= {"lora_parameters": {"keys": ["q_proj"]}}
    for (folder, events), calm in each_call_in_turn(
        train, tmp_path, settings, None, 0, WATCHDOG, True
    ):
        assert plans(events) == plans(calm[1]), folder
        assert error(weights(folder), weights(calm[0])) == 0, folder


@pytest.mark.slow
def test_a_test_never_scores_weights_that_have_failed_to_load(train, one_block, fresh_probes):
    settings = {"model": one_block, "lora_parameters": {"keys": ["q_proj"]}, "test_batches": 1}
    train(iters=1, **settings)
    losses = set()
    for call in range(1, 70):
        with pytest.MonkeyPatch.context() as patches:
            gpu = FailingGpu(patches, only_call(call), VICTIM, late=True)
            gpu.is_armed = True
            losses.add(train(test=True, **settings)[-1].loss)
    assert (len(losses), gpu.failures) == (1, 0)


@pytest.mark.slow
def test_a_reference_is_stored_only_once_it_is_confirmed(train, tmp_path, one_block):
    pairs = [{"prompt": "q", "chosen": "yes" * n, "rejected": "no" * n} for n in (2, 3)]
    settings = {"model": one_block, "objective": "dpo", "train_data": pairs, "val_batches": 0}
    settings |= {"iters": 2, "batch_size": 1, "data": None}
    for (folder, _), calm in each_call_in_turn(train, tmp_path, settings, 1, 2, VICTIM, True):
        assert error(weights(folder), weights(calm[0])) == 0, folder


def test_a_failure_in_loading_does_not_resume_the_run_that_is_overwritten(train, monkeypatch):
    train(iters=2)
    FailingGpu(monkeypatch, only_call(1), WATCHDOG).is_armed = True
    assert [step.iter for step in of_kind(train(overwrite=True), "step")] == [1, 2, 3, 4]


def test_a_trainer_that_cannot_load_again_still_has_its_config_and_iter(config, tmp_path):
    def fail_and_lose_the_model(event):
        if (event.event, event.iter) == ("step", 2):
            shutil.rmtree(model)
            raise RuntimeError(WATCHDOG)

    model = str(shutil.copytree(config["model"], tmp_path / "model"))
    settings = config | {"model": model}
    trainer = mlxtune.Trainer(settings, callbacks=[fail_and_lose_the_model], quiet=True)
    with pytest.raises((mlxtune.MlxtuneError, OSError)):
        trainer.fit()
    assert (trainer.config.iters, trainer.iter) == (4, 2)
    with pytest.raises(mlxtune.MlxtuneError, match="state was lost"):
        trainer.logprobs([[5, 6]])


def test_a_failure_is_not_held_against_the_model(monkeypatch):
    model = tiny.adapted(tiny.model())
    assert check.check(model)[0] is Support.TILES
    for call in (1, 6, 20):
        with monkeypatch.context() as patches:
            FailingGpu(patches, only_call(call), WATCHDOG, late=True).is_armed = True
            with pytest.raises(RuntimeError, match="Impacting"):
                check.check(model)


@pytest.mark.slow
@pytest.mark.parametrize("message", ERRORS)
def test_an_error_that_stays_is_explained_and_the_run_saved(train, config, monkeypatch, message):
    with monkeypatch.context() as patches:
        gpu = FailingGpu(patches, every_call, message, names=["eval"])
        with pytest.raises(mlxtune.OutOfMemoryError, match=ERRORS[message]):
            train([gpu.after(2)])
    stored = Checkpoint.open(Path(config["adapter_path"], "checkpoint.safetensors")).state["plan"]
    assert stored["recompute"] == ("Command buffer" not in message or message == NO_MEMORY)
    assert [step.iter for step in of_kind(train(resume=True), "step")] == [3, 4]


def test_other_errors_are_not_tried_again(train, monkeypatch):
    gpu = FailingGpu(monkeypatch, every_call, "[matmul] Wrong shapes.", names=["eval"])
    with pytest.raises(RuntimeError, match="matmul"):
        train([gpu.after(2)])
    assert gpu.failures == 1


@pytest.fixture
def restarting(cli, monkeypatch):
    """Runs the command line, with steps that `fail`. Returns its end, and its restarts."""

    def run(fail, *arguments):
        def execve(_, command, environment):
            monkeypatch.setattr(os, "environ", environment)
            restarts.append(command)
            raise SystemExit(cli(*command[3:]))

        def failing(*arguments):
            fail(next(steps))
            return real(*arguments)

        restarts, real, steps = [], LossRunner.forward_backward, itertools.count(1)
        monkeypatch.delenv(RELAX_WATCHDOG, raising=False)
        monkeypatch.setattr(LossRunner, "forward_backward", failing)
        monkeypatch.setattr(os, "execve", execve)
        try:
            return cli("lora", *arguments), restarts
        except SystemExit as end:
            return end.code, restarts

    return run


@pytest.mark.parametrize("strikes", [lambda n: True, lambda n: n > 2, lambda n: n % 3 == 0])
def test_a_watchdog_that_keeps_striking_is_relaxed(
    restarting, train, config, config_file, tmp_path, caplog, strikes
):
    def fail(step):
        if strikes(step) and os.environ.get(RELAX_WATCHDOG) != "1":
            raise RuntimeError(WATCHDOG)

    calm = train(iters=9, adapter_path=str(tmp_path / "calm"))
    (code, _, _), restarts = restarting(fail, "-c", config_file(iters=9))
    assert (code, len(restarts)) == (0, 1)
    assert f"Restarting with {RELAX_WATCHDOG}=1" in caplog.text
    assert error(weights(config["adapter_path"]), weights(tmp_path / "calm")) == 0
    recomputes = {plan["recompute"] for plan in metrics(config["adapter_path"], "plan")}
    assert recomputes == {of_kind(calm, "plan")[0].recompute}


@pytest.mark.parametrize(
    ("message", "on_leak", "said"),
    [(REFUSED, "restart", "Restarting did not help"), (WATCHDOG, "stop", "held up")],
)
def test_restarting_has_an_end(restarting, config_file, message, on_leak, said):
    def fail(step):
        if step > 2:
            raise RuntimeError(message)

    (code, _, errors), restarts = restarting(fail, "-c", config_file(on_leak=on_leak))
    assert (code, len(restarts)) == (75, 1)
    assert said in errors
