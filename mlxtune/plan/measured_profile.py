"""Measure a profile: time a block in ever larger tiles, until a larger one is no faster.

A step's memory grows with its tile, so the smallest tile that keeps the device busy is the best.
"""

import enum
from dataclasses import dataclass, replace
from itertools import pairwise
from math import floor, log2
from statistics import fmean

from mlxtune.device import meter
from mlxtune.device.profile import Profile
from mlxtune.plan.block_timer import BlockTimer

_SHORT_TILES = (16, 64)  # These show what a tile costs, and how much memory the others need.
_TILES = (256, 512, 1024, 2048, 4096)
_ALL_TILES = (*_SHORT_TILES, *_TILES)
_WORTH_DOUBLING = 1.02  # A tile is doubled if a token takes so many times as long in it.
_WORTH_THE_LARGEST = 1.05  # The last doubling takes gigabytes, so it has to save more.
_HOSTS_SHARE = 8  # Python's work for a tile is not timed. It counts as an eighth of a tile.
_MUCH_FASTER = 1.25
_LONGEST_SECONDS = 10
_MEMORY_MARGIN = 1.15


class Ending(enum.Enum):
    """Why no larger tile was timed."""

    COMPLETE = "complete"
    OUT_OF_TIME = "out of time"
    OUT_OF_ROOM = "out of room"
    NOISY = "noisy"


@dataclass(frozen=True)
class Measurement:
    """The `seconds` that a block takes forward and backward, by the tokens in its tile."""

    seconds: dict[int, float]
    ending: Ending

    @property
    def has_no_gaps(self) -> bool:
        """Whether its tiles are the first few of those that `measure` times."""
        return tuple(self.seconds) == _ALL_TILES[: max(1, len(self.seconds))]

    def seconds_for_a_token(self, tile_tokens: int) -> float:
        return self.seconds[tile_tokens] / tile_tokens

    def profile(self, fixed: Profile) -> Profile:
        """Return the profile that the times show, or the `fixed` one if they show none."""
        tiles = [tile for tile in _TILES if tile in self.seconds]
        if self.ending is Ending.NOISY or not tiles:
            return fixed
        enough = (tile for tile, double in pairwise(tiles) if not self.gains_from(tile, double))
        tile = next(enough, tiles[-1])
        if self.ending is not Ending.COMPLETE and tile < fixed.tile_tokens:
            return fixed  # Larger tiles were still getting faster.
        return replace(fixed, tile_tokens=tile, tile_cost=self._tile_cost(tile), is_measured=True)

    def slowdown(self, tile_tokens: int) -> float:
        """Return how many times as long a token takes in this tile as in the fastest."""
        fastest = min(self.seconds_for_a_token(tile) for tile in _TILES if tile in self.seconds)
        return self.seconds_for_a_token(tile_tokens) / fastest

    def gains_from(self, tile: int, double: int) -> bool:
        """Tell whether the `double` of a `tile` saves enough time to be worth its memory."""
        worth = _WORTH_THE_LARGEST if double == _TILES[-1] else _WORTH_DOUBLING
        return self.seconds_for_a_token(tile) > worth * self.seconds_for_a_token(double)

    def _tile_cost(self, tile: int) -> int:
        """Return how many positions a smaller tile wastes on average.

        It is rounded down to a power of two, so that noise seldom changes a layout.
        """
        full_rate = self.seconds_for_a_token(tile)
        wasted = [took / full_rate - size for size, took in self.seconds.items() if size < tile]
        return 2 ** floor(log2(max(fmean(wasted), tile / _HOSTS_SHARE)))


def measure(timer: BlockTimer, room: int, largest_tile: int = _TILES[-1]) -> Measurement:
    """Time the block for ten seconds at most, in no more than `room` bytes."""
    deadline = meter.clock() + _LONGEST_SECONDS
    seconds: dict[int, float] = {}
    last_tile = 0
    # For each token of the next tile: at most what the last one took.
    token_seconds = 0.0
    token_bytes = timer.least_bytes / _SHORT_TILES[0]
    with timer.running(room):
        for tile in _ALL_TILES:
            if tile > largest_tile:
                break
            if _MEMORY_MARGIN * tile * token_bytes > room:
                return Measurement(seconds, Ending.OUT_OF_ROOM)
            if meter.clock() + tile * token_seconds > deadline:
                return Measurement(seconds, Ending.OUT_OF_TIME)
            timing = timer.time(tile, deadline)
            if not timing.is_steady:
                is_late = meter.clock() + timing.seconds > deadline
                return Measurement(seconds, Ending.OUT_OF_TIME if is_late else Ending.NOISY)
            seconds[tile] = timing.seconds
            so_far = Measurement(seconds, Ending.COMPLETE)
            if last_tile in _TILES and not so_far.gains_from(last_tile, tile):
                break
            last_tile = tile
            token_seconds = timing.seconds / tile
            token_bytes = timing.peak_bytes / tile
    return Measurement(seconds, Ending.COMPLETE)


def is_faster_than(earlier: Measurement, timer: BlockTimer, room: int) -> bool:
    """Tell whether a short tile runs much faster than it did, as it does if the device was busy."""
    now = measure(timer, room, largest_tile=_SHORT_TILES[-1])
    tile = _SHORT_TILES[-1]
    if tile not in now.seconds or tile not in earlier.seconds:
        return False
    return earlier.seconds[tile] > _MUCH_FASTER * now.seconds[tile]
