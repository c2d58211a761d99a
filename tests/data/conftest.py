import json

import pytest
from transformers import AutoTokenizer

from mlxtune.config import Config
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.model.files import ModelFiles


@pytest.fixture(scope="session")
def prompt_format(model_folder):
    files = ModelFiles.find(model_folder)
    return PromptFormat(Config(), files, files.tokenizer())


@pytest.fixture(scope="session")
def tokenizer(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


@pytest.fixture
def rows(cli, config_file):
    """What `mlxtune data --jsonl` prints, with its notices as `rows.said`."""

    def run(data, **settings):
        data = data if isinstance(data, list) else str(data)
        code, shown, run.said = cli("data", "-c", config_file(data=data, **settings), "--jsonl")
        assert code == 0, run.said
        return [json.loads(line) for line in shown.splitlines()]

    return run


@pytest.fixture
def refusal(cli, config_file):
    def run(data, **settings):
        code, _, said = cli("data", "-c", config_file(data=str(data), **settings))
        assert code == 2
        return said[said.index("error: ") :]

    return run
