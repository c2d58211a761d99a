"""A trie of the labels' tokens, and the search in it for the most likely label.

At each fork, the model's probabilities are normalized over the tokens that lead on to a label. A
label's probability is the product of those along its path, so all labels' add up to 1.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mlxtune import notices
from mlxtune.data.encode.template import shared_start
from mlxtune.errors import InputError

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Node:
    """A fork, where the next token chooses among the `children`, or else a single `label`.

    `path` has all tokens up to the fork. Those that have no rival get no node.
    """

    path: Tokens
    children: dict[int, "Node"] = field(default_factory=dict)
    label: str = ""


def build_trie(labels: Sequence[str], tokens: Sequence[Tokens]) -> Node:
    """Return the first fork among the labels, each of which has these tokens."""
    label_of: dict[Tokens, str] = {}
    for label, own in zip(labels, tokens, strict=True):
        first = label_of.setdefault(own, label)
        if first != label:
            notices.warn(
                "labels-alike",
                f"The model reads the labels {first!r} and {label!r} as the same tokens, so only"
                " the first can be predicted. Spell them alike in the data and in classes.",
            )
    return _node(sorted(label_of), label_of)


def _node(ordered: list[Tokens], label_of: dict[Tokens, str]) -> Node:
    first, last = ordered[0], ordered[-1]
    if len(ordered) == 1:
        return Node(first, label=label_of[first])
    depth = shared_start(first, last)
    if depth == len(first):
        raise InputError(
            f"The label {label_of[first]!r} is the start of {label_of[last]!r}, and the model has"
            " no end token to tell them apart. Rename one of them."
        )
    branches = itertools.groupby(ordered, key=lambda tokens: tokens[depth])
    children = {token: _node(list(branch), label_of) for token, branch in branches}
    return Node(first[:depth], children)


class Search:
    """One prompt's search, by branch and bound. `fork` is the one whose logits it needs next.

    It follows the most likely token down to a label, and then goes back to any fork that is more
    likely than the `best` label so far. No other fork can lead to a better one, so once there is
    none, `best` is the most likely of all labels.
    """

    def __init__(self, root: Node) -> None:
        self.root = root
        self.fork: Node | None = root if root.children else None
        self.best = root.label
        self.best_logprob = -np.inf if root.children else 0.0
        self._fork_logprob = 0.0
        self._passed: list[tuple[float, Tokens, Node]] = []  # A heap, by minus the log-probability.

    def descend(self, logits: np.ndarray) -> None:
        """Take the logits of the fork's children, and go on to the best fork among those.

        `fork` becomes None if none of them can lead to a better label.
        """
        assert self.fork
        children = list(self.fork.children.values())
        if not np.isfinite(logits.max()):
            self._give_up()
            return
        logprobs = self._fork_logprob + logits - np.logaddexp.reduce(logits)
        self.fork = None
        for index in np.argsort(-logprobs, kind="stable"):
            child, logprob = children[index], float(logprobs[index])
            if logprob <= self.best_logprob:
                break
            if not child.children:
                self.best, self.best_logprob = child.label, logprob
            elif self.fork:
                heapq.heappush(self._passed, (-logprob, child.path, child))
            else:
                self.fork, self._fork_logprob = child, logprob

    def go_back(self) -> None:
        """Make `fork` the most likely one that was passed by, if it can lead to a better label."""
        if self._passed and -self._passed[0][0] > self.best_logprob:
            cost, _, self.fork = heapq.heappop(self._passed)
            self._fork_logprob = -cost

    def _give_up(self) -> None:
        notices.warn(
            "logits-not-finite",
            "The model's output is not a number for some rows, so their labels mean nothing and"
            " have no probability. If the run diverged, train again with a lower learning_rate.",
        )
        node = self.root
        while node.children:
            node = next(iter(node.children.values()))
        self.best, self.best_logprob = node.label, np.nan
        self.fork = None
