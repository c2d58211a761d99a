from functools import cache

import pytest

from mlxtune.vision.tower import Tower
from tests.vision import tiny


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    @cache
    def folder(family="qwen3_vl", **options):
        return tiny.save(tmp_path_factory.mktemp("vision") / family, family, **options)

    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tower_runs(monkeypatch):
    """The token of each image that goes through a tower."""
    tokens = []
    run = Tower.run

    def counted(tower, pictures):
        for picture, levels in run(tower, pictures):
            tokens.append(picture.token)
            yield picture, levels

    monkeypatch.setattr(Tower, "run", counted)
    return tokens
