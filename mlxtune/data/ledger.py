"""Which rows a run trained on and which it held out, by their content and not their place."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mlxtune import notices
from mlxtune.atomic import replacing
from mlxtune.config.stored import VALIDATION_ROWS_FILE
from mlxtune.data.classes import class_numbers
from mlxtune.data.held_out_questions import with_every_passage_trained
from mlxtune.data.sets import RowSet, places_held_out
from mlxtune.errors import InputError, first_line

FORMAT_VERSION = 1
_PROMPT, _WHOLE = 0, 1


@dataclass(frozen=True)
class Ledger:
    """The identities of the rows that a run trained on, and of those that it held out.

    Each array has the shape (rows, 2), with the two digests of an `Identity` and none of a row's
    text. `trained` includes the rows of the adapters that the run continues. A run whose data is in
    no file also has `validation_rows`, as JSONL, which are written to a file of their own.
    """

    trained: np.ndarray
    held_out: np.ndarray
    validation_rows: str = ""

    @classmethod
    def of(
        cls, trained: Sequence[RowSet], held_out: Sequence[RowSet], earlier: "Ledger | None" = None
    ) -> "Ledger":
        """Make the ledger of a run with these sets, which may continue an `earlier` one."""
        seen = _identities(trained)
        if earlier:
            seen = np.concatenate([seen, earlier.trained[~_is_in(earlier.trained, seen, _WHOLE)]])
        return cls(seen, _identities(held_out))

    @classmethod
    def read(cls, path: Path) -> "Ledger | None":
        """Read a ledger, or return None if there is no such file."""
        if not path.is_file():
            return None
        try:
            with safe_open(path, "numpy") as file:
                if int(file.metadata()["mlxtune_format_version"]) <= FORMAT_VERSION:
                    return cls(file.get_tensor("trained"), file.get_tensor("held_out"))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path}, which lists the rows that the run has seen, is damaged"
                f" ({first_line(error)}). Restore it, or delete it."
            ) from None
        raise InputError(f"{path} was written by a newer mlxtune. Upgrade to read it.")

    def write(self, path: Path) -> None:
        if self.validation_rows:
            file = path.with_name(VALIDATION_ROWS_FILE)
            with replacing(file) as partial:
                partial.write_text(self.validation_rows, "utf-8")
            notices.inform(
                "validation-rows-kept", f"The validation rows are kept in {file}, for evaluate."
            )
        arrays = {"trained": self.trained, "held_out": self.held_out}
        with replacing(path) as partial:
            save_file(arrays, partial, {"mlxtune_format_version": str(FORMAT_VERSION)})

    def has_trained(self, identities: np.ndarray) -> np.ndarray:
        """Tell for each identity whether the run trained on that row."""
        return _is_in(identities, self.trained, _WHOLE)

    def has_trained_prompt(self, identities: np.ndarray) -> np.ndarray:
        """Tell for each identity whether the run trained on a row with that prompt."""
        return _is_in(identities, self.trained, _PROMPT)

    def holds_out(self, identities: np.ndarray) -> np.ndarray:
        """Tell for each identity whether the run held that row out, and never trained on it.

        A held-out row is still known by its prompt after its answer has been corrected.
        """
        is_same = _is_in(identities, self.held_out, _WHOLE) & ~self.has_trained(identities)
        by_prompt = _is_in(identities, self.held_out, _PROMPT)
        return is_same | (by_prompt & ~self.has_trained_prompt(identities))


def divide(
    rows: RowSet, share: float, seed: int, earlier: Ledger | None, by_class: bool
) -> tuple[RowSet, RowSet]:
    """Return rows to train on, and about this `share` to hold out. Equal rows stay together.

    What an `earlier` run held out stays held out, and what it trained on does not become so, unless
    that would leave one side empty. Each passage of a questions file keeps a row to train on.
    """
    identities = rows.identities()
    classes = class_numbers(rows) if by_class else None

    def draw(among: np.ndarray) -> np.ndarray:
        if classes is None:
            return _drawn(identities[among], share, seed)
        return _drawn_by_class(identities[among], classes[among], share, seed)

    is_held = np.zeros(len(rows), bool)
    if earlier:
        is_held = earlier.holds_out(identities)
        is_new = ~is_held & ~earlier.has_trained_prompt(identities)
        is_held[is_new] = draw(is_new)
    if is_held.all() or not is_held.any():
        is_held = draw(np.ones(len(rows), bool))
    is_held = with_every_passage_trained(rows, is_held)
    return rows.where(~is_held), rows.where(is_held)


def _drawn(identities: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Draw a mask of the rows to hold out. Each distinct row counts once, at its first place."""
    contents = identities[:, _WHOLE]
    _, first_places = np.unique(contents, return_index=True)
    distinct = contents[np.sort(first_places)]
    return np.isin(contents, distinct[places_held_out(len(distinct), share, seed)])


def _drawn_by_class(
    identities: np.ndarray, classes: np.ndarray, share: float, seed: int
) -> np.ndarray:
    """Draw a mask with this `share` of each class: at least one of its distinct rows, but not all.

    The draw goes by the rows' contents, so their order does not matter.
    """

    def lot(content: int) -> bytes:
        return hashlib.blake2b(f"{seed} {content}".encode(), digest_size=8).digest()

    contents = identities[:, _WHOLE]
    held: list[int] = []
    for number in np.unique(classes):
        distinct = np.unique(contents[classes == number]).tolist()
        wanted = min(max(1, round(share * len(distinct))), len(distinct) - 1)
        held += sorted(distinct, key=lot)[:wanted]
    return np.isin(contents, np.array(held, np.uint64))


def _identities(sets: Sequence[RowSet]) -> np.ndarray:
    return np.concatenate([np.zeros((0, 2), np.uint64), *(rows.identities() for rows in sets)])


def _is_in(identities: np.ndarray, known: np.ndarray, column: int) -> np.ndarray:
    return np.isin(identities[:, column], known[:, column])
