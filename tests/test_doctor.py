"""`mlxtune doctor` passes on a sound device, and each of its checks fails on a broken one."""

import dataclasses
import json
from pathlib import Path

import mlx.core as mx
import pytest

from mlxtune.commands.doctor import command, device_checks, run_checks
from mlxtune.commands.doctor.device_checks import Finding
from mlxtune.device import backend, system
from mlxtune.engine import block
from mlxtune.leaks import detector
from mlxtune.plan import measured_costs
from mlxtune.plan.block_timer import BlockTimer
from mlxtune.session import checkpoint, loss_runner
from tests import faults


@pytest.fixture
def checks(tmp_path, monkeypatch, fresh_probes):
    monkeypatch.setattr(run_checks, "HEALTHY_ITERS", 30)
    return command.checks(tmp_path)


def after(monkeypatch, owner, name, change):
    """Pass what a function returns through `change`."""
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: change(real(*a, **k)))


def one_wrong_gradient(monkeypatch):
    def spoil(grads):
        name = min(grads)
        return grads | {name: 1.2 * grads[name]}

    after(monkeypatch, block, "backward", spoil)


def low_plan(monkeypatch):
    def lower(cost):
        return dataclasses.replace(cost, bytes=cost.bytes * 3 // 4)

    after(monkeypatch, measured_costs, "add_up", lower)


def leaking_step(monkeypatch):
    kept = []

    def leak(gradient):
        kept.append(faults.megabyte())
        return gradient

    after(monkeypatch, loss_runner.LossRunner, "forward_backward", leak)


def deaf_watcher(monkeypatch):
    monkeypatch.setattr(detector.LeakDetector, "observe", lambda *_: [])


def forgotten_gradient(monkeypatch):
    restore = checkpoint.Checkpoint.restore

    def restore_and_forget(self, updater):
        restore(self, updater)
        updater.grads.clear()

    monkeypatch.setattr(checkpoint.Checkpoint, "restore", restore_and_forget)


def blind_footprint(monkeypatch):
    monkeypatch.setattr(system, "process_bytes", lambda: 10**9)


def stuck_footprint(monkeypatch):
    monkeypatch.setattr(device_checks, "LONGEST_LAG_SECONDS", 0.1)
    mx.reset_peak_memory()
    monkeypatch.setattr(system, "process_bytes", mx.get_peak_memory)


@pytest.mark.slow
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


@pytest.mark.parametrize(("fill_tokens", "ok"), [(256, True), (512, False)])
def test_a_fixed_tile_that_is_far_from_the_fastest_is_found(checks, monkeypatch, fill_tokens, ok):
    """On a clock that runs by the tile, since no test may depend on real time."""

    def seconds(timer, call, hidden):
        return 1e-4 * max(call.tile.inputs.size, fill_tokens)

    monkeypatch.setattr(backend, "on_cpu", lambda: True)
    monkeypatch.setattr(BlockTimer, "_run", seconds)
    found = checks["fastest tile"]()
    assert found.ok == ok
    assert "Profile (not measured): a tile is 256 tokens" in found.detail
    assert f"{fill_tokens}: 100.0" in found.detail


def test_the_report_names_failures_and_nothing_private(cli, monkeypatch, tmp_path):
    def broken():
        (Path.home() / "Tax Returns" / "secret.txt").read_text()

    sound = {"sound": lambda: Finding(True, "All is well.")}
    monkeypatch.setattr(command, "checks", lambda _: sound)
    code, shown, _ = cli("doctor", "--json", "-")
    assert code == 0
    assert json.loads(shown)["checks"][0]["ok"]

    monkeypatch.setattr(command, "checks", lambda _: {"broken": broken} | sound)
    code, shown, _ = cli("doctor", "--json", tmp_path / "doctor.json")
    stored = (tmp_path / "doctor.json").read_text()
    results = [(check["name"], check["ok"]) for check in json.loads(stored)["checks"]]
    assert (code, results) == (1, [("broken", False), ("sound", True)])
    pasted = shown.split("```")[1]
    assert "FAILED  broken. It raised FileNotFoundError" in pasted
    assert f"mlx: {mx.__version__}" in pasted
    assert not any(word in shown + stored for word in ("Tax", "Returns", "secret"))
