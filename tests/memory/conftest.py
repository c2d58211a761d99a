import gc

import mlx.core as mx
import pytest

from mlxtune.device import meter, system


@pytest.fixture(autouse=True)
def without_garbage(fresh_probes):
    """Collect garbage first, or an earlier test's arrays would go in the middle of this one."""
    gc.collect()


@pytest.fixture
def host(monkeypatch):
    """A process of exactly 1 GB apart from MLX, so that budgets can be tight."""
    before = meter.active_bytes()

    def footprint():
        return 10**9 + mx.get_active_memory() - before + mx.get_cache_memory()

    monkeypatch.setattr(system, "process_bytes", footprint)
    return 10**9


@pytest.fixture
def highest_bytes(monkeypatch):
    """A function that gives MLX's highest rise in this test, however often its peak is reset."""
    reset = mx.reset_peak_memory
    before = meter.active_bytes()
    peaks = []

    def noting_reset():
        peaks.append(mx.get_peak_memory())
        reset()

    reset()
    monkeypatch.setattr(mx, "reset_peak_memory", noting_reset)
    return lambda: max(*peaks, mx.get_peak_memory()) - before
