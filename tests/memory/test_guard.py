"""A run that runs short of memory goes on more leanly, waits, or is saved."""

import os

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.memory import limits, system
from mlxtune.run import guard
from mlxtune.run.worker import Worker
from tests import faults, tiny
from tests.oracle import error
from tests.runs import metrics, of_kind, weights

ERRORS = {
    "[malloc] Unable to allocate 554319936 bytes.": "refused 554 MB more",
    "[malloc_or_wait] Unable to allocate 554319936 bytes.": "refused 554 MB more",
    "[metal::malloc] Attempting to allocate 20000000000 bytes which is greater than the maximum"
    " allowed buffer size of 9000000000 bytes.": "20.0 GB is larger than Metal's largest buffer",
    "[metal::malloc] Resource limit (499000) exceeded.": "too many live buffers",
    "[METAL] Command buffer execution failed: Insufficient Memory"
    " (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory).": "GPU ran out of memory",
    "[METAL] Command buffer execution failed: Impacting Interactivity"
    " (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity).": "AGX_RELAX",
    "[METAL] Command buffer execution failed: Caused GPU Timeout Error"
    " (00000002:kIOGPUCommandBufferCallbackErrorTimeout).": "watchdog",
}
REFUSED = next(iter(ERRORS))


@pytest.fixture
def failing(monkeypatch):
    """A callback after which `mx.eval` fails as Metal's would, since the CPU's never does."""

    def arm(after_iter, calls, message=REFUSED):
        real, count = mx.eval, []

        def evaluate(*arrays):
            count.append(1)
            if calls(len(count)):
                raise RuntimeError(message)
            real(*arrays)

        def callback(event):
            if event.event == "step" and event.iter == after_iter:
                monkeypatch.setattr(mx, "eval", evaluate)

        return callback

    return arm


@pytest.mark.parametrize("call", range(1, 12))
def test_a_failure_at_any_evaluation_does_not_change_the_result(train, tmp_path, failing, call):
    settings = {"iters": 6, "grad_accumulation_steps": 2, "steps_per_eval": 4, "save_every": 3}
    train(adapter_path=str(tmp_path / "calm"), **settings)
    events = train([failing(2, lambda n: n == call)], **settings)
    assert len(of_kind(events, "plan")) == 2
    assert [step["iter"] for step in metrics(tmp_path / "run", "step")] == [1, 2, 3, 4, 5, 6]
    assert error(weights(tmp_path / "run"), weights(tmp_path / "calm")) < 1e-3


@pytest.mark.parametrize("message", ERRORS)
def test_with_no_plan_left_the_run_is_saved_and_the_error_explained(
    train, failing, monkeypatch, message
):
    with pytest.raises(mlxtune.OutOfMemoryError, match=ERRORS[message]):
        train([failing(2, lambda _: True, message)])
    monkeypatch.undo()
    assert [step.iter for step in of_kind(train(resume=True), "step")] == [3, 4]


def test_restarting_gives_up_without_progress(cli, config_file, monkeypatch):
    def gradient(*arguments):
        if len(steps) == 2:
            raise RuntimeError(REFUSED)
        steps.append(1)
        return real(*arguments)

    def execve(program, arguments, environment):
        restarts.append(arguments)
        monkeypatch.setattr(os, "environ", environment)
        raise SystemExit(cli(*arguments[3:]))

    steps, restarts, real = [], [], Worker.gradient
    monkeypatch.setattr(Worker, "gradient", gradient)
    monkeypatch.setattr(os, "execve", execve)
    with pytest.raises(SystemExit) as end:
        cli("lora", "-c", config_file(on_leak="restart"))
    code, _, said = end.value.code
    assert (code, len(restarts)) == (75, 1)
    assert "no further" in said


def test_other_errors_are_not_taken_for_a_lack_of_memory(train, failing):
    with pytest.raises(RuntimeError, match="matmul"):
        train([failing(2, lambda _: True, "[matmul] Wrong shapes.")])


def leaking(megabytes):
    kept = []
    return lambda event: (
        event.event == "step" and kept.extend(faults.megabyte() for _ in range(megabytes))
    )


def test_a_leak_stops_the_run_before_the_budget(train, config):
    budget = system.process_bytes() + 200_000_000
    with pytest.raises(mlxtune.OutOfMemoryError, match=r"Live MLX memory grows by 5\.\d\d MB"):
        train([leaking(5)], iters=500, memory_budget=budget)
    steps, [alarm] = (
        metrics(config["adapter_path"], "step"),
        metrics(config["adapter_path"], "alarm"),
    )
    assert max(step["process_bytes"] for step in steps) < budget
    assert metrics(config["adapter_path"], "save")[-1]["iter"] == steps[-1]["iter"]
    assert alarm["iter"] + alarm["iters_left"] == pytest.approx(steps[-1]["iter"], rel=0.25)


def test_a_leak_too_fast_for_the_alarm_is_still_stopped_and_named(train):
    with pytest.raises(mlxtune.OutOfMemoryError, match=r"Live MLX memory .* in a callback"):
        train([leaking(60)], iters=500, memory_budget=system.process_bytes() + 300_000_000)


@pytest.mark.parametrize(("on_leak", "room"), [("stop", 300_000_000), ("warn", 80_000_000)])
def test_a_leaking_run_may_finish(train, on_leak, room):
    events = train(
        [leaking(5)], iters=25, on_leak=on_leak, memory_budget=system.process_bytes() + room
    )
    assert of_kind(events, "alarm")
    assert len(of_kind(events, "step")) == 25


def test_a_browser_does_not_end_the_run(train, monkeypatch):
    free, polls = [10**10], []

    def browser(event):
        if event.event == "step" and event.iter == 2:
            free[0] = 0

    def sleep(_):
        polls.append(1)
        free[0] = 10**10 * (len(polls) >= 3)

    monkeypatch.setattr(system, "available_bytes", lambda: free[0])
    monkeypatch.setattr(guard.time, "sleep", sleep)
    events = train([browser], iters=5)
    story = [e.cause if e.event == "alarm" else e.event for e in events if e.iter == 2]
    assert story == ["step", "system", "plan", "save"]
    assert len(polls) == 3
    assert [plan.recompute for plan in of_kind(events, "plan")] == [False, True, False]
    assert len(of_kind(events, "step")) == 5


def test_the_wait_has_an_end(train, monkeypatch):
    def browser(event):
        if event.event == "step":
            monkeypatch.setattr(system, "available_bytes", lambda: 0)

    monkeypatch.setattr(guard, "LONGEST_WAIT_SECONDS", 0)
    events = train([browser])
    assert (len(of_kind(events, "alarm")), len(of_kind(events, "step"))) == (1, 4)


def test_a_row_longer_than_announced_gets_a_new_plan(train):
    sampler = faults.Sampler(tiny.texts(4), lambda: None)

    def lengthen(event):
        if event.event == "step":
            sampler.rows = tiny.texts(4, 1500, 1500)

    budget = system.process_bytes() + 200_000_000
    events = train([lengthen], train_data=sampler, iters=2, memory_budget=budget)
    assert [plan.recompute for plan in of_kind(events, "plan")] == [False, True]
    assert of_kind(events, "step")[-1].seq_len == 1500


@pytest.mark.parametrize(
    ("setting", "wired"), [("auto", 0), ("off", 0), ("2MB", 2 * 10**6), ("9GB", 10**9)]
)
def test_the_wired_limit_is_set_and_put_back(train, monkeypatch, setting, wired):
    calls = [7]
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: calls.append(limit) or calls[-2])
    monkeypatch.setattr(limits, "recommended_bytes", lambda: 10**9)
    train(wired_limit=setting, memory_budget="4GB")
    assert calls == [7, wired, 7]


def test_the_buffer_cache_is_bounded(train):
    events = train(train_data=tiny.texts(20, 10, 300), iters=10, clear_cache_threshold="1MB")
    assert 0 < max(step.cache_bytes for step in of_kind(events, "step")) <= 2 * 10**6


def test_a_mac_is_kept_awake_while_the_run_lasts(train, tmp_path, monkeypatch):
    pipe, script = tmp_path / "pipe", tmp_path / "caffeinate"
    os.mkfifo(pipe)
    script.write_text(f'#!/bin/sh\necho $$ "$@" > {pipe}\nexec sleep 100\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    said = []
    train([lambda event: event.event == "start" and said.extend(pipe.read_text().split())])
    assert said[1:] == ["-i", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(said[0]), 0)


def test_a_cgroup_limits_the_default_budget(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/memory.max").write_text("max\n")
    (tmp_path / "a/memory.max").write_text("1000000000\n")
    (tmp_path / "own").write_text("0::/a/b\n")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_OWN_CGROUP", tmp_path / "own")
    assert system._cgroup_limits() == [10**9]
