"""Fill the frozen cache before a run begins."""

from collections.abc import Generator

from mlxtune.engine import Engine
from mlxtune.frozen.cache import in_groups
from mlxtune.memory.guard import Guard
from mlxtune.output.chore import Chore
from mlxtune.training.distributed import Ranks
from mlxtune.training.signals import Signals


def fill(engine: Engine, guard: Guard, ranks: Ranks, signals: Signals) -> None:
    """The ranks hear from each other after every group, so none takes another for dead."""
    groups = _filling(engine, guard)
    try:
        while True:
            is_busy = next(groups, False)
            with signals.held():
                if not any(ranks.gather(is_busy)):
                    return
    finally:
        groups.close()


def _filling(engine: Engine, guard: Guard) -> Generator[bool, None, None]:
    cache, workload = guard.caching.cache, guard.caching.workload
    if not cache or not workload:
        return
    # Touching the stored ones keeps them from being evicted in favour of the others.
    missing = [s for s in cache.segments(workload.rows()) if not cache.store.touch(s.key)]
    done = 0
    with Chore("Filling the frozen cache", "tokens", sum(s.width for s in missing)) as chore:
        for group in in_groups(missing):
            for attempt in guard.attempts():
                with attempt:
                    cache.fill(engine, group)
            if cache.store.is_full:
                return
            chore.note(done := done + sum(segment.width for segment in group))
            yield True
