"""The frozen cache is never stale, and never in the way."""

import errno
import os
import stat
import subprocess
import sys
import tempfile
from collections import namedtuple
from pathlib import Path

import mlx.core as mx
import pytest

from mlxtune.frozen import cache, store
from tests import tiny
from tests.oracle import error
from tests.runs import of_kind, weights

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def config(config, three_blocks):
    return config | {"model": three_blocks, "num_layers": 1, "cache_frozen": True, "val_batches": 1}


@pytest.fixture
def run(train, config):
    """Returns the adapter."""
    return lambda *arguments, **changes: (
        train(*arguments, **changes) and weights(config["adapter_path"])
    )


def stored():
    return {path: status.st_size for path, status in store.entries()}


def test_weights_that_are_edited_in_place_are_noticed(train, tmp_path):
    sizes = {"intermediate_size": 8192, "num_hidden_layers": 2}  # Too large to be sampled whole.
    model = tiny.save(tmp_path / "model", **sizes)
    train(model=model, iters=1)
    file = Path(model, "model.safetensors")
    was, tensors = file.stat(), weights(model, file.name)
    tensors["model.layers.0.input_layernorm.weight"] *= 3
    mx.save_safetensors(str(tmp_path / "edited.safetensors"), tensors, {"format": "pt"})
    with file.open("r+b") as target:
        target.write((tmp_path / "edited.safetensors").read_bytes())
    os.utime(file, ns=(was.st_atime_ns, was.st_mtime_ns))
    cached, plain = (train(model=model, iters=1, cache_frozen=c) for c in (True, False))
    assert of_kind(cached, "step")[0].loss == pytest.approx(of_kind(plain, "step")[0].loss)


@pytest.mark.parametrize(
    "change", [{"num_layers": 2}, {"cpu_float32": False}, {"max_seq_length": 15}]
)
def test_what_the_entries_depend_on_is_in_their_key(run, tmp_path, own_cache, monkeypatch, change):
    model = tiny.save(tmp_path / "model", dtype=mx.bfloat16)
    run(model=model)
    after_another = run(model=model, **change)
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "empty"))
    assert error(after_another, run(model=model, **change)) == 0


@pytest.mark.parametrize("damage", ["a bit", "cut", "empty", "swapped", "a folder"])
def test_a_damaged_entry_is_computed_again(run, caplog, damage):
    rows = tiny.texts(8, 20, 20)
    expected = run(train_data=rows, val_batches=0)
    first, second, *_ = stored()
    original = first.read_bytes()
    first.unlink()
    if damage == "a folder":
        first.mkdir()
    else:
        flipped = bytes([original[0] ^ 1]) + original[1:]
        kinds = {"a bit": flipped, "cut": original[:-9], "swapped": second.read_bytes()}
        first.write_bytes(kinds.get(damage, b""))
    assert error(run(train_data=rows, val_batches=0), expected) == 0
    if damage != "a folder":
        assert "is damaged, so it is computed again" in caplog.text
        assert first.read_bytes() == original


def test_a_full_disk_only_costs_time(run, cli, caplog, monkeypatch):
    def full(*arguments, **options):
        if "frozen" in str(options.get("dir")) and len(stored()) >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return mkstemp(*arguments, **options)

    expected, mkstemp = run(), tempfile.mkstemp
    cli("cache", "--clear")
    monkeypatch.setattr(tempfile, "mkstemp", full)
    assert error(run(), expected) == 0
    assert caplog.text.count("takes no more: No space left") == 1
    assert len(stored()) == 3


def test_clearing_it_in_the_middle_of_a_run_only_costs_time(run, cli):
    expected = run()
    assert error(run([lambda event: cli("cache", "--clear")]), expected) == 0


def test_what_was_used_longest_ago_makes_room(train, computed):
    def use(seed):
        computed.clear()
        rows = tiny.texts(6, 500, 500, seed)  # 0.38 MB
        train(train_data=rows, val_batches=0, iters=3, cache_limit="1MB")
        assert sum(stored().values()) <= 10**6
        return bool(computed)

    assert [use(seed) for seed in (1, 2, 1, 3, 1, 2)] == [True, True, False, True, False, True]


def test_rows_that_would_pass_the_limit(train, caplog):
    settings = {"train_data": tiny.texts(20, 500, 500), "val_batches": 0, "cache_limit": "1MB"}
    caplog.set_level("INFO")
    plain = train(**settings, iters=20, cache_frozen="auto")
    assert "more than 1.00 MB, which is cache_limit" in caplog.text
    assert not stored()
    cached = train(**settings, iters=20)
    assert 0.9e6 < sum(stored().values()) <= 1e6
    assert "takes no more" in caplog.text
    assert of_kind(cached, "step")[-1].loss == pytest.approx(of_kind(plain, "step")[-1].loss, 1e-4)


def test_half_of_the_free_disk_stays_free(train, monkeypatch):
    usage = namedtuple("Usage", "free")
    monkeypatch.setattr(
        store.shutil, "disk_usage", lambda _: usage(40_000 - sum(stored().values()))
    )
    train()
    assert 10_000 < sum(stored().values()) <= 20_000


def test_an_interrupted_fill_keeps_its_finished_groups(train, computed, monkeypatch):
    def interrupted(*arguments):
        if len(stored()) > 4:
            raise KeyboardInterrupt
        fill(*arguments)

    fill = cache.FrozenCache.fill
    monkeypatch.setattr(cache, "GROUP_TOKENS", 40)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache.FrozenCache, "fill", interrupted)
        train()
    assert 4 < len(stored()) < 10
    train()
    assert len(computed) == len(stored()) == 10


def test_two_runs_fill_at_once(run, cli, config_file, tmp_path):
    expected, files = run(iters=11), stored()
    cli("cache", "--clear")
    command = [sys.executable, "-m", "mlxtune", "lora", "-c", config_file(iters=11)]
    runs = [subprocess.Popen([*command, "--adapter-path", tmp_path / name]) for name in "ab"]
    assert [process.wait() for process in runs] == [0, 0]
    assert [error(weights(tmp_path / name), expected) for name in "ab"] == [0, 0]
    assert stored() == files


def test_it_is_private(train, own_cache):
    train()
    paths = [own_cache, *own_cache.rglob("*")]
    assert len(paths) > 10
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


def test_the_command_shows_and_clears_only_what_we_keep(train, cli, own_cache, config):
    assert "holds 0 B" in cli("cache")[1]
    train()
    (own_cache / "notes.txt").write_text("mine")
    shown = cli("cache")[1]
    assert f"the frozen cache of {config['model']}" in shown
    assert "tokenized rows, in 2 files" in shown
    assert cli("cache", "--clear")[0] == 0
    assert [path.name for path in own_cache.iterdir()] == ["notes.txt"]
