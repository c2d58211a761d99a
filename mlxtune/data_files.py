"""Tell by their names which of a folder's files are a data set."""

import re
from pathlib import Path

from mlxtune.errors import InputError

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")
SPLIT_NAMES = {
    "train": ("train",),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test",),
}


def has_data_set(folder: Path) -> bool:
    """Tell whether a folder has files that are read as rows."""
    return _names_a_split(folder) or bool(only_set(folder))


def named_for_split(folder: Path, split: str) -> list[Path]:
    """Find `train.jsonl`, or shards such as `train-00000-of-00002.parquet`, also in `data/`."""
    present = _data_files(folder)
    for name in SPLIT_NAMES[split]:
        for stem in (name, name + r"[-_.]\d[\w.-]*"):
            if files := [file for file in present if re.fullmatch(stem, file.stem, re.IGNORECASE)]:
                return files
    return named_for_split(folder / "data", split) if (folder / "data").is_dir() else []


def only_set(folder: Path) -> list[Path]:
    """Find a folder's only data file, or all its `.txt` files, if none is named for a split."""
    files = _data_files(folder)
    is_one_set = len(files) == 1 or {file.suffix for file in files} == {".txt"}
    return files if is_one_set and not _names_a_split(folder) else []


def _names_a_split(folder: Path) -> bool:
    return any(named_for_split(folder, split) for split in SPLIT_NAMES)


def _data_files(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"data: {folder}: {error.strerror}. Check that it can be read.") from None
    visible = (entry for entry in entries if not entry.name.startswith("."))
    return [entry for entry in visible if entry.suffix.lower() in SUFFIXES]
