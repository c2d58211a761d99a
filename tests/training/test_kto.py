"""KTO: against TRL's trainer, and the forms that its rows come in."""

import json

import datasets
import pytest
import trl

import mlxtune
from mlxtune.objectives.kto import KTO
from tests import tiny
from tests.oracle import error
from tests.trl_oracle import SecondStep, first_batch, gradients

ROW = {"prompt": "6 x 7?", "completion": "42"}


def as_messages(row):
    sides = {"prompt": "user", "completion": "assistant"}
    return row | {key: [{"role": role, "content": row[key]}] for key, role in sides.items()}


@pytest.mark.parametrize(
    ("form", "weights", "settings"),
    [
        (dict, {}, {"chat_template": "none"}),
        (as_messages, {"desirable_weight": 1.5, "undesirable_weight": 0.4}, {}),
        (as_messages, {}, {"grad_checkpoint": True, "tile_tokens": 20}),
    ],
    ids=["strings", "messages", "tiles"],
)
def test_the_loss_and_gradients_are_trls(
    train, config, tmp_path, monkeypatch, form, weights, settings
):
    """TRL gets the rows in our order, since its estimate of the KL pairs neighbours."""
    batches = []

    def noting(objective, rows):
        batches.append(rows)
        return rows

    monkeypatch.setattr(KTO, "prepare", noting)
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda rows, **_: rows)
    rows, shared = [form(row) for row in tiny.labelled(4)], weights | {"beta": 0.3}
    ours = SecondStep(train, config, tmp_path, rows, 2e-4, objective="kto", **shared, **settings)
    in_order = [rows[int(row.origin[-2])] for row in batches[-1]]
    peer, args = ours.peer(ours.first), trl.KTOConfig(**ours.settings(**shared))
    trainer = trl.KTOTrainer(peer.model, ours.reference(), args=args, **ours.arguments(in_order))
    loss = trainer.compute_loss(trainer.model, first_batch(trainer))
    [kl] = trainer._metrics["train"]["kl"]

    assert ours.event.loss == pytest.approx(loss.item(), rel=1e-4)
    assert error(ours.grads, gradients(peer, loss)) < 1e-4
    assert ours.event.metrics["kl"] == pytest.approx(kl, abs=1e-4)
    assert kl > 0.01


@pytest.fixture
def shown(cli, config_file, tmp_path):
    def show(rows, *flags):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        return cli("data", "-c", config_file(data=path, objective="kto"), *flags)

    return show


def test_every_form_of_a_label_and_a_chat_gives_the_same_row(shown):
    chat = as_messages(ROW)
    sharegpt = [{"from": "human", "value": "6 x 7?"}, {"from": "gpt", "value": "42"}]
    rows = [chat | {"label": label} for label in (False, 0, "FALSE", "no", " Bad ")] + [
        {"messages": chat["prompt"] + chat["completion"], "label": False},
        {"conversations": sharegpt, "kto_tag": False},
        {"instruction": "6 x 7?", "output": 42, "Label": False},
    ]
    *bad, good = map(json.loads, shown([*rows, chat | {"label": True}], "--jsonl")[1].splitlines())
    assert bad == [good | {"label": 0}] * len(rows)
    assert (good["label"], sum(good["trained"])) == (1, 4)
    _, report, said = shown(rows)
    assert "This answer is bad." in report
    assert "are labelled bad" in said


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (ROW, "needs a label"),
        (ROW | {"label": 3}, "label should be true"),
        (ROW | {"label": "maybe"}, "label should be true"),
        ({"prompt": "a", "label": True}, "needs an answer"),
        ({"text": "a", "label": True}, "needs a prompt"),
    ],
)
def test_a_wrong_row_is_named(shown, row, words):
    code, _, said = shown([ROW | {"label": True}, row])
    assert (code, "rows.jsonl:2: " in said, words in said) == (2, True, True)


def test_a_batch_of_one_is_refused(train):
    with pytest.raises(mlxtune.InputError, match="batch_size to 2"):
        train(objective="kto", batch_size=1)


def test_good_answers_rise_and_bad_ones_fall(config):
    rows = [ROW | {"label": True}, ROW | {"completion": "48", "label": False}] * 2
    settings = config | {"objective": "kto", "iters": 10, "val_batches": 0, "batch_size": 4}
    trainer = mlxtune.Trainer(settings, train_data=rows, quiet=True)
    trainer.fit()
    after, before = (trainer.logprobs(rows[:2], adapter=on) for on in (True, False))
    good, bad = (float((a - b).sum()) for a, b in zip(after, before, strict=True))
    assert good > 0 > bad
