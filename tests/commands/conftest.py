import pytest

import mlxtune
from tests import tiny


def chat(request, answer):
    turns = {"user": request, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def animal_chats(count):
    """Most have the same answer, which even a tiny model learns in a few steps."""
    return [chat(f"{n} cat", "meow" if (n + 1) % 7 else "purr") | {"n": n} for n in range(count)]


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    """Each takes seconds, and tests/test_report.py looks at them."""
    monkeypatch.setattr("mlxtune.evaluation.compare.write_report", lambda folder: folder)


@pytest.fixture(scope="session")
def taught(tmp_path_factory, one_block):
    """The settings of a run that has learned the usual answer, and has held some rows out."""
    folder = tmp_path_factory.mktemp("taught")
    settings = {
        "model": one_block,
        "data": tiny.write_jsonl(folder / "chats.jsonl", animal_chats(60)),
        "adapter_path": str(folder / "run"),
        "lora_parameters": {"keys": ["lm_head", "mlp.up_proj", "mlp.down_proj"], "scale": 5},
        "num_layers": 1,
        "train_on": "assistant",
        "valid_fraction": 0.2,
        "iters": 50,
        "save_every": 5,
        "learning_rate": 1e-2,
        "warmup_ratio": 0.2,
        "lr_schedule": "cosine",
    }
    mlxtune.train(settings, quiet=True)
    return settings
