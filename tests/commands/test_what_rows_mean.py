"""A file trains what it was meant to, or is refused with the fix. A note comes once."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import mlxtune
from tests import tiny
from tests.data import templates

TICKETS = "Ticket ID,Subject,Text,Label\n" + "".join(
    f"{n},About {n},Help with {n},{'billing' if n % 2 else 'login'}\n" for n in range(12)
)
CALL = {"function": {"name": "add", "arguments": {"a": 1}}}
CALLING = {
    "messages": [{"role": "user", "content": "Add."}, {"role": "assistant", "tool_calls": [CALL]}]
}


def answers(labels, key="label"):
    return [{"prompt": f"Q{n}", "completion": f"A{n}", key: x} for n, x in enumerate(labels)]


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(cli, one_block):
    def run(name, rows, *flags, model=one_block):
        if isinstance(rows, str):
            file = Path("rows.csv")
            file.write_text(rows)
        else:
            file = tiny.write_jsonl(Path("rows.jsonl"), rows)
        return cli(name, "--model", model, "--data", file, *flags)

    return run


@pytest.fixture
def first_row(cli, one_block):
    """Of the config that init has written: its text, and the part of it that trains."""

    def read():
        line = cli("data", "-c", "config.yaml", "--val-batches", 0, "--jsonl")[1].splitlines()[0]
        decode = AutoTokenizer.from_pretrained(one_block).decode
        row = json.loads(line)
        row = row.get("chosen", row)
        trained = [
            token for token, wanted in zip(row["tokens"], row["trained"], strict=True) if wanted
        ]
        return decode(row["tokens"]), decode(trained, skip_special_tokens=True).strip()

    return read


@pytest.mark.parametrize(
    ("rows", "prompt", "answer"),
    [
        (TICKETS, "Subject:\nAbout 0\n\ntext:\nHelp with 0", "login"),
        ("Question;Answer\n" + "Why?;So.\nHow?;Thus.\n", "Why?", "So."),
        ([{"sentence": f"S{n}", "label": n % 2} for n in range(6)], "S0", "0"),
        (
            [{"Question": f"Q{n}", "Chosen": "Good", "Rejected": "Bad"} for n in range(6)],
            "Q0",
            "Good",
        ),
        ([{"prompt": f"Q{n}", "response": "R", "Label": "good"} for n in range(6)], "Q0", "R"),
    ],
)
def test_init_finds_the_prompt_and_the_answer(command, first_row, rows, prompt, answer):
    code, _, said = command("init", rows)
    assert code == 0, said
    text, trained = first_row()
    assert f"user\n{prompt}<" in text
    assert trained == answer


@pytest.mark.parametrize(
    ("key", "labels"),
    [
        ("label", ["good", "bad"] * 3),
        ("Label", [1, 0] * 3),
        ("label", [True] * 150 + [False] * 3),
        ("feedback", ["thumbs_up", "thumbs_down"] * 3),
    ],
)
def test_init_knows_good_and_bad_answers(command, cli, key, labels):
    assert command("init", answers(labels, key))[0] == 0
    shown = cli("data", "-c", "config.yaml", "--val-batches", 0, "--jsonl")[1]
    assert sum(not json.loads(line)["label"] for line in shown.splitlines()) == 3


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": f"T{n}", "team": "ab"[n % 2], "urgent": int(n < 3)} for n in range(8)],
        [{"text": f"T{n}", "label": "ab"[n % 2], "category": "cd"[n < 3]} for n in range(8)],
        [{"age": n, "height": 150 + n, "label": "ab"[n % 2]} for n in range(8)],
        [{"english": f"E{n}", "french": f"F{n}"} for n in range(8)],
        answers([1, 0] * 4, "is_verified"),
        [{"prompt": f"Q{n}", "completion": "ny"[n % 2], "label": n % 2} for n in range(8)],
    ],
)
def test_init_names_choices_that_work_and_writes_nothing(command, rows):
    code, _, said = command("init", rows)
    choices = said.partition("one of these:")[2].strip().splitlines()
    assert code == 2, said
    assert len(choices) > 1
    assert not Path("config.yaml").exists()
    for choice in choices:
        code, _, said = command("init", rows, *shlex.split(choice))
        assert code == 0, said
        Path("config.yaml").unlink()


def test_calls_that_the_template_would_drop(command, first_row, tmp_path):
    model = tiny.save(tmp_path / "model", template=templates.NO_MARKER, num_hidden_layers=1)
    code, _, said = command("lora", [CALLING] * 2, model=model)
    assert code == 2
    assert "rows.jsonl:1" in said
    assert "chat_template: chatml" in said
    assert command("init", [CALLING] * 2, model=model)[0] == 0
    assert '"name": "add"' in first_row()[1]


def test_init_suits_grpo_to_short_answers(command, cli):
    tasks = [{"prompt": f"Q{n}", "answer": "yes"} for n in range(16)]
    assert command("init", tasks, "--objective", "grpo", "--rewards", "exact")[0] == 0
    text = Path("config.yaml").read_text()
    assert yaml.safe_load(text)["max_completion_length"] == 32
    assert "Hold out 4 of the 16 rows" in text
    assert "That is 15 iterations" in text
    assert "15 iterations, which is 5 epochs of 12 rows" in cli("plan", "-c", "config.yaml")[2]
    assert "(0%)" not in cli("data", "-c", "config.yaml")[1]


HALF = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo", "weight": 0.5}]
PAIR = {"question": "Why?", "chosen": "So.", "rejected": "No."}


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        (TICKETS, ["--prompt-feature", "Txet"], "no column Txet in rows.csv. Did you mean text?"),
        (TICKETS, ["--prompt-feature", "Text"], "completion_feature"),
        (answers(["good", "bad"]), [], "rows.jsonl:2: label is bad"),
        (answers([1, 1, 0]), [], "objective: kto"),
        (answers(["cat.png"], "image"), [], "vision: false"),
        ([{"messages": HALF}], [], "a weight other than 0 or 1"),
        ([PAIR], ["--objective", "dpo"], "prompt_feature: question"),
        ([{"prompt": "Q", "completion": None, "label": 1}], ["--objective", "kto"], "not null"),
        ([{"messages": HALF[:1]}], ["--chat-template", "none"], "chat_template is none"),
    ],
)
def test_rows_that_would_train_something_else_are_refused(command, rows, flags, words):
    code, _, said = command("lora", rows, *flags)
    assert code == 2, said
    assert words in said
    assert not Path("adapters").exists()


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (answers([1, 0]), ["--unused-columns", "label"]),
        (answers(["cat.png"], "image"), ["--vision", "false"]),
        ([PAIR], ["--objective", "dpo", "--prompt-feature", "question"]),
    ],
)
def test_the_fix_that_a_refusal_names_works(command, rows, flags):
    assert command("data", rows, *flags)[0] == 0


def test_a_note_comes_once(command, cli):
    flags = "--prompt-feature", "Text", "--iters", 1, "--max-seq-length", 36
    said = [command("init", TICKETS, *flags)[2]]
    for later in (
        "plan -c config.yaml",
        "lora -c config.yaml --sample-max-tokens 1",
        "lora --resume --iters 2",
        "eval adapters --max-tokens 1",
        "export adapters --format merged --output merged",
    ):
        code, _, more = cli(*later.split())
        assert code == 0, more
        said.append(more)
    assert ["Ticket ID" in each for each in said] == [True] + [False] * 5
    assert ["cut to 36" in each for each in said] == [False, False, True, False, False, False]


def test_an_export_never_advises_removing_its_sources(command, cli, one_block):
    command("lora", answers([2, 3]), "--iters", 1, "--batch-size", 2)
    for place, what in ((one_block, "the base model"), ("adapters", "the run")):
        code, _, said = cli("export", "adapters", "--format", "merged", "--output", place)
        assert code == 2
        assert f"holds {what}" in said
        assert "emove" not in said


@pytest.mark.parametrize("source", ["file", "own reward", "Python"])
def test_the_commands_that_a_run_suggests_work(config, cli, capsys, source):
    Path("my rewards.py").write_text("def long(completions):\n    return [*map(len, completions)]")
    rows = answers([2, 3, 4, 5])
    config["adapter_path"] = "my run"
    config |= {"data": tiny.write_jsonl(Path("a.jsonl"), rows), "valid_fraction": 0.5, "iters": 1}
    if source == "own reward":
        config |= {"objective": "grpo", "rewards": "my rewards.py:long", "max_completion_length": 3}
    mlxtune.train(config, train_data=rows if source == "Python" else None)
    commands = re.findall(r": mlxtune (.*)", capsys.readouterr().err)
    names = [words.split()[0] for words in commands]
    assert names == (["chat"] if source == "Python" else ["eval", "chat"])
    for words in commands:
        prompt = ["--prompt", "Hi"] if words.startswith("chat") else []
        code, _, said = cli(*shlex.split(words), *prompt, "--max-tokens", 2)
        assert code == 0, said
