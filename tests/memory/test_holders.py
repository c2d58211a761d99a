"""An alarm names what holds the memory, and the search for it is harmless."""

import gc
import re
import tracemalloc
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxtune
from mlxtune.device import system
from mlxtune.leaks import heap
from mlxtune.leaks.holders import Census
from tests.faults import evaluated, megabyte
from tests.runs import of_kind

SNAPSHOTS = []


class Tracker:
    def __init__(self):
        self.snapshots, self.by_name, self.total = [], defaultdict(list), mx.array(0.0)
        self.window = deque([megabyte()], maxlen=1)


class Slotted:
    __slots__ = ("rows",)


@dataclass
class Record:
    value: mx.array


class Registry:
    entries = {}  # noqa: RUF012


def in_an_attribute():
    tracker = Tracker()
    return lambda: tracker.snapshots.append(megabyte())


def in_records():
    tracker = Tracker()
    return lambda: tracker.snapshots.append({"record": Record(megabyte())})


def in_a_dict_of_lists():
    tracker = Tracker()
    return lambda: tracker.by_name["loss"].append(megabyte())


def in_a_new_list_each_time():
    tracker = Tracker()
    return lambda: setattr(tracker, "snapshots", [megabyte(), *tracker.snapshots])


def in_a_slot():
    slotted = Slotted()
    slotted.rows = []
    return lambda: slotted.rows.append(megabyte())


def in_a_class():
    return lambda: Registry.entries.update({len(Registry.entries): megabyte()})


def in_a_global():
    return lambda: SNAPSHOTS.append(megabyte())


def in_a_closure():
    history = deque()

    def log():
        history.append(megabyte())

    return log


def in_a_namespace():
    state = SimpleNamespace(outputs=[])
    return lambda: state.outputs.append(megabyte())


def in_a_partial():
    return partial(lambda kept: kept.append(megabyte()), [])


def in_a_model():
    model = nn.Sequential(nn.Linear(2, 2))
    model.layers[0].seen = []
    return lambda: model.layers[0].seen.append(megabyte())


def in_numpy_views():
    views = []
    return lambda: views.append(np.asarray(megabyte()))


def in_a_graph():
    tracker = Tracker()
    return lambda: setattr(tracker, "total", tracker.total + megabyte().sum())


def in_one_array():
    tracker = Tracker()
    tracker.total = mx.zeros(0)
    return lambda: setattr(tracker, "total", evaluated(mx.concatenate([tracker.total, megabyte()])))


def beside_smaller_changes():
    tracker, sizes = Tracker(), iter(range(1, 100))

    def log():
        tracker.snapshots.append(megabyte())
        tracker.by_name["loss"].append(mx.array(1.0))
        tracker.window.append(evaluated(mx.ones(1000 * next(sizes))))

    return log


def at_the_end_of_a_long_list():
    tracker = Tracker()
    tracker.snapshots = [mx.array(0.0) for _ in range(2 * heap.MOST_ITEMS)]
    return lambda: tracker.snapshots.append(mx.array(0.0))


LIST = r", a list of 11 arrays \(11.0 MB\)"
HOLDERS = {
    in_an_attribute: "Tracker.snapshots" + LIST,
    in_records: "Tracker.snapshots" + LIST,
    in_a_dict_of_lists: r"Tracker.by_name\['loss'\]" + LIST,
    in_a_new_list_each_time: "Tracker.snapshots" + LIST,
    in_a_slot: "Slotted.rows" + LIST,
    in_a_class: r"Registry.entries, a dict of 11 arrays \(11.0 MB\)",
    in_a_global: r"tests.memory.test_holders.SNAPSHOTS" + LIST,
    in_a_closure: r"history in the closure of log\(\), a deque of 11 arrays \(11.0 MB\)",
    in_a_namespace: r"state.outputs in the closure of <lambda>\(\)" + LIST,
    in_a_partial: r"leak.args\[0\] in alarm_for\(\)" + LIST,
    in_a_model: r"model.layers\[0\].seen in the closure of <lambda>\(\)" + LIST,
    in_numpy_views: r"views in the closure of <lambda>\(\)" + LIST,
    in_a_graph: r"Tracker.total, a graph of \d+ operations that is never evaluated",
    in_one_array: r"Tracker.total, an array of 11.0 MB",
    beside_smaller_changes: "Tracker.snapshots" + LIST,
    at_the_end_of_a_long_list: r"Tracker.snapshots, a list of 4,011 arrays \(16.0 KB\)",
}


def alarm_for(leak, iters=70):
    watch = mlxtune.MemoryWatch()
    for _ in range(iters):
        leak()
        if alarm := watch.step():
            return alarm
    return None


@pytest.mark.slow
@pytest.mark.parametrize("make", HOLDERS, ids=lambda make: make.__name__)
def test_the_holder_is_named(make):
    holder = alarm_for(make()).holder
    SNAPSHOTS.clear()
    Registry.entries.clear()
    assert re.fullmatch(HOLDERS[make], holder)


def test_a_partial_update_is_not_taken_for_the_holder(train):
    tracker = Tracker()

    def leak(event):
        if event.event == "step":
            tracker.snapshots.append(evaluated(megabyte()[:2]))

    [alarm] = of_kind(train([leak], iters=12, grad_accumulation_steps=3), "alarm")
    assert alarm.iter % 3 == 1  # So only the second census has found gradients.
    assert alarm.holder.startswith("Tracker.snapshots, a list of 10 arrays (80 B), which")


def test_the_runs_own_arrays_are_not_blamed_when_a_search_ends_elsewhere(train, monkeypatch):
    """A search may begin after an iteration, and end where the guard checks the next one."""
    censuses = []

    def after_an_iteration(event):
        if (event.event, event.iter) == ("step", 2):
            censuses.append(Census.take())

    def in_the_guard():
        if len(censuses) == 1:
            censuses.append(Census.take())
        return 10**12

    monkeypatch.setattr(system, "available_bytes", in_the_guard)
    train([after_an_iteration], iters=3)
    before, after = censuses
    assert after.culprit(before, 10**6) is None


def test_garbage_is_told_from_a_leak_in_mlx():
    def leak():
        cycle = [megabyte()]
        cycle.append(cycle)

    gc.disable()
    try:
        assert "reference cycles" in alarm_for(leak).holder
    finally:
        gc.enable()


def test_a_graph_too_deep_for_the_usual_stack():
    tracker, one = Tracker(), mx.array(1.0)
    for _ in range(150_000):
        tracker.total = tracker.total + one
    holder = alarm_for(lambda: setattr(tracker, "total", tracker.total + mx.array(1.0))).holder
    assert holder.startswith("Tracker.total, a graph of 150,011 operations")


def test_no_code_of_the_objects_runs():
    class Touchy(list):
        def __getattribute__(self, name):
            touched.append(name)

        def __len__(self):
            touched.append("len")

        __repr__ = __bool__ = __iter__ = __len__

    touched, touchy = [], Touchy()
    assert "a Touchy of 11 arrays" in alarm_for(lambda: list.append(touchy, megabyte())).holder
    assert not touched


def test_a_census_keeps_nothing_alive():
    array = megabyte()
    gone = weakref.ref(array)
    census = Census.take()
    del array
    assert sum(scope.bytes for scope in census.root.parts.values()) >= 1e6
    assert gone() is None


@pytest.mark.parametrize(
    ("name", "value"), [("MOST_OBJECTS", 10), ("LONGEST_SECONDS", -1), ("walk", None)]
)
def test_a_search_that_is_cut_short_or_fails_blames_no_one(monkeypatch, name, value):
    monkeypatch.setattr(heap, name, value)
    alarm = alarm_for(in_an_attribute())
    assert (alarm.cause, alarm.holder) == ("arrays", None)


@pytest.fixture
def fed(monkeypatch):
    """The host grows by exactly what is appended to this."""
    grown = []

    def footprint():
        return 10**9 + sum(grown) + mx.get_active_memory() + mx.get_cache_memory()

    monkeypatch.setattr(system, "process_bytes", footprint)
    return grown


@pytest.mark.parametrize("was_tracing", [False, True])
def test_a_host_leak_is_traced_to_the_users_line(fed, was_tracing):
    def leak():
        kept.append(np.ones(32_000))
        fed.append(256_000)

    kept = []
    if was_tracing:
        tracemalloc.start(8)
    try:
        alarm = alarm_for(leak, 60)
        assert tracemalloc.is_tracing() == was_tracing
    finally:
        tracemalloc.stop()
    assert f"{__file__}:{leak.__code__.co_firstlineno + 1} allocates (2.8" in alarm.holder


def test_a_host_leak_outside_python_is_called_that(fed):
    assert "nothing in Python holds it" in alarm_for(lambda: fed.append(256_000), 60).holder


def test_a_host_leak_shows_through_a_lagging_footprint(fed):
    def leak():
        """Two readings in three still count up to 50 MB that was freed."""
        freed = int(rng.integers(5 * 10**7))
        fed[:] = [fed[0] + 256_000, freed if rng.random() < 2 / 3 else 0]

    rng = np.random.default_rng(0)
    fed.append(0)
    assert alarm_for(leak, 100).bytes_per_iter == pytest.approx(256_000, rel=0.2)


def test_tracing_runs_only_on_suspicion_and_ends_with_the_run(train, fed):
    tracing = []

    def leak(event):
        if event.event == "step":
            fed.append(256_000)
            tracing.append(tracemalloc.is_tracing())

    assert not of_kind(train([leak], iters=50), "alarm")
    assert tracing == [False] * 44 + [True] * 6
    assert not tracemalloc.is_tracing()
