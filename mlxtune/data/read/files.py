"""Find the files of each split in a folder, and read a file by its suffix."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from mlxtune import notices
from mlxtune.config import Features
from mlxtune.data.encode.forms import field_names
from mlxtune.data.read import arrow, csv_rows, json_rows, text
from mlxtune.data_files import SUFFIXES, named_for_split, only_set
from mlxtune.decoding import not_text
from mlxtune.documents.listing import DOCUMENT_SUFFIXES, OLD_FORMATS
from mlxtune.errors import InputError, format_list, near_miss

Opener = Callable[[Path], IO[bytes]]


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
        raise not_text(name) from None


def find_files(path: Path, split: str, alone: str) -> list[Path]:
    """Find the files of a split, in a folder or beside a file.

    `alone` is the split that a single file, whatever its name, stands for.
    """
    if path.is_file():
        if path.suffix.lower() not in SUFFIXES:
            if fix := OLD_FORMATS.get(path.suffix.lower()):
                raise InputError(f"data: {path} {fix}")
            known = ", ".join(dict.fromkeys([*SUFFIXES, *DOCUMENT_SUFFIXES]))
            raise InputError(f"data: {path} is not one of {known}. Convert it.")
        if path.stem != "train":
            return [path] if split == alone else []
        return [path] if split == "train" else _files_of_split(path.parent, split)
    if found := _files_of_split(path, split):
        return found
    return only_set(path) if split == alone else []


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
    files = named_for_split(folder, split)
    return _one_format(files) if len({file.suffix for file in files}) > 1 else files


def _one_format(files: list[Path]) -> list[Path]:
    names = format_list([str(file) for file in files])
    if chosen := [file for file in files if file.suffix == ".jsonl"]:  # What mlx-lm would read.
        notices.warn("several-formats", f"Of {names}, only JSONL is read.")
        return chosen
    raise InputError(f"data: {names} are the same split in different formats. Keep one format.")
