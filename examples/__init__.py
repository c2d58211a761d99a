import mlxtune  # noqa: F401  (loads a fast BLAS before MLX)
