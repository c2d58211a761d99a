"""Decode a batch that sequences join and leave."""

from collections.abc import Collection, Mapping

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.engine.modality import ImageInputs, modality_of
from mlxtune.generation.cache_batch import CacheBatch
from mlxtune.generation.conversation_cache import ConversationCache, bytes_of
from mlxtune.generation.sampler import Sampling
from mlxtune.generation.turn import Turn

# A sequence takes so many slots of its pool at a time. Metal's threads divide the keys among them
# by their index, so only runs of slots keep them all busy.
RESERVED_SLOTS = 64


class Decoder:
    """Extends the answers of its `turns`, which are the lines of one batch.

    It is always one token ahead, so that the device works while Python reads the last token.
    """

    def __init__(self, model: nn.Module, sampling: Sampling) -> None:
        self._model = model
        self._sampling = sampling
        self.clear()

    @property
    def nbytes(self) -> int:
        """The size of the batch's caches, apart from pools."""
        return bytes_of(self._batch.layers) if self._batch else 0

    def clear(self) -> None:
        self.turns: list[Turn] = []
        self._batch: CacheBatch | None = None
        self._inputs = mx.zeros(0, mx.uint32)  # The token that each line reads next.
        self._logprobs = mx.zeros(0)
        self._joined: set[Turn] = set()  # Those whose input is not a token that was drawn.
        self._has_read_all = True

    def add(self, batch: CacheBatch, turns: Mapping[ConversationCache, Turn]) -> None:
        """Take on a batch whose caches have all but the last token of their turns."""
        new = [turns[line] for line in batch.lines]
        last_tokens = ((np.array([turn.tokens]), 1) for turn in new)
        for turn, images in zip(new, modality_of(self._model).inputs_at(last_tokens), strict=False):
            turn.images = images
        inputs = mx.array([turn.tokens[-1] for turn in new], mx.uint32)
        self._inputs = mx.concatenate([self._inputs, inputs])
        self._logprobs = mx.concatenate([self._logprobs, mx.zeros(len(new))])
        self._joined.update(new)
        self.turns += new
        if self._batch:
            self._batch.extend(batch)
        else:
            self._batch = batch
        if pools := [slots.pool for slots in self._batch.slots]:
            self._keep(sorted(range(len(pools)), key=lambda line: pools.index(pools[line])))

    def step(self) -> list[Turn]:
        """Start drawing a token for each line. Add the last that was drawn, and return to whom."""
        tokens, logprobs = self._inputs, self._logprobs
        self._has_read_all = any(
            turn in self._joined or len(turn.answer) + 1 < turn.max_tokens for turn in self.turns
        )
        if self._has_read_all:
            self._draw_next()
        grown = []
        # NumPy's view waits for these arrays alone, and not for the step that was just begun.
        drawn = zip(self.turns, np.array(tokens).tolist(), np.array(logprobs).tolist(), strict=True)
        for turn, token, logprob in drawn:
            if turn not in self._joined:
                turn.answer.append(token)
                turn.logprobs.append(logprob)
                grown.append(turn)
        self._joined.clear()
        return grown

    def hand_back(self, turn: Turn) -> None:
        """Fill the cache of a turn that has just ended, for a later one to go on from."""
        assert self._batch
        tokens = turn.tokens if self._has_read_all else turn.tokens[:-1]
        self._batch.hand_back(self.turns.index(turn), tokens)

    def remove(self, turns: Collection[Turn]) -> None:
        if kept := [line for line, turn in enumerate(self.turns) if turn not in turns]:
            self._keep(kept)
        else:
            self.clear()

    def _keep(self, lines: list[int]) -> None:
        assert self._batch
        self._batch.keep(lines)
        self.turns = [self.turns[line] for line in lines]
        self._inputs = self._inputs[mx.array(lines)]
        self._logprobs = self._logprobs[mx.array(lines)]

    def _draw_next(self) -> None:
        assert self._batch
        mx.async_eval(self._inputs, self._logprobs)  # Else reading them would wait for this step.
        self._reserve_slots(self._batch)
        images = [turn.images for turn in self.turns if turn.images]
        options = {"images": ImageInputs.of_texts(images)} if images else {}
        with self._batch.decoding() as cache:
            logits = self._model(self._inputs[:, None], cache=cache, **options)[:, -1]
        self._inputs, self._logprobs = self._sampling.draw(logits, self.turns)
        mx.async_eval(self._inputs, self._logprobs)

    def _reserve_slots(self, batch: CacheBatch) -> None:
        """Top up all the lines of a pool when one has run out, so that it seldom has to grow."""
        short = {slots.pool for slots in batch.slots if slots.length == len(slots.indices)}
        if short:
            lines = zip(self.turns, batch.slots, strict=True)
            batch.reserve(
                [t.length_after(RESERVED_SLOTS) if slots.pool in short else 0 for t, slots in lines]
            )
