"""Every architecture of mlx-lm against plain autodiff. Writes the table in docs/models.md.

python -m benchmarks.zoo
"""

import logging
import re
from collections import defaultdict

from benchmarks import targets
from benchmarks.pages import write_table
from mlxtune import InputError
from mlxtune.engine import Support
from tests import zoo

WAYS = {Support.TILES: "Tiles", Support.BLOCKS: "Whole rows", Support.WHOLE: "Plain autodiff"}


class Reason(logging.Handler):
    text = ""

    def emit(self, record):
        self.text = record.args[1]


def outcome(name):
    """How it runs, why not in tiles, and its error."""
    if name in zoo.NOT_BUILT:
        return "Not tried", zoo.NOT_BUILT[name], None
    logging.getLogger("mlxtune.engine.check").handlers = [reason := Reason()]
    try:
        support, error = zoo.verdict(name)
    except InputError as refusal:
        why = re.split(r"\. [A-Z]", str(refusal).partition(": ")[2])[0]
        return "Refused", why, None
    return WAYS[support], reason.text, error


if __name__ == "__main__":
    groups, errors, tiled = defaultdict(list), {}, 0
    for name in zoo.NAMES:
        way, why, error = outcome(name)
        groups[way, why[:1].upper() + why[1:]].append(name)
        tiled += way == "Tiles"
        if error is not None:
            errors[name] = error
    order = [*WAYS.values(), "Refused", "Not tried"]
    rows = [(way, ", ".join(names), why) for (way, why), names in groups.items()]
    write_table(
        "models.md",
        ("Runs by", "Architectures", "Why"),
        sorted(rows, key=lambda r: order.index(r[0])),
    )
    wrong = [name for name, error in errors.items() if not error < 3e-4]
    targets.figure("architectures", len(zoo.NAMES))
    targets.at_least("with the right gradients", len(errors) - len(wrong), 100)
    targets.at_least("in tiles", tiled, 90)
    targets.at_most(f"silently wrong {wrong}", len(wrong), 0)
    targets.figure("largest error", max(errors.values()))
    targets.finish()
