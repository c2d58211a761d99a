"""What a model's caches cost, and whether they can be batched and shared."""

from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlxtune.engine.modality import modality_of
from mlxtune.generation.cache_batch import CacheBatch
from mlxtune.generation.conversation_cache import ConversationCache, bytes_of, can_be_trimmed
from mlxtune.generation.prefill import MOST_POOLED_LINES
from mlxtune.generation.shared_keys import Pool, Slots, with_spare_slots

_COPIES = 2  # mlx-lm's caches are copied whenever they grow, or a sequence joins or leaves.
_BYTES_FOR_A_LOGIT = 32  # In float32, and sorted for top-p.
_SHORTEST_POOLED_PROMPT = 32
_MOST_KEYS_FOR_AN_OWN_KEY = 16  # Each query passes over its siblings' keys too.


@dataclass(frozen=True)
class CacheLayout:
    """The sizes of one sequence's cache, of which `state_bytes` do not grow.

    The layers with the `poolable` numbers can keep their keys and values in a pool, and their part
    of `bytes_for_a_token` is `poolable_bytes`.
    """

    logit_bytes: int
    state_bytes: int
    bytes_for_a_token: int
    poolable_bytes: int
    poolable: tuple[int, ...]
    layer_count: int
    takes_batches: bool
    can_be_trimmed: bool

    @classmethod
    def of(cls, model: nn.Module) -> "CacheLayout":
        """Work it out from a few graphs that are never evaluated."""
        step = KVCache.step  # A cache grows by so many tokens at a time.
        short, long = make_prompt_cache(model), make_prompt_cache(model)
        logits = model(mx.ones((1, step), mx.int32), cache=short)
        model(mx.ones((1, 2 * step), mx.int32), cache=long)
        growth = bytes_of(long) - bytes_of(short)
        takes_batches = _decodes(model, pooled=())
        poolable = tuple(n for n, layer in enumerate(short) if type(layer) is KVCache)
        may_pool = poolable and takes_batches and modality_of(model).may_share_keys
        if not (may_pool and _decodes(model, poolable)):
            poolable = ()
        return cls(
            logit_bytes=_BYTES_FOR_A_LOGIT * logits.shape[-1],
            state_bytes=bytes_of(short) - growth,
            bytes_for_a_token=growth // step,
            poolable_bytes=bytes_of([short[number] for number in poolable]) // step,
            poolable=poolable,
            layer_count=len(short),
            takes_batches=takes_batches,
            can_be_trimmed=all(map(can_be_trimmed, short)),
        )

    def pools_pay(self, group_size: float, prompt_length: float, answer_length: float) -> bool:
        """Tell whether such groups should hold one copy of their prompts."""
        if not self.poolable or group_size < 2 or prompt_length < _SHORTEST_POOLED_PROMPT:
            return False
        pool_length = prompt_length + group_size * answer_length
        return pool_length <= _MOST_KEYS_FOR_AN_OWN_KEY * (prompt_length + answer_length)

    def own_bytes(self, length: int, is_pooled: bool = False) -> int:
        """Return the size of one sequence's cache, apart from what is in a pool."""
        for_a_token = self.bytes_for_a_token
        if is_pooled:
            for_a_token -= self.poolable_bytes
        return self.state_bytes + for_a_token * (length + KVCache.step)

    def line_bytes(self, length: int, is_pooled: bool = False) -> int:
        """Return what each line adds to a batch whose longest has this length, apart from pools."""
        return self.logit_bytes + _COPIES * self.own_bytes(length, is_pooled)

    def pool_bytes(self, slots: Collection[int], lines: int, longest: int) -> int:
        """Return the memory for pools with so many `slots` in use, and for working on them."""
        if not slots:
            return 0
        sizes = [with_spare_slots(count) for count in slots]
        # Of one layer there are passing copies, as a pool grows and as lines are read.
        read = min(lines, MOST_POOLED_LINES) * longest
        copied = _COPIES * max(*sizes, read) // len(self.poolable)
        return self.poolable_bytes * (sum(sizes) + copied)

    def batch_bytes(self, lines: int, group_size: int, prompt_length: int, length: int) -> int:
        """Return the memory for so many lines of this `length`, in groups that share a prompt."""
        answer_length = length - prompt_length
        if not self.pools_pay(group_size, prompt_length, answer_length):
            return lines * self.line_bytes(length)
        groups = [min(group_size, lines - first) for first in range(0, lines, group_size)]
        slots = [prompt_length + members * (answer_length + 1) for members in groups]
        own = lines * self.line_bytes(length, is_pooled=True)
        return own + self.pool_bytes(slots, lines, length)


def _decodes(model: nn.Module, pooled: Collection[int]) -> bool:
    """Tell whether the model takes a batch, with these layers in a pool.

    Some have caches that cannot be joined, or take one offset for all lines. A pool also needs the
    keys to go straight to MLX's attention, which those of latent attention do not.
    """
    pool = Pool()
    lines = [ConversationCache() for _ in range(3)]
    for line in lines:
        own = enumerate(make_prompt_cache(model))
        line.layers = [None if number in pooled else layer for number, layer in own]
        line.slots = Slots(pool) if pooled else None
    # With all the slots reserved, the pool never grows, which would evaluate it.
    pool.reserve({line.slots: 3 for line in lines if line.slots})
    try:
        if modality_of(model).prefills_prompts_apart:
            for line in lines:
                alone = CacheBatch([line], merges=False)
                with alone.reading(2) as cache:
                    model(mx.ones((1, 2), mx.int32), cache=cache)
                line.layers = alone.layers
            batch = CacheBatch(lines, merges=True)
        else:
            batch = CacheBatch(lines, merges=True)
            with batch.reading(2) as cache:
                model(mx.ones((len(lines), 2), mx.int32), cache=cache)
        with batch.decoding() as cache:
            model(mx.ones((len(lines), 1), mx.int32), cache=cache)
    except (ValueError, TypeError, AttributeError):
        return False
    return True
