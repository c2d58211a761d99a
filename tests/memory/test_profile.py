"""The measured profile, with real tiny models. A scripted GPU says how long each tile took."""

import itertools
import json
import os

import mlx.core as mx
import numpy as np
import pytest

from mlxtune.device import backend
from mlxtune.engine import engine_for
from mlxtune.plan import profiler
from mlxtune.plan.block_timer import BlockTimer
from tests import tiny
from tests.runs import of_kind, weights

FIXED_TILE = 2048  # Of a GPU, for a model as narrow as these.


class ScriptedGpu:
    """A tile takes as long as one of `fill_tokens` at least, times the next of the `slowdowns`."""

    def __init__(self, folder):
        self.folder = folder
        self.fill_tokens = 256
        self.slowdowns = itertools.repeat(1)
        self.timed = []

    def seconds(self, tokens):
        self.timed.append(tokens)
        return 1e-4 * max(tokens, self.fill_tokens) * next(self.slowdowns)

    @property
    def files(self):
        return list(self.folder.glob("*"))


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    def run(timer, call, hidden):
        real_run(timer, call, hidden)
        return scripted.seconds(call.tile.inputs.size)

    scripted = ScriptedGpu(tmp_path / "cache" / "profiles")
    real_run = BlockTimer._run
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    monkeypatch.setattr(profiler, "_SMALLEST_BLOCK_BYTES", 0)
    monkeypatch.setattr(BlockTimer, "_run", run)
    return scripted


@pytest.fixture
def planned(cli, config_file):
    """Return the profile that `mlxtune plan` shows."""

    def plan(**changes):
        code, shown, said = cli("plan", "-c", config_file(**changes), "--json")
        assert code == 0, said
        return json.loads(shown)["profile"]

    return plan


@pytest.mark.parametrize(("fill_tokens", "tile", "cost"), [(100, 256, 32), (900, 1024, 512)])
def test_the_smallest_tile_that_fills_the_gpu_is_taken(gpu, planned, fill_tokens, tile, cost):
    gpu.fill_tokens = fill_tokens
    assert planned() == {"tile_tokens": tile, "tile_cost": cost, "is_measured": True}
    assert max(gpu.timed) == 2 * tile


def test_a_later_run_only_checks_the_measurement(gpu, cli, config_file, train):
    shown = cli("plan", "-c", config_file())[1]
    assert "Profile (measured): a tile is 256 tokens" in shown
    gpu.timed.clear()
    assert of_kind(train(iters=1), "plan")[0].tile_tokens == 256
    assert max(gpu.timed) == 64


def test_another_block_is_measured_apart(gpu, planned):
    planned()
    planned(lora_parameters={"rank": 4})
    assert len(gpu.files) == 2


def test_nothing_is_measured_for_a_users_tile_or_on_the_cpu(gpu, planned, monkeypatch):
    assert planned(tile_tokens=48) == {"tile_tokens": 48, "tile_cost": 256, "is_measured": False}
    monkeypatch.setattr(backend, "on_cpu", lambda: True)
    assert planned() == {"tile_tokens": 256, "tile_cost": 24, "is_measured": False}
    assert gpu.timed == []


def test_a_noisy_measurement_is_neither_used_nor_kept(gpu, train, planned, caplog):
    gpu.slowdowns = (1.1**step for step in itertools.cycle(range(9)))
    gpu.fill_tokens = 128
    assert of_kind(train(iters=1), "plan")[0].tile_tokens == FIXED_TILE
    assert "profile-noisy" in [record.key for record in caplog.records]
    assert gpu.files == []
    gpu.slowdowns = itertools.cycle([1, 3, 1.5, 1])  # A few slow runs do no harm.
    assert planned()["tile_tokens"] == 256


def test_a_measurement_under_a_steady_load_is_replaced(gpu, planned):
    gpu.fill_tokens = 512
    assert planned()["tile_tokens"] == 512
    gpu.fill_tokens = 256
    assert planned()["tile_tokens"] == 256
    gpu.fill_tokens = 512  # The load is back, and the better measurement stays.
    assert planned()["tile_tokens"] == 256


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:40]),
        lambda path: path.write_text("[]"),
        lambda path: path.write_text(path.read_text().replace('"256": ', '"256": -')),
        lambda path: path.write_text(path.read_text().replace('"64"', '"65"')),
        lambda path: os.utime(path, (0, 0)),
    ],
    ids=["cut short", "no object", "negative", "unknown tile", "old"],
)
def test_a_damaged_or_old_file_is_measured_again(gpu, planned, spoil):
    planned()
    [path] = gpu.files
    spoil(path)
    gpu.fill_tokens = 512
    assert planned()["tile_tokens"] == 512
    assert "1024" in json.loads(path.read_text())["seconds"]


def test_a_profile_that_cannot_be_stored_still_serves(gpu, train, caplog):
    gpu.folder.parent.mkdir()
    gpu.folder.touch()
    assert of_kind(train(iters=1), "plan")[0].tile_tokens == 256
    assert "profile-not-stored" in [record.key for record in caplog.records]


def test_clearing_the_cache_deletes_profiles_and_nothing_beside_them(gpu, planned, cli):
    planned()
    assert "1 profile of the GPU" in cli("cache")[1]
    (gpu.folder / "mine.json").touch()
    cli("cache", "--clear")
    assert [path.name for path in gpu.files] == ["mine.json"]


def test_resuming_is_exact_although_the_gpu_now_measures_otherwise(gpu, train, tmp_path):
    def stop_at_2(event):
        if event.event == "step" and event.iter == 2:
            raise KeyboardInterrupt

    # Rows of such lengths run as one tile or as several, depending on what a tile costs.
    settings = {"train_data": tiny.texts(16, 10, 200), "data": None, "batch_size": 4}
    settings |= {"group_by_length": False, "lora_parameters": {"dropout": 0.1}, "val_batches": 0}
    gpu.fill_tokens = 16
    train(**settings, adapter_path=str(tmp_path / "whole"))
    with pytest.raises(KeyboardInterrupt):
        train([stop_at_2], **settings)
    gpu.files[0].unlink()
    gpu.fill_tokens = 1024
    train(**settings, resume=True)
    whole, resumed = weights(tmp_path / "whole"), weights(tmp_path / "run")
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


@pytest.mark.parametrize("name", ["v1", "v3"])
def test_a_checkpoint_without_a_profile_resumes_with_the_fixed_values(gpu, stored_copy, cli, name):
    stored_copy(name)
    assert cli("lora", "-c", "run.yaml", "--resume")[0] == 0
    assert gpu.timed == []


def test_a_new_measurement_does_not_make_the_frozen_cache_miss(gpu, train, cli, config_file):
    data = tiny.write_jsonl(gpu.folder.parents[1] / "long.jsonl", tiny.texts(2, 600, 700))
    settings = {"data": data, "num_layers": 1, "cache_frozen": True, "iters": 1, "val_batches": 0}
    assert of_kind(train(**settings), "plan")[0].tile_tokens == 256
    gpu.files[0].unlink()
    gpu.fill_tokens = 512
    plan = json.loads(cli("plan", "-c", config_file(**settings), "--json")[1])
    assert plan["profile"]["tile_tokens"] == 512
    assert plan["frozen_cache"]["disk_bytes"] > plan["frozen_cache"]["missing_bytes"] == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5", "gemma3_text", "gemma4_text"])
def test_timing_leaves_the_model_and_the_random_stream_as_they_were(family):
    model = tiny.adapted(tiny.model(family))
    model.eval()
    engine = engine_for(model)
    mx.random.seed(7)
    expected = mx.random.uniform().item()
    mx.random.seed(7)
    timer = BlockTimer(engine)
    with timer.running(2**30):
        assert timer.time(16, deadline=float("inf")).peak_bytes > 0
    assert mx.random.uniform().item() == expected
    assert engine.split.is_current()
    assert not any(module.training for module in model.modules())
