"""Find the files of each split in a folder, and read a file by its suffix."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from mlxtune import notices
from mlxtune.config import Features
from mlxtune.data.encode.forms import field_names
from mlxtune.data.read import arrow, csv_rows, json_rows, text
from mlxtune.errors import InputError, format_list, near_miss

Opener = Callable[[Path], IO[bytes]]

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")
SPLIT_NAMES = {
    "train": ("train",),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test",),
}


def read_file(
    path: Path,
    features: Features,
    opener: Opener,
    more_names: Sequence[str] = (),
    as_written: bool = False,
) -> text.Records:
    """Read a file's records, in the format that its suffix names.

    A table's header is the line that has one of the usual names, or of `more_names`. A table
    that is to be written again is read `as_written`, with its own names and its empty rows.
    """
    name, suffix = str(path), path.suffix.lower()
    try:
        with opener(path) as file:
            if suffix == ".parquet":
                yield from arrow.read_parquet(file, name)
            elif suffix in (".csv", ".tsv") and as_written:
                yield from csv_rows.read_csv_as_written(file, name, field_names(features))
            elif suffix in (".csv", ".tsv"):
                yield from csv_rows.read_csv(file, name, field_names(features), more_names)
            elif suffix == ".txt":
                yield from text.read_plain(file, name, features.text_feature)
            else:
                yield from json_rows.read_json(file, name)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}. Check that it can be read.") from None
    except UnicodeError:
        raise text.not_text(name) from None


def find_files(path: Path, split: str, alone: str) -> list[Path]:
    """Find the files of a split, in a folder or beside a file.

    `alone` is the split that a single file, whatever its name, stands for.
    """
    if path.is_file():
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(f"data: {path} is not one of {', '.join(SUFFIXES)}. Convert it.")
        if path.stem != "train":
            return [path] if split == alone else []
        return [path] if split == "train" else _files_of_split(path.parent, split)
    if found := _files_of_split(path, split):
        return found
    files = _data_files(path)
    names_no_split = not any(_files_of_split(path, other) for other in SPLIT_NAMES)
    is_one_set = len(files) == 1 or {file.suffix for file in files} == {".txt"}
    return files if names_no_split and is_one_set and split == alone else []


def check_hub_name(data: str) -> None:
    """Refuse what is more likely a mistyped folder than a data set on the Hub."""
    path = Path(data)
    folder = next(parent for parent in (*path.parents, Path()) if parent.is_dir())
    missing, *rest = path.relative_to(folder).parts
    meant = near_miss(missing, (entry.name for entry in folder.iterdir()))
    hub_like = re.fullmatch(r"\w[\w.-]*/[\w.-]+", data) and path.suffix.lower() not in SUFFIXES
    if meant and folder.joinpath(meant, *rest).exists():
        hint = f"Did you mean {folder.joinpath(meant, *rest)}?"
    elif hub_like and folder == Path():
        return
    else:
        hint = "Check the path."
    raise InputError(f"data: there is no folder or file {data}. {hint}")


def _files_of_split(folder: Path, split: str) -> list[Path]:
    """Find `train.jsonl`, or shards such as `train-00000-of-00002.parquet`, also in `data/`."""
    present = _data_files(folder)
    for name in SPLIT_NAMES[split]:
        for stem in (name, name + r"[-_.]\d[\w.-]*"):
            files = [file for file in present if re.fullmatch(stem, file.stem, re.IGNORECASE)]
            if len({file.suffix for file in files}) > 1:
                return _one_format(files)
            if files:
                return files
    return _files_of_split(folder / "data", split) if (folder / "data").is_dir() else []


def _one_format(files: list[Path]) -> list[Path]:
    names = format_list([str(file) for file in files])
    if chosen := [file for file in files if file.suffix == ".jsonl"]:  # What mlx-lm would read.
        notices.warn("several-formats", f"Of {names}, only JSONL is read.")
        return chosen
    raise InputError(f"data: {names} are the same split in different formats. Keep one format.")


def _data_files(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"data: {folder}: {error.strerror}. Check that it can be read.") from None
    visible = (entry for entry in entries if not entry.name.startswith("."))
    return [entry for entry in visible if entry.suffix.lower() in SUFFIXES]
