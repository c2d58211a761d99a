"""Decide whether a run uses the frozen cache, from what it would save and what it would take."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import mlx.nn as nn

from mlxtune.config import Config
from mlxtune.data.workload import Workload
from mlxtune.device import backend, meter
from mlxtune.engine.traversal import NotStreamableError
from mlxtune.frozen.boundary import Boundary, ObstacleError
from mlxtune.frozen.cache import GROUP_TOKENS, FrozenCache, store_for, store_key
from mlxtune.frozen.store import HiddenStateStore, disk_limit, remedy_for
from mlxtune.image_tokens import images_in
from mlxtune.model.files import ModelFiles
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights
from mlxtune.plan.planner import Fill
from mlxtune.text import count, size

if TYPE_CHECKING:
    from mlxtune.vision.tower import Tower

_FILLING_COSTS = 1.15  # Times as long as the same blocks take within a step.
_WORTH_SAVING = 0.03  # Of a run's arithmetic.


@dataclass(frozen=True)
class CacheDecision:
    """What the frozen cache does for a run, or the `reason` why it is not used."""

    reason: str | None
    would_serve: bool = False  # A lack of memory is cause enough to use it after all.
    lacks_room: bool = False  # The rows would take more disk than the cache is allowed.
    wants_more_disk: bool = False  # Than its usual share. Only a run that would not fit gets that.
    remedy: str | None = None  # The setting that would let it be used.
    cache: FrozenCache | None = None
    workload: Workload | None = None
    speedup: float = 1  # A step's arithmetic without the cache, divided by that with it.
    block_bytes: int = 0  # The weights of one block.
    freed_bytes: int = 0  # All weights that can leave memory.
    disk_bytes: int = 0
    missing_bytes: int = 0  # The part of `disk_bytes` that is not stored yet.

    @property
    def blocks(self) -> int:
        """The number of blocks that the cache stands in for."""
        return self.cache.blocks if self.cache else 0

    @property
    def unread_bytes(self) -> int:
        """The weights that no step reads."""
        return self.freed_bytes if self.cache else 0

    @property
    def filling_tokens(self) -> float:
        """The time that filling takes, as the number of tokens that would train in that time."""
        tokens = self.missing_bytes / self.cache.bytes_for_a_token if self.cache else 0
        return tokens * _FILLING_COSTS * (self.speedup - 1)

    def fill(self, passing_bytes: int) -> Fill | None:
        """Describe filling for the planner. `passing_bytes` of weights are loaded at a time."""
        if not self.cache:
            return None
        return Fill(
            self.cache.tile_tokens,
            rows=1 if backend.on_cpu() else 2,
            bytes=passing_bytes + GROUP_TOKENS * self.cache.bytes_for_a_token,
        )

    def as_json(self) -> dict[str, Any]:
        shown = self if self.cache else CacheDecision(self.reason)
        return {
            "reason_unused": self.reason,
            "blocks": shown.blocks,
            "speedup": shown.speedup,
            "freed_bytes": shown.freed_bytes,
            "disk_bytes": shown.disk_bytes,
            "missing_bytes": shown.missing_bytes,
        }

    def as_text(self) -> str:
        if not self.cache:
            remedy = f" It needs {self.remedy}." if self.lacks_room else ""
            return f"The frozen cache is not used, because {self.reason}.{remedy}"
        freed = (
            f", and {size(self.freed_bytes)} of weights leave memory" if self.freed_bytes else ""
        )
        if not self.workload:
            disk = f"{size(self.cache.bytes_for_a_token)} of disk for each token"
        elif not self.missing_bytes:
            disk = f"{size(self.disk_bytes)} of disk, and is there already"
        elif self.missing_bytes == self.disk_bytes:
            disk = f"{size(self.disk_bytes)} of disk, and is filled first"
        else:
            disk = f"{size(self.disk_bytes)} of disk, of which {size(self.missing_bytes)} are new"
        return (
            f"The frozen cache replaces {count(self.blocks, 'block')}, so a step does"
            f" {1 - 1 / self.speedup:.0%} less arithmetic{freed}. It takes {disk}."
        )


@dataclass(frozen=True)
class CacheChooser:
    """Decides whether a run uses the frozen cache."""

    source: ModelSource
    settings: Config
    workload: Workload | None  # None if the run's data is not at hand.
    positions: float  # How many the run would send through the frozen blocks without the cache.
    obstacle: str | None = None  # Why the cache cannot serve, if that is known already.
    was_cached: bool | None = None  # What a resumed run chose when it began.
    is_short_of_memory: bool = False  # Then the cache is used even if it saves no time.
    is_needed: bool = False  # For the run to fit. Then it may take over a tenth of the free disk.

    def choose(
        self, model: nn.Module, loader: StreamedWeights | None
    ) -> tuple[CacheDecision, StreamedWeights | None]:
        """Return the decision, and the loader of all weights that stay on disk.

        That is `loader` if the model has one, and else one for the weights that the cache frees.
        """
        try:
            boundary = Boundary.of(model)
            files = self._cacheable_files()
        except ObstacleError as obstacle:
            return CacheDecision(str(obstacle)), loader
        freed = [module.parameters() for module in boundary.unused]
        unused = CacheDecision(
            None, block_bytes=meter.tree_bytes(freed[0]), freed_bytes=meter.tree_bytes(freed)
        )
        if self.settings.cache_frozen is False:
            off = replace(unused, reason="cache_frozen is false", remedy="cache_frozen: auto")
            return off, loader
        caching = self._weigh(unused, boundary, files)
        if loader or not caching.cache:
            return caching, loader
        try:
            folder = None if files.is_hollow else files.fetch_weights()
            loader = StreamedWeights(model, folder, boundary.unused)
            loader.start()
        except NotStreamableError:  # The weights cannot be read again, so they stay in memory.
            return replace(caching, freed_bytes=0, block_bytes=0), None
        return caching, loader

    def equip(self, tower: "Tower", caching: CacheDecision) -> None:
        """Give a vision tower its store, and the images to run before training."""
        files = self.source
        assert isinstance(files, ModelFiles)
        if self.settings.cache_frozen is False:
            return
        # Hidden states go first, as a step that has them needs no features.
        new_bytes = caching.missing_bytes if caching.cache else 0
        key = store_key(files.version(), tower.projector_path, str(tower.dtype))
        limit = disk_limit(self.settings, self.is_needed) - new_bytes
        tower.store = HiddenStateStore(key, f"{files.name} (images)", max(0, limit))
        if not self.settings.trains:
            tower.store.keep_quiet()
        if self.workload and (new_bytes or not caching.cache):
            images = dict.fromkeys(
                image
                for row in self.workload.rows()
                for example in row.examples
                for image in images_in(example.tokens)
            )
            tower.upcoming = [tower.image_registry.pictures[image] for image in images]

    def _cacheable_files(self) -> ModelFiles:
        """Return the model's files, or raise if the model or the rows rule the cache out."""
        if not isinstance(self.source, ModelFiles):
            raise ObstacleError("a model that is passed in Python may differ from its files")
        if self.obstacle:
            raise ObstacleError(self.obstacle)
        if self.workload and (reason := self.workload.obstacle()):
            raise ObstacleError(reason)
        return self.source

    def _weigh(self, unused: CacheDecision, boundary: Boundary, files: ModelFiles) -> CacheDecision:
        """Decide about a cache that could serve, by the disk it takes and the time it saves."""
        limit = disk_limit(self.settings, self.is_needed)
        sample = self.workload.sample() if self.workload else []
        store = store_for(boundary.split, boundary.blocks, files.version(), files.name, limit)
        cache = FrozenCache(boundary.split, boundary.blocks, sample, store)
        if not self.settings.trains:
            cache.store.keep_quiet()
        allowed = cache.store.allowed_bytes()
        tokens, missing_tokens = self._count_tokens(cache)
        used = replace(
            unused,
            cache=cache,
            workload=self.workload,
            speedup=1 + boundary.work_below / boundary.work_above,
            disk_bytes=tokens * cache.bytes_for_a_token,
            missing_bytes=missing_tokens * cache.bytes_for_a_token,
        )
        lacks_room = used.disk_bytes > allowed
        wants_more_disk = lacks_room and limit < self.settings.cache_limit

        if self.settings.cache_frozen is True or self.was_cached:
            return replace(used, lacks_room=lacks_room, wants_more_disk=wants_more_disk)
        if lacks_room:
            if wants_more_disk:
                bound = "a tenth of the free disk"
            elif allowed == limit:
                bound = "cache_limit"
            else:
                bound = "half of the free disk"
            return replace(
                unused,
                reason=f"the rows would take more than {size(allowed)}, which is {bound}",
                remedy=remedy_for(allowed),
                lacks_room=True,
                wants_more_disk=wants_more_disk,
            )
        reason = self._why_no_gain(boundary, missing_tokens)
        if reason and not self.is_short_of_memory:
            return replace(unused, reason=reason, would_serve=True)
        return used

    def _count_tokens(self, cache: FrozenCache) -> tuple[int, int]:
        """Count the tokens that the cache would hold for this run, and those that it lacks."""
        tokens = missing = 0
        for segment in cache.segments(self.workload.rows() if self.workload else []):
            tokens += segment.width
            if not cache.store.has(segment.key):
                missing += segment.width
        return tokens, missing

    def _why_no_gain(self, boundary: Boundary, missing_tokens: int) -> str | None:
        """Say why the cache is not chosen for its speed, or return None if it is."""
        if self.was_cached is False:
            return "the run began without it"
        if not self.workload:
            return "no data is named"
        saved = boundary.work_below * (self.positions - _FILLING_COSTS * missing_tokens)
        if saved <= _WORTH_SAVING * self.positions * (boundary.work_below + boundary.work_above):
            return "the run repeats too few rows to save time"
        return None
