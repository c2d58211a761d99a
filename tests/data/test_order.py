"""Epochs, mixtures, hold-outs, streams and the cache."""

import itertools
import json
import os
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxtune
from mlxtune.config import load_config
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.sets import held_out_numbers
from mlxtune.data.splits import load_splits
from mlxtune.model.files import ModelFiles
from tests import tiny
from tests.oracle import error
from tests.runs import of_kind, weights

cached_and_streamed = pytest.mark.parametrize("streaming", [False, True])


@pytest.fixture
def splits(config):
    return lambda **s: load_splits(load_config(config | s), ModelFiles.find(config["model"]))


@pytest.fixture
def file(tmp_path):
    return lambda name, count: tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.texts(count))


def origins(data, batches):
    return [row.origin for done in range(batches) for row in data.train.batch(done)]


@pytest.mark.slow
@cached_and_streamed
@pytest.mark.parametrize("count", [200, 203])
def test_batches_have_rows_of_like_length_and_differ_in_each_epoch(
    splits, tmp_path, streaming, count
):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.texts(count, 20, 400))

    def batches(**settings):
        data = splits(**{"data": path, "batch_size": 4, "streaming": streaming} | settings)
        found = [data.train.batch(done) for done in range(4 * count // data.train.size)]
        data.train.finish_reading()
        return found

    def padding(found):
        lengths = [[row.length for row in batch] for batch in found]
        return sum(4 * max(batch) for batch in lengths) / sum(map(sum, lengths))

    found = batches()
    assert padding(found) < 1.1 < 1.4 < padding(batches(group_by_length=False))
    order = [row.origin for batch in found for row in batch]
    assert all(len(set(order[n * count : (n + 1) * count])) == count for n in range(4))
    assert len({frozenset(row.origin for row in batch) for batch in found}) > 0.95 * len(found)
    assert order == [row.origin for [row] in batches(batch_size=1, grad_accumulation_steps=4)]


@cached_and_streamed
def test_every_row_trains_once_in_each_epoch(splits, file, streaming):
    settings = {"data": file("a", 10), "batch_size": 4, "streaming": streaming, "shuffle_buffer": 4}
    order = origins(splits(**settings), 5)
    assert len(set(order[:10])) == len(set(order[10:])) == 10
    assert order[:10] != order[10:]
    assert order == origins(splits(**settings | {"batch_size": 1}), 20)
    assert order != origins(splits(**settings, seed=1), 5)


def test_epochs(train, cli, config_file):
    assert len(of_kind(train(epochs=1.5, batch_size=4), "step")) == 9
    shown = cli("lora", "-c", config_file(epochs=3), "--iters", 2)[1]
    assert "Iter 2: saved" in shown


@cached_and_streamed
def test_sets_mix_by_weight_and_not_by_size(splits, file, streaming):
    data = [{"path": file("a", 3), "weight": 3}, {"path": file("b", 50), "weight": 1}]
    drawn = origins(splits(data=data, streaming=streaming), 100)
    assert Counter(Path(origin).name[0] for origin in drawn) == {"a": 150, "b": 50}
    assert len(set(drawn)) == 53


def test_sets_without_weights_are_joined(splits, file):
    assert len(set(origins(splits(data=[file("a", 3), file("b", 7)]), 5))) == 10


@cached_and_streamed
def test_a_hold_out_is_never_trained_on(splits, file, streaming):
    data = splits(data=file("a", 40), valid_fraction=0.25, streaming=streaming)
    held = {row.origin for batch in data.valid for row in batch}
    trained = set(origins(data, 30))
    assert (len(held), len(trained), len(held | trained)) == (10, 30, 40)
    other = splits(data=file("a", 40), valid_fraction=0.25, streaming=streaming, seed=1)
    assert held != {row.origin for batch in other.valid for row in batch}


@given(percent=st.integers(1, 50), seed=st.integers(0, 99))
def test_a_hold_out_has_the_size_asked_for(percent, seed):
    picks = list(itertools.takewhile(lambda i: i < 1000, held_out_numbers(percent / 100, seed)))
    assert len(set(picks)) == 10 * percent


def test_without_validation_a_hold_out_is_offered(train, file, caplog):
    assert not of_kind(train(data=file("a", 5)), "validation")
    assert "valid_fraction" in caplog.text


def test_a_validation_set_smaller_than_a_batch(train):
    assert of_kind(train(valid_data=tiny.texts(1, 9, 9), batch_size=4), "validation")[0].tokens == 8


def test_a_stream_resumes_exactly_after_a_broken_row_is_mended(train, file, tmp_path):
    settings = {"streaming": True, "shuffle_buffer": 5, "iters": 25, "neftune_alpha": 5}
    settings |= {"packing": True, "max_seq_length": 30, "data": file("a", 40)}
    train(adapter_path=str(tmp_path / "calm"), **settings)
    path = Path(settings["data"])
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:30], "broken\n", *lines[31:]]))
    with pytest.raises(mlxtune.InputError, match=r"a\.jsonl:31"):
        train(**settings)
    path.write_text("".join(lines[1:]))
    with pytest.raises(mlxtune.InputError, match="data has changed"):
        train(resume=True, **settings)
    path.write_text("".join(lines))
    assert 0 < len(of_kind(train(resume=True, **settings), "step")) < 25
    assert error(weights(tmp_path / "run"), weights(tmp_path / "calm")) < 1e-6


@pytest.mark.slow
@cached_and_streamed
def test_host_memory_does_not_grow_with_the_set(splits, file, streaming):
    def peak(count):
        data = file(f"rows-{count}", count)
        tracemalloc.start()
        train = splits(data=data, streaming=streaming, shuffle_buffer=50).train
        for done in range(count // 2):
            train.batch(done)
        train.finish_reading()
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    assert peak(6000) < peak(2000) + 100_000


def test_the_cache_is_used_until_something_changes(rows, tmp_path, monkeypatch):
    calls = []
    encode = Encoder.__call__

    def counting(*arguments):
        calls.append(arguments)
        return encode(*arguments)

    monkeypatch.setattr(Encoder, "__call__", counting)
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "cache"))
    path, template = tmp_path / "a.jsonl", tmp_path / "t.jinja"
    tiny.write_jsonl(path, [{"prompt": "a", "completion": "b" * 30}])
    template.write_text(tiny.TEMPLATE)
    settings = {"chat_template": str(template), "max_seq_length": 40}
    settings["model"] = tiny.save(tmp_path / "model")
    seen = [rows(path, **settings)]
    assert rows(path, **settings) == seen[0]
    assert len(calls) == 1
    assert "cut to 40 tokens" in rows.said

    def edit_in_place():
        before = path.stat()
        path.write_text(path.read_text().replace('"a"', '"c"'))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def swap_two_tokens():
        file = tmp_path / "model" / "tokenizer.json"
        stored = json.loads(file.read_text())
        vocabulary = stored["model"]["vocab"]
        vocabulary["b"], vocabulary["z"] = vocabulary["z"], vocabulary["b"]
        file.write_text(json.dumps(stored))

    for change in (
        edit_in_place,
        swap_two_tokens,
        lambda: template.write_text("x" + tiny.TEMPLATE),
        lambda: settings.update(train_on="all"),
        lambda: settings.update(max_seq_length=41),
    ):
        change()
        seen.append(rows(path, **settings))
        assert seen[-1] not in seen[:-1]
    assert len(list((tmp_path / "cache").iterdir())) == 4
