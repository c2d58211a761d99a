"""Stored runs resume with seeds that `derive_seed` gives, so those must never change."""

import builtins
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxtune.engine.seeds import derive_seed

STORED = {
    (0,): 469874208863542616,
    (7, 12, 0, 1): 4072472453031135520,
    (-1, 9223372036854775807, 2305843009213693951): 6554852297479140154,
}


def test_seeds_do_not_depend_on_pythons_hash(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "hash", lambda _: 0)
        found = {numbers: derive_seed(*numbers) for numbers in STORED}
    assert found == STORED
    assert derive_seed(np.int64(7), np.int32(12), 0, 1) == STORED[7, 12, 0, 1]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="A later Python may hash in another way.")
@given(st.lists(st.integers(-(2**70), 2**70) | st.integers(-2, 2), max_size=5))
def test_seeds_are_the_hashes_that_runs_were_stored_with(numbers):
    assert derive_seed(*numbers) == hash(tuple(numbers)) % 2**63
