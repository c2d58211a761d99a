"""Keep a test honest: score the rows that training held out, and name those that it saw."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mlxtune.config import Config
from mlxtune.config.flags import groups
from mlxtune.config.stored import same_place
from mlxtune.data.read.files import SPLIT_NAMES
from mlxtune.data.read.sources import Part, Source, training_sources
from mlxtune.data.sets import RowSet
from mlxtune.errors import InputError, first_line, some
from mlxtune.rows import Row

log = logging.getLogger(__name__)

Tokenize = Callable[[Sequence[Part]], RowSet]

# These settings of the data do not change which rows there are.
_KEEP_THE_ROWS = {"data", "hf_dataset", "valid_fraction", "group_by_length", "streaming"}


def share_held_out(config: Config, source: Source) -> float:
    """The share of a source's training rows that a run validates on instead."""
    return 0 if source.parts.get("valid") or not config.val_batches else config.valid_fraction


def sets_of_a_test_alone(
    config: Config,
    run: Config | None,
    own: list[RowSet],
    stored: Tokenize,
) -> list[RowSet]:
    """`own` are the test sets that `data` names, and `run` is how the adapter was trained.

    The base model is scored on the rows that a run with these settings would hold out.
    """
    files = [part.name for rows in own for part in rows.store.parts]
    if not run and (not config.valid_fraction or any(map(_is_for_evaluation, files))):
        return own
    training = run or config
    learned = [part.name for source in training_sources(training) for part in source.parts["train"]]
    if files:
        is_same_data = any(same_place(a, b) for a in files for b in learned)
    else:
        is_same_data = _places(config) == _places(training)
    if training.streaming and not is_same_data:
        return own  # A stream may be too long to read through.
    seen, held = divided(training, stored, is_same_data and not files and not training.streaming)
    if is_same_data and held:
        own = in_place_of_a_test_set(held, training)
        if run and (changed := _changes_of_rows(run, config)):
            log.warning(
                "With another %s than in training, these may not be the rows that were held out.",
                " and ".join(changed),
            )
    if run:
        warn_of_overlap(own, seen)
    return own


def divided(
    run: Config, stored: Tokenize, fetch: bool = False
) -> tuple[list[RowSet], list[RowSet]]:
    """The rows that a run trained on, and those that it held out. None if they cannot be read."""
    seen, held = [], []
    try:
        for source in training_sources(run, fetch and bool(run.valid_fraction)):
            rows = stored(source.parts["train"])
            if (share := share_held_out(run, source)) and len(rows):
                rows, rest = rows.divide(share, run.seed)
                held += [rest] if len(rest) else []
            seen.append(rows)
    except InputError as error:
        log.warning(
            "The test rows could not be compared with those trained on: %s.", first_line(error)
        )
        return [], []
    return seen, held


def in_place_of_a_test_set(held: list[RowSet], training: Config) -> list[RowSet]:
    log.warning(
        "There is no test set of its own, so the test scores the %s rows that valid_fraction: %g"
        " holds out of training. They are also the validation set.",
        f"{sum(map(len, held)):,}",
        training.valid_fraction,
    )
    return held


def warn_of_overlap(test: Sequence[RowSet], training: Sequence[RowSet], run: str = "") -> None:
    tested = [(_digest(row), row.origin) for row in _rows(test)]
    wanted = {digest for digest, _ in tested}
    seen = wanted.intersection(map(_digest, _rows(training))) if wanted else set()
    if origins := [origin for digest, origin in tested if digest in seen]:
        log.warning(
            "%s of the %s test rows are also training rows%s (%s), so the test loss says little"
            " about new data. Name other rows in data, or hold some out with valid_fraction.",
            f"{len(origins):,}",
            f"{len(tested):,}",
            f" of {run}" * bool(run),
            some(origins),
        )


def _rows(sets: Sequence[RowSet]) -> Iterable[Row]:
    return (rows.stored(index) for rows in sets for index in range(len(rows)))


def _digest(row: Row) -> bytes:
    return hashlib.blake2b(row.to_bytes(), digest_size=12).digest()


def _is_for_evaluation(file: str) -> bool:
    return Path(file).stem in (*SPLIT_NAMES["valid"], *SPLIT_NAMES["test"])


def _places(config: Config) -> list[Path]:
    return [Path(entry.path).resolve() for entry in config.hf_dataset or config.data_sets]


def _changes_of_rows(run: Config, config: Config) -> list[str]:
    names = [name for name in [*groups()["data"], "objective"] if name not in _KEEP_THE_ROWS]
    return [name for name in names if getattr(run, name) != getattr(config, name)]
