"""A batch runs in the smallest parts that cost no time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxtune
from mlxtune.engine import Engine
from mlxtune.engine.layout import arrange
from mlxtune.plan.parts import divide
from mlxtune.rows import Example, Row, sequences
from tests import tiny
from tests.runs import of_kind


def row_of(*examples):
    return Row(tuple(Example(tokens) for tokens in examples), "")


def parts_of(rows, part_tokens):
    def lay_out(some):
        return arrange(*sequences(some), tile_cost=8)

    return list(divide(lay_out, rows, list(range(len(rows))), part_tokens))


@given(
    shapes=st.lists(st.tuples(st.integers(0, 2), st.integers(2, 90)), min_size=1, max_size=12),
    examples=st.integers(1, 2),
    part_tokens=st.integers(10, 400),
)
def test_each_row_is_in_one_part_and_no_part_is_too_large(shapes, examples, part_tokens):
    rows = [
        row_of(*([start] * 30 + [9 + number + side] * length for side in range(examples)))
        for number, (start, length) in enumerate(shapes)
    ]
    parts = parts_of(rows, part_tokens)
    assert sorted(index for indices, _ in parts for index in indices) == list(range(len(rows)))
    for indices, batch in parts:
        assert batch.rows == examples * len(indices)
        assert len(indices) == 1 or batch.positions <= part_tokens


@pytest.mark.parametrize(("count", "sizes"), [(12, [4, 4, 4]), (20, [4] * 5), (6, [3, 3])])
def test_parts_are_as_few_and_as_equal_as_can_be(count, sizes):
    rows = [row_of([number] * 33) for number in range(count)]
    assert [len(indices) for indices, _ in parts_of(rows, 4 * 32)] == sizes


def test_rows_that_share_a_prefix_stay_together():
    groups = [0] * 5 + [1] * 3
    rows = [row_of([group] * 100 + [9 + number] * 21) for number, group in enumerate(groups)]
    parts = sorted(sorted(indices) for indices, _ in parts_of(rows, 230))
    assert parts == [[0, 1, 2, 3, 4], [5, 6, 7]]


@pytest.fixture
def parts_that_ran(monkeypatch):
    """The rows of each part that trains, without the probes."""
    start = Engine.start
    sizes = []

    def noting(engine, batch, *arguments):
        if not batch.has_blank_images:
            sizes.append(batch.rows)
        return start(engine, batch, *arguments)

    monkeypatch.setattr(Engine, "start", noting)
    return sizes


SETTINGS = {"batch_size": 8, "iters": 1, "val_batches": 0, "tile_tokens": 64}


@pytest.mark.parametrize("more", [{}, {"grad_checkpoint": True}, {"streaming": True}])
def test_as_few_rows_run_at_once_as_fill_a_tile(train, parts_that_ran, more):
    rows = tiny.texts(8, 33, 33)
    [lean] = of_kind(train(train_data=rows, **SETTINGS | more), "step")
    [whole] = of_kind(train(train_data=rows, **SETTINGS | more | {"tile_tokens": 256}), "step")
    assert parts_that_ran == [2, 2, 2, 2, 8]
    assert (lean.loss, lean.grad_norm) == pytest.approx((whole.loss, whole.grad_norm), rel=1e-5)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_shared_prefix_still_runs_once(train, parts_that_ran, streaming):
    rows = [{"text": "s" * 100 + row["text"]} for row in tiny.texts(8, 33, 33)]
    train(train_data=rows, streaming=streaming, **SETTINGS)
    assert parts_that_ran == [8]


def test_weights_on_disk_are_read_once_for_a_batch(train, parts_that_ran):
    train(train_data=tiny.texts(8, 33, 33), offload="all", **SETTINGS)
    assert parts_that_ran == [8]


@pytest.mark.parametrize(("shared", "expected"), [(0, [2, 2, 2, 2]), (100, [8])])
def test_rows_that_come_only_with_a_step(config, parts_that_ran, shared, expected):
    examples = [Example(np.r_[[1] * shared, [2 + number] * 33].astype(int)) for number in range(8)]
    mlxtune.Trainer(config | SETTINGS | {"data": None}).step(examples)
    assert parts_that_ran == expected
