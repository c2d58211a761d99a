"""The frozen cache changes what a run costs, and nothing that it learns."""

import json
import logging
import shutil
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten

import mlxtune
from mlxtune.engine import Engine, Plan
from mlxtune.engine.check import PROVEN
from mlxtune.frozen.boundary import Boundary, ObstacleError, engine_above
from mlxtune.frozen.cache import FrozenCache, store_for
from mlxtune.objectives.sft import SFT
from mlxtune.rows import Example, Row
from mlxtune.session.loss_runner import LossRunner
from tests import tiny, zoo
from tests.launch import launch
from tests.oracle import branching, error, plain_step, trimmed
from tests.runs import metrics, of_kind, weights

pytestmark = pytest.mark.usefixtures("own_cache")

PAIRS = [
    {"prompt": "p" * 40 + f"{n}", "chosen": "yes, quite so", "rejected": "no, not in the least"}
    for n in range(6)
]


@pytest.fixture
def config(config, three_blocks):
    """Two epochs, with two frozen blocks."""
    return config | {"model": three_blocks, "num_layers": 1, "iters": 22, "steps_per_eval": 11}


def losses(events):
    return [event.loss for event in events if hasattr(event, "loss")]


def cached_blocks(events):
    return of_kind(events, "plan")[0].cached_blocks


def without_weights_below(model, blocks):
    """Fill the lowest blocks with NaN, so that a step which ran them would show it."""
    for block in model.layers[:blocks]:
        block.apply(lambda weight: weight * mx.nan if weight.dtype == mx.float32 else weight)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*sorted(PROVEN - {"gemma4"}), "hunyuan"])
def test_the_gradients_are_those_of_plain_autodiff(name):
    base = tiny.model(name, num_hidden_layers=6) if name == "gemma4_text" else zoo.model(name)
    model = tiny.adapted(base, num_layers=2)
    tokens, mask = branching()
    rows = [Row((Example(*each),), "") for each in zip(*trimmed(tokens, mask), strict=True)]
    loss, grads = plain_step(model, tokens, mask)
    boundary, count = Boundary.of(model), mask[:, 1:].sum()
    files = SimpleNamespace(name=name, version=lambda: name)
    store = store_for(boundary.split, boundary.blocks, files.version(), files.name, limit=10**9)
    cache = FrozenCache(boundary.split, boundary.blocks, rows, store)
    engine = engine_above(boundary.blocks, model, loader=None, whole_loader=None, holds_all=True)
    runner = LossRunner(engine, SFT(), neftune_alpha=0, cache=cache)
    for plan in (Plan(False, 20), Plan(True, 20), Plan(True, 28, inputs_on_disk=True)):
        by_row, found = runner.forward_backward(rows, count, 0, plan)
        assert sum(row["loss"] for row in by_row) / count == pytest.approx(loss.item(), rel=1e-4)
        # Changing qwen3_5's weights in their last bit moves its smallest gradients by 2e-4.
        assert error(found, grads) < (3e-4 if name.startswith("qwen3_5") else 1e-4)
        without_weights_below(model, boundary.blocks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"grad_checkpoint": True, "tile_tokens": 20},
        {"offload": "all", "grad_accumulation_steps": 2},
        {"fine_tune_type": "full"},
        {"lora_parameters": {"dropout": 0.2}},
        {"objective": "dpo", "train_data": PAIRS, "valid_data": PAIRS[:2], "test": False},
    ],
    ids=lambda settings: next(iter(settings), "default"),
)
def test_a_run_has_the_losses_of_one_without_it(train, settings):
    settings = {"train": True, "test": True, "iters": 12} | settings
    settings |= {"optimizer": "sgd", "learning_rate": 0.01}  # Adam would magnify rounding.
    plain, cached = (train(**settings, cache_frozen=choice) for choice in (False, True))
    assert (cached_blocks(plain), cached_blocks(cached)) == (0, 2)
    assert losses(cached) == pytest.approx(losses(plain), rel=1e-4)
    first, *_, last = of_kind(cached, "validation")
    assert last.loss != pytest.approx(first.loss, rel=1e-3)


@pytest.mark.parametrize("cpu_float32", [True, False])
def test_a_4_bit_bfloat16_model(train, tmp_path, cpu_float32):
    model = tiny.save(tmp_path / "model", dtype=mx.bfloat16, bits=4)
    settings = {"model": model, "cpu_float32": cpu_float32, "iters": 3}
    plain, cached = (train(**settings, cache_frozen=choice) for choice in (False, True))
    assert cached_blocks(cached) == 2
    assert losses(cached) == pytest.approx(losses(plain), rel=1e-4 if cpu_float32 else 1e-2)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("settings", [{}, {"offload": "all"}], ids=str)
def test_a_model_that_is_quantized_as_it_loads(train, tmp_path, family, settings):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
    model = tiny.save(tmp_path / "model", family, **sizes)
    settings = settings | {"model": model, "q_bits": 4, "iters": 1, "val_batches": 0}
    plain, cached = (train(**settings, cache_frozen=choice) for choice in (False, True))
    assert cached_blocks(cached) == 2
    assert losses(cached) == pytest.approx(losses(plain), rel=1e-5)


def test_each_row_is_computed_once_whatever_the_rate_or_rank(train, computed):
    train()
    assert 22 < len(computed) == len(set(computed))
    computed.clear()
    assert cached_blocks(train(learning_rate=1e-2, rank=3, seed=1, iters=3)) == 2
    assert not computed


def test_only_rows_that_the_run_will_meet_are_filled(train, computed):
    def note(event):
        if event.event == "start":
            before_training.extend(computed)

    before_training = []
    train([note], iters=3, val_batches=1, cache_frozen=True)
    assert len(before_training) == len(computed) == 3 * 2 + 2


def test_a_shared_prefix_is_run_and_stored_once(train, computed, own_cache):
    rows = [{"text": "s" * 200 + row["text"]} for row in tiny.texts(12, 20, 20)]
    train(train_data=rows, val_batches=0, iters=6)
    assert sum(segment.width for segment in computed) < 200 + 12 * 21
    stored = sum(path.stat().st_size for path in own_cache.glob("frozen/*/*"))
    assert 200 * 32 * 4 < stored < (200 + 12 * 22) * 32 * 4


@pytest.mark.parametrize(("family", "embeddings"), [("llama", 1), ("qwen2", 0)])
def test_the_lower_blocks_and_an_untied_embedding_leave_memory(train, tmp_path, family, embeddings):
    model = tiny.save(tmp_path / "model", family, intermediate_size=1024)
    stored = mx.load(f"{model}/model.safetensors")
    lower = sum(v.nbytes for k, v in stored.items() if ".layers.0." in k or ".layers.1." in k)
    lower += embeddings * stored["model.embed_tokens.weight"].nbytes
    steps = [of_kind(train(model=model, cache_frozen=c, iters=2), "step") for c in (False, True)]
    assert steps[0][-1].active_bytes - steps[1][-1].active_bytes == pytest.approx(lower, rel=0.02)


@pytest.mark.parametrize("has_room", [True, False])
def test_sampling_reads_them_again_and_lets_them_go(config, monkeypatch, has_room):
    trainer = mlxtune.Trainer(config, quiet=True)
    trainer.fit()
    if not has_room:
        monkeypatch.setattr(type(trainer.session.guard.caching), "unread_bytes", 10**15)
    floor = mx.get_active_memory()
    [sample] = trainer.generate(["abc"], temperature=0, max_tokens=6)
    assert mx.get_active_memory() < floor + 5000
    model, tokenizer = mlx_lm.load(config["model"], adapter_path=config["adapter_path"])
    assert sample.text == mlx_lm.generate(model, tokenizer, "abc", max_tokens=6)


def test_a_callback_that_calls_the_model_leaves_no_weights_behind(config):
    def call(event):
        if event.event == "step":
            mx.eval(trainer.model(mx.array([[5, 6]])))

    trainer = mlxtune.Trainer(config, callbacks=[call], quiet=True)
    floors = [line["active_bytes"] for line in trainer.fit().history if line["event"] == "step"]
    assert max(floors) < floors[0] + 5000


def test_rows_that_were_not_filled_are_computed_when_they_come(config):
    found = []
    for choice in (False, True):
        trainer = mlxtune.Trainer(config | {"cache_frozen": choice}, quiet=True)
        step = trainer.step([{"text": "not in the data"}, {"text": "b"}])
        found.append([step.loss, *trainer.logprobs([[9], [7, 8, 9]])[1].tolist()])
        del trainer
    assert found[1] == pytest.approx(found[0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("deleted", ["nothing", "some", "all"])
def test_a_resumed_run_is_the_same_to_the_bit(train, config, tmp_path, own_cache, deleted):
    def stop(event):
        if event.event == "step" and event.iter == 19:  # Too late for a new run to gain from it.
            raise KeyboardInterrupt

    rows = [{"text": "s" * 30 * (n % 3) + row["text"]} for n, row in enumerate(tiny.texts(21))]
    rows.append({"text": "longer than a tile " * 30})
    train(train_data=rows, adapter_path=str(tmp_path / "whole"))
    shutil.rmtree(own_cache / "frozen")
    with pytest.raises(KeyboardInterrupt):
        train([stop], train_data=rows)
    files = sorted(own_cache.glob("frozen/*/*"))
    for path in {"nothing": [], "some": files[::2], "all": files}[deleted]:
        path.unlink()
    assert cached_blocks(train(train_data=rows, resume=True)) == 2
    assert error(weights(config["adapter_path"]), weights(tmp_path / "whole")) == 0


def test_a_run_that_began_without_it_goes_on_without_it(train, tmp_path):
    def stop(event):
        if event.event == "step":
            raise KeyboardInterrupt

    short = {"iters": 5, "val_batches": 0}
    with pytest.raises(KeyboardInterrupt):
        train([stop], **short)
    train(**short, cache_frozen=True, adapter_path=str(tmp_path / "other"))
    assert cached_blocks(train(**short, resume=True)) == 0
    assert cached_blocks(train(iters=40, resume=True)) == 2


@pytest.mark.slow
def test_two_ranks_make_the_run_of_one(train, config_file, config, tmp_path):
    expected = train(cache_frozen=False, iters=6, adapter_path=str(tmp_path / "one"))
    for rank in launch(2, config_file(cache_frozen=True, iters=6)):
        said = rank.communicate()[0]
        assert (rank.returncode, "replaces 2 blocks" in said) == (0, True), said
    found = [line["loss"] for line in metrics(config["adapter_path"]) if "loss" in line]
    assert found == pytest.approx(losses(expected), rel=1e-4)


def test_the_plan_says_what_it_saves_and_takes(cli, config_file, own_cache):
    before = json.loads(cli("plan", "-c", config_file(), "--json")[1])["frozen_cache"]
    assert "replaces 2 blocks" in cli("plan", "-c", config_file())[1]
    assert not (own_cache / "frozen").exists()
    assert cli("lora", "-c", config_file())[0] == 0
    stored = sum(path.stat().st_size for path in own_cache.glob("frozen/*/*"))
    assert before["disk_bytes"] == before["missing_bytes"] == pytest.approx(stored, rel=0.01)
    assert "is there already" in cli("plan", "-c", config_file())[1]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_layers": -1}, "all blocks train"),
        ({"neftune_alpha": 5}, "NEFTune"),
        ({"streaming": True}, "a stream's rows"),
        ({"lora_parameters": {"keys": ["model.embed_tokens", "mlp.up_proj"]}}, "embedding"),
        ({"iters": 11, "val_batches": 0}, "too few rows"),
        ({"cache_frozen": False}, "cache_frozen is false"),
    ],
)
def test_the_plan_says_why_it_is_not_used(cli, config_file, settings, reason):
    [line] = (s for s in cli("plan", "-c", config_file(**settings))[1].split("\n") if "frozen" in s)
    assert "is not used" in line
    assert reason in line


def test_what_may_change_from_one_epoch_to_the_next_is_not_cached(train, config, caplog):
    class Sampler(list):
        pass

    model, tokenizer = mlx_lm.load(config["model"])
    with caplog.at_level(logging.WARNING):
        assert not cached_blocks(train(train_data=Sampler(tiny.texts(4)), cache_frozen=True))
        mlxtune.train(config | {"cache_frozen": True, "iters": 1}, model=model, tokenizer=tokenizer)
    assert "no effect, because a sequence of your own" in caplog.text
    assert "no effect, because a model that is passed" in caplog.text


@pytest.mark.parametrize("name", ["llama4", "afm7", "hunyuan"])
def test_an_unknown_architecture_is_checked_first(train, tmp_path, name):
    model, folder = zoo.model(name), tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(zoo.config(name)))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    tiny.save_tokenizer(folder)
    plain, cached = (train(model=str(folder), iters=2, cache_frozen=c) for c in (False, True))
    assert bool(cached_blocks(cached)) == (name == "hunyuan")
    assert losses(cached) == pytest.approx(losses(plain), rel=1e-4)


def test_blocks_whose_keys_the_trained_ones_take_still_run():
    deep = tiny.model("gemma4_text", num_hidden_layers=6)  # The top two share the middle two's.
    assert Boundary.of(tiny.adapted(deep, num_layers=1)).blocks == 2
    with pytest.raises(ObstacleError, match="take their keys"):
        Boundary.of(tiny.adapted(zoo.model("gemma4_text"), num_layers=2))


@pytest.mark.parametrize("streaming", [False, True])
def test_an_update_runs_its_shared_prefix_once(train, monkeypatch, streaming):
    step = Engine.start
    positions = []

    def counting(engine, batch, *rest):
        positions.append(batch.positions)
        return step(engine, batch, *rest)

    def forget_the_probes(event):
        if event.event == "start":
            positions.clear()

    monkeypatch.setattr(Engine, "start", counting)
    rows = [{"text": "s" * 200 + row["text"]} for row in tiny.texts(8, 20, 20)]
    settings = {"train_data": rows, "num_layers": -1, "streaming": streaming}
    found = []
    for batches in (1, 4):
        sizes = {"batch_size": 8 // batches, "iters": batches, "grad_accumulation_steps": batches}
        events = train([forget_the_probes], **settings, **sizes)
        found.append((sum(positions), of_kind(events, "validation")[-1].loss))
        assert [event.iter for event in of_kind(events, "step")] == list(range(1, batches + 1))
    assert found[1] == pytest.approx(found[0], rel=1e-5)
