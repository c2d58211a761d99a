"""`mlxtune init` on documents and on questions about them, and which questions are held out."""

import shlex
from pathlib import Path

import pytest
import yaml

import mlxtune
from mlxtune.commands.table import parse
from mlxtune.config import load_config
from mlxtune.data.splits import load_splits
from mlxtune.model.files import ModelFiles
from mlxtune.output.report.history import History
from mlxtune.output.report.verdict import judge
from tests import tiny
from tests.commands.conftest import chat
from tests.runs import metrics


def questions(counts):
    """So many questions about each passage, all from one document."""
    return [
        chat(f"{passage} {n}?", "yes") | {"teacher_context": f"Fact {passage}.", "source": "a.md"}
        for passage, count in enumerate(counts)
        for n in range(count)
    ]


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path("Ann's $notes")
    folder.mkdir()
    (folder / "cats.md").write_text("# Cats\n\nA cat purrs when it is content.\n")
    return folder


def commands_in(text):
    lines = [line.strip() for line in text.splitlines()]
    return [shlex.split(line)[1:] for line in lines if line.startswith("mlxtune ")]


def test_the_steps_for_documents_can_be_run_as_printed(notes, cli, one_block):
    flags = "--adapter-path", "my run", "--iters", 2, "--no-group-by-length", "--output", "a b.yaml"
    code, out, said = cli("init", "--model", one_block, "--data", notes, *flags)
    assert code == 0, said
    assert list(Path().iterdir()) == [notes]
    writing, *later = commands_in(out)
    asked = parse(writing)
    assert (asked.command, asked.model, asked.data) == ("questions", one_block, str(notes))
    tiny.write_jsonl(Path(asked.output), questions([3, 3]))
    assert [command[0] for command in later] == ["init", "lora", "eval", "chat"]
    short = [[], ["--sample-max-tokens", 1], ["--max-tokens", 1], ["--prompt=a", "--max-tokens", 1]]
    for command, more in zip(later, short, strict=True):
        code, _, said = cli(*command, *more)
        assert code == 0, said
    assert len(metrics("my run", "step")) == 2
    assert load_config("a b.yaml").group_by_length is False


def test_the_questions_go_beside_the_folder_that_one_is_in(notes, cli, one_block, monkeypatch):
    beside = Path.cwd()
    monkeypatch.chdir(notes)
    writing = commands_in(cli("init", "--model", one_block, "--data", ".")[1])[0]
    assert Path(writing[-1]).parent == beside


def test_a_program_is_told_to_write_questions_first(notes, one_block):
    with pytest.raises(mlxtune.InputError, match=r"data='questions\.jsonl'") as error:
        mlxtune.init(model=one_block, data=notes, quiet=True)
    assert str(notes) in commands_in(str(error.value))[0]


def test_text_files_stay_rows_and_the_other_way_is_named(notes, cli, one_block):
    (notes / "cats.md").rename(notes / "cats.txt")
    code, _, said = cli("init", "--model", one_block, "--data", notes)
    assert (code, Path("config.yaml").exists()) == (0, True)
    assert commands_in(said)[0][0] == "questions"


@pytest.mark.parametrize("form", ["chats", "table"])
def test_a_questions_file_gets_its_settings_and_is_no_classifier(cli, one_block, tmp_path, form):
    rows = questions([10] * 4)
    for number, row in enumerate(rows):
        row["source"] = f"{number // 20}.md"
        if form == "table":
            asked = row.pop("messages")[0]["content"]
            row |= {"question": asked, "answer": ["yes", "no"][number % 2]}
    data, output = tiny.write_jsonl(tmp_path / "q.jsonl", rows), tmp_path / "config.yaml"
    code, _, said = cli("init", "--model", one_block, "--data", data, "--output", output)
    assert code == 0, said
    written = yaml.safe_load(output.read_text())
    assert not written.keys() & {"classes", "early_stopping_patience"}
    as_measured = {
        "objective": "sft",
        "train_on": "assistant",
        "num_layers": -1,
        "lora_parameters": {"rank": 16},
        "batch_size": 8,
        "epochs": 8,  # So few rows get more than the usual 3.
        "preferred_adapter": "last",
    }
    assert {key: written[key] for key in as_measured} == as_measured


@pytest.mark.parametrize("adapter", ["best", "last"])
def test_the_last_adapter_is_named_if_asked_although_validation_got_worse(
    train, config, taught, caplog, adapter
):
    caplog.set_level("INFO", "mlxtune")
    rows = {"train_data": [chat("a", "meow")], "valid_data": [chat("a", "mewo")]}
    settings = {key: taught[key] for key in ("model", "lora_parameters", "num_layers")}
    length = {"iters": 30, "steps_per_eval": 3, "batch_size": 1, "learning_rate": 1e-2}
    train(**rows, **settings, **length, preferred_adapter=adapter)
    run = Path(config["adapter_path"])
    is_best = adapter == "best"
    assert f"mlxtune chat {run / 'best' if is_best else run}\n" in caplog.text
    assert ("overfitting" in caplog.text) == is_best
    assert any("folder best" in each for each in judge(History.read(run)).findings) == is_best


def held_out_lines(config, data, **settings):
    config = load_config(config | {"data": data, "valid_fraction": 0.4} | settings)
    [held] = load_splits(config, ModelFiles.of(config)).held_out
    return {held.place(index)[1] for index in range(len(held))}


def test_every_passage_keeps_a_question_in_training(config, tmp_path):
    rows = questions([1, 2, 1, 5, 2, 1, 1, 2, 8, 1, 2, 2])
    rows.append(rows[0])
    data = tiny.write_jsonl(tmp_path / "q.jsonl", rows)
    # Without a source they are ordinary rows, which are held out as they always were.
    plain = [{key: row[key] for key in ("messages", "teacher_context")} for row in rows]
    plain_data = tiny.write_jsonl(tmp_path / "plain.jsonl", plain)

    def passages_lost(held):
        trained = {row["teacher_context"] for line, row in enumerate(rows, 1) if line not in held}
        return 12 - len(trained)

    for seed in range(4):
        drawn = held_out_lines(config, plain_data, seed=seed)
        held = held_out_lines(config, data, seed=seed)
        assert passages_lost(drawn) > passages_lost(held) == 0
        assert held < drawn
        assert len(drawn - held - {len(rows)}) == passages_lost(drawn)
        assert (1 in held) == (len(rows) in held)
