"""Fill the frozen cache before a run begins, for the model, its vision tower and its teacher."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from mlxtune import notices
from mlxtune.engine import Engine, Plan
from mlxtune.engine.modality import modality_of
from mlxtune.frozen.cache import FrozenCache, in_groups
from mlxtune.frozen.segments import Segment
from mlxtune.frozen.store import used_bytes
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.places import cache_folder
from mlxtune.plan.guard import Guard
from mlxtune.session.session import Session
from mlxtune.text import size

if TYPE_CHECKING:
    from mlxtune.vision.image_registry import RegisteredImage
    from mlxtune.vision.tower import Tower

_IMAGES_AT_ONCE = 16

Groups = Generator[bool, None, None]
"""Does a group of work at a time, and yields true after each."""


def fill_caches(session: Session) -> None:
    """Fill every cache that the session uses.

    The ranks hear from each other after every group of work, so that none seems dead.
    """
    with closing(_all_groups(session)) as groups:
        is_busy = True
        while is_busy:
            is_busy = any(session.gather(next(groups, False)))


def report_cache(session: Session) -> None:
    """If the run has used the frozen cache, say what stays on the disk, and how to delete it."""
    runner = session.runner
    has_features = any(tower.store for tower in modality_of(session.model).towers)
    has_teacher = runner.teacher and runner.teacher.stores
    if (runner.cache or has_features or has_teacher) and (used := used_bytes()):
        notices.inform(
            "frozen-cache-left",
            f"The frozen cache keeps {size(used)} in {cache_folder()} for later runs."
            " `mlxtune cache --clear` deletes it.",
        )


def _all_groups(session: Session) -> Groups:
    runner, guard = session.runner, session.guard
    teacher = runner.teacher
    for tower in modality_of(session.model).towers:
        yield from _image_groups(tower, guard)
    if runner.cache and guard.caching.workload:
        segments = runner.cache.segments(guard.caching.workload.rows())
        yield from _row_groups(
            "Filling the frozen cache", runner.cache, runner.engine, segments, guard
        )
    if teacher and teacher.stores and teacher.workload:
        segments = teacher.segments(teacher.workload.rows())
        yield from _row_groups(
            "Running the teacher", teacher.cache, teacher.engine, segments, guard
        )


def _image_groups(tower: "Tower", guard: Guard) -> Groups:
    """Compute the features of images. The tower is loaded once for each group."""

    def compute(group: list["RegisteredImage"], done: int, _: Plan) -> None:
        for _features in tower.run(tower.missing(group)):
            done += 1
            bar.update(done)

    missing = tower.missing(tower.upcoming)
    with ProgressBar("Running the vision tower", "images", len(missing)) as bar:
        for start in range(0, len(missing), _IMAGES_AT_ONCE):
            guard.run(partial(compute, missing[start : start + _IMAGES_AT_ONCE], start))
            if not tower.store or tower.store.is_full:
                return
            yield True


def _row_groups(
    title: str, cache: FrozenCache, engine: Engine, segments: Iterable[Segment], guard: Guard
) -> Groups:
    """Compute the hidden states of the segments that are not stored yet."""

    def compute(group: list[Segment], _: Plan) -> None:
        cache.fill(engine, group)

    # Touching the stored ones keeps them from being evicted in favour of the others.
    missing = [segment for segment in segments if not cache.store.touch(segment.key)]
    done = 0
    with ProgressBar(title, "tokens", sum(segment.width for segment in missing)) as bar:
        for group in in_groups(missing):
            guard.run(partial(compute, group))
            if cache.store.is_full:
                return
            done += sum(segment.width for segment in group)
            bar.update(done)
            yield True
