"""Decide whether a run uses the frozen cache, from what it would save and what it would take."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import mlx.nn as nn

from mlxtune.config import Config
from mlxtune.data.workload import Workload
from mlxtune.device import backend, meter
from mlxtune.engine.traversal import NotStreamableError
from mlxtune.frozen.boundary import Boundary, ObstacleError
from mlxtune.frozen.cache import GROUP_TOKENS, FrozenCache, store_key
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
    """What the frozen cache does for a run, or the `reason` why it is not used.

    If it `would_serve`, a lack of memory is cause enough to use it after all. If it
    `wants_more_disk` than its usual share, only a run that would not fit gets that. `block_bytes`
    are the weights of one block, and `freed_bytes` all those that can leave memory.
    """

    reason: str | None
    would_serve: bool = False
    lacks_room: bool = False
    wants_more_disk: bool = False
    remedy: str | None = None  # The setting that would let it be used.
    cache: FrozenCache | None = None
    workload: Workload | None = None
    speedup: float = 1
    block_bytes: int = 0
    freed_bytes: int = 0
    disk_bytes: int = 0
    missing_bytes: int = 0

    @property
    def blocks(self) -> int:
        return self.cache.blocks if self.cache else 0

    @property
    def unread_bytes(self) -> int:
        """The weights that no step reads."""
        return self.freed_bytes if self.cache else 0

    @property
    def filling_tokens(self) -> float:
        """Training on so many tokens takes as long as filling does."""
        tokens = self.missing_bytes / self.cache.bytes_for_a_token if self.cache else 0
        return tokens * _FILLING_COSTS * (self.speedup - 1)

    def fill(self, passing_bytes: int) -> Fill | None:
        if not self.cache:
            return None
        held = passing_bytes + GROUP_TOKENS * self.cache.bytes_for_a_token
        return Fill(self.cache.tile_tokens, 1 if backend.on_cpu() else 2, held)

    def as_json(self) -> dict[str, Any]:
        figures = "blocks", "speedup", "freed_bytes", "disk_bytes", "missing_bytes"
        used = self if self.cache else CacheDecision(self.reason)
        return {"reason_unused": self.reason} | {name: getattr(used, name) for name in figures}

    def as_text(self) -> str:
        if not self.cache:
            remedy = f" It needs {self.remedy}." if self.lacks_room else ""
            return f"The frozen cache is not used, because {self.reason}.{remedy}"
        freed = f", and {size(self.freed_bytes)} of weights leave memory" * bool(self.freed_bytes)
        if not self.workload:
            disk = f"{size(self.cache.bytes_for_a_token)} of disk for each token"
        elif self.missing_bytes in (0, self.disk_bytes):
            state = "is filled first" if self.missing_bytes else "is there already"
            disk = f"{size(self.disk_bytes)} of disk, and {state}"
        else:
            disk = f"{size(self.disk_bytes)} of disk, of which {size(self.missing_bytes)} are new"
        return (
            f"The frozen cache replaces {count(self.blocks, 'block')}, so a step does"
            f" {1 - 1 / self.speedup:.0%} less arithmetic{freed}. It takes {disk}."
        )


@dataclass(frozen=True)
class CacheChooser:
    """A run that would send so many `positions` through the frozen blocks without the cache.

    Without a `workload`, its data is not at hand. `stored` is what a resumed run chose. If
    the cache `is_needed` for the run to fit, it may take more than a tenth of the free disk.
    """

    source: ModelSource
    settings: Config
    workload: Workload | None
    positions: float
    obstacle: str | None = None
    stored: bool | None = None
    is_short_of_memory: bool = False
    is_needed: bool = False

    def choose(
        self, model: nn.Module, loader: StreamedWeights | None
    ) -> tuple[CacheDecision, StreamedWeights | None]:
        """Also gives a loader for the weights that leave memory, unless all have a `loader`."""
        try:
            boundary, files = Boundary.of(model), self._files()
        except ObstacleError as obstacle:
            return CacheDecision(str(obstacle)), loader
        freed = [module.parameters() for module in boundary.unused]
        unused = CacheDecision(None, block_bytes=meter.tree_bytes(freed[0]))
        unused = replace(unused, freed_bytes=meter.tree_bytes(freed))
        if self.settings.cache_frozen is False:
            off = replace(unused, reason="cache_frozen is false", remedy="cache_frozen: auto")
            return off, loader
        caching = self._weighed(unused, boundary, files)
        if loader or not caching.cache:
            return caching, loader
        with suppress(NotStreamableError):  # Then they cannot be read again, and stay in memory.
            folder = None if files.is_hollow else files.fetch_weights()
            (loader := StreamedWeights(model, folder, boundary.unused)).start()
            return caching, loader
        return replace(caching, freed_bytes=0, block_bytes=0), None

    def equip(self, tower: "Tower", caching: CacheDecision) -> None:
        """Give a vision tower its store, and the images to run before training."""
        files = self.source
        assert isinstance(files, ModelFiles)
        if self.settings.cache_frozen is False:
            return
        # Hidden states go first, as a step that has them needs no features.
        new_bytes = caching.missing_bytes if caching.cache else 0
        key = store_key(files.version(), tower.ends_at, str(tower.dtype))
        limit = disk_limit(self.settings, self.is_needed) - new_bytes
        tower.store = HiddenStateStore(key, f"{files.name} (images)", max(0, limit))
        if not self.settings.trains:
            tower.store.keep_quiet()
        if self.workload and (new_bytes or not caching.cache):
            examples = (example for row in self.workload.rows() for example in row.examples)
            tokens = dict.fromkeys(n for example in examples for n in images_in(example.tokens))
            tower.upcoming = [tower.image_registry.pictures[token] for token in tokens]

    def _files(self) -> ModelFiles:
        if not isinstance(self.source, ModelFiles):
            raise ObstacleError("a model that is passed in Python may differ from its files")
        if reason := self.obstacle or (self.workload and self.workload.obstacle()):
            raise ObstacleError(reason)
        return self.source

    def _weighed(
        self, unused: CacheDecision, boundary: Boundary, files: ModelFiles
    ) -> CacheDecision:
        workload, limit = self.workload, disk_limit(self.settings, self.is_needed)
        sample = workload.sample() if workload else []
        cache = FrozenCache(
            boundary.split, boundary.blocks, files.name, files.version(), sample, limit
        )
        if not self.settings.trains:
            cache.store.keep_quiet()
        allowed, each = cache.store.allowed_bytes(), cache.bytes_for_a_token
        tokens = missing = 0
        for segment in cache.segments(workload.rows() if workload else []):
            tokens += segment.width
            missing += segment.width * (not cache.store.has(segment.key))
        used = replace(unused, cache=cache, workload=workload)
        used = replace(used, disk_bytes=tokens * each, missing_bytes=missing * each)
        used = replace(used, speedup=1 + boundary.lower / boundary.upper)
        lacks_room = used.disk_bytes > allowed
        is_at_its_share = limit < self.settings.cache_limit
        wants_more_disk = lacks_room and is_at_its_share
        if self.settings.cache_frozen is True or self.stored:
            return replace(used, wants_more_disk=wants_more_disk)
        if lacks_room:
            if is_at_its_share:
                bound = "a tenth of the free disk"
            else:
                bound = "cache_limit" if allowed == limit else "half of the free disk"
            return replace(
                unused,
                reason=f"the rows would take more than {size(allowed)}, which is {bound}",
                remedy=remedy_for(allowed),
                lacks_room=True,
                wants_more_disk=wants_more_disk,
            )
        saved = boundary.lower * (self.positions - _FILLING_COSTS * missing)
        is_faster = saved > _WORTH_SAVING * self.positions * (boundary.lower + boundary.upper)
        if self.is_short_of_memory or (is_faster and workload and self.stored is None):
            return used
        reason = "the run repeats too few rows to save time" if workload else "no data is named"
        reason = reason if self.stored is None else "the run began without it"
        return replace(unused, reason=reason, would_serve=True)
