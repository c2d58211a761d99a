"""DPO and ORPO: against TRL's trainers, and through all that a run can do."""

import json
import shutil
from pathlib import Path

import pytest
import trl
from trl.experimental import orpo

import mlxtune
from mlxtune.engine import Engine
from tests import launch, tiny
from tests.oracle import error
from tests.runs import figures, of_kind, weights
from tests.training.test_resume import PowerCutError, assert_same_run, fail_at
from tests.trl_oracle import SecondStep, first_batch, gradients

both = pytest.mark.parametrize("objective", ["dpo", "orpo"])


def strings(count, seed=0):
    prompts, answers = tiny.texts(count, 12, 90, seed), tiny.texts(2 * count, 3, 40, seed + 1)
    return [
        {"prompt": prompt["text"], "chosen": chosen["text"], "rejected": rejected["text"]}
        for prompt, chosen, rejected in zip(prompts, answers[::2], answers[1::2], strict=True)
    ]


def messages(pair, implied=False):
    prompt = [{"role": "user", "content": pair["prompt"]}]
    sides = {k: [{"role": "assistant", "content": pair[k]}] for k in ("chosen", "rejected")}
    return {k: prompt + v for k, v in sides.items()} if implied else {"prompt": prompt} | sides


FORMS = {
    "strings": lambda pair: pair,
    "implied strings": lambda p: {k: f"{p['prompt']} {p[k]}" for k in ("chosen", "rejected")},
    "messages": messages,
    "implied messages": lambda pair: messages(pair, implied=True),
}


@pytest.fixture
def config(config, tmp_path):
    for seed, (split, count) in enumerate({"train": 6, "valid": 3, "test": 2}.items()):
        tiny.write_jsonl(tmp_path / "pairs" / f"{split}.jsonl", strings(count, 10 * seed))
    return config | {"data": str(tmp_path / "pairs"), "objective": "dpo"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "form", "settings"),
    [
        *(("dpo", form, {}) for form in FORMS),
        ("dpo", "messages", {"grad_checkpoint": True, "tile_tokens": 20}),
        ("orpo", "strings", {}),
        ("orpo", "implied strings", {"grad_checkpoint": True, "tile_tokens": 20}),
        ("orpo", "messages", {}),
    ],
    ids=str,
)
def test_the_loss_and_gradients_are_trls(train, config, tmp_path, objective, form, settings):
    rows = [FORMS[form](pair) for pair in strings(3)]
    rate = 1e-3 if objective == "orpo" else 2e-5
    if form == "strings":  # TRL joins them as they are.
        settings = {"chat_template": "none"}
    ours = SecondStep(
        train, config, tmp_path, rows, rate, objective=objective, beta=0.3, **settings
    )
    peer, given = ours.peer(ours.first), ours.settings(beta=0.3)
    if objective == "dpo":
        models = peer.model, ours.reference()
        trainer = trl.DPOTrainer(*models, args=trl.DPOConfig(**given), **ours.arguments())
    else:
        trainer = orpo.ORPOTrainer(peer.model, args=orpo.ORPOConfig(**given), **ours.arguments())
    loss = trainer.compute_loss(trainer.model, first_batch(trainer))
    theirs = (trainer._metrics if objective == "dpo" else trainer._stored_metrics)["train"]
    [margin] = theirs["rewards/margins"]
    [accuracy] = theirs["rewards/accuracies"]

    step = ours.event
    assert step.loss == pytest.approx(loss.item(), rel=1e-4)
    assert error(ours.grads, gradients(peer, loss)) < 1e-4
    assert (step.reward_margin, step.reward_accuracy) == pytest.approx((margin, accuracy), abs=1e-4)
    assert abs(margin) > 1e-3


@pytest.fixture
def shown(cli, config_file, tmp_path):
    def show(rows, *flags, **settings):
        path = tiny.write_jsonl(tmp_path / "shown.jsonl", rows)
        return cli("data", "-c", config_file(data=path, **settings), *flags)

    return show


def test_every_form_of_a_chat_gives_the_same_pair(shown):
    pair = {"prompt": "6 x 7?", "chosen": "42", "rejected": "48"}
    chat, answers = messages(pair), {key: pair[key] for key in ("chosen", "rejected")}
    sharegpt = {key: {"from": "gpt", "value": value} for key, value in answers.items()}
    rows = [
        chat,
        messages(pair, implied=True),
        messages(pair, implied=True) | {"prompt": "6 x 7?", "messages": chat["prompt"]},
        chat | {"prompt": "6 x 7?"},
        chat | answers,
        {key: json.dumps(value) for key, value in chat.items()},
        {"conversations": [{"from": "human", "value": "6 x 7?"}]} | sharegpt,
        {"instruction": "6 x 7?", "chosen": 42, "rejected": 48},
    ]
    lines = shown(rows, "--jsonl")[1].splitlines()
    assert (len(lines), len(set(lines))) == (len(rows), 1)
    assert [sum(side["trained"]) for side in json.loads(lines[0]).values()] == [4, 4]
    report = shown(rows[:1])[1]
    assert "Chosen: " in report
    assert (
        report.index("\u27e642<|im_end|>") < report.index("Rejected: ") < report.index("\u27e648")
    )


@pytest.mark.parametrize(
    ("objective", "row", "words"),
    [
        ("sft", strings(1)[0], "objective: dpo"),
        ("sft", messages(strings(1)[0], implied=True), "objective: dpo"),
        (
            "sft",
            {"conversations": [{"from": "human", "value": "a"}], "chosen": "b", "rejected": "c"},
            "objective: dpo",
        ),
        ("orpo", {"text": "a"}, "objective: sft"),
        ("dpo", {"prompt": "a", "completion": "b"}, "objective: sft"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejectd": "c"}, "Did you mean rejected"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": None}, "no rejected"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": True}, "rejected should be text"),
        (
            "dpo",
            {"chosen": [{"role": "assistant", "content": "b"}], "rejected": "c"},
            "need a prompt",
        ),
        ("dpo", {"prompt": "a", "chosen": [], "rejected": "c"}, "at least one message"),
    ],
)
def test_a_wrong_row_is_named_with_its_remedy(shown, objective, row, words):
    code, _, said = shown([row], objective=objective)
    assert code == 2
    assert "shown.jsonl:1: " in said
    assert words in said


def test_strings_without_a_prompt_are_pointed_out(shown):
    assert "2 rows have an empty request" in shown([{"chosen": "42", "rejected": "54"}] * 2)[2]
    assert "empty request" not in shown([messages(strings(1)[0])])[2]


def test_pairs_that_teach_nothing_are_skipped_and_named(shown):
    same = {"prompt": "a", "chosen": "b", "rejected": "b"}
    late = strings(1)[0] | {"prompt": "a" * 300}
    _, rows, said = shown([*strings(1), same, late], "--jsonl", max_seq_length=200)
    assert len(rows.splitlines()) == 1
    assert "shown.jsonl:2) was skipped, as chosen and rejected are the same" in said
    assert "shown.jsonl:3) was skipped, with no token left" in said


@pytest.fixture
def engine_calls(monkeypatch):
    """The batches that the engine gets once a run has started."""
    calls = {"start": [], "score": []}

    def spy(name):
        real = getattr(Engine, name)

        def noting(engine, batch, *rest):
            calls[name].append(batch)
            return real(engine, batch, *rest)

        monkeypatch.setattr(Engine, name, noting)

    def callback(event):
        if (event.event, event.iter) == ("start", 0):
            spy("start")
            spy("score")

    return calls, callback


@both
def test_each_prompt_runs_once(train, engine_calls, objective):
    rows = [{"prompt": letter * 199, "chosen": "a" * 19, "rejected": "b" * 19} for letter in "xy"]
    settings = {"iters": 1, "val_batches": 0, "chat_template": "none"}
    train([engine_calls[1]], objective=objective, train_data=rows, **settings)
    assert sum(batch.positions for batch in engine_calls[0]["start"]) == 2 * (199 + 2 * 20)


def test_the_reference_scores_each_row_once_also_across_a_resume(train, engine_calls):
    calls, spy = engine_calls
    with pytest.raises(PowerCutError):
        train([spy, fail_at(4)], iters=9, val_batches=0)
    assert sum(batch.rows for batch in calls["score"]) == 2 * 6

    def forget_planning(event):
        if event.event == "start":
            calls["score"].clear()

    train([forget_planning], iters=9, val_batches=0, resume=True)
    assert not calls["score"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"lora_parameters": {"dropout": 0.1}, "grad_accumulation_steps": 2},
        {"fine_tune_type": "full", "streaming": True, "max_seq_length": 128},
        {"objective": "orpo", "grad_accumulation_steps": 3, "neftune_alpha": 5},
    ],
    ids=str,
)
def test_a_run_resumes_exactly(train, tmp_path, settings):
    settings = settings | {"iters": 6, "steps_per_eval": 2}
    train(adapter_path=str(tmp_path / "calm"), **settings)
    with pytest.raises(PowerCutError):
        train([fail_at(1)], **settings)
    train(resume=True, **settings)
    assert_same_run(tmp_path / "run", tmp_path / "calm")


@pytest.mark.slow
@both
def test_offloading_and_ranks_make_the_same_run(train, config_file, tmp_path, objective):
    settings = {"objective": objective, "optimizer": "sgd", "learning_rate": 1e-4, "batch_size": 3}
    settings |= {"grad_accumulation_steps": 2, "iters": 6}
    train(adapter_path=str(tmp_path / "plain"), **settings)
    train(adapter_path=str(tmp_path / "disk"), offload="all", **settings)
    with pytest.raises(PowerCutError):
        train([fail_at(1)], **settings)
    for process in launch.launch(2, config_file(resume=True, **settings)):
        said = process.communicate(timeout=120)[0]
        assert process.returncode == 0, said
    for name in ("disk", "run"):
        assert error(weights(tmp_path / name), weights(tmp_path / "plain")) < 1e-5
        found = figures(tmp_path / name, ("loss", "reward_margin"))
        expected = figures(tmp_path / "plain", ("loss", "reward_margin"))
        assert found == pytest.approx(expected, abs=1e-4), name


@pytest.mark.slow
@both
@pytest.mark.usefixtures("fresh_probes")
def test_the_plan_holds_and_the_floor_is_flat(train, tmp_path, objective):
    model = tiny.save(tmp_path / "wide", intermediate_size=512, vocab_size=4000)
    events = train(model=model, objective=objective, iters=12, grad_checkpoint=True)
    steps = of_kind(events, "step")
    assert of_kind(events, "plan")[0].peak_bytes == pytest.approx(
        max(s.peak_bytes for s in steps), rel=0.25
    )
    assert len({step.active_bytes for step in steps}) == 1


def test_a_test_alone_uses_the_runs_reference(train, cli, config_file, config, tmp_path):
    train(adapter_path=str(tmp_path / "a"), objective="orpo")
    settings = {"resume_adapter_file": str(tmp_path / "a"), "test": True}
    events = train(train=True, **settings)
    first, [test] = of_kind(events, "validation")[0], of_kind(events, "test")
    assert (first.reward_margin, first.reward_accuracy) == (0, 0)
    shutil.rmtree(tmp_path / "a")
    said = cli("lora", "-c", config_file(test=True))[1]
    assert f"Test loss {test.loss:.3f}, reward margin {test.reward_margin:.3f}, reward acc" in said
    (Path(config["adapter_path"]) / "reference.safetensors").unlink()
    assert of_kind(train(test=True), "test")[0].reward_margin != pytest.approx(test.reward_margin)
    with pytest.raises(mlxtune.InputError, match=r"reference\.safetensors is missing"):
        train(resume=True, iters=5)
