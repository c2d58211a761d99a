"""What is shared runs once and what is untrained is left out, with the gradients unchanged."""

import functools

import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxtune
from mlxtune.engine import Plan, engine_for
from mlxtune.engine.layout import arrange
from mlxtune.engine.patches import intercept, original
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.grad import of_logprobs
from tests import tiny
from tests.oracle import assert_same_step, branching, plain_step, trimmed

# A row's length, and how much of it is the first row's.
ROWS = st.lists(st.tuples(st.integers(2, 70), st.integers(0, 70)), min_size=1, max_size=5)


def rows_of(pairs, masked=True):
    lengths = [length for length, _ in pairs]
    return branching(lengths, [min(*pair, lengths[0]) for pair in pairs], masked)


@functools.cache
def engine_of(family):
    return engine_for(tiny.adapted(tiny.model(family)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5", "gpt2"])
@given(pairs=ROWS, recompute=st.booleans(), tile_tokens=st.integers(9, 60))
def test_any_forest_has_the_gradients_of_its_rows(family, pairs, recompute, tile_tokens):
    engine, (tokens, weights) = engine_of(family), rows_of(pairs)
    batch = engine.arrange(*trimmed(tokens, weights), tile_cost=0)
    step = engine.step(batch, of_logprobs(weights), Plan(recompute, tile_tokens))
    # Changing gemma4's weights in their last bit moves plain autodiff's own gradients by 7e-5.
    tolerance = 3e-4 if family == "gemma4_text" else 1e-4
    assert_same_step((step.loss, step.grads), plain_step(engine.model, tokens, weights), tolerance)


@given(pairs=ROWS, tile_cost=st.integers(0, 100))
def test_each_row_reads_its_own_tokens_and_no_tile_is_too_short(pairs, tile_cost):
    tokens, weights = trimmed(*rows_of(pairs))
    batch, seen = arrange(tokens, weights, tile_cost).cut(20), []
    for leaf in (tile for tile in batch.tiles if not tile.is_continued):
        for row in leaf.owners:
            path = list(leaf.lineage())[::-1]
            read = np.concatenate([t.inputs[list(t.owners).index(row) % t.lines] for t in path])
            assert read[: len(tokens[row]) - 1].tolist() == tokens[row][:-1].tolist()
            seen.append(row)
    assert sorted(seen) == list(range(len(tokens)))
    assert min(tile.width for tile in batch.tiles) >= MIN_WIDTH


def test_prefixes_within_prefixes_run_once():
    tokens, weights = trimmed(*branching([301, 301, 301, 301], [301, 201, 101, 101]))
    assert arrange(tokens, weights, 24).positions == 100 + (100 + 2 * 100) + 2 * 200
    assert arrange(tokens, weights, 400).positions == 4 * 300


def test_rows_are_divided_only_where_that_saves_a_tiles_cost():
    rows = [np.full(length + 1, length) for length in (200, 190, 50, 45)]
    assert [tile.inputs.shape for tile in arrange(rows, rows, 24).tiles] == [(2, 200), (2, 50)]
    assert len(arrange(rows, rows, 400).tiles) == 1


@pytest.mark.parametrize("recompute", [True, False])
def test_the_layers_see_only_the_positions_that_they_must(recompute):
    model = tiny.adapted(tiny.model())
    tokens, weights = branching([161] * 4, [121] * 4, masked=False)
    weights[:, :-10] = weights[0, -3] = 0
    step = mlxtune.value_and_grad(model, recompute=recompute, tile_tokens=1000)
    step(tokens, weights)
    first, last = model.layers[0], model.layers[-1]
    layers = [first.mlp.up_proj, last.self_attn.k_proj, last.mlp.up_proj, last.self_attn.o_proj]
    layers = [layer.linear for layer in layers]
    seen = {id(layer): [] for layer in layers}

    def count(layer, x):
        seen[id(layer)].append(x.size // x.shape[-1])
        return original(layer, x)

    with intercept(layers, count):
        found = step(tokens, weights)
    # The last block's calls for the prefix are traced, but have no output to compute.
    assert [set(sizes) for sizes in seen.values()] == [{120, 160}] * 2 + [{120, 39}] * 2
    assert_same_step(found, plain_step(model, tokens, weights))


def test_a_prefix_has_one_dropout_mask_for_all_rows():
    model = tiny.adapted(tiny.model(), dropout=0.5)
    tokens, weights = branching([60, 60], [41, 41], masked=False)
    weights[:, 41:] = 0
    engine = engine_for(model)
    for tile_cost, same in ((0, True), (1000, False)):
        batch = engine.arrange(list(tokens), list(weights), tile_cost)
        first, second = engine.step(batch, of_logprobs(weights), Plan(False, 20)).logprobs.tolist()
        assert (first == second) == same


def test_parameters_that_are_unfrozen_later_get_gradients():
    model = tiny.adapted(tiny.model(), num_layers=1)
    step, batch = mlxtune.value_and_grad(model), branching()
    step(*batch)
    model.layers[0].mlp.unfreeze()
    assert isinstance(model.layers[0].mlp.up_proj, nn.Linear)
    assert_same_step(step(*batch), plain_step(model, *batch))
