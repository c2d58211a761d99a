"""Read records from files, remembering where each one came from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxtune.errors import InputError, near_miss

MAX_LINE_CHARACTERS = 16 * 2**20


def find_split(data: str, split: str) -> Path | None:
    """The file of `train`, `valid` or `test`. A single file is the training set."""
    path = Path(data)
    if path.is_file():
        return path if split == "train" else None
    if not path.is_dir():
        siblings = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
        meant = near_miss(path.name, siblings)
        raise InputError(
            f"data: there is no folder or file {data}. "
            + (f"Did you mean {path.parent / meant}?" if meant else "Name a folder of JSONL files.")
        )
    file = path / f"{split}.jsonl"
    return file if file.is_file() else None


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON line with its number."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                if line.strip():
                    yield number, _parse(line, f"{path}:{number}")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the file's permissions.") from None


def _parse(line: str, where: str) -> Any:
    if len(line) == MAX_LINE_CHARACTERS:
        raise InputError(f"{where}: a row may hold {MAX_LINE_CHARACTERS:,} characters. Split it.")
    try:
        line.encode()
        return json.loads(line)
    except UnicodeError:
        raise InputError(f"{where}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON at column {error.pos + 1} ({error.msg}). Write one complete"
            " JSON object on each line."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{where}: a value is too deep or too long. Simplify it.") from None
