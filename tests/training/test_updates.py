"""What an update is made of."""

import math

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import build_schedule, linear_to_lora_layers

from mlxtune import MlxtuneError
from mlxtune.device import meter
from mlxtune.plan.planner import ResidentMemory
from mlxtune.session.updates import Updater, init_optimizer
from tests import tiny
from tests.oracle import error, padded, peak, plain_loss, plain_step
from tests.runs import metrics, of_kind, weights

LORA = {"rank": 8, "scale": 20.0, "dropout": 0.0}


@pytest.fixture
def start(train, tmp_path):
    """A trained adapter, so that no gradient is zero."""
    train(adapter_path=str(tmp_path / "start"))
    return str(tmp_path / "start" / "adapters.safetensors")


@pytest.mark.parametrize(
    ("name", "cls", "arguments"),
    [
        ("adam", optim.Adam, {}),
        ("adamw", optim.AdamW, {"weight_decay": 0.5, "betas": [0.8, 0.9]}),
        ("sgd", optim.SGD, {"momentum": 0.9}),
        ("muon", optim.Muon, {}),
        ("adafactor", optim.Adafactor, {"relative_step": False, "scale_parameter": False}),
    ],
)
def test_a_run_equals_a_plain_loop_on_mlx_lm_layers(train, config, start, name, cls, arguments):
    records = tiny.texts(3)
    events = train(
        train_data=records,
        batch_size=3,
        resume_adapter_file=start,
        optimizer=name,
        optimizer_config={name: arguments},
        grad_checkpoint=True,
        tile_tokens=30,
    )
    model, tokenizer = load(config["model"])
    model.freeze()
    linear_to_lora_layers(model, -1, LORA)
    model.load_weights(start, strict=False)
    optimizer = cls(1e-3, **arguments)
    for step in of_kind(events, "step"):
        loss, grads = plain_step(model, *padded(tokenizer, records))
        optimizer.update(model, grads)
        assert step.loss == pytest.approx(float(loss), rel=1e-4)
        assert step.tokens == sum(len(record["text"]) + 1 for record in records)
    trained = dict(tree_flatten(model.trainable_parameters()))
    before, found = mx.load(start), weights(config["adapter_path"])
    for key, value in trained.items():  # Each tensor's own change, however small it is.
        moved = mx.linalg.norm(value - before[key])
        assert mx.linalg.norm(found[key] - value) < 0.01 * moved, key


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_updates_below_half_precisions_resolution_add_up(train, config, tmp_path, dtype):
    """The oracle is a plain loop that keeps a float32 copy of the weights."""
    folder, records = tiny.save(tmp_path / "half", dtype=dtype, num_hidden_layers=1), tiny.texts(2)
    settings = {"fine_tune_type": "full", "cpu_float32": False, "learning_rate": 1e-5, "iters": 10}
    events = train(model=folder, train_data=records, val_batches=0, **settings)
    found, (model, tokenizer) = weights(config["adapter_path"]), load(folder)
    first = {key: value for key, value in tree_flatten(model.parameters()) if key in found}
    masters, adam = {k: v.astype(mx.float32) for k, v in first.items()}, optim.Adam(1e-5)
    for _ in range(10):
        grads = dict(tree_flatten(plain_step(model, *padded(tokenizer, records))[1]))
        masters = adam.apply_gradients({k: grads[k].astype(mx.float32) for k in first}, masters)
        model.load_weights([(k, v.astype(dtype)) for k, v in masters.items()], strict=False)
    stored = weights(config["adapter_path"], "checkpoint.safetensors")
    for key, master in masters.items():
        ours = stored[f"adapter/{key}"]
        assert mx.linalg.norm(ours - master) < 0.15 * mx.linalg.norm(master - first[key]), key
        assert found[key].dtype == dtype
        assert mx.array_equal(found[key], ours.astype(dtype))
    assert len({step.active_bytes for step in of_kind(events, "step")}) == 1


def test_master_weights_start_from_the_adapter_that_is_continued(train, config, tmp_path):
    half = tiny.save(tmp_path / "half", dtype=mx.bfloat16, num_hidden_layers=1)
    settings = {"model": half, "fine_tune_type": "full", "cpu_float32": False, "iters": 1}
    train(adapter_path=str(tmp_path / "first"), learning_rate=0.05, **settings)
    train(resume_adapter_file=str(tmp_path / "first"), learning_rate=1e-12, **settings)
    assert error(weights(config["adapter_path"]), weights(tmp_path / "first")) < 1e-6


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [((256, 256), 1, mx.float32), ((128, 512), 6, mx.bfloat16), ((4, 8192), 24, mx.float32)],
    ids=str,
)
@pytest.mark.parametrize("cls", [optim.Adam, optim.SGD, optim.Muon, optim.Adafactor])
def test_the_plan_counts_what_an_update_holds(cls, shape, count, dtype):
    model, optimizer = (
        nn.Sequential(*(nn.Linear(*shape, bias=False) for _ in range(count))),
        cls(1e-3),
    )
    model.set_dtype(dtype)
    mx.eval(model.parameters())
    before = meter.active_bytes()
    init_optimizer(optimizer, model)
    resident, updater = (
        ResidentMemory.of(model, optimizer, []),
        Updater(model, optimizer, mx.ones_like, None),
    )
    updater.start()
    mx.eval(optimizer.state)
    assert meter.active_bytes() - before == pytest.approx(resident.optimizer, abs=2**16)

    def update():
        grads = {name: mx.ones(value.shape) for name, value in updater.trained.items()}
        updater.accumulate(grads, 1, [])
        return updater.apply()

    update()
    # How many temporaries overlap depends on timing, so the plan counts the most.
    assert 0.4 * resident.update < max(peak(update) for _ in range(3)) < 1.05 * resident.update


def test_batch_4_and_1_by_4_make_the_same_updates(train, tmp_path, start):
    same = {"optimizer": "sgd", "learning_rate": 0.005, "resume_adapter_file": start}
    train(adapter_path=str(tmp_path / "a"), batch_size=4, iters=7, **same)
    train(
        adapter_path=str(tmp_path / "b"), batch_size=1, grad_accumulation_steps=4, iters=28, **same
    )
    assert error(weights(tmp_path / "b"), weights(tmp_path / "a")) < 1e-4
    assert error(mx.load(start), weights(tmp_path / "a")) > 0.01


def test_a_last_update_that_is_not_full_is_still_made(train):
    steps = of_kind(train(iters=5, grad_accumulation_steps=3), "step")
    assert [step.grad_norm is not None for step in steps] == [False, False, True, False, True]


def test_the_seed_fixes_a_run(train):
    losses = [[step.loss for step in of_kind(train(seed=seed), "step")] for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]


def test_a_set_smaller_than_a_batch_trains(train):
    assert len(of_kind(train(train_data=tiny.texts(1), batch_size=4), "step")) == 4


def test_validation_is_the_mean_over_all_real_tokens_without_dropout(train, config):
    records = tiny.texts(5, seed=3)
    events = train(valid_data=records, lora_parameters={"dropout": 0.5}, learning_rate=1e-2)
    model, tokenizer = load(config["model"], adapter_path=config["adapter_path"])
    expected = float(plain_loss(model, *padded(tokenizer, records)))
    assert of_kind(events, "validation")[-1].loss == pytest.approx(expected, rel=1e-5)


def test_max_grad_norm_scales_the_update(train, config, start):
    events = train(
        resume_adapter_file=start, iters=1, optimizer="sgd", learning_rate=1, max_grad_norm=0.01
    )
    before, after = mx.load(start), weights(config["adapter_path"])
    moved = math.sqrt(sum(float(mx.square(after[k] - before[k]).sum()) for k in before))
    assert moved == pytest.approx(0.01, rel=1e-3)
    assert of_kind(events, "step")[0].grad_norm > 0.1


def test_the_schedule_is_mlx_lms_and_counts_updates(train):
    schedule = {"name": "cosine_decay", "arguments": [1e-3, 4, 1e-5], "warmup": 2}
    steps = of_kind(train(lr_schedule=schedule, iters=14, grad_accumulation_steps=2), "step")
    theirs = build_schedule(schedule)
    expected = [float(theirs(mx.array(i // 2))) for i in range(14)]
    assert [step.learning_rate for step in steps] == pytest.approx(expected)


@pytest.fixture
def poisoned(tmp_path):
    """A model for which any row with a `z` has no finite loss."""
    folder = tiny.save(tmp_path / "poisoned")
    tensors = weights(folder, "model.safetensors")
    tensors["model.embed_tokens.weight"][load(folder)[1].encode("z")[-1]] = mx.nan
    mx.save_safetensors(f"{folder}/model.safetensors", tensors)
    return folder


def test_a_gradient_that_is_not_finite_is_skipped_and_its_row_named(train, config, poisoned):
    events = train(model=poisoned, train_data=[*tiny.texts(7), {"text": "a z b"}], iters=8)
    assert [skip.rows for skip in of_kind(events, "skip")] == [("train_data[7]",)] * 2
    assert all(mx.isfinite(t).all() for t in weights(config["adapter_path"]).values())
    assert sum(line["loss"] is None for line in metrics(config["adapter_path"], "step")) == 2


def test_a_run_stops_when_that_repeats(train, config, poisoned):
    with pytest.raises(MlxtuneError, match=r"not finite.*train_data\[0\]"):
        train(model=poisoned, train_data=[{"text": "z z"}], iters=50)
    assert len(metrics(config["adapter_path"], "step")) == 3
    assert all(mx.isfinite(t).all() for t in weights(config["adapter_path"]).values())


@pytest.mark.parametrize(
    ("kind", "bits"), [("lora", None), ("lora", 4), ("dora", 4), ("full", None)]
)
def test_half_precision_models_learn_unconverted(train, config, tmp_path, kind, bits):
    model = tiny.save(tmp_path / "half", dtype=mx.bfloat16, bits=bits)
    records = tiny.texts(2)
    settings = {"fine_tune_type": kind, "cpu_float32": False, "iters": 12, "learning_rate": 3e-3}
    events = train(model=model, train_data=records, valid_data=records, **settings)
    first, last = of_kind(events, "validation")
    assert last.loss < first.loss - 0.5
    stored = {tensor.dtype for tensor in weights(config["adapter_path"]).values()}
    assert stored == {mx.bfloat16 if kind == "full" else mx.float32}


@pytest.mark.slow
@pytest.mark.parametrize("grad_checkpoint", [True, False])
def test_live_memory_does_not_grow(train, grad_checkpoint):
    events = train(
        train_data=tiny.texts(50, 10, 90),
        iters=60,
        steps_per_eval=20,
        save_every=25,
        tile_tokens=40,
        grad_checkpoint=grad_checkpoint,
        lora_parameters={"dropout": 0.1},
        lr_schedule={"name": "cosine_decay", "arguments": [1e-3, 50], "warmup": 5},
    )
    floors = [step.active_bytes for step in of_kind(events, "step")]
    assert max(floors) == floors[0]
