"""`mlxtune.init`, and rows that are in no file."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

import mlxtune
from mlxtune.config import load_config
from tests import tiny
from tests.commands.test_classes import tickets

ROWS = tickets(billing=10, login=10)
SHORT = {"iters": 1, "sample_prompts": 0, "quiet": True}


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_chooses_what_the_command_does_and_writes_nothing(cli, one_block):
    tiny.write_jsonl(Path("rows.jsonl"), ROWS)
    config = mlxtune.init(model=one_block, data=Path("rows.jsonl"), rank=4, quiet=True)
    assert [file.name for file in Path().iterdir()] == ["rows.jsonl"]
    assert cli("init", "--model", one_block, "--data", "rows.jsonl", "--rank", 4)[0] == 0
    assert config.model_dump() == load_config("config.yaml").model_dump()
    for rows in (ROWS, pd.DataFrame(ROWS), datasets.Dataset.from_list(ROWS)):
        of_rows = mlxtune.init(model=one_block, data=rows, rank=4, quiet=True)
        assert of_rows.model_dump(exclude={"data"}) == config.model_dump(exclude={"data"})


@pytest.mark.parametrize("passes_rows", [False, True])
def test_a_run_on_rows_can_be_scored_on_those_that_it_held_out(cli, one_block, passes_rows):
    config = mlxtune.init(model=one_block, data=pd.DataFrame(ROWS), **SHORT)
    other_rows = tickets(billing=20, login=10) if passes_rows else None
    result = mlxtune.train(config.model_copy(update={"seed": 1}), train_data=other_rows, quiet=True)
    code, shown, said = cli("eval", result.adapter_path, "--json", "--max-tokens", 1)
    assert code == 0, said
    found = json.loads(shown)
    assert found["rows"] == (3 if passes_rows else 2)
    assert found["results"][1]["loss"] == pytest.approx(result.valid_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "Pass model and data"),
        ({"data": []}, "data has no rows"),
        ({"data": ROWS, "epoch": 2}, "epochs"),
        ({"data": [{"a": "b c", "d": "e f"}]}, "prompt_feature='a', completion_feature='d'"),
    ],
)
def test_mistakes_are_explained_in_pythons_words(one_block, settings, words):
    with pytest.raises(mlxtune.InputError, match=words):
        mlxtune.init(model=one_block, quiet=True, **settings)
