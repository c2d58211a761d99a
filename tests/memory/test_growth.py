"""The detector, fed traces."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxtune.leaks import trend as growth

PAGE = 16384
seeds = st.integers(0, 2**31)


def first_growth(rule, trace):
    trend = growth.Trend(rule)
    for iteration, level in enumerate(trace):
        if found := trend.add(growth.Observation(iteration, int(level), {})):
            return iteration, found
    return None


@given(seed=seeds, pages=st.sampled_from([1, 3, 100]))
def test_noise_with_accumulators_and_one_jump_is_not_growth(seed, pages):
    rng, iterations = np.random.default_rng(seed), np.arange(3000)
    trace = PAGE * rng.integers(0, pages + 1, 3000) + 10**8 * (iterations > rng.integers(3000))
    trace += 10**7 * (iterations % rng.integers(1, 33) > 0)
    assert first_growth(growth.exact, trace) is None
    assert first_growth(growth.noisy, trace) is None


@given(seed=seeds, start=st.integers(0, 500))
def test_a_megabyte_a_step_shows_through_noise_within_20(seed, start):
    noise = PAGE * np.random.default_rng(seed).integers(0, 4, 600)
    when, found = first_growth(growth.exact, noise + 1e6 * (np.arange(600) - start).clip(0))
    assert start < when <= start + 20
    assert found.bytes_per_iter == pytest.approx(1e6, rel=0.2)


@given(seed=seeds, start=st.integers(0, 100))
def test_a_scalar_that_lands_in_a_larger_buffer_does_not_delay_it(seed, start):
    noise = 2 * np.random.default_rng(seed).integers(0, 3, 200)
    when, found = first_growth(growth.exact, noise + 1e6 * (np.arange(200) - start).clip(0))
    assert when == start + 9
    assert found.bytes_per_iter == pytest.approx(1e6, abs=4)


@given(seed=seeds)
def test_four_bytes_a_step_show_through_noise_in_the_end(seed):
    noise = PAGE * np.random.default_rng(seed).integers(0, 4, 1000)
    assert first_growth(growth.exact, noise + 4 * np.arange(1000))[1].bytes_per_iter == 4


@given(every=st.integers(3, 300))
def test_a_staircase_has_its_true_rate(every):
    when, found = first_growth(growth.exact, 10**7 * (np.arange(4000) // every))
    assert when <= 11 * every
    assert found.bytes_per_iter == pytest.approx(1e7 / every)


def test_a_host_that_warms_up_and_settles_is_not_leaking():
    assert first_growth(growth.noisy, 3e7 * (1 - np.exp(-np.arange(5000) / 2))) is None


@given(seed=seeds)
def test_a_slow_host_leak_is_found_despite_a_jump(seed):
    iterations = np.arange(5000)
    trace = np.random.default_rng(seed).normal(0, 1e6, 5000) + 1e8 * (iterations > 300)
    found = first_growth(growth.noisy, trace + 10_000 * iterations)[1]
    assert found.bytes_per_iter == pytest.approx(10_000, rel=0.3)


@pytest.mark.parametrize("rule", [growth.exact, growth.noisy])
def test_a_jump_is_no_part_of_a_rate(rule):
    readings = np.arange(100)
    found = first_growth(rule, 3e6 * readings + 6e7 * (readings > 2))[1]
    assert found.bytes_per_iter == 3e6


@given(every=st.integers(1, 200), start=st.integers(0, 300), seed=seeds)
def test_bursts_on_the_host_show_within_nine(every, start, seed):
    bursts = (np.arange(3000) - start).clip(0) // every
    noise = np.random.default_rng(seed).integers(0, 100_000, 3000)
    when, found = first_growth(growth.noisy, 2e6 * bursts + noise)
    assert bursts[when] <= 9
    assert found.bytes_per_iter == pytest.approx(2e6 / every, rel=0.3)


def test_an_irregular_leak_does_not_flicker():
    trend, standing, withdrawals = growth.Trend(growth.exact), None, 0
    for iteration, level in enumerate(np.cumsum(np.random.default_rng(0).random(20_000) < 0.6)):
        seen = trend.add(growth.Observation(iteration, int(level), {}))
        if standing and trend.has_stopped(standing):
            trend.dismiss(standing)
            standing, withdrawals = None, withdrawals + 1
        else:
            standing = standing or seen
    assert standing
    assert withdrawals <= 3


def test_few_readings_are_kept():
    trend, references = growth.Trend(lambda _: None), []
    for iteration in range(2**15):
        observation = growth.Observation(iteration, iteration, {})
        references.append(weakref.ref(observation))
        trend.add(observation)
    assert sum(reference() is not None for reference in references) < 17 * 16
