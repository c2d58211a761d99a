"""A classifier's data: its columns, its classes and its held-out rows."""

import csv
import json
import random
from collections import Counter
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import mlxtune
from mlxtune.config import Config, load_config
from mlxtune.data.cases import cases_at
from mlxtune.data.splits import load_held_out, load_splits
from mlxtune.model.files import ModelFiles
from mlxtune.session.inference import settings_for_use
from tests import tiny

COLUMNS = {"prompt_feature": "Note", "completion_feature": "Team"}


def tickets(**sizes):
    """Make so many rows of each class, sorted by class."""
    labels = [label for label, size in sizes.items() for _ in range(size)]
    return [{"Note": f"help me {n}", "Team": label} for n, label in enumerate(labels)]


def write(rows, name="rows.csv"):
    if name.endswith(".jsonl"):
        return tiny.write_jsonl(Path(name), rows)
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return name


def splits(config):
    config = load_config(config)
    return load_splits(config, ModelFiles.of(config))


def cases(sets):
    return cases_at([(rows, index) for rows in sets for index in range(len(rows))])


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def init(one_block):
    return lambda data, **more: mlxtune.init(model=one_block, data=data, quiet=True, **more)


@pytest.fixture
def by_hand(one_block):
    """The settings of a short run, as one would write them without init."""
    return COLUMNS | {"model": one_block, "data": "rows.csv", "classes": "auto", "iters": 1}


def test_columns_are_recognized_by_their_values(cli, one_block):
    # The label `question` is also a usual name of a column, and must not be taken for the header.
    write(tickets(question=6, billing=6))
    code, _, said = cli("init", "--model", one_block, "--data", "rows.csv")
    assert code == 0, said
    written = yaml.safe_load(Path("config.yaml").read_text())
    assert written.items() >= (COLUMNS | {"classes": ["billing", "question"]}).items()


def test_ids_dates_and_the_labels_number_stay_out_of_the_prompt(init, caplog):
    rows = [
        {"ticketId": f"case no {n}", "Opened": f"Jan {n + 1}, 2024", "Subject": f"about {n}"}
        | row
        | {"label": int(row["Team"] == "login"), "Price": n * 1.5}
        for n, row in enumerate(tickets(billing=6, login=6))
    ]
    rows[0]["Subject"] = ""
    config = init(write(rows), valid_fraction=0)
    assert (config.prompt_feature, config.completion_feature) == (("Subject", "Note"), "Team")
    assert "It will not see ticketId, Opened, label, Price" in caplog.text
    first, second, *_ = cases(splits(config).train.sets)
    assert first.request == "Note:\nhelp me 0"
    assert second.request == "Subject:\nabout 1\n\nNote:\nhelp me 1"


@pytest.mark.parametrize(
    "answers",
    [
        [n % 30 for n in range(90)],
        [f"city {n}" if n < 20 else "Paris" for n in range(90)],
        [f"I am an assistant that was made by team {n % 2}." for n in range(90)],
    ],
)
def test_answers_that_merely_repeat_are_no_classes(init, answers):
    rows = [{"question": f"ask {n}", "answer": answer} for n, answer in enumerate(answers)]
    assert init(rows).classes is None
    assert len(init(rows, classes="auto").classes) == len(set(answers))


def test_classes_can_be_turned_off(init):
    assert init(tickets(a=6, b=6), classes=None, **COLUMNS).classes is None


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["no", "yes"], ("no", "yes")),
        (["007", "1e3", "null"], ("007", "1e3", "null")),
        ([True, False], ("false", "true")),
        ([10, 9], ("9", "10")),
        (["a, b", "c: #d"], ("a, b", "c: #d")),
    ],
)
def test_classes_are_what_the_model_is_taught_to_write(cli, one_block, labels, classes):
    rows = [{"Note": f"help me {n}", "Team": label} for n, label in enumerate(labels * 4)]
    code, _, said = cli("init", "--model", one_block, "--data", write(rows, "rows.jsonl"))
    assert code == 0, said
    assert load_config("config.yaml").classes == classes
    decode = AutoTokenizer.from_pretrained(one_block).decode
    examples = [row.examples[0] for row in splits("config.yaml").train.sets[0]]
    taught = {decode(each.tokens[each.weights != 0], skip_special_tokens=True) for each in examples}
    assert taught == set(classes)


def test_a_list_of_labels_is_read_as_it_is_written():
    Path("run.yaml").write_text("classes: [no, on, 007, 1.10, null]\nprompt_feature: [no, 01]")
    config = load_config("run.yaml")
    assert config.classes == ("no", "on", "007", "1.10", "null")
    assert config.prompt_feature == ("no", "01")
    for wrong in ([], ["a"], ["a", "a"], ["a", " "], [["a"], ["b"]], True):
        with pytest.raises(mlxtune.InputError, match="classes is"):
            load_config({"classes": wrong})


@pytest.mark.parametrize("columns", ["Note,Team", "[Note, Team]"])
def test_the_flag_takes_several_columns(cli, one_block, columns):
    write([row | {"Reply": "ok"} for row in tickets(a=2)])
    flags = "--prompt-feature", columns, "--completion-feature", "Reply"
    shown = cli("data", "--model", one_block, "--data", "rows.csv", *flags)[1]
    assert "Note:\nhelp me 0\n\nTeam:\na<" in shown


def test_a_missing_column_of_the_prompt_is_named(by_hand):
    write(tickets(a=2, b=2))
    with pytest.raises(mlxtune.InputError, match=r"rows\.csv:2: the row has no Subject"):
        splits(by_hand | {"prompt_feature": ["Subject", "Note"]})


def test_a_run_stores_what_auto_stands_for(by_hand):
    write(tickets(login=3, billing=3))
    mlxtune.train(by_hand, quiet=True)
    stored = json.loads(Path("adapters/adapter_config.json").read_text())
    assert stored["classes"] == ["billing", "login"]
    assert settings_for_use("adapters", Config(classes="auto")).classes == ("billing", "login")

    write(tickets(login=3, refund=3))
    continued = by_hand | {"resume_adapter_file": "adapters", "adapter_path": "next"}
    data = splits(continued)
    assert data.encoder.classes == ("billing", "login", "refund")


@pytest.mark.parametrize("split", ["train", "test"])
def test_an_answer_outside_the_classes_is_refused(by_hand, split):
    for name in ("train", "test"):
        write(tickets(login=1, billing=1, Billing=name == split), f"{name}.csv")
    settings = by_hand | {"data": ".", "train": True, "test": True}
    splits(settings | {"classes": None})  # The rows that this caches must not hide the mistake.
    with pytest.raises(mlxtune.InputError, match=rf'{split}\.csv:4: .* Did you mean "billing"'):
        splits(settings | {"classes": ["billing", "login"]})


def test_a_row_without_a_label_is_skipped_with_a_note(by_hand, caplog):
    write([*tickets(a=2, b=2), {"Note": "new", "Team": None}], "rows.jsonl")
    assert splits(by_hand | {"data": "rows.jsonl"}).encoder.classes == ("a", "b")
    assert "(rows.jsonl:5) was skipped" in caplog.text


def test_each_class_is_held_out_in_proportion_and_keeps_rows(by_hand):
    rows = tickets(large=60, middle=20, pair=2, single=1, copies=1)
    write([*rows, rows[-1]])
    for seed in range(3):
        data = splits(by_hand | {"valid_fraction": 0.1, "seed": seed})
        held = Counter(case.expected for case in cases(data.held_out))
        assert held == {"large": 6, "middle": 2, "pair": 1}
        assert len({case.expected for case in cases(data.train.sets)}) == 5


def test_held_out_rows_are_found_again_by_their_content(by_hand):
    rows = tickets(a=10, b=10)
    write(rows)
    trainer = mlxtune.Trainer(by_hand | {"valid_fraction": 0.2}, quiet=True)
    trainer.fit()
    held = {case.request for case in cases(trainer.session.data.held_out)}
    random.Random(0).shuffle(rows)
    write(rows + [{"Note": f"new {n}", "Team": "a"} for n in range(30)])
    config = settings_for_use("adapters", Config())
    found = load_held_out(config, ModelFiles.of(config), {"adapters": config}, -1)
    assert {case.request for case in cases(found.test.sets)} == held
    assert len(held) == 4


@pytest.mark.parametrize("command", ["data", "init"])
def test_doubtful_labels_are_pointed_out(cli, one_block, command):
    rows = tickets(billing=20, Billing=1, **{"log in": 5, "log_in": 6, "C": 5, "C++": 5, "C#": 5})
    write([*rows, {"Note": "help me 0", "Team": "C"}])
    flags = "--prompt-feature", "Note", "--completion-feature", "Team"
    code, shown, said = cli(command, "--model", one_block, "--data", "rows.csv", *flags)
    assert code == 0, said
    said += shown
    assert '"Billing" (1 row, first at rows.csv:22) beside "billing" (20 rows' in said
    assert said.count(" beside ") == 2
    assert 'little to learn from: "Billing" (1).' in said
    assert '"billing" at rows.csv:2 and "C" at rows.csv:49' in said


def test_data_counts_the_classes(cli, by_hand):
    write(tickets(a=10, b=20))
    Path("run.yaml").write_text(yaml.safe_dump(by_hand | {"valid_fraction": 0.1}))
    lines = [line.split() for line in cli("data", "-c", "run.yaml")[1].splitlines()]
    assert lines[-3:] == [["Class", "Training", "Validation"], ["b", "18", "2"], ["a", "9", "1"]]
