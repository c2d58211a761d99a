"""The figures in docs/benchmarks.md. `python -m benchmarks --help` lists them."""

import mlxtune  # noqa: F401  (loads a fast BLAS before MLX, for us and for the peer alike)
