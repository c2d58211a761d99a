"""`teacher: self` and `teacher_context`, against plain autodiff on two forward passes."""

import gc
import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load

import mlxtune
from mlxtune.device import meter
from mlxtune.engine import Engine
from mlxtune.frozen import cache, segments
from mlxtune.session.session import Session
from tests import oracle, tiny
from tests.runs import of_kind, weights

SELF = {"objective": "distill", "teacher": "self"}
TIDES = "Tides: at Brest the sea is lowest at four, and highest six hours later."
WINDS = "Winds: it blows from the west all winter."


def chat(question, answer, **fields):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages} | fields


# The first two begin alike far into their answers, and only their contexts tell them apart.
ROWS = [
    chat("What do the notes say?", "The notes say, in short, this: four.", teacher_context=TIDES),
    chat("What do the notes say?", "The notes say, in short, this: west.", teacher_context=WINDS),
    chat("When is it high?", "At ten.", teacher_context=TIDES),
    chat("Who are you?", "A model."),
]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """A model with larger weights. To the usual one a context matters little more than rounding."""
    folder = tiny.save(tmp_path_factory.mktemp("models") / "attentive", num_hidden_layers=2)
    file = f"{folder}/model.safetensors"
    larger = {
        name: 3 * value if "_proj" in name or "head" in name else value
        for name, value in mx.load(file).items()
    }
    mx.eval(larger)
    mx.save_safetensors(file, larger)
    return folder


def two_passes(tokenizer, row):
    """Return the student's tokens, the teacher's, and how many at the end of both are trained."""
    context = row.get("teacher_context")
    if "text" in row:
        own = [*tokenizer.encode(row["text"]), tiny.EOS]
        return own, [*tokenizer.encode(f"{context}\n\n{row['text']}"), tiny.EOS], len(own) - 1
    system = [{"role": "system", "content": context}] if context else []
    own, longer = (
        tokenizer.apply_chat_template(start + row["messages"])[:-1]  # Nothing follows the stop.
        for start in ([], system)
    )
    return own, longer, len(row["messages"][-1]["content"]) + 1


def plain_step(student, teacher, passes):
    def log_softmax(model, tokens, trained):
        return nn.log_softmax(model(mx.array([tokens[:-1]]))[0, -trained:])

    def loss():
        total = 0
        for own, longer, trained in passes:
            wanted = log_softmax(teacher, longer, trained)
            total += (wanted.exp() * (wanted - log_softmax(student, own, trained))).sum()
        return total / sum(trained for _, _, trained in passes)

    value, grads = nn.value_and_grad(student, loss)()
    return value.item(), dict(tree_flatten(grads))


def with_adapter(folder, adapter):
    """Load a model with mlx-lm, and let only what the adapter holds train."""
    model, tokenizer = load(folder, adapter_path=str(adapter))
    model.freeze()
    modules = dict(model.named_modules())
    for name in weights(adapter):
        path, _, key = name.rpartition(".")
        modules[path].unfreeze(keys=key, recurse=False)
    return model, tokenizer


def differences(train, config, scratch, rows, teacher=None, **settings):
    """Compare the second step of a run that continues an adapter, and is resumed after its first.

    So the base, the teacher and the student all differ. With SGD at a rate of 1, the change of the
    weights is the gradient.
    """
    start, first = scratch / "start", scratch / "first"
    config |= {"val_batches": 0} | settings
    train(adapter_path=str(start), train_data=tiny.texts(4), learning_rate=1e-2, iters=2)
    config |= SELF | {
        "optimizer": "sgd",
        "resume_adapter_file": str(start),
        "batch_size": len(rows),
    }
    config["teacher"] = teacher or "self"
    train(train_data=rows, iters=1, learning_rate=0.05)
    shutil.copytree(config["adapter_path"], first)
    [step] = of_kind(train(train_data=rows, iters=2, learning_rate=1, resume=True), "step")
    before, after = weights(first), weights(config["adapter_path"])

    student, tokenizer = with_adapter(config["model"], first)
    its_teacher = load(teacher)[0] if teacher else with_adapter(config["model"], start)[0]
    loss, grads = plain_step(student, its_teacher, [two_passes(tokenizer, row) for row in rows])
    found = {name: before[name] - after[name] for name in before}
    errors = abs(step.loss / loss - 1), oracle.error(found, grads)
    print(f"loss {loss:.4f}, off by {errors[0]:.1e}; gradient off by {errors[1]:.1e}")
    return errors


OUTER_KEYS = ["self_attn.q_proj", "model.embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fine_tune_type": "full", "grad_checkpoint": True, "tile_tokens": 20},
        {"lora_parameters": {"keys": OUTER_KEYS}},
        {"fine_tune_type": "dora", "offload": "all"},
        {"num_layers": 1, "cache_frozen": True},
    ],
    ids=["lora", "full", "embedding and head", "streamed dora", "frozen cache"],
)
def test_the_loss_and_gradient_are_those_of_two_plain_passes(train, config, tmp_path, settings):
    assert max(differences(train, config, tmp_path, ROWS, **settings)) < 1e-4


def test_so_are_they_for_plain_texts_and_another_teacher(train, config, tmp_path, one_block):
    rows = [
        {"text": f"Both of them begin alike, {end}", "teacher_context": context}
        for end, context in (("and one is of tides.", TIDES), ("but one is of winds.", WINDS))
    ]
    assert max(differences(train, config, tmp_path, rows, teacher=one_block)) < 1e-4


def first_loss(config, rows):
    """Return the plain loss of a model that is still its own teacher."""
    model, tokenizer = load(config["model"])
    return plain_step(model, model, [two_passes(tokenizer, row) for row in rows])[0]


def test_the_setting_is_for_rows_without_a_context_and_is_learnt(train, config):
    rows = [ROWS[1], ROWS[3]]
    events = train(train_data=rows, valid_data=rows, teacher_context=TIDES, iters=10, **SELF)
    first, last = (event.loss for event in of_kind(events, "validation"))
    expected = first_loss(config, [ROWS[1], ROWS[3] | {"teacher_context": TIDES}])
    assert first == pytest.approx(expected, rel=1e-4)
    assert last < first / 2


def test_a_model_from_python_teaches_itself_the_rows_that_are_passed_to_step(config):
    model, tokenizer = load(config["model"])
    settings = SELF | {"adapter_path": config["adapter_path"]}
    trainer = mlxtune.Trainer(settings, model=model, tokenizer=tokenizer, quiet=True)
    assert trainer.step(ROWS).loss == pytest.approx(first_loss(config, ROWS), rel=1e-4)


def test_on_policy_the_teacher_reads_the_sampled_tokens_after_its_context(
    train, config, monkeypatch
):
    def noting(*arguments):
        samples[:] = real(*arguments)
        return samples

    samples, real = [], Session.sample
    monkeypatch.setattr(Session, "sample", noting)
    rows = [{"prompt": "Say something.", "teacher_context": TIDES}]
    settings = {"on_policy": True, "beta": 0, "max_completion_length": 12, "batch_size": 1}
    [step] = of_kind(train(train_data=rows, iters=1, val_batches=0, **SELF, **settings), "step")

    model, tokenizer = load(config["model"])
    messages = [{"role": "system", "content": TIDES}, {"role": "user", "content": "Say something."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    own, sampled = list(map(int, samples[0].tokens)), int(sum(samples[0].weights))
    expected, _ = plain_step(model, model, [(own, prompt + own[-sampled:], sampled)])
    assert step.loss == pytest.approx(expected, rel=1e-4)


def questions_about(contexts, each):
    return [
        chat(f"{n}: what is it?", f"{n} is the answer.", teacher_context=context)
        for n in range(each)
        for context in contexts
    ]


def test_a_context_runs_once_though_its_rows_are_in_many_batches(
    train, config, computed, own_cache, monkeypatch
):
    """Most rows are beyond the cutter's sample, and the contexts make several groups."""
    monkeypatch.setattr(segments, "_SAMPLED_ROWS", 2)
    monkeypatch.setattr(cache, "GROUP_TOKENS", 450)
    rows = questions_about([letter * 300 + "." for letter in "XYZ"], each=6)
    settings = SELF | {"train_data": rows, "val_batches": 0, "cache_frozen": False, "iters": 10}
    train(**settings)
    tokenizer = load(config["model"])[1]
    read = "".join(tokenizer.decode(segment.tokens[:-1].tolist()) for segment in computed)
    assert [read.count(letter) for letter in "XYZ"] == [300] * 3
    stored = sum(file.stat().st_size for file in (own_cache / "frozen").glob("*/*"))
    assert stored < 18 * 70 * 32 * 4  # A row has fewer than 70 tokens after its context.


def test_stored_states_serve_only_the_same_context_and_the_same_start(
    train, config, tmp_path, computed, own_cache
):
    def first_step(**changes):
        computed.clear()
        events = train(**settings | changes, overwrite=True)
        return of_kind(events, "step")[0].loss

    file = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[3:])
    settings = SELF | {"data": file, "teacher_context": TIDES, "batch_size": 1, "iters": 1}
    settings |= {"val_batches": 0, "cache_frozen": False}
    loss = first_step()
    assert (first_step(), computed) == (loss, [])
    expected = first_loss(config, [ROWS[3] | {"teacher_context": WINDS}])
    assert first_step(teacher_context=WINDS) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(mlxtune.InputError, match="its rows, a teacher_context"):
        train(resume=True, **settings | {"iters": 2})
    start = shutil.copytree(config["adapter_path"], tmp_path / "start")
    first_step(resume_adapter_file=str(start))
    assert computed


@pytest.fixture
def rises(monkeypatch):
    """How far MLX's memory rises each time that the teacher's blocks run."""

    def noting(*arguments):
        before = meter.active_bytes()
        mx.reset_peak_memory()
        hidden = hidden_states(*arguments)
        found.append(mx.get_peak_memory() - before)
        return hidden

    found, hidden_states = [], Engine.hidden_states
    monkeypatch.setattr(Engine, "hidden_states", noting)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "full"])
def test_there_is_no_second_copy_of_the_weights(config, tmp_path, rises, own_cache, kind):
    """The run is resumed with an empty cache, so the first values come from their file."""

    def live_bytes(name, **changes):
        gc.collect()
        before = meter.active_bytes()
        trainer = mlxtune.Trainer(
            settings | changes | {"adapter_path": str(tmp_path / name)},
            train_data=ROWS[2:3],
            quiet=True,
        )
        trainer.fit()
        return meter.active_bytes() - before

    model = tiny.save(
        tmp_path / "deep", hidden_size=192, intermediate_size=384, num_hidden_layers=12
    )
    weight_bytes = Path(model, "model.safetensors").stat().st_size
    settings = {"model": model, "fine_tune_type": kind, "optimizer": "sgd", "iters": 1}
    settings |= {"batch_size": 1, "val_batches": 0, "cache_frozen": False}
    plain = live_bytes("plain")
    assert live_bytes("self", **SELF) - plain < weight_bytes / 100
    shutil.rmtree(own_cache / "frozen")
    rises.clear()
    assert live_bytes("self", resume=True, iters=2) - plain < weight_bytes / 100
    assert 0 < max(rises) < weight_bytes / 5


def test_the_plan_grows_with_the_context(cli, config_file):
    def planned(length, **changes):
        settings = SELF | {"teacher_context": "x" * length, "max_seq_length": 4096} | changes
        return json.loads(cli("plan", "-c", config_file(**settings), "--json")[1])["teacher_bytes"]

    assert planned(10) < planned(3000) < planned(10, streaming=True)


@pytest.mark.slow
def test_a_run_can_be_tested_and_evaluated(cli, train, config, tmp_path):
    data = tmp_path / "data"
    for split in ("train", "test"):
        tiny.write_jsonl(data / f"{split}.jsonl", ROWS)
    train(data=str(data), iters=10, **SELF)
    code, shown, said = cli("eval", config["adapter_path"], "--json", "--max-tokens", 1)
    assert code == 0, said
    results = json.loads(shown)["results"]
    assert results[0]["loss"] == pytest.approx(first_loss(config, ROWS), rel=1e-4)
    [test] = of_kind(train(data=str(data), test=True, train=False), "test")
    assert test.loss == pytest.approx(results[-1]["loss"], rel=1e-4)
    assert test.loss < results[0]["loss"]


def test_without_a_context_it_has_nothing_to_teach(train, caplog):
    with pytest.raises(mlxtune.InputError, match="nothing to teach, since no training row"):
        train(**SELF)
    train(iters=1, streaming=True, **SELF)
    assert "first rows have no teacher_context" in caplog.text
    [step] = of_kind(train(iters=1, sft_weight=0.5, overwrite=True, **SELF), "step")
    assert step.loss > 1


def test_the_setting_needs_distillation(train):
    with pytest.raises(
        mlxtune.InputError, match="teacher_context is set, but the objective is sft"
    ):
        train(objective="sft", teacher_context=TIDES)


def test_a_folder_named_self_is_dot_slash_self(
    train, config, tmp_path, one_block, monkeypatch, caplog
):
    shutil.copytree(one_block, tmp_path / "self")
    monkeypatch.chdir(tmp_path)
    settings = SELF | {"train_data": ROWS, "batch_size": 4, "iters": 1}
    [step] = of_kind(train(**settings), "step")
    assert step.loss == pytest.approx(first_loss(config, ROWS), rel=1e-4)
    assert "write teacher: ./self" in caplog.text
    with pytest.raises(mlxtune.InputError, match="the teacher has changed"):
        train(resume=True, **settings | {"teacher": "./self"})
    monkeypatch.chdir(one_block)  # A stored path would now be looked up where the run began.
    assert of_kind(train(resume=True, train_data=ROWS, batch_size=4, iters=2), "step")
