"""An export that fails or is killed leaves nothing that could be taken for a result."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mlxtune.exporting.staging import staged

WRITING = """
import pathlib, sys
from mlxtune.exporting.staging import staged
with staged(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("kind", ["gguf", "gguf-adapter", "peft", "merged"])
def test_a_disk_that_fills_at_any_point_is_reported(exported, cli, config, kind, tmp_path):
    _, _, whole = exported(kind, lora_parameters={"rank": 2})
    size = max(file.stat().st_size for file in whole.parent.rglob("*") if file.is_file())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    output = tmp_path / "full" / kind
    for room in (10, size // 2, size - 300, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            code, _, said = cli(
                "export", config["adapter_path"], "--format", kind, "--output", output
            )
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert code == 1
        assert "could not be written" in said
        assert not list(output.parent.iterdir())


def test_what_a_killed_export_left_goes_with_the_next_but_a_running_one_stays(exported, tmp_path):
    command = [sys.executable, "-c", WRITING, tmp_path / "out" / "other"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        [leftover] = (tmp_path / "out").iterdir()
        with staged(tmp_path / "out" / "meanwhile") as partial:
            partial.touch()
        assert (leftover / "other").read_text() == "half"
        process.kill()
    assert not leftover.name.startswith(".")
    _, said, _ = exported("gguf")
    left = {path.name for path in (tmp_path / "out").iterdir()}
    assert left == {"gguf", "gguf.md", "Modelfile", "meanwhile"}
    assert f"Removed {leftover}" in said


def test_sigterm_ends_an_export_cleanly(exported, monkeypatch):
    def terminate(_):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr("gguf.GGUFWriter.write_ti_data_to_file", terminate)
    code, said, output = exported("gguf")
    assert code == 143
    assert "stopped by SIGTERM" in said
    assert not list(output.parent.iterdir())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("kind", ["gguf", "merged"])
def test_an_export_onto_exfat(exported, monkeypatch, kind):
    """There macOS keeps a file's attributes in `._NAME`, and renames that along with `NAME`."""

    def sidecar(path):
        return Path(path).with_name(f"._{Path(path).name}")

    def written(path, *arguments, **options):
        for each in (path, path.parent, *path.parent.iterdir()):
            if "unfinished" in str(each.parent) and not each.name.startswith("._"):
                sidecar(each).touch()
        return write_text(path, *arguments, **options)

    def renamed(source, target):
        replace(source, target)
        if sidecar(source).exists():
            replace(sidecar(source), sidecar(target))

    write_text, replace = Path.write_text, os.replace
    monkeypatch.setattr(Path, "write_text", written)
    monkeypatch.setattr(os, "replace", renamed)
    code, said, output = exported(kind)
    assert code == 0, said
    assert output.exists() and sidecar(output).exists()


def test_a_folder_that_is_only_named_like_an_unfinished_export_stays(tmp_path):
    kept = tmp_path / "mlxtune-unfinished-export-to-look-at"
    kept.mkdir()
    with staged(tmp_path / "new") as partial:
        partial.touch()
    assert kept.exists()
