"""The shipped data set and configs."""

import json
from pathlib import Path

import pytest
import yaml

from examples.function_calling import generate as calls
from examples.preference import generate as pairs
from tests.runs import of_kind


@pytest.mark.parametrize("generate", [calls, pairs])
def test_a_data_set_is_what_its_generator_writes(generate):
    files = generate.files()
    assert {name: (generate.FOLDER / name).read_text() for name in files} == files
    rows = ([json.loads(line) for line in text.splitlines()] for text in files.values())
    asked = [{row.get("prompt") or row["messages"][0]["content"] for row in part} for part in rows]
    assert len(set().union(*asked)) == sum(map(len, asked))


@pytest.mark.parametrize("path", sorted(Path("configs").glob("*.yaml")), ids=str)
def test_a_shipped_config_trains_a_tiny_model(path, train, config):
    settings = yaml.safe_load(path.read_bytes()) | {"iters": 8, "val_batches": 1}
    settings |= {key: config[key] for key in ("model", "adapter_path")}
    first, last = of_kind(train(**settings), "validation")
    assert last.loss < first.loss
