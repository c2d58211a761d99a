import gc

import mlx.core as mx
import pytest

from mlxtune.device import meter, system


@pytest.fixture(autouse=True)
def without_garbage(fresh_probes):
    """Or an earlier test's arrays would go in the middle of this one."""
    gc.collect()


@pytest.fixture
def host(monkeypatch):
    """A process of exactly 1 GB apart from MLX, so that budgets can be tight."""
    before = meter.active_bytes()

    def footprint():
        return 10**9 + mx.get_active_memory() - before + mx.get_cache_memory()

    monkeypatch.setattr(system, "process_bytes", footprint)
    return 10**9
