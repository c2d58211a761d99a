"""The frozen cache is never stale, and never in the way."""

import errno
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections import namedtuple
from pathlib import Path
from unittest.mock import Mock

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.device import system
from mlxtune.frozen import cache, store
from mlxtune.session.cache_filling import report_cache
from mlxtune.text import size
from tests import tiny
from tests.oracle import error
from tests.runs import of_kind, weights

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def config(config, three_blocks):
    return config | {"model": three_blocks, "num_layers": 1, "cache_frozen": True, "val_batches": 1}


@pytest.fixture
def run(train, config):
    """A function that trains, and returns the adapter."""

    def trained_adapter(*arguments, **changes):
        train(*arguments, **changes)
        return weights(config["adapter_path"])

    return trained_adapter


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


@pytest.mark.slow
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


@pytest.fixture
def disk(monkeypatch):
    """Makes the disk so many bytes large."""

    def resize(total):
        usage = namedtuple("Usage", "free")
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(total - sum(stored().values())))

    return resize


@pytest.mark.parametrize(("settings", "most"), [({}, 10_000), ({"cache_limit": "1GB"}, 50_000)])
def test_it_takes_a_tenth_of_the_free_disk_or_up_to_half_if_told(train, disk, settings, most):
    disk(100_000)
    train(**settings, iters=11)
    assert most / 2 < sum(stored().values()) <= most


def test_it_is_not_chosen_for_speed_if_it_would_take_more_than_a_tenth(train, disk, caplog):
    caplog.set_level("INFO")
    disk(300_000)
    settings = {"cache_frozen": "auto", "iters": 33, "val_batches": 0}
    train(**settings)
    assert not stored()
    assert "more than 30.0 KB, which is a tenth of the free disk" in caplog.text
    train(**settings, cache_limit="1GB")
    assert sum(stored().values()) > 30_000


@pytest.mark.parametrize("choice", ["auto", True])
def test_it_takes_more_than_a_tenth_if_the_run_needs_it_to_fit(
    train, disk, tmp_path, monkeypatch, caplog, choice
):
    model = tiny.save(tmp_path / "model", intermediate_size=2048, num_hidden_layers=40)  # 32 MB
    settings = {"model": model, "cache_frozen": choice, "iters": 2, "val_batches": 0}
    settings |= {"train_data": tiny.texts(4, 30, 30)}  # 15 kB
    before = mx.get_active_memory()
    monkeypatch.setattr(system, "process_bytes", lambda: 10**9 + mx.get_active_memory() - before)
    disk(50_000)
    [plan] = of_kind(train(**settings, memory_budget=10**9 + 50 * 10**6), "plan")
    assert (plan.cached_blocks, plan.weights_on_disk) == (39, False)
    assert sum(stored().values()) > 14_000
    assert "takes no more" not in caplog.text


def test_a_run_can_say_what_it_left_and_how_to_delete_that(config, cli, caplog, own_cache):
    caplog.set_level("INFO")
    for choice in (False, True):
        assert "mlxtune cache" not in caplog.text
        trainer = mlxtune.Trainer(config | {"cache_frozen": choice}, quiet=True)
        trainer.fit()
        report_cache(trainer.session)
    assert f"keeps {size(sum(stored().values()))} in {own_cache}" in caplog.text
    assert cli(*re.findall("`mlxtune (.+?)`", caplog.messages[-1])[0].split())[0] == 0
    assert not stored()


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


@pytest.mark.slow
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


def test_nothing_is_deleted_that_is_not_ours(train, disk, cli, own_cache, tmp_path):
    names = ["download.partial", "tmpa1b2c3d4.partial", f"{'a' * 24}-notes.rows"]
    names += ["frozen/mine/thesis.txt", "frozen/mine/model.txt", f"frozen/{'a' * 24}/{'b' * 32}"]
    theirs = [own_cache / name for name in names]
    train()
    theirs.append(next(iter(stored())).with_name("notes.txt"))
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
        os.utime(path, (0, 0))
    data = tiny.write_jsonl(tmp_path / "new" / "train.jsonl", tiny.texts(8, seed=9))
    disk(40_000)
    train(data=data)  # It tokenizes, and evicts.
    assert all(path.exists() for path in theirs)
    assert cli("cache", "--clear")[0] == 0
    assert {path for path in own_cache.rglob("*") if path.is_file()} == set(theirs)


def test_what_a_killed_tokenizing_left_goes_after_a_day(train, own_cache, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        patch.setattr("mlxtune.data.cache.write_store", Mock(side_effect=KeyboardInterrupt))
        train()
    [left] = own_cache.iterdir()
    train(iters=1)
    assert left.exists()
    os.utime(left, (0, 0))
    train(data=tiny.write_jsonl(tmp_path / "new" / "train.jsonl", tiny.texts(4)), iters=1)
    assert not left.exists()
