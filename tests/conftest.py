import os
import shutil
import sys

import pytest
import yaml
from hypothesis import settings

import mlxtune
from mlxtune.cli import main
from mlxtune.device import footprint, retries
from tests import tiny

pytest_plugins = ["tests.speed", "tests.browser"]

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MLX_ENABLE_TF32"] = "0"  # On a GPU, float32 has to mean float32.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out the tests marked as slow.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    os.environ["MLXTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(autouse=True)
def without_waiting(monkeypatch):
    """Linux's footprint does not lag, and no GPU here has to recover."""
    monkeypatch.setattr(footprint, "LAG_SECONDS", 0 if sys.platform == "linux" else 6)
    monkeypatch.setattr(retries, "PAUSE_SECONDS", 0)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "llama", num_hidden_layers=2)


@pytest.fixture(scope="session")
def one_block(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "small", num_hidden_layers=1)


@pytest.fixture(scope="session")
def data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for seed, (split, count) in enumerate({"train": 22, "valid": 5, "test": 6}.items()):
        tiny.write_jsonl(folder / f"{split}.jsonl", tiny.texts(count, seed=seed))
    return str(folder)


@pytest.fixture
def config(model_folder, data_folder, tmp_path):
    """The settings of a short run."""
    return {
        "model": model_folder,
        "data": data_folder,
        "adapter_path": str(tmp_path / "run"),
        "iters": 4,
        "batch_size": 2,
        "learning_rate": 1e-3,
    }


@pytest.fixture
def train(config):
    """Run with some settings changed. Returns the events."""

    def run(callbacks=(), train_data=None, valid_data=None, **changes):
        events = []
        data = {"train_data": train_data, "valid_data": valid_data}
        mlxtune.train(config | changes, [events.append, *callbacks], quiet=True, **data)
        return events

    return run


@pytest.fixture
def config_file(config, tmp_path):
    def write(**changes):
        path = tmp_path / "run.yaml"
        path.write_text(yaml.safe_dump(config | changes))
        return str(path)

    return write


@pytest.fixture
def stored_copy(tmp_path, monkeypatch):
    """Work in a copy of a folder of tests/stored."""
    return lambda name: monkeypatch.chdir(shutil.copytree(f"tests/stored/{name}", tmp_path / name))


@pytest.fixture
def cli(capsys):
    """Run the command line. Returns its exit code, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
