import pytest

from mlxtune.frozen import cache
from tests import tiny


@pytest.fixture(scope="session")
def three_blocks(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "deep")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def computed(monkeypatch):
    """Each segment that runs through the frozen blocks, as often as it does."""

    def noting(wanted, tile_tokens):
        for tile, lines in tiles(wanted, tile_tokens):
            segments.extend(lines)
            yield tile, lines

    segments, tiles = [], cache._tiles
    monkeypatch.setattr(cache, "_tiles", noting)
    return segments
