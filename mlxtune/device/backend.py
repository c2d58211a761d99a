"""The little that differs between MLX's back ends."""

import mlx.core as mx

from mlxtune import blas, notices


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


def on_cpu() -> bool:
    return not on_gpu()


def warn_if_slow() -> None:
    """Tell the user if MLX runs on the CPU without a fast BLAS."""
    if on_cpu() and blas.REMEDY:
        notices.warn(
            "slow-blas", f"Matrix products will be about 20 times too slow: {blas.REMEDY}."
        )
