"""Tokenize a set once. Its rows are kept under a key of all that decides them."""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mlxtune import notices
from mlxtune.atomic import flush
from mlxtune.data import cache_files
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.pipeline import Place, one_pass
from mlxtune.data.read.sources import Part
from mlxtune.data.store import DamagedStoreError, RowStore, write_store
from mlxtune.data.summary import Summary
from mlxtune.errors import InputError, MlxtuneError
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.places import cache_folder
from mlxtune.rows import Row

FORMAT_VERSION = 7  # Part of the key, so raise it with any change to the store or to encoding.
_VERSIONS_KEPT = 4
_ABANDONED_SECONDS = 86400


def tokenized(parts: Sequence[Part], encoder: Encoder) -> RowStore:
    """Return the rows of these parts from the cache. Tokenize them first, if they are not in it."""
    versions = [part.version() for part in parts]
    summary = Summary()
    rows = _with_progress(parts, encoder, summary)  # Nothing is read unless this is iterated.
    if None in versions or not encoder.images.allow_caching:
        return temporary(parts, rows, summary)
    names = [part.name for part in parts]
    features = [part.features.model_dump(exclude=_unset(part)) for part in parts]
    family = _digest([Path(name).absolute() for name in names])  # All versions of these files.
    key = _digest([FORMAT_VERSION, encoder.key, names, features, versions])
    path = cache_folder() / f"{family}-{key}.rows"
    try:
        with suppress(OSError), path.open("rb") as file:
            return RowStore(file, parts)
    except DamagedStoreError:
        notices.warn(
            "damaged-token-cache",
            f"The token cache of {names[0]} is damaged, so it is rebuilt ({path}).",
        )
    try:
        return _fill(path, family, parts, _if_unchanged(rows, parts, versions), summary)
    except OSError as error:
        raise MlxtuneError(
            f"The cache {path.parent} could not be written: {error.strerror}. Make room, name"
            " another folder in MLXTUNE_CACHE, or set streaming: true."
        ) from None


def temporary(
    parts: Sequence[Part], rows: Iterable[tuple[Place, Row]], summary: Summary
) -> RowStore:
    """Write the rows to a store that is gone with the process."""
    with tempfile.TemporaryFile() as file:
        write_store(file, rows, summary)
        return RowStore(file, parts)


def _if_unchanged(
    rows: Iterable[tuple[Place, Row]], parts: Sequence[Part], versions: Sequence[str | None]
) -> Iterator[tuple[Place, Row]]:
    """Pass the rows on, and then raise if a part has changed since it had these `versions`.

    The rows of an edited file must not be kept under the key of what it held before.
    """
    yield from rows
    for part, version in zip(parts, versions, strict=True):
        if part.version() != version:
            raise InputError(
                f"{part.name} changed while it was being tokenized. Run the command again when"
                " the file is complete."
            )


def _fill(
    path: Path,
    family: str,
    parts: Sequence[Part],
    rows: Iterable[tuple[Place, Row]],
    summary: Summary,
) -> RowStore:
    """Write a store to `path`, and open it.

    Several runs or ranks may fill the same path at once. So each writes a file of its own, where
    `atomic.replacing` would give them all the same one.
    """
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".partial", f"{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "w+b") as file:
            write_store(file, rows, summary)
            flush(Path(name))
            Path(name).replace(path)
            _tidy(path.parent, family)
            return RowStore(file, parts)
    finally:
        Path(name).unlink(missing_ok=True)


def _tidy(folder: Path, family: str) -> None:
    """Drop the oldest versions of one set, and what killed runs left."""
    versions = cache_files.finished(folder, family)
    old = sorted(versions, key=lambda path: versions[path].st_mtime)[:-_VERSIONS_KEPT]
    cutoff = time.time() - _ABANDONED_SECONDS
    unfinished = cache_files.unfinished(folder)
    abandoned = [path for path, status in unfinished.items() if status.st_mtime < cutoff]
    for path in old + abandoned:
        with suppress(OSError):  # Another run may be doing the same.
            path.unlink()


def _with_progress(
    parts: Sequence[Part], encoder: Encoder, summary: Summary
) -> Iterator[tuple[Place, Row]]:
    with ProgressBar(f"Tokenizing {parts[0].name}", "rows") as bar:
        for count, item in enumerate(one_pass(parts, encoder, summary, bar.open), 1):
            bar.update(count)
            yield item


def _unset(part: Part) -> set[str]:
    """Return the names of features that stay out of the key, since they decide nothing here."""
    return set() if part.features.prompt_columns else {"prompt_columns"}


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
