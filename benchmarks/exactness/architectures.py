"""Every architecture of mlx-lm against plain autodiff."""

import logging
import re
from collections import defaultdict
from typing import NamedTuple

from benchmarks.support import targets
from benchmarks.support.tables import write_table
from mlxtune import InputError
from mlxtune.engine import Support
from mlxtune.engine.check import support_of
from tests import tiny, zoo

WAYS = {Support.TILES: "Tiles", Support.BLOCKS: "Whole rows", Support.WHOLE: "Plain autodiff"}
ORDER = [*WAYS.values(), "Refused", "Not tried"]
TOLERANCE = 3e-4


class Outcome(NamedTuple):
    """How an architecture runs, why it does not run in tiles, and its error if it runs at all."""

    way: str
    reason: str
    error: float | None = None


def try_architecture(name):
    if name in zoo.NOT_BUILT:
        return Outcome("Not tried", zoo.NOT_BUILT[name])
    try:
        support, error = zoo.verdict(name)
    except InputError as refusal:
        explanation = str(refusal).partition(": ")[2]
        first_sentence = re.split(r"\. [A-Z]", explanation)[0]
        return Outcome("Refused", first_sentence)
    reason = ""
    if support is not Support.TILES:
        _, reason = support_of(tiny.adapted(zoo.model(name)), None)
    return Outcome(WAYS[support], reason, error)


def write_outcomes(outcomes):
    """Write a table in which architectures with the same outcome share a row."""
    groups = defaultdict(list)
    for name, outcome in outcomes.items():
        reason = outcome.reason[:1].upper() + outcome.reason[1:]
        groups[outcome.way, reason].append(name)
    rows = [(way, ", ".join(names), reason) for (way, reason), names in groups.items()]
    rows.sort(key=lambda row: ORDER.index(row[0]))
    write_table("exactness architectures", ["Runs by", "Architectures", "Why"], rows)


def main(_scratch):
    logging.getLogger("mlxtune").setLevel(logging.ERROR)  # The table has what the notices say.
    outcomes = {name: try_architecture(name) for name in zoo.NAMES}
    write_outcomes(outcomes)
    errors = {name: found.error for name, found in outcomes.items() if found.error is not None}
    wrong = [name for name, error in errors.items() if not error < TOLERANCE]  # NaN is wrong too.
    targets.figure("architectures", len(outcomes))
    targets.at_least("with the right gradients", len(errors) - len(wrong), 100)
    targets.at_least("in tiles", sum(found.way == "Tiles" for found in outcomes.values()), 90)
    targets.at_most(f"silently wrong {wrong}", len(wrong), 0)
    targets.figure("largest error", max(errors.values()))
