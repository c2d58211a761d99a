"""One leaking run, under each answer to a leak."""

import subprocess
import sys

import pytest

from tests.oracle import error
from tests.runs import metrics, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap.")


@pytest.fixture
def leaking_run(config_file):
    def run(on_leak, megabytes_a_step=8):
        file = config_file(iters=60, save_every=1000, on_leak=on_leak, overwrite=True)
        command = ["-m", "tests.leaking_run", "250", str(megabytes_a_step), "lora", "-c", file]
        return subprocess.run([sys.executable, *command], capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_left_alone_it_dies(leaking_run, config):
    assert leaking_run("warn").returncode != 0
    assert 15 < len(metrics(config["adapter_path"], "step")) < 60


@pytest.mark.slow
def test_by_default_it_stops_with_a_checkpoint(leaking_run, config, cli, config_file):
    stopped = leaking_run("stop")
    assert stopped.returncode == 75
    assert (
        "MEMORY ALARM. Live MLX memory grows by 8.00 MB an iteration in the for" in stopped.stdout
    )
    assert "--resume" in stopped.stderr
    assert cli("lora", "-c", config_file(iters=60), "--resume", "--memory-budget", "null")[0] == 0
    assert [s["iter"] for s in metrics(config["adapter_path"], "step")] == list(range(1, 61))


@pytest.mark.slow
def test_with_restarts_it_finishes_as_if_nothing_had_leaked(leaking_run, config, train, tmp_path):
    assert leaking_run("restart").returncode == 0
    assert len(metrics(config["adapter_path"], "start")) > 1
    assert [s["iter"] for s in metrics(config["adapter_path"], "step")] == list(range(1, 61))
    train(iters=60, adapter_path=str(tmp_path / "healthy"))
    assert error(weights(config["adapter_path"]), weights(tmp_path / "healthy")) == 0
