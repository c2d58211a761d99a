"""Fill the frozen cache before a run begins, for the model, its vision tower and its teacher."""

import logging
from collections.abc import Generator
from typing import TYPE_CHECKING

from mlxtune.data.workload import Workload
from mlxtune.device.signals import Signals
from mlxtune.engine import Engine
from mlxtune.engine.modality import VisionModel
from mlxtune.frozen.cache import FrozenCache, in_groups
from mlxtune.frozen.store import used_bytes
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.places import cache_folder
from mlxtune.plan.guard import Guard
from mlxtune.session.loss_runner import LossRunner
from mlxtune.session.ranks import Ranks
from mlxtune.text import size

if TYPE_CHECKING:
    from mlxtune.vision.tower import Tower

log = logging.getLogger(__name__)

_IMAGES_AT_ONCE = 16


def fill(policy: LossRunner, guard: Guard, ranks: Ranks, signals: Signals) -> None:
    """The ranks hear from each other after every group, so none takes another for dead."""
    groups = _filling(policy, guard)
    try:
        while True:
            is_busy = next(groups, False)
            with signals.held():
                if not any(ranks.gather(is_busy)):
                    return
    finally:
        groups.close()


def report_cache(policy: LossRunner) -> None:
    """If the run has used the frozen cache, say what stays on the disk, and how to delete it."""
    model = policy.engine.model
    has_features = isinstance(model, VisionModel) and model.tower.store
    has_teacher = policy.teacher and policy.teacher.stores
    if (policy.cache or has_features or has_teacher) and (used := used_bytes()):
        log.info(
            "The frozen cache keeps %s in %s for later runs. `mlxtune cache --clear` deletes it.",
            size(used),
            cache_folder(),
        )


def _filling(policy: LossRunner, guard: Guard) -> Generator[bool, None, None]:
    if isinstance(model := policy.engine.model, VisionModel):
        yield from _of_images(model.tower, guard)
    if policy.cache and (workload := guard.caching.workload):
        yield from _of_one("Filling the frozen cache", policy.cache, policy.engine, workload, guard)
    if (teacher := policy.teacher) and teacher.stores and (workload := teacher.workload):
        yield from _of_one("Running the teacher", teacher.cache, teacher.engine, workload, guard)


def _of_images(tower: "Tower", guard: Guard) -> Generator[bool, None, None]:
    """The tower is loaded once for each group."""
    missing = tower.missing(tower.upcoming)
    with ProgressBar("Running the vision tower", "images", len(missing)) as bar:
        for start in range(0, len(missing), _IMAGES_AT_ONCE):
            group = missing[start : start + _IMAGES_AT_ONCE]
            for attempt in guard.attempts():
                with attempt:
                    for done, _ in enumerate(tower.run(tower.missing(group)), start + 1):
                        bar.update(done)
            if not tower.store or tower.store.is_full:
                return
            yield True


def _of_one(
    title: str, cache: FrozenCache, engine: Engine, workload: Workload, guard: Guard
) -> Generator[bool, None, None]:
    # Touching the stored ones keeps them from being evicted in favour of the others.
    missing = [s for s in cache.segments(workload.rows()) if not cache.store.touch(s.key)]
    done = 0
    with ProgressBar(title, "tokens", sum(s.width for s in missing)) as bar:
        for group in in_groups(missing):
            for attempt in guard.attempts():
                with attempt:
                    cache.fill(engine, group)
            if cache.store.is_full:
                return
            bar.update(done := done + sum(segment.width for segment in group))
            yield True
