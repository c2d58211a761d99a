"""A run that runs short of memory goes on more leanly, waits, or is saved."""

import os
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import mlxtune
from mlxtune.device import limits, system
from mlxtune.plan import guard
from tests import faults, tiny
from tests.runs import metrics, of_kind


def leaking(megabytes):
    kept = []

    def callback(event):
        if event.event == "step":
            kept.extend(faults.megabyte() for _ in range(megabytes))

    return callback


def test_a_leak_stops_the_run_before_the_budget(train, config):
    budget = system.process_bytes() + 200_000_000
    with pytest.raises(mlxtune.OutOfMemoryError, match=r"Live MLX memory grows by 5\.\d\d MB"):
        train([leaking(5)], iters=500, memory_budget=budget)
    steps = metrics(config["adapter_path"], "step")
    [alarm] = metrics(config["adapter_path"], "alarm")
    assert max(step["process_bytes"] for step in steps) < budget
    assert metrics(config["adapter_path"], "save")[-1]["iter"] == steps[-1]["iter"]
    assert alarm["iter"] + alarm["iters_left"] == pytest.approx(steps[-1]["iter"], rel=0.25)


def test_a_leak_too_fast_for_the_alarm_is_still_stopped_and_named(train):
    said = r"Live MLX memory .* in a callback.* It is held by kept in the closure of callback\(\)"
    with pytest.raises(mlxtune.OutOfMemoryError, match=said):
        train([leaking(60)], iters=500, memory_budget=system.process_bytes() + 300_000_000)


def keeping_once(megabytes):
    kept = []

    def callback(event):
        if event.event == "step" and event.iter == 5:
            kept.extend(faults.megabyte() for _ in range(megabytes))

    return callback


def test_one_allocation_that_fits_changes_nothing(train, host):
    events = train([keeping_once(60)], iters=40, memory_budget=host + 100_000_000)
    assert [len(of_kind(events, kind)) for kind in ("step", "plan", "alarm")] == [40, 1, 0]


def test_one_allocation_that_does_not_fit_is_named_but_is_no_leak(train, config, host):
    said = r"has risen by 90.0 MB in a callback. It is held by kept in .* Raise memory_budget"
    with pytest.raises(mlxtune.OutOfMemoryError, match=said):
        train([keeping_once(90)], iters=40, memory_budget=host + 100_000_000)
    assert not metrics(config["adapter_path"], "alarm")


def test_near_the_budget_freed_memory_is_seldom_audited(train, host, monkeypatch):
    """As with `malloc`, every step leaves 50 MB that only a trim gives back."""
    footprint, kept, trims = system.process_bytes, [0], []

    def note(event):
        kept[0] = 50_000_000 if event.event == "step" else 0

    def trim():
        trims.append(kept[0])
        kept[0] = 0

    monkeypatch.setattr(system, "process_bytes", lambda: footprint() + kept[0])
    monkeypatch.setattr(system, "trim", trim)
    events = train([note], iters=55, memory_budget=host + 60_000_000)
    assert [len(of_kind(events, kind)) for kind in ("step", "plan", "alarm")] == [55, 1, 0]
    assert np.count_nonzero(trims) <= 7


@pytest.mark.parametrize(
    ("pressure", "percent", "share"), [(1, 30, 1), (2, 30, 0.3), (4, 30, 0), (0, 0, 0.1)]
)
def test_a_mac_is_judged_by_its_pressure_level(monkeypatch, pressure, percent, share):
    figures = {"memorystatus_vm_pressure_level": pressure, "memorystatus_level": percent}
    memory = SimpleNamespace(total=10**12, available=10**11)
    monkeypatch.setattr(system, "_darwin_figure", figures.get)
    monkeypatch.setattr(system, "process_bytes", lambda: 10**9)
    monkeypatch.setattr(system.psutil, "virtual_memory", lambda: memory)
    assert system.available_bytes() == pytest.approx(share * memory.total, rel=0.01)


@pytest.mark.slow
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
        if len(polls) >= 3:
            free[0] = 10**10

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


@pytest.mark.slow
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

    def set_wired_limit(limit):
        calls.append(limit)
        return calls[-2]

    monkeypatch.setattr(mx, "set_wired_limit", set_wired_limit)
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

    def listen(event):
        if event.event == "start":
            said.extend(pipe.read_text().split())

    train([listen])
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
    assert system.ceiling_bytes() == 10**9
