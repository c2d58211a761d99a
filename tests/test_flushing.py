"""On macOS, only F_FULLFSYNC makes the drive write out its own cache."""

import errno
import fcntl
import os

import pytest

from mlxtune import atomic
from mlxtune.errors import MlxtuneError
from mlxtune.exporting.staging import staged


@pytest.fixture
def macos(monkeypatch):
    """Gives the inodes that were flushed in each way. The drive may answer with an error."""

    def imitate(error=None):
        def control(descriptor, command):
            assert command == fcntl.F_FULLFSYNC
            if error:
                raise OSError(error, os.strerror(error))
            fully.add(os.fstat(descriptor).st_ino)

        fully, plainly = set(), set()
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", control)
        monkeypatch.setattr(os, "fsync", lambda each: plainly.add(os.fstat(each).st_ino))
        return fully, plainly

    return imitate


def test_checkpoints_tokens_and_exports_reach_the_drive(macos, train, tmp_path, monkeypatch):
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "cache"))
    fully, plainly = macos()
    train(iters=1, val_batches=0)
    with staged(tmp_path / "export") as partial:
        partial.touch()
    rows = next((tmp_path / "cache").glob("*.rows"))
    paths = [rows, tmp_path / "run" / "checkpoint.safetensors", tmp_path / "export", tmp_path]
    assert {path.stat().st_ino for path in paths} <= fully
    assert not plainly


def test_a_file_system_without_it_gets_fsync(macos, tmp_path):
    _, plainly = macos(errno.ENOTSUP)
    atomic.write_json(tmp_path / "file", 1)
    assert (tmp_path / "file").stat().st_ino in plainly


def test_a_drive_that_fails_is_reported(macos, tmp_path):
    macos(errno.EIO)
    with pytest.raises(MlxtuneError, match="could not be written"):
        atomic.write_json(tmp_path / "file", 1)
