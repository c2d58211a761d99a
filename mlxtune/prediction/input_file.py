"""The file whose rows are answered. It is read anew for each pass, and never held in memory."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from mlxtune.config import Features
from mlxtune.data.pipeline import plain_opener
from mlxtune.data.read.files import read_file
from mlxtune.data.row_prompts import column_of_bare_text
from mlxtune.data_files import SUFFIXES
from mlxtune.errors import InputError
from mlxtune.prediction.predictor import InputRow


class InputFile:
    """A file with `total` rows, whose `columns` are listed in the order that they first appear.

    Making one reads the whole file, so a broken line is reported before any work is done.
    """

    def __init__(self, path: Path, features: Features) -> None:
        if not path.is_file():
            raise InputError(f"--data: there is no file {path}. Name the file with the rows.")
        self.path = path
        self.suffix = path.suffix.lower()
        if self.suffix not in SUFFIXES:
            raise InputError(f"--data: {path} is not one of {', '.join(SUFFIXES)}. Convert it.")
        if self.suffix == ".txt":  # Its reader puts each line into text_feature.
            features = features.model_copy(update={"text_feature": column_of_bare_text(features)})
        self._features = features
        self._stamp = _stamp_of(path)
        self.digest = digest_of(path)
        self.total = 0
        columns: dict[str, None] = {}
        for row in self.rows():
            self.total += 1
            columns |= dict.fromkeys(row.fields)
        self.columns = list(columns)
        if not self.total:
            raise InputError(f"--data: {path} has no rows.")

    def rows(self) -> Iterator[InputRow]:
        records = read_file(self.path, self._features, plain_opener, as_written=True)
        for number, (line, record) in enumerate(records):
            yield InputRow.of(number, f"{self.path}:{line}", record, self._features)

    def check_unchanged(self) -> None:
        """Raise if the file has been edited, since answers would land in the wrong rows."""
        stamp = _stamp_of(self.path)
        if stamp != self._stamp and digest_of(self.path) != self.digest:
            raise InputError(f"{self.path} changed while it was being read. Put the original back.")
        self._stamp = stamp


def _stamp_of(path: Path) -> tuple[int, ...]:
    facts = path.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
