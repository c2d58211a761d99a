"""The profiles that are measured of real-size blocks, as dry runs under the twin."""

import mlx.core as mx
import pytest

import twin
from mlxtune.commands.doctor import device_checks
from mlxtune.config import load_config
from mlxtune.device import meter, system
from mlxtune.plan import profiler
from mlxtune.plan.block_timer import BlockTimer
from mlxtune.session.preview import preview
from twin import models

pytestmark = pytest.mark.worst_case


@pytest.fixture
def profile_of(tmp_path, monkeypatch):
    """Plan a run of two blocks on a machine that has measured nothing, and return its profile."""
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "cache"))

    def plan(name, **settings):
        folder = models.save(tmp_path / "model", models.CONFIGS[name] | {"num_hidden_layers": 2})
        settings |= {"model": folder, "batch_size": 1, "max_seq_length": 64}
        return preview(load_config(settings)).planner.profile

    return plan


@pytest.mark.parametrize(
    ("name", "fill_tokens", "tile"),
    [
        ("Llama 3 8B", 0, 512),
        ("Qwen3-0.6B", 0, 2048),
        ("Qwen3-30B-A3B", 0, 2048),
        ("Llama 3 8B", 1024, 1024),
        ("Llama 3 8B", 4096, 4096),
    ],
)
def test_the_tile_follows_the_block_and_the_gpu(mac, profile_of, name, fill_tokens, tile):
    mac(dry=True, mac="M4 Max", fill_tokens=fill_tokens)
    profile = profile_of(name)
    assert (profile.tile_tokens, profile.is_measured) == (tile, True)


def test_measuring_on_a_slow_gpu_ends_after_ten_seconds(mac, profile_of, monkeypatch):
    def timed(*arguments):
        began = meter.clock()
        found = measure(*arguments)
        seconds.append(meter.clock() - began)
        return found

    seconds, measure = [], profiler.measure
    monkeypatch.setattr(profiler, "measure", timed)
    mac(dry=True, mac="M3 Pro", fill_tokens=4096)
    profile_of("Llama 3 8B")
    assert 5 < sum(seconds) <= 10


@pytest.mark.parametrize("case", [("none", 1.7e9), ("all", 1.2e9)], ids=str)
def test_measuring_keeps_within_the_budget(mac, profile_of, monkeypatch, tmp_path, case):
    def noting(timer, tile_tokens, deadline):
        host_bytes = meter.read().host_bytes
        timing = time(timer, tile_tokens, deadline)
        highest.append(max(host_bytes + mx.get_peak_memory(), system.process_bytes()))
        return timing

    offload, budget = case
    highest, time = [], BlockTimer.time
    monkeypatch.setattr(BlockTimer, "time", noting)
    mac(dry=True, mac="M4 Max", fill_tokens=4096)
    profile = profile_of("Llama 3 8B", offload=offload, memory_budget=int(budget))
    assert max(highest) <= budget
    assert profile.is_measured
    assert profile.tile_tokens < 4096
    assert not list(tmp_path.glob("cache/profiles/*"))  # With more room, a run would find more.


def test_doctor_shows_the_measured_profile(mac):
    mac(dry=True, mac="M4 Max", fill_tokens=1024)
    found = device_checks.fastest_tile()
    assert found.ok
    assert found.detail.startswith("Profile (measured): a tile is 1,024 tokens")


@pytest.mark.parametrize(
    ("kind", "slowdown"), [("dense", 4), ("experts", 4), ("weight's gradient", 4), ("full", 1)]
)
def test_a_product_with_too_few_tokens_runs_below_the_full_rate(mac, kind, slowdown):
    """All but the full product have 1,024 tokens."""

    def seconds(fill_tokens):
        mac(dry=True, fill_tokens=fill_tokens)
        for _ in range(2):  # The first compiles the kernel.
            before = twin.counts()
            mx.eval(product())
        after = twin.counts()
        python_seconds = after["python_seconds"] - before["python_seconds"]
        return after["seconds"] - before["seconds"] - python_seconds

    mac(dry=True)
    x, square = mx.ones((1024, 8192), mx.bfloat16), mx.ones((8192, 8192), mx.bfloat16)
    experts, chosen = mx.ones((2, 8192, 8192), mx.bfloat16), mx.zeros(1024, mx.uint32)
    mx.eval(x, square, experts, chosen)
    product = {
        "dense": lambda: x @ square,
        "experts": lambda: mx.gather_mm(x[:, None], experts, rhs_indices=chosen),
        "weight's gradient": lambda: x.T @ x,
        "full": lambda: square @ square,
    }[kind]
    assert seconds(4096) / seconds(0) == pytest.approx(slowdown, rel=0.05)
