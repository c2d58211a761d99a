"""The figures in docs/benchmarks.md. Run one with `python -m benchmarks.NAME`."""

import mlxtune  # noqa: F401  (loads a fast BLAS before MLX, for us and for the peer alike)
