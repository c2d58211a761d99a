"""The sets that a config names, each as parts that can be read from start to end."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.config import Config, Features, HubSet
from mlxtune.data.read import arrow
from mlxtune.data.read.files import Opener, check_hub_name, find_files, read_file
from mlxtune.data.read.text import Records
from mlxtune.data_files import SPLIT_NAMES
from mlxtune.documents.folder import (
    READING_VERSION,
    documents_beside_rows,
    is_documents,
    passages_of,
)
from mlxtune.documents.listing import Listing, list_documents
from mlxtune.errors import InputError, format_list

GivenData = Mapping[str, Sequence[Any] | None]
"""Records that a Python caller passes in place of files, by split."""

_HASHED_UP_TO_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Part:
    """A file, a split on the Hub, a caller's `sequence`, or the passages of some `documents`.

    `version` changes whenever the records may have, and is None if there is no telling. The
    relative paths of images start at `folder`.
    """

    name: str
    features: Features
    records: Callable[[Opener], Records]
    version: Callable[[], str | None] = lambda: None
    sequence: Sequence[Any] | None = None
    folder: Path = Path()
    documents: Listing | None = None

    @property
    def may_vary(self) -> bool:
        """Whether it is a caller's own kind of sequence, which may give another row each time."""
        return self.sequence is not None and type(self.sequence) not in (list, tuple)

    def origin(self, line: int) -> str:
        """Name a record for the user, as in "train.jsonl:7" or "train_data[6]"."""
        if self.documents:
            return f"passage {line} of {self.name}"
        return f"{self.name}:{line}" if self.sequence is None else f"{self.name}[{line}]"


@dataclass(frozen=True)
class Source:
    """One data set, and its share of the rows that are trained on."""

    name: str
    weight: float
    parts: dict[str, list[Part]]


def find_sources(config: Config, given: GivenData) -> list[Source]:
    """Find the sets that a command needs."""
    sources = _sources(config, given, _needed_splits(config))
    if not config.hf_dataset and any(Path(entry.path).is_file() for entry in config.data_sets):
        roles = [
            f"{format_list([part.name for part in parts])} is the {split} set"
            for source in sources
            for split, parts in source.parts.items()
            if parts
        ]
        found = "; ".join(roles) or "it has no set that this command needs"
        notices.inform("data-is-a-file", f"data names a file: {found}.")
    if not config.hf_dataset and config.trains and given.get("train") is None:
        for entry in config.data_sets:
            _warn_of_unread_documents(Path(entry.path))
    return sources


def _warn_of_unread_documents(path: Path) -> None:
    if names := documents_beside_rows(path):
        found = [file for split in SPLIT_NAMES for file in find_files(path, split, "train")]
        rows = format_list([str(file.relative_to(path)) for file in found])
        notices.warn(
            "documents-not-read",
            f"{path} is read as a data set, because of {rows}. So its documents"
            f" ({format_list(names)}) are not trained on. To train on all as documents, move"
            f" {rows} into a new subfolder.",
        )


def training_sources(config: Config, fetch: bool = False) -> list[Source]:
    """Find what a run with these settings trains on. Sets on the Hub are only found by `fetch`."""
    is_here = not config.hf_dataset and all(Path(entry.path).exists() for entry in config.data_sets)
    if not is_here and not fetch:
        return []
    training = config.model_copy(update={"train": True, "test": False})
    sources = _sources(training, {}, _needed_splits(training))
    return [source for source in sources if source.parts["train"]]


def evaluation_parts(config: Config) -> list[Part]:
    """Find the test sets that a config names, or if there are none, its validation sets."""
    sources = _sources(config, {}, ["test", "valid"])
    return _parts_of(sources, "test") or _parts_of(sources, "valid")


def _needed_splits(config: Config) -> list[str]:
    splits = []
    if config.trains:
        splits.append("train")
        if config.val_batches:
            splits.append("valid")
    if config.test:
        splits.append("test")
    return splits


def _parts_of(sources: Sequence[Source], split: str) -> list[Part]:
    return [part for source in sources for part in source.parts[split]]


def _sources(config: Config, given: GivenData, splits: list[str]) -> list[Source]:
    """Find these splits, among the `given` rows first. Sets without weights are joined into one."""
    own = {}
    for split in splits:
        rows = given.get(split)
        if rows is not None:
            own[split] = [_given_part(split, rows, config)]
    splits = [split for split in splits if split not in own]
    if not config.names_data or ("train" in own and not splits):
        return [Source("train_data", 1, own)]
    if config.hf_dataset:
        found = [_configured_set(entry, splits) for entry in config.hf_dataset]
    else:
        found = [
            _named_set(entry.path, entry.weight or 1, splits, config) for entry in config.data_sets
        ]
    if "train" in own or config.hf_dataset or not any(entry.weight for entry in config.data_sets):
        joined = {split: _parts_of(found, split) for split in splits}
        found = [Source(", ".join(source.name for source in found), 1, joined)]
    found[0].parts.update(own)
    return found


def _given_part(split: str, rows: Sequence[Any], config: Config) -> Part:
    def records(_: Opener) -> Records:
        return ((index, rows[index]) for index in range(len(rows)))

    return Part(f"{split}_data", config.features, records, sequence=rows)


def _named_set(name: str, weight: float, splits: list[str], config: Config) -> Source:
    """Find the splits of an entry of `data`: a folder, a file, or a name on the Hub."""
    path = Path(name)
    parts = {}
    alone = "train" if config.trains else "test"
    if is_documents(path):
        for split in splits:
            parts[split] = [_documents_part(path, config)] if split == alone else []
    elif path.exists():
        for split in splits:
            files = find_files(path, split, alone)
            parts[split] = [_file_part(file, config.features) for file in files]
    else:
        check_hub_name(name)
        complaint = f"data: there is no folder {name}"
        loaded = arrow.load_dataset(name, complaint, streaming=config.streaming)
        for split in splits:
            key = next((key for key in SPLIT_NAMES[split] if key in loaded), None)
            parts[split] = [_hub_part(f"{name} {key}", loaded[key], config.features)] if key else []
    return Source(name, weight, parts)


def _configured_set(entry: HubSet, splits: list[str]) -> Source:
    """Load the splits of an entry of `hf_dataset`."""
    parts: dict[str, list[Part]] = {split: [] for split in splits}
    for split in splits:
        if chosen := getattr(entry, f"{split}_split"):
            complaint = f"hf_dataset: {entry.path} ({chosen}) could not be loaded from here"
            loaded = arrow.load_dataset(entry.path, complaint, **(entry.config | {"split": chosen}))
            parts[split].append(_hub_part(f"{entry.path} {chosen}", loaded, entry.features))
    return Source(entry.path, 1, parts)


def _hub_part(name: str, rows: Any, features: Features) -> Part:
    arrow.leave_images_encoded(rows.info.features)
    version = getattr(rows, "_fingerprint", None)
    return Part(name, features, lambda _: arrow.numbered(rows), lambda: version)


def _file_part(path: Path, features: Features) -> Part:
    records = partial(read_file, path, features)
    version = partial(_version, path)
    return Part(str(path), features, records, version, folder=path.absolute().parent)


def _documents_part(path: Path, config: Config) -> Part:
    """Return a part with a text for each passage. Notes on the files come as it is tokenized."""
    if config.streaming:
        raise InputError(
            f"data: {path} is read as documents, which cannot be streamed. Set streaming: false."
            " They are read one at a time in any case."
        )
    listing = list_documents(path)

    def records(_: Opener) -> Records:
        for number, passage in enumerate(passages_of(listing, warn=lambda key, note: None), 1):
            yield number, {config.features.text_feature: passage.with_title}

    def version() -> str:
        versions = [_version(file) for file in listing.files]
        return hashlib.sha256(ascii([READING_VERSION, listing, versions]).encode()).hexdigest()

    return Part(str(path), config.features, records, version, documents=listing)


def _version(path: Path) -> str | None:
    """Return what changes whenever a file does: its digest, or for a large file its status.

    Reading a large file would cost what the cache saves. Any edit changes its ctime.
    """
    try:
        facts = path.stat()
        if facts.st_size > _HASHED_UP_TO_BYTES:
            return f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None  # Reading it will say why.
