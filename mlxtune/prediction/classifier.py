"""Choose one of a classifier's labels for each prompt."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import BatchKVCache

from mlxtune.engine import WeightLoader
from mlxtune.engine.modality import ImageInputs, modality_of
from mlxtune.engine.patches import swapped
from mlxtune.engine.seeds import random_stream_restored
from mlxtune.errors import InputError
from mlxtune.generation import prefill
from mlxtune.generation.conversation_cache import Cache
from mlxtune.generation.sampler import Allowance, block_by_block
from mlxtune.prediction.label_tokens import LabelTokens
from mlxtune.prediction.label_trie import Node, Search
from mlxtune.session.session import Session

_MOST_ROWS_AT_ONCE = 64
_CACHES_FOR_A_ROW = 2  # The prompt's is kept while a copy of it follows a label.
_CACHE_STEP_TOKENS = 8  # A label is short, and unused room would be copied with every cache.


@dataclass(frozen=True)
class Choice:
    """A predicted label, and its probability among all of the labels."""

    label: str
    probability: float


class Classifier:
    """Finds the most likely of the `classes` under a session's model.

    Beyond its prompt, a row runs only the tokens that lead to forks among the likely labels, so
    the cost hardly grows with the number of labels.
    """

    def __init__(self, session: Session, classes: Sequence[str]) -> None:
        if not classes:
            raise InputError("classes is empty. List the labels there, or leave it out.")
        self._session = session
        self._labels = LabelTokens(session.data.encoder, classes)

    def choose(self, prompts: Sequence[list[int]]) -> list[Choice]:
        """Return the most likely label after each prompt, as `Encoder.prompt` has tokenized it."""
        if not prompts:
            return []
        session = self._session
        engine = session.runner.engine
        questions = [self._labels.after(prompt) for prompt in prompts]
        longest = max(len(start) + _depth(root) - len(root.path) for start, root in questions)

        def search(allowance: Allowance, loader: WeightLoader) -> list[Choice]:
            rows = [_Row(start, Search(root)) for start, root in questions]
            undecided = [row for row in rows if row.search.fork]
            undecided.sort(key=lambda row: len(row.start))  # Rows of like length need no padding.
            layout = session.guard.cache_layout
            sequences = min(allowance.sequences, allowance.bytes // layout.line_bytes(longest))
            at_once = max(1, sequences // _CACHES_FOR_A_ROW)
            with block_by_block(engine, loader), swapped(BatchKVCache, "step", _CACHE_STEP_TOKENS):
                for first in range(0, len(undecided), at_once):
                    batch = undecided[first : first + at_once]
                    _search_batch(engine.model, batch, allowance.tile_tokens, layout.takes_batches)
            return [Choice(row.search.best, math.exp(row.search.best_logprob)) for row in rows]

        wanted = _CACHES_FOR_A_ROW * min(len(prompts), _MOST_ROWS_AT_ONCE)
        session.runner.set_mode(training=False)
        with random_stream_restored(), session.running():
            return session.guard.run_sampling(search, wanted, longest)


@dataclass
class _Row:
    """The tokens up to the first fork, and the search that goes on from there.

    `depth` is how much of the path to the search's fork the row's cache has. `images` is how a
    vision model is given each token after the prompt.
    """

    start: list[int]
    search: Search
    depth: int = 0
    images: ImageInputs | None = None

    @property
    def unread(self) -> tuple[int, ...]:
        """The tokens between its cache and the fork that its search needs."""
        return self.search.fork.path[self.depth :] if self.search.fork else ()


def _depth(node: Node) -> int:
    """Return the length of the longest path to a fork."""
    forks = (child for child in node.children.values() if child.children)
    return max(map(_depth, forks), default=len(node.path))


def _search_batch(model: nn.Module, rows: list[_Row], tile_tokens: int, together: bool) -> None:
    """Finish the rows' searches, `together` or one by one."""
    last_tokens = ((np.array([row.start]), 1) for row in rows)
    for row, images in zip(rows, modality_of(model).inputs_at(last_tokens), strict=False):
        row.images = images
    if together:
        cache = prefill.read_batch(model, [row.start[:-1] for row in rows], tile_tokens)
        logits = _run(model, cache, rows, [row.start[-1:] for row in rows])
        _descend(rows, logits, range(len(rows)))
        del logits
        _finish_searches(model, cache, rows)
        return
    for row in rows:
        cache = prefill.read_one(model, row.start[:-1], tile_tokens)
        _descend([row], _run(model, cache, [row], [row.start[-1:]]), [0])
        _finish_searches(model, cache, [row])


def _finish_searches(model: nn.Module, at_first_fork: Cache, rows: list[_Row]) -> None:
    """Go down from the first fork, again and again, until no row can find a better label."""
    while True:
        for row in rows:
            row.depth = len(row.search.root.path)
            if not row.search.fork:
                row.search.go_back()
        rows = _keep_searching(at_first_fork, rows)
        if not rows:
            return
        _follow_labels(model, copy.deepcopy(at_first_fork), rows)


def _follow_labels(model: nn.Module, cache: Cache, rows: list[_Row]) -> None:
    """Run each row from fork to fork, until it has reached a label or has nothing to gain.

    All lines advance by as many tokens as the nearest fork is away, so none is padded. Logits are
    computed only for the last of those tokens.
    """
    while rows:
        width = min(len(row.unread) for row in rows)
        if width > 1:
            _run(model, cache, rows, [row.unread[: width - 1] for row in rows])
        logits = _run(model, cache, rows, [row.unread[width - 1 : width] for row in rows])
        for row in rows:
            row.depth += width
        _descend(rows, logits, [line for line, row in enumerate(rows) if not row.unread])
        del logits
        rows = _keep_searching(cache, rows)


def _run(
    model: nn.Module, cache: Cache, rows: list[_Row], tokens: Sequence[Sequence[int]]
) -> mx.array:
    """Add a line of tokens to each row's cache, and return the lazy logits after the last."""
    images = [row.images for row in rows if row.images]
    inputs = {"images": ImageInputs.of_texts(images)} if images else {}
    return model(mx.array(np.array(tokens)), cache=cache, **inputs)[:, -1]


def _descend(rows: list[_Row], logits: mx.array, lines: Sequence[int]) -> None:
    """Give the searches of these lines, which stand at their forks, the logits of the rivals."""
    searches = [rows[line].search for line in lines]
    rivals = [list(search.fork.children) for search in searches if search.fork]
    counts = [len(tokens) for tokens in rivals]
    picked = logits[mx.array(np.repeat(lines, counts)), mx.array(np.concatenate(rivals))]
    values = np.array(picked.astype(mx.float32)).astype(np.float64)
    for search, own in zip(searches, np.split(values, np.cumsum(counts)[:-1]), strict=True):
        search.descend(own)


def _keep_searching(cache: Cache, rows: list[_Row]) -> list[_Row]:
    """Return the rows that have a fork to go to, and drop the others' lines from the cache."""
    kept = [line for line, row in enumerate(rows) if row.search.fork]
    if 0 < len(kept) < len(rows):
        for layer in cache:
            layer.filter(kept)
    return [rows[line] for line in kept]
