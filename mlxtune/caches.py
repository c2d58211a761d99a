"""`mlxtune cache`: show or delete all that mlxtune keeps on disk between runs."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from mlxtune.frozen.store import MODEL_FILE, entries
from mlxtune.places import FROZEN_FOLDER, cache_folder
from mlxtune.text import count, printable, size


def show_cache() -> None:
    by_model: dict[Path, int] = {}
    for path, status in entries():
        by_model[path.parent] = by_model.get(path.parent, 0) + status.st_size
    rows = _tokenized()
    lines = [(sum(rows.values()), f"tokenized rows, in {count(len(rows), 'file')}")] * bool(rows)
    lines += [(total, f"the frozen cache of {_name(folder)}") for folder, total in by_model.items()]
    print(printable(f"{cache_folder()} holds {size(sum(total for total, _ in lines))}."))
    for total, what in sorted(lines, reverse=True):
        print(printable(f"{size(total):>10}  {what}"))


def clear_cache() -> None:
    """Only our own files are deleted. A run that is under way computes again what it misses."""
    rows = _tokenized()
    total = sum(rows.values()) + sum(status.st_size for _, status in entries())
    for path in rows:
        path.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(cache_folder() / FROZEN_FOLDER)
    print(printable(f"Deleted {size(total)} from {cache_folder()}."))


def _tokenized() -> dict[Path, int]:
    patterns = f"{'[0-9a-f]' * 24}-*.rows", "tmp*.partial"
    sizes = {}
    for path in (path for pattern in patterns for path in cache_folder().glob(pattern)):
        with suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    return sizes


def _name(folder: Path) -> str:
    try:
        return os.fsdecode((folder / MODEL_FILE).read_bytes())
    except OSError:
        return "a model"
