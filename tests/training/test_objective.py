"""A user's own loss, in `value_and_grad` and as an objective, against plain autodiff."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxtune
from examples.focal_loss import Focal
from mlxtune.engine import Engine, Plan, Support
from mlxtune.engine.trees import trainable
from mlxtune.grad import planned_step
from mlxtune.rows import Row
from mlxtune.session.loss_runner import LossRunner
from tests import tiny
from tests.oracle import assert_same_step, branching, error, trimmed
from tests.runs import metrics, of_kind, weights
from tests.training.test_resume import PowerCutError, assert_same_run, fail_at

PLANS = [
    Plan(False, 20),
    Plan(False, 20, part_tokens=60),
    Plan(True, 20),
    Plan(True, 9, part_tokens=1),
    Plan(True, 20, keep_blocks=1),
    Plan(True, 20, keep_tokens=30),
    Plan(True, 28, inputs_on_disk=True),
]


class Clipped(mlxtune.Objective):
    """PPO's surrogate, so that each token's gradient depends on its own value and extras."""

    def loss(self, logprobs, weights, old, advantage):
        ratio = mx.exp(logprobs - old)
        gain = mx.minimum(ratio * advantage, mx.clip(ratio, 0.8, 1.2) * advantage)
        return -(weights * gain).sum(axis=1), {"ratio": (mx.abs(weights) * ratio).sum(axis=1)}


def plain_logprobs(model, tokens, weights):
    tokens = mx.array(tokens)
    scores = -nn.losses.cross_entropy(model(tokens[:, :-1]).astype(mx.float32), tokens[:, 1:])
    return mx.where(mx.array(weights[:, 1:]) != 0, scores, 0)


def plain_autodiff(model, tokens, weights, loss):
    parameters = model.trainable_parameters()
    found = nn.value_and_grad(model, lambda: loss(plain_logprobs(model, tokens, weights)))()
    mx.eval(found)
    model.update(parameters)
    return found[0], dict(tree_flatten(found[1]))


def clipped_case(model):
    """Rows that share a prefix but not its weights or extras, and plain autodiff's answer."""
    (tokens, masks), rng = branching(), np.random.default_rng(0)
    masks = masks * rng.choice([-1, 1, 1], masks.shape).astype(np.float32)
    masks[:, 0] = 0
    old = np.pad(np.array(plain_logprobs(model, tokens, masks)), [(0, 0), (1, 0)])
    old = (old + rng.normal(0, 0.2, old.shape)).astype(np.float32)
    advantages = mx.array([[1.5], [-1.0], [0.3], [-2.0]])
    examples = [
        mlxtune.Example(line, mask, old=before[: len(line)], advantage=advantage.item())
        for line, mask, before, advantage in zip(
            *trimmed(tokens, masks), old, advantages, strict=True
        )
    ]

    def loss(logprobs):
        extras = mx.array(masks[:, 1:]), mx.array(old[:, 1:]), advantages
        return Clipped().loss(logprobs, *extras)[0].sum() / np.abs(masks).sum().item()

    return examples, plain_autodiff(model, tokens, masks, loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys", "support"),
    [
        ("llama", None, Support.TILES),
        ("gemma4_text", None, Support.TILES),
        ("qwen2", ["model.embed_tokens", "mlp.up_proj"], Support.TILES),
        ("llama", None, Support.BLOCKS),
        ("llama", None, Support.WHOLE),
    ],
)
def test_a_loss_for_each_token_has_plain_autodiffs_gradient_under_every_plan(family, keys, support):
    model = tiny.adapted(tiny.model(family), keys=keys)
    examples, expected = clipped_case(model)
    rows, policy = (
        [Row((e,), "") for e in examples],
        LossRunner(Engine(model, support), Clipped(), 0),
    )
    count = policy.objective.total(rows)
    for plan in PLANS:
        by_row, grads = policy.forward_backward(rows, count, 0, plan)
        assert_same_step((sum(row["loss"] for row in by_row) / count, grads), expected)


@pytest.mark.parametrize("offload", ["none", "activations", "all"])
def test_a_step_applies_that_gradient(config, offload):
    settings = {"optimizer": "sgd", "learning_rate": 1.0, "offload": offload, "tile_tokens": 20}
    model = tiny.adapted(tiny.model(num_hidden_layers=2))
    examples, (loss, grads) = clipped_case(model)
    start = config["adapter_path"] + ".safetensors"
    mx.save_safetensors(start, trainable(model))
    settings |= {"resume_adapter_file": start, "lora_parameters": {"rank": 2, "scale": 2.0}}
    trainer = mlxtune.Trainer(config | settings | {"data": None}, objective=Clipped(), quiet=True)
    step = trainer.step(examples)
    moved = {k: v - trainable(trainer.model)[k] for k, v in trainable(model).items()}
    assert_same_step((step.loss, moved), (loss, grads))
    assert 0.8 < step.metrics["ratio"] < 1.2


@pytest.mark.parametrize("plan", [p for p in PLANS if not p.part_tokens and not p.keep_tokens])
def test_value_and_grad_takes_a_loss(plan):
    """The root's gradient is infinite where a log-probability reads 0."""
    model, (tokens, masks) = tiny.adapted(tiny.model()), branching()
    tokens, masks = (np.pad(x, [(0, 0), (0, 5)]) for x in (tokens, masks))
    seen = []

    def loss(logprobs, weights, offset=0):
        seen.append((logprobs.shape, weights.shape))
        return (weights * (offset - logprobs) ** 0.5).sum() + logprobs.sum(axis=1).var()

    value, grads = planned_step(model, plan, loss)(tokens, masks)
    weights = mx.array(masks[:, 1:])
    expected = plain_autodiff(model, tokens, masks, lambda x: loss(x, weights, 1 * (weights == 0)))
    assert_same_step((value, dict(tree_flatten(grads))), expected)
    assert set(seen) == {((4, 56), (4, 56))}


def test_a_loss_of_ones_own_takes_weights_that_cancel_and_short_rows():
    model, batch = tiny.adapted(tiny.model()), (np.array([[5, 6, 7]]), np.array([[0, 1.0, -1]]))
    step = mlxtune.value_and_grad(model, loss=lambda logprobs, w: (w * logprobs).sum())
    value, grads = step(*batch)
    expected = plain_autodiff(model, *batch, lambda x: x[0, 0] - x[0, 1])
    assert_same_step((value, dict(tree_flatten(grads))), expected)
    with pytest.raises(mlxtune.InputError, match="scalar"):
        mlxtune.value_and_grad(model, loss=lambda logprobs, _: logprobs)(*batch)


def test_an_objective_resumes_exactly_and_only_as_itself(config, tmp_path, caplog):
    def run(objective, callbacks=(), **changes):
        settings = config | {"steps_per_eval": 2, "lora_parameters": {"dropout": 0.2}} | changes
        return mlxtune.train(settings, callbacks, objective=objective, quiet=True)

    run(Focal(), adapter_path=str(tmp_path / "calm"))
    with pytest.raises(PowerCutError):
        run(Focal(), [fail_at(3)])
    with pytest.raises(mlxtune.InputError, match="objective was focal and is now sft"):
        run(None, resume=True)
    result = run(Focal(), resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "calm")
    last = [event for event in result.history if event["event"] == "validation"][-1]
    assert last["loss"] < last["metrics"]["cross_entropy"]
    run(Focal(gamma=0.5), resume=True, iters=5)
    assert "gamma has changed" in caplog.text


def test_pairs_and_a_reference_give_dpo(config, train, tmp_path):
    @dataclass
    class Mine(mlxtune.Objective):
        pairs = needs_reference = True

        def loss(self, logprobs, weights, reference):
            gain = (weights * logprobs).sum(axis=1) - reference[:, 0]
            return -nn.log_sigmoid(0.1 * (gain[::2] - gain[1::2]))

    pairs = [{"prompt": "q" * n, "chosen": "yes" * n, "rejected": "no" * n} for n in (2, 3, 4)]
    settings = {"data": None, "val_batches": 0, "optimizer": "sgd", "learning_rate": 0.01}
    train(train_data=pairs, objective="dpo", adapter_path=str(tmp_path / "dpo"), **settings)
    mlxtune.train(config | settings, train_data=pairs, objective=Mine(), quiet=True)
    assert error(weights(tmp_path / "run"), weights(tmp_path / "dpo")) < 1e-4


def test_float_weights_and_extras_come_through_a_data_set(config, train, tmp_path, cli):
    tokens, masks = trimmed(*branching())
    settings = {"batch_size": 4, "iters": 1, "val_batches": 0}
    records = [
        {"input_ids": t.tolist(), "weights": m.tolist()} for t, m in zip(tokens, masks, strict=True)
    ]
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", records)
    [step] = of_kind(train(data=file, **settings), "step")
    padded_tokens, padded_masks = branching()
    sums = mx.array(padded_masks[:, 1:]) * plain_logprobs(
        tiny.model(num_hidden_layers=2), padded_tokens, padded_masks
    )
    assert step.loss == pytest.approx(-sums.sum().item() / padded_masks[:, 1:].sum(), rel=1e-5)

    printed = cli("data", "--model", config["model"], "--data", file, "--jsonl")[1]
    (tmp_path / "again.jsonl").write_text(printed)
    assert (
        of_kind(train(data=str(tmp_path / "again.jsonl"), **settings), "step")[0].loss == step.loss
    )

    class Scaled(mlxtune.Objective):
        def loss(self, logprobs, weights, factor):
            return -(factor * weights * logprobs).sum(axis=1)

    examples = [mlxtune.Example(t, m, factor=3) for t, m in zip(tokens, masks, strict=True)]
    mlxtune.train(config | settings, train_data=examples, objective=Scaled(), quiet=True)
    assert metrics(config["adapter_path"], "step")[0]["loss"] == pytest.approx(3 * step.loss)


def test_a_row_survives_being_stored():
    pair = mlxtune.Example([4, 5, 6], [0, -0.5, 2], a=[1, 2, 3], b=7), mlxtune.Example([8, 9], b=1)
    found = Row.from_bytes(Row(pair, "", True).to_bytes(), "")
    assert found.scores_prompt
    np.testing.assert_equal([vars(e) for e in found.examples], [vars(e) for e in pair])


class Mean(mlxtune.Objective):
    def loss(self, logprobs, weights):
        return -logprobs.mean()


@pytest.mark.parametrize(
    ("objective", "rows", "said"),
    [
        (Mean(), [[5, 6, 7]], r"Mean.loss gave loss the shape \(\), but it should be \(1,\)"),
        (Clipped(), [[5, 6, 7]], r"rows\[0\] has the extras \(\).*missing.*'old'"),
        (None, [mlxtune.Example([5, 6], advantage=1)], "SFT.loss cannot take.*advantage"),
        (Clipped(), [mlxtune.Example([5, 6], old=0), [5, 6]], "differ in their extras"),
        (Clipped, [[5, 6]], "an instance of a subclass"),
    ],
)
def test_a_broken_contract_is_named(config, objective, rows, said):
    with pytest.raises(mlxtune.InputError, match=said):
        mlxtune.Trainer(config | {"data": None}, objective=objective, quiet=True).step(rows)


@pytest.mark.parametrize(
    "arguments", [([1.5, 2],), ([[1, 2]],), ([-1, 2],), ("text",), ([1, 2], [1]), ([1], [np.nan])]
)
def test_what_is_no_example_is_refused(arguments):
    with pytest.raises(mlxtune.InputError, match=r"tokens|weights"):
        mlxtune.Example(*arguments)
