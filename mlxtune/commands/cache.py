"""`mlxtune cache`: show or delete all that mlxtune keeps on disk between runs."""

import argparse
import os
from pathlib import Path

from mlxtune.data import cache_files
from mlxtune.errors import MlxtuneError
from mlxtune.frozen import store
from mlxtune.places import PROFILES_FOLDER, cache_folder
from mlxtune.text import count, printable, size


def run(arguments: argparse.Namespace) -> None:
    if arguments.clear:
        _clear()
    else:
        _show()


def _show() -> None:
    by_model: dict[Path, int] = {}
    for path, status in store.entries():
        by_model[path.parent] = by_model.get(path.parent, 0) + status.st_size
    lines = [
        (total, f"the frozen cache of {_model_name(folder)}") for folder, total in by_model.items()
    ]
    files = _tokenized_files()
    if files:
        lines.append((sum(files.values()), f"tokenized rows, in {count(len(files), 'file')}"))
    if profiles := _profile_files():
        lines.append((sum(profiles.values()), f"{count(len(profiles), 'profile')} of the GPU"))
    print(printable(f"{cache_folder()} holds {size(sum(total for total, _ in lines))}."))
    for total, what in sorted(lines, reverse=True):
        print(printable(f"{size(total):>10}  {what}"))


def _clear() -> None:
    """Delete only mlxtune's own files. A run that is under way computes again what it misses."""
    files = _tokenized_files() | _profile_files()
    total = sum(files.values()) + store.used_bytes()
    try:
        for path in files:
            path.unlink(missing_ok=True)
        store.clear()
    except OSError as error:
        raise MlxtuneError(
            f"{error.filename} could not be deleted: {error.strerror}. Check its permissions."
        ) from None
    print(printable(f"Deleted {size(total)} from {cache_folder()}."))


def _tokenized_files() -> dict[Path, int]:
    """Return the size of each file of tokenized rows."""
    found = cache_files.finished(cache_folder()) | cache_files.unfinished(cache_folder())
    return {path: status.st_size for path, status in found.items()}


def _profile_files() -> dict[Path, int]:
    """Return the size of each measured profile."""
    paths = (cache_folder() / PROFILES_FOLDER).glob(24 * "[0-9a-f]" + ".json")
    return {path: path.stat().st_size for path in paths}


def _model_name(folder: Path) -> str:
    try:
        return os.fsdecode((folder / store.MODEL_FILE).read_bytes())
    except OSError:
        return "a model"
