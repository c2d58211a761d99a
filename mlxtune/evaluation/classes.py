"""A classifier's figures: F1 by class and overall, its confusions, and the majority baseline.

They are defined as in scikit-learn. A class counts if it is expected or predicted in any row, and
a share of no rows is 0.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from mlxtune.data.cases import Case
from mlxtune.errors import InputError
from mlxtune.prediction.classifier import Choice


def expected_labels(cases: Sequence[Case], classes: Sequence[str]) -> list[str | None]:
    """Return each row's label, or None if the row was cut before it. Some row must have one."""
    known = set(classes)
    labels = [case.expected if case.expected in known else None for case in cases]
    if not any(labels):
        raise InputError(
            f"No row to score has its label among its tokens, starting with {cases[0].origin}."
            " Raise max_seq_length, or score other rows."
        )
    return labels


@dataclass(frozen=True)
class MacroF1:
    """The mean of the classes' F1, over rows with these labels."""

    expected: Sequence[str]
    predicted: Sequence[str]

    @property
    def mean(self) -> float:
        return float(np.mean([each["f1"] for each in self.by_class().values()]))

    def by_class(self) -> dict[str, dict[str, float]]:
        """Return each class's figures. `support` and `predicted` are numbers of rows."""
        support, predicted, hits = self._counts()
        return {
            label: {
                "precision": hits[label] / max(1, predicted[label]),
                "recall": hits[label] / max(1, support[label]),
                "f1": 2 * hits[label] / (support[label] + predicted[label]),
                "support": support[label],
                "predicted": predicted[label],
            }
            for label in sorted(support | predicted)
        }

    @property
    def influence(self) -> np.ndarray:
        """How much each row moves the mean, by the jackknife. It needs two rows.

        Leaving out a row changes only its expected class and its predicted one.
        """
        support, predicted, hits = self._counts()
        mentions = support + predicted
        f1 = {label: 2 * hits[label] / times for label, times in mentions.items()}
        total = sum(f1.values())

        @cache
        def without(expected: str, chosen: str) -> float:
            rest, classes = total, len(f1)
            for label, lost in Counter((expected, chosen)).items():
                rest -= f1[label]
                if mentions[label] == lost:
                    classes -= 1
                else:
                    rest += 2 * (hits[label] - (expected == chosen)) / (mentions[label] - lost)
            return rest / classes

        left_out = np.array(list(map(without, self.expected, self.predicted)))
        rows = len(left_out)
        return (left_out.mean() - left_out) * (rows - 1) / rows

    def _counts(self) -> tuple[Counter[str], Counter[str], Counter[str]]:
        """Count for each class the rows that expect it, that predict it, and that do both."""
        pairs = zip(self.expected, self.predicted, strict=True)
        hits = Counter(expected for expected, predicted in pairs if expected == predicted)
        return Counter(self.expected), Counter(self.predicted), hits


@dataclass(frozen=True)
class Classified:
    """What a model has chosen for each of the `cases`. Only the rows with a label are judged."""

    cases: Sequence[Case]
    labels: Sequence[str | None]
    choices: Sequence[Choice]

    @property
    def hits(self) -> list[float | None]:
        """1 for each right row and 0 for each wrong one, or None if it has no label."""
        pairs = zip(self.labels, self.choices, strict=True)
        return [None if label is None else float(label == choice.label) for label, choice in pairs]

    @property
    def macro_f1(self) -> MacroF1:
        judged = self._judged()
        return MacroF1([label for _, label, _ in judged], [choice.label for _, _, choice in judged])

    def majority(self) -> dict[str, Any]:
        """Return the commonest label, and what it scores if it is predicted for every row."""
        labels = self.macro_f1.expected
        counts = Counter(labels)
        label = max(sorted(counts), key=counts.__getitem__)
        macro_f1 = MacroF1(labels, [label] * len(labels)).mean
        return {
            "label": label,
            "metrics": {"exact": counts[label] / len(labels), "macro_f1": macro_f1},
        }

    def confusion(self) -> dict[str, dict[str, int]]:
        """Count the rows by their expected label and then their predicted one, without zeros."""
        counts = defaultdict[str, Counter[str]](Counter)
        for _, label, choice in self._judged():
            counts[label][choice.label] += 1
        return {label: dict(counts[label].most_common()) for label in sorted(counts)}

    def wrong(self) -> list[dict[str, Any]]:
        """Describe the wrong rows, starting with those that the model is surest of."""
        judged = sorted(self._judged(), key=lambda row: -np.nan_to_num(row[2].probability))
        return [
            {
                "row": case.origin,
                "prompt": case.shown,
                "expected": label,
                "predicted": choice.label,
                "probability": choice.probability,
            }
            for case, label, choice in judged
            if label != choice.label
        ]

    def _judged(self) -> list[tuple[Case, str, Choice]]:
        rows = zip(self.cases, self.labels, self.choices, strict=True)
        return [(case, label, choice) for case, label, choice in rows if label is not None]
