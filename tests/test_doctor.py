"""`mlxtune doctor` passes on a sound device, and each of its checks fails on a broken one."""

import dataclasses
import json
import time
from pathlib import Path

import mlx.core as mx
import pytest

from mlxtune.commands.doctor import command, device_checks, run_checks
from mlxtune.commands.doctor.device_checks import Finding
from mlxtune.device import backend, system
from mlxtune.engine import Engine, block
from mlxtune.leaks import detector
from mlxtune.plan import measured_costs
from mlxtune.session import checkpoint, loss_runner
from tests import faults


@pytest.fixture
def checks(tmp_path, monkeypatch, fresh_probes):
    monkeypatch.setattr(run_checks, "_HEALTHY_ITERS", 30)
    return command.checks(tmp_path)


def after(monkeypatch, owner, name, change):
    """Pass what a function returns through `change`."""
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: change(real(*a, **k)))


def one_wrong_gradient(monkeypatch):
    after(monkeypatch, block, "backward", lambda g: g | {min(g): 1.2 * g[min(g)]})


def low_plan(monkeypatch):
    after(
        monkeypatch,
        measured_costs,
        "add_up",
        lambda c: dataclasses.replace(c, bytes=c.bytes * 3 // 4),
    )


def leaking_step(monkeypatch):
    kept = []
    after(
        monkeypatch,
        loss_runner.LossRunner,
        "forward_backward",
        lambda g: kept.append(faults.megabyte()) or g,
    )


def deaf_watcher(monkeypatch):
    monkeypatch.setattr(detector.LeakDetector, "observe", lambda *_: [])


def forgotten_gradient(monkeypatch):
    restore = checkpoint.Checkpoint.restore
    monkeypatch.setattr(
        checkpoint.Checkpoint, "restore", lambda c, u: restore(c, u) or u.grads.clear()
    )


def blind_footprint(monkeypatch):
    monkeypatch.setattr(system, "process_bytes", lambda: 10**9)


def stuck_footprint(monkeypatch):
    monkeypatch.setattr(device_checks, "_LONGEST_LAG_SECONDS", 0.1)
    mx.reset_peak_memory()
    monkeypatch.setattr(system, "process_bytes", mx.get_peak_memory)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("gradients in float32", one_wrong_gradient),
        ("gradients in bfloat16", one_wrong_gradient),
        ("gradients in 4 bits", one_wrong_gradient),
        ("plan", low_plan),
        ("quiet alarm", leaking_step),
        ("loud alarm", deaf_watcher),
        ("resume", forgotten_gradient),
        ("footprint's lag", blind_footprint),
        ("footprint's lag", stuck_footprint),
    ],
)
def test_a_check_passes_and_can_fail(checks, monkeypatch, name, damage):
    assert checks[name]().ok
    damage(monkeypatch)
    assert not checks[name]().ok


@pytest.mark.parametrize(("best", "ok"), [(32, True), (128, False)])
def test_the_fastest_tile_is_found(checks, monkeypatch, best, ok):
    """On a clock that runs by the tile, since no test may depend on real time."""
    now, step = [0.0], Engine.step

    def timed(engine, batch, loss, plan):
        now[0] += 1 if plan.tile_tokens == best else 2
        return step(engine, batch, loss, plan)

    monkeypatch.setattr(backend, "on_cpu", lambda: True)
    monkeypatch.setattr(backend, "default_tile_tokens", lambda _: 32)
    monkeypatch.setattr(Engine, "step", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    found = checks["fastest tile"]()
    assert (found.ok, f"The fastest is {best} tokens" in found.detail) == (ok, True)


def test_the_report_names_failures_and_nothing_private(cli, monkeypatch, tmp_path):
    def broken():
        (Path.home() / "Tax Returns" / "secret.txt").read_text()

    sound = {"sound": lambda: Finding(True, "All is well.")}
    monkeypatch.setattr(command, "checks", lambda _: sound)
    code, shown, _ = cli("doctor", "--json", "-")
    assert (code, json.loads(shown)["checks"][0]["ok"]) == (0, True)

    monkeypatch.setattr(command, "checks", lambda _: {"broken": broken} | sound)
    code, shown, _ = cli("doctor", "--json", tmp_path / "doctor.json")
    stored = (tmp_path / "doctor.json").read_text()
    results = [(check["name"], check["ok"]) for check in json.loads(stored)["checks"]]
    assert (code, results) == (1, [("broken", False), ("sound", True)])
    pasted = shown.split("```")[1]
    assert "FAILED  broken. It raised FileNotFoundError" in pasted
    assert f"mlx: {mx.__version__}" in pasted
    assert not any(word in shown + stored for word in ("Tax", "Returns", "secret"))
