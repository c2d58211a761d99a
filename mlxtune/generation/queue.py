"""The sampler: a queue of dialogues, of which as many are decoded together as fit in memory."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxtune.generation.cache_layout import CacheLayout
from mlxtune.generation.conversation_cache import ConversationCache, common_length
from mlxtune.generation.decoder import RESERVED_SLOTS, Decoder
from mlxtune.generation.dialogue import Dialogue
from mlxtune.generation.pending import Pending
from mlxtune.generation.prefill import Prompt, Reader
from mlxtune.generation.sample import OPENING_TOKENS, Endings, Sample
from mlxtune.generation.sampler import Allowance, Sampling
from mlxtune.generation.shared_keys import Pool, with_spare_slots
from mlxtune.generation.turn import Turn

OnTokens = Callable[[list[list[int]]], object]
"""Is shown each dialogue's latest answer, as they grow."""

ROUND_STEPS = 16  # Sequences join only between rounds, so that their prompts are read together.
_TOOL_STEPS = 8  # A tool has at least so many steps before its dialogue is due.
_STAYING_TOKENS = ROUND_STEPS + RESERVED_SLOTS  # What a sequence may take in a round.
_JOINING_TOKENS = 2 * _STAYING_TOKENS  # With less to spare, one that joins would soon have to go.


@dataclass(eq=False)
class _Seat:
    """A dialogue's place in the queue. It has a `turn` unless it waits for a tool.

    Its `group` is the index of the first dialogue with the same `opening` prompt, and its latest
    prompt still has `shared` tokens of that. `unsettled` is how many of a prompt's last tokens its
    template was seen to write anew.
    """

    index: int
    dialogue: Dialogue
    cache: ConversationCache
    opening: list[int]
    group: int
    turn: Turn | None = None
    turn_count: int = 0
    last_prompt_length: int = 0
    shared: int = 0
    unsettled: int = 0
    is_decoding: bool = False


class Queue:
    """Answers each prompt of each dialogue. Earlier dialogues go first, and give way last.

    A dialogue keeps its cache from turn to turn. When memory runs short, those that wait give
    theirs up, and then those that are being decoded. They are read again when there is room.
    """

    def __init__(
        self, model: nn.Module, layout: CacheLayout, sampling: Sampling, endings: Endings
    ) -> None:
        self._model = model
        self._layout = layout
        self._sampling = sampling
        self._endings = endings
        self._decoder = Decoder(model, sampling)
        self._pending: Pending[_Seat] = Pending()
        self._seats: list[_Seat] = []  # Those that are not over, in their order.
        self._answers: list[list[int]] = []
        self._kept: ConversationCache | None = None
        self._steps = 0
        self._merges = False
        self._is_pooled = False
        self._dialogue_error: Exception | None = None

    def __len__(self) -> int:
        return len(self._seats)

    @property
    def longest(self) -> int:
        """The greatest length that any of the present turns can reach."""
        return max((seat.turn.longest for seat in self._seats if seat.turn), default=1)

    @property
    def nbytes(self) -> int:
        pooled = sum(pool.capacity for pool in self._pools()) * self._layout.poolable_bytes
        return pooled + self._decoder.nbytes + sum(seat.cache.nbytes for seat in self._seats)

    def start(self, dialogues: Sequence[Dialogue], kept: ConversationCache | None = None) -> None:
        """Take the first prompts. A single dialogue may bring a cache that outlasts the queue."""
        assert not kept or len(dialogues) == 1
        self._kept = kept
        self._answers = [[] for _ in dialogues]
        groups: dict[tuple[int, ...], int] = {}
        for index, dialogue in enumerate(dialogues):
            if prompt := dialogue.next_prompt():
                group = groups.setdefault(tuple(prompt), index)
                cache = kept or ConversationCache()
                self._seats.append(_Seat(index, dialogue, cache, list(prompt), group))
        self._merges = self._layout.takes_batches and len(self._seats) > 1
        if self._merges:
            self._is_pooled = self._layout.pools_pay(
                group_size=len(self._seats) / len(groups),
                prompt_length=sum(map(len, groups)) / len(groups),
                answer_length=self._sampling.max_tokens,
            )
        for seat in self._seats:
            self._begin_turn(seat, seat.opening)

    def run(self, allowance: Allowance, on_tokens: OnTokens | None = None) -> None:
        """Go on until all dialogues are over, or a turn comes that needs another allowance.

        After a failure of the device it may be called again. Answers that were heard stay as they
        are, and the others begin anew.
        """
        if self._dialogue_error:
            raise self._dialogue_error
        try:
            while self._seats:
                if not self._decoder.turns or self._steps % ROUND_STEPS == 0:
                    self._take_back_from_tools()
                    needed = self._layout.line_bytes(self.longest)
                    if self.longest > allowance.length or needed > allowance.bytes:
                        mx.synchronize()
                        return
                    self._begin_round(allowance)
                if self._decoder.turns:
                    self._step(on_tokens)
        except BaseException:
            self._forget_unconfirmed()
            raise

    def _forget_unconfirmed(self) -> None:
        self._decoder.clear()
        for seat in self._seats:
            seat.cache.clear()
            seat.is_decoding = False
            if seat.turn:
                seat.turn.start_over()

    def _step(self, on_tokens: OnTokens | None) -> None:
        grown = self._decoder.step()
        self._steps += 1
        if on_tokens and grown:
            on_tokens(self._answers)
        ended = {
            turn
            for turn in grown
            if len(turn.answer) >= turn.max_tokens or self._endings.has_stopped(turn.answer)
        }
        if ended:
            mx.synchronize()  # Metal reports a failure only here, and an answer is heard once.
            for seat in [seat for seat in self._seats if seat.turn in ended]:
                self._end_turn(seat)
            self._decoder.remove(ended)

    def _end_turn(self, seat: _Seat) -> None:
        turn = seat.turn
        assert turn
        endings = self._endings
        logprobs = turn.logprobs if self._sampling.with_logprobs else None
        sample = Sample(
            turn.prompt, turn.answer, endings.tokenizer, endings.stops, logprobs, endings.strings
        )
        with self._asking_dialogue():
            work = seat.dialogue.hear(sample)
            prompt = None if work else seat.dialogue.next_prompt()
        # The seat is brought up to date before the device is used, since that may fail.
        seat.turn = None
        seat.is_decoding = False
        if work:
            self._pending.add(seat, work, self._steps + _TOOL_STEPS)
        elif prompt:
            self._begin_turn(seat, prompt)
        else:
            self._seats.remove(seat)
        if work or prompt or self._kept:
            self._decoder.hand_back(turn)
        else:
            seat.cache.clear()

    def _take_back_from_tools(self) -> None:
        step: float = self._steps
        if not self._decoder.turns:
            self._steps += -self._steps % ROUND_STEPS
            step = math.inf
            if not any(seat.turn for seat in self._seats):
                self._pending.wait_for_any()
        for seat in self._pending.collect(step):
            with self._asking_dialogue():
                prompt = seat.dialogue.next_prompt()
            if prompt:
                self._begin_turn(seat, prompt)
                continue
            self._seats.remove(seat)
            if not self._kept:
                seat.cache.clear()

    @contextmanager
    def _asking_dialogue(self) -> Iterator[None]:
        """Note a dialogue's own error, which no retry may hide if it looks like the device's."""
        try:
            yield
        except Exception as error:
            self._dialogue_error = error
            raise

    def _begin_turn(self, seat: _Seat, prompt: list[int]) -> None:
        sampling = self._sampling
        seed = [sampling.seed, sampling.numbers[seat.index] if sampling.numbers else seat.index]
        if seat.turn_count:
            seed.append(seat.turn_count)
        max_tokens = max(1, min(sampling.max_tokens, self._endings.limit - len(prompt)))
        seat.turn = Turn(list(prompt), max_tokens, seed)
        seat.turn_count += 1
        self._answers[seat.index] = seat.turn.answer

    def _begin_round(self, allowance: Allowance) -> None:
        """Make room for those that are being decoded, and let in as many more as fit."""
        for seat in self._ready():
            self._rewind(seat)
        while self._needed_bytes([], _STAYING_TOKENS) > allowance.bytes and self._evict():
            pass
        joining = self._choose_joining(allowance)
        self._shrink_pools(joining, allowance)
        if joining:
            self._read(joining, allowance.tile_tokens)
        self._lend_openings()

    def _ready(self) -> list[_Seat]:
        return [seat for seat in self._seats if seat.turn and not seat.is_decoding]

    def _rewind(self, seat: _Seat) -> None:
        """Fit a seat's cache to a new prompt, and say where a copy of it will be needed."""
        turn, cache = seat.turn, seat.cache
        assert turn
        if turn.is_prepared:
            return
        turn.is_prepared = True
        readable = turn.prompt[:-1]
        if self._layout.can_be_trimmed:
            cache.settled = 0
        elif seat.turn_count > 1:
            common = common_length(cache.tokens, readable)
            if common < len(cache.tokens):
                seat.unsettled = min(max(1, seat.last_prompt_length - common), OPENING_TOKENS)
            if seat.unsettled:
                cache.settled = max(0, len(turn.prompt) - seat.unsettled)
        cache.settled = min(cache.settled, len(readable))
        cache.rewind(readable)
        seat.last_prompt_length = len(turn.prompt)
        seat.shared = common_length(seat.opening[:-1], readable)
        if cache.settled:
            seat.shared = min(seat.shared, cache.settled)

    def _evict(self, spared: _Seat | None = None) -> bool:
        """Free the cache that is needed least, and tell whether there was one."""
        idle = [seat for seat in self._seats if seat.cache.tokens and seat is not spared]
        if idle:
            idle[-1].cache.clear()
            return True
        if len(self._decoder.turns) < 2:
            return False
        seat = next(seat for seat in reversed(self._seats) if seat.is_decoding)
        assert seat.turn
        self._decoder.remove([seat.turn])
        seat.turn.interrupt()
        seat.is_decoding = False
        seat.cache.clear()
        return True

    def _choose_joining(self, allowance: Allowance) -> list[_Seat]:
        most = allowance.sequences if self._merges else 1
        ready = self._ready()[: max(0, most - len(self._decoder.turns))]

        def is_too_many(count: int) -> bool:
            return self._needed_bytes(ready[:count], _JOINING_TOKENS) > allowance.bytes

        if not ready or not is_too_many(len(ready)):
            return ready
        if not self._decoder.turns:
            while is_too_many(1) and self._evict(spared=ready[0]):
                pass
            if is_too_many(1):  # The allowance holds one sequence, though not a copy as well.
                ready[0].cache.settled = 0
                ready[0].cache.drop_copy()
                return ready[:1]
        return ready[: bisect_left(range(1, len(ready) + 1), True, key=is_too_many)]

    def _needed_bytes(self, joining: list[_Seat], ahead: int) -> int:
        """Return the memory that is needed if these join, and all decode `ahead` more tokens."""
        layout = self._layout
        lengths = self._lengths(joining, ahead)
        longest = max(lengths.values(), default=0)
        needed = len(lengths) * layout.line_bytes(longest, self._is_pooled)
        for seat in self._seats:
            cache = seat.cache
            if cache.tokens and seat not in lengths:
                needed += layout.own_bytes(len(cache.tokens), self._is_pooled)
            if copied := max(cache.copied_at, cache.settled if seat in lengths else 0):
                needed += layout.own_bytes(copied, self._is_pooled)
        slots = self._slots_needed(lengths).values()
        return needed + layout.pool_bytes(slots, len(lengths), longest)

    def _lengths(self, joining: list[_Seat], ahead: int) -> dict[_Seat, int]:
        seats = [*(seat for seat in self._seats if seat.is_decoding), *joining]
        return {seat: seat.turn.length_after(ahead) for seat in seats if seat.turn}

    def _slots_needed(self, lengths: dict[_Seat, int]) -> Counter[object]:
        """Count the slots of each pool, and of each that is to come, if seats reach `lengths`."""
        if not self._is_pooled:
            return Counter()
        needed: Counter[object] = Counter({p: int(p.is_used().sum()) for p in self._pools()})
        for seat, length in lengths.items():
            if slots := seat.cache.slots:
                needed[slots.pool] += max(0, length - len(slots.indices))
            else:
                needed.setdefault((seat.group, seat.shared), seat.shared)
                needed[seat.group, seat.shared] += length - seat.shared
        return needed

    def _pools(self) -> list[Pool]:
        return list(dict.fromkeys(s.cache.slots.pool for s in self._seats if s.cache.slots))

    def _shrink_pools(self, joining: list[_Seat], allowance: Allowance) -> None:
        """Give back the slots of sequences that have left, if the allowance lacks room."""
        needed = self._slots_needed(self._lengths(joining, _STAYING_TOKENS))
        surplus = {p: p.capacity - with_spare_slots(needed[p]) for p in self._pools()}
        surplus = {pool: slots for pool, slots in surplus.items() if slots > 0}
        if not surplus:
            return
        surplus_bytes = sum(surplus.values()) * self._layout.poolable_bytes
        if self._needed_bytes(joining, _STAYING_TOKENS) + surplus_bytes > allowance.bytes:
            for pool, slots in surplus.items():
                pool.resize(pool.capacity - slots)

    def _read(self, joining: list[_Seat], tile_tokens: int) -> None:
        turns = {seat.cache: seat.turn for seat in joining if seat.turn}
        prompts = []
        for seat in joining:
            tokens = turns[seat.cache].tokens[:-1]
            shared = seat.shared if self._is_pooled else seat.cache.settled or len(tokens)
            prompts.append(Prompt(seat.cache, tokens, shared))
            seat.is_decoding = True
        pooled = self._layout.poolable if self._is_pooled else ()
        reader = Reader(self._model, tile_tokens, self._merges, pooled)
        self._decoder.add(reader.read(prompts), turns)

    def _lend_openings(self) -> None:
        """Let those who wait for room share a sibling's prompt, if all layers are in pools."""
        if not self._is_pooled or len(self._layout.poolable) < self._layout.layer_count:
            return
        lenders = {seat.group: seat for seat in self._seats if seat.is_decoding}
        for seat in self._ready():
            lender = lenders.get(seat.group)
            if not lender or not lender.cache.slots or seat.cache.tokens:
                continue
            if length := min(seat.shared, lender.shared):
                seat.cache.slots = lender.cache.slots.start(length)
                seat.cache.layers = [None] * self._layout.layer_count
                seat.cache.tokens = seat.opening[:length]
