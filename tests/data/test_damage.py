"""Caches that are damaged, and files that change while they are read."""

import os
from pathlib import Path

import pytest

import mlxtune
from mlxtune.config import load_config
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.splits import load_splits
from mlxtune.model.files import ModelFiles
from tests import tiny
from tests.oracle import error
from tests.runs import weights


@pytest.fixture
def path(tmp_path):
    return Path(tiny.write_jsonl(tmp_path / "a.jsonl", tiny.texts(12)))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def stored(config, path, cache):
    settings, model = load_config(config | {"data": str(path)}), ModelFiles.find(config["model"])
    return lambda: load_splits(settings, model).train.feeds[0].rows


def zeroed(content, start, count=64):
    return (content[:start] + bytes(count) + content[start + count :])[: len(content)]


def test_a_damaged_cache_is_rebuilt_with_a_notice(stored, cache, caplog):
    expected = [row.to_bytes() for row in stored()]
    [file] = cache.iterdir()
    whole = file.read_bytes()
    stored()
    assert "damaged" not in caplog.text
    damages = [zeroed(whole, start, 200) for start in range(0, len(whole), 200)]
    flipped = bytes([whole[0] ^ 1]) + whole[1:]
    for content in (*damages, flipped, b"", bytes(4), bytes(len(whole)), whole[:-1], whole + b"x"):
        caplog.clear()
        file.write_bytes(content)
        assert [row.to_bytes() for row in stored()] == expected
        assert "a.jsonl is damaged, so it is rebuilt" in caplog.text
        assert file.read_bytes() == whole


def test_no_row_is_read_from_a_cache_that_is_damaged_while_in_use(stored, cache):
    rows = stored()
    tokens = sum(len(row.to_bytes()) for row in rows)
    [file] = cache.iterdir()
    whole = file.read_bytes()
    for content in (zeroed(whole, 100), zeroed(whole, tokens), whole[:100]):
        file.write_bytes(content)
        with pytest.raises(mlxtune.MlxtuneError, match="damaged while it was in use"):
            list(rows)


def test_a_file_that_changes_while_it_is_tokenized_is_not_cached(stored, path, cache, monkeypatch):
    encode, edited = Encoder.__call__, path.read_text().replace("a", "b")

    def edit_and_encode(*arguments):
        path.write_text(edited)
        return encode(*arguments)

    monkeypatch.setattr(Encoder, "__call__", edit_and_encode)
    with pytest.raises(mlxtune.InputError, match=r"a\.jsonl changed while it was being tokenized"):
        stored()
    assert not list(cache.iterdir())


def rewrite(path):
    path.write_text(path.read_text().replace("a", "b"))


def rewrite_and_keep_the_time(path):
    before = path.stat()
    with path.open("r+") as file:
        file.write(path.read_text().replace("a", "b"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    Path(tiny.write_jsonl(path.with_name("new"), tiny.texts(12, seed=1))).replace(path)


def test_a_stream_that_is_edited_stops_and_resumes_exactly(train, path, tmp_path):
    settings = {"data": str(path), "streaming": True, "shuffle_buffer": 3, "iters": 12}
    calm, original = tmp_path / "calm", path.read_text()
    train([lambda _: path.chmod(0o600)], adapter_path=str(calm), **settings)
    for edit in (rewrite, rewrite_and_keep_the_time, replace, Path.unlink):

        def edit_after_step_2(event, edit=edit):
            if event.event == "step" and event.iter == 2:
                edit(path)

        with pytest.raises(mlxtune.InputError, match=r"a\.jsonl changed while the run was stream"):
            train([edit_after_step_2], **settings)
        path.write_text(original)
        train(resume=True, **settings)
        assert error(weights(tmp_path / "run"), weights(calm)) < 1e-6
