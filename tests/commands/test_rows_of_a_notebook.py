"""Labels that `datasets` has numbered, and a folder that a second run on rows takes over."""

from pathlib import Path

import datasets
import pytest

import mlxtune
from tests.commands.test_classes import cases, splits, tickets


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_only_a_classifier_is_taught_the_names_of_a_class_label(one_block):
    rows = datasets.Dataset.from_list(tickets(neg=5, pos=5)).class_encode_column("Team")
    rows.to_parquet("rows.parquet")
    for data in (rows, "rows.parquet"):
        config = mlxtune.init(model=one_block, data=data, quiet=True)
        assert config.classes == ("neg", "pos")
        assert {case.expected for case in cases(splits(config).train.sets)} == {"neg", "pos"}
        plain = splits(config.model_copy(update={"classes": None}))
        assert {case.expected for case in cases(plain.train.sets)} == {"0", "1"}


def test_a_run_is_not_scored_on_the_rows_of_an_earlier_one(cli, one_block):
    config = mlxtune.init(model=one_block, data=tickets(a=5, b=5), iters=1, sample_prompts=0)
    mlxtune.train(config, quiet=True)
    mlxtune.train(config.model_copy(update={"valid_fraction": 0.0}), quiet=True)
    assert "does not name its data" in cli("eval", "adapters")[2]
    assert len(list(Path("adapters").glob("*/validation_rows.jsonl"))) == 1
