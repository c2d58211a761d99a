"""The sets that a config names, each as parts that can be read from start to end."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mlxtune.config import Config, Features, HubSet
from mlxtune.data.read import arrow
from mlxtune.data.read.files import SPLIT_NAMES, Opener, check_hub_name, find_files, read_file
from mlxtune.data.read.text import Records
from mlxtune.errors import format_list

log = logging.getLogger(__name__)

GivenData = Mapping[str, Sequence[Any] | None]
"""Records that a Python caller passes in place of files, by split."""

_HASHED_UP_TO_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Part:
    """A file, a split on the Hub, or a caller's `sequence`.

    `version` changes whenever the records may have, and is None if there is no telling. The
    relative paths of images start at `folder`.
    """

    name: str
    features: Features
    records: Callable[[Opener], Records]
    version: Callable[[], str | None] = lambda: None
    sequence: Sequence[Any] | None = None
    folder: Path = Path()

    def origin(self, line: int) -> str:
        return f"{self.name}:{line}" if self.sequence is None else f"{self.name}[{line}]"


@dataclass(frozen=True)
class Source:
    """One data set, and its share of the rows that are trained on."""

    name: str
    weight: float
    parts: dict[str, list[Part]]


def find_sources(config: Config, given: GivenData) -> list[Source]:
    """The sets that a command needs."""
    sources = _sources(config, given)
    if not config.hf_dataset and any(Path(entry.path).is_file() for entry in config.data_sets):
        roles = [
            f"{format_list([part.name for part in parts])} is the {split} set"
            for source in sources
            for split, parts in source.parts.items()
            if parts
        ]
        log.info(
            "data names a file: %s.", "; ".join(roles) or "it has no set that this command needs"
        )
    return sources


def training_sources(config: Config, fetch: bool = False) -> list[Source]:
    """What a run with these settings trains on. Sets on the Hub are left out unless to `fetch`."""
    is_here = not config.hf_dataset and all(Path(e.path).exists() for e in config.data_sets)
    if not is_here and not fetch:
        return []
    sources = _sources(config.model_copy(update={"train": True, "test": False}), {})
    return [source for source in sources if source.parts["train"]]


def evaluation_parts(config: Config) -> list[Part]:
    """The test sets that a config names, or if there are none, its validation sets."""
    sources = _sources(config, {}, ["test", "valid"])
    tests, valids = ([p for s in sources for p in s.parts[split]] for split in ("test", "valid"))
    return tests or valids


def _sources(config: Config, given: GivenData, splits: list[str] | None = None) -> list[Source]:
    """Sets without weights are joined into one."""
    wanted = {"train": config.trains, "valid": config.trains and config.val_batches}
    splits = splits or [s for s, used in (wanted | {"test": config.test}).items() if used]
    own = {s: [_given(s, rows, config)] for s in splits if (rows := given.get(s)) is not None}
    splits = [split for split in splits if split not in own]
    if not config.names_data or ("train" in own and not splits):
        return [Source("train_data", 1, own)]
    if config.hf_dataset:
        found = [_configured_set(entry, splits) for entry in config.hf_dataset]
    else:
        found = [_named_set(e.path, e.weight or 1, splits, config) for e in config.data_sets]
    if "train" in own or config.hf_dataset or not any(entry.weight for entry in config.data_sets):
        joined = {split: [part for s in found for part in s.parts[split]] for split in splits}
        found = [Source(", ".join(source.name for source in found), 1, joined)]
    found[0].parts.update(own)
    return found


def _given(split: str, rows: Sequence[Any], config: Config) -> Part:
    def records(_: Opener) -> Records:
        return ((index, rows[index]) for index in range(len(rows)))

    return Part(f"{split}_data", config.features, records, sequence=rows)


def _named_set(name: str, weight: float, splits: list[str], config: Config) -> Source:
    path, alone = Path(name), "train" if config.trains else "test"
    if not path.exists():
        check_hub_name(name)
        complaint = f"data: there is no folder {name}"
        loaded = arrow.load_dataset(name, complaint, streaming=config.streaming)
        keys = {split: [k for k in SPLIT_NAMES[split] if k in loaded][:1] for split in splits}
        parts = {
            s: [_hub(f"{name} {k}", loaded[k], config.features) for k in keys[s]] for s in keys
        }
        return Source(name, weight, parts)
    files = {split: find_files(path, split, alone) for split in splits}
    parts = {split: [_file(file, config.features) for file in files[split]] for split in splits}
    return Source(name, weight, parts)


def _configured_set(entry: HubSet, splits: list[str]) -> Source:
    parts: dict[str, list[Part]] = {split: [] for split in splits}
    for split in splits:
        if chosen := getattr(entry, f"{split}_split"):
            complaint = f"hf_dataset: {entry.path} ({chosen}) could not be loaded from here"
            loaded = arrow.load_dataset(entry.path, complaint, **entry.config | {"split": chosen})
            parts[split].append(_hub(f"{entry.path} {chosen}", loaded, entry.features))
    return Source(entry.path, 1, parts)


def _hub(name: str, rows: Any, features: Features) -> Part:
    arrow.leave_images_encoded(rows.info.features)
    version = getattr(rows, "_fingerprint", None)
    return Part(name, features, lambda _: arrow.numbered(rows), lambda: version)


def _file(path: Path, features: Features) -> Part:
    records, version = partial(read_file, path, features), partial(_version, path)
    return Part(str(path), features, records, version, folder=path.absolute().parent)


def _version(path: Path) -> str | None:
    """Reading a large file would cost what the cache saves. Any edit changes its ctime."""
    try:
        facts = path.stat()
        if facts.st_size > _HASHED_UP_TO_BYTES:
            return f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None  # Reading it will say why.
