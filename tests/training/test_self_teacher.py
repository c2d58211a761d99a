"""`teacher: self` and `teacher_context`, against plain autodiff on two forward passes."""

import shutil

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load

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
