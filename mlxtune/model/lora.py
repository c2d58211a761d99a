"""Low-rank adapter layers, with the parameter names and shapes that mlx-lm loads.

Adapters are stored, and their gradients summed, in float32 whatever the base is. `lora_b` starts
at zero, so a new adapter changes nothing.
"""

from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from mlxtune.device.backend import on_gpu
from mlxtune.engine.recipes import recipe_of


def dense_weight(layer: nn.Module) -> mx.array:
    """Return a layer's weight, dequantized if need be. It is lazy, so its shape costs nothing."""
    if "scales" not in layer:
        return layer.weight
    return mx.dequantize(
        layer.weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode
    )


class Adapter(nn.Module):
    """What all adapters share."""

    def __init__(
        self,
        a_shape: tuple[int, ...],
        b_shape: tuple[int, ...],
        fan_in: int,
        scale: float,
        dropout: float,
    ) -> None:
        super().__init__()
        bound = fan_in**-0.5
        self.lora_a = mx.random.uniform(-bound, bound, a_shape)
        self.lora_b = mx.zeros(b_shape)
        self.scale = scale
        self.dropout = nn.Dropout(dropout)

    def update(self) -> mx.array:
        """Return what merging adds to the base layer's weight, in float32."""
        raise NotImplementedError

    def _add_update(self, y: mx.array, x: mx.array, down: mx.array, up: mx.array) -> mx.array:
        """Return `y + scale * x @ down @ up`, with dropout on `x`."""
        # Scaling the narrow middle saves a pass over the output, and `addmm` another.
        middle = self.scale * _project_down(mx.matmul, self.dropout(x), _cast_like(x, down))
        up = _cast_like(x, up)
        if y.dtype == middle.dtype:
            return mx.addmm(y, middle, up)
        return y + (middle @ up).astype(y.dtype)


class LoRALinear(Adapter):
    """`linear(x) + scale * x @ a @ b`, on a plain or quantized layer."""

    def __init__(self, linear: nn.Module, rank: int, scale: float, dropout: float) -> None:
        outputs, inputs = dense_weight(linear).shape
        super().__init__((inputs, rank), (rank, outputs), inputs, scale, dropout)
        self.linear = linear

    def __call__(self, x: mx.array) -> mx.array:
        return self._add_update(self.linear(x), x, self.lora_a, self.lora_b)

    def update(self) -> mx.array:
        return (self.scale * self.lora_b.T) @ self.lora_a.T


class DoRALinear(LoRALinear):
    """LoRA for the direction of each row of the weight, and `m` for its length."""

    def __init__(self, linear: nn.Module, rank: int, scale: float, dropout: float) -> None:
        super().__init__(linear, rank, scale, dropout)
        self._squared_norms = _squared_norms(linear)
        self.m = mx.sqrt(self._squared_norms)

    def __call__(self, x: mx.array) -> mx.array:
        down = mx.stop_gradient(self.lora_a)
        up = mx.stop_gradient(self.scale * self.lora_b)
        norms = _adapted_norms(self._squared_norms, self._project(down.T.astype(x.dtype)), down, up)
        y = self._add_update(self._project(x), x, self.lora_a, self.lora_b)
        y = (self.m / norms).astype(x.dtype) * y
        return y + self.linear.bias if "bias" in self.linear else y

    def update(self) -> mx.array:
        return _renormalized(dense_weight(self.linear), super().update(), self.m)

    def _project(self, x: mx.array) -> mx.array:
        """Apply the base layer without its bias."""
        base = self.linear
        if "scales" not in base:
            return x @ base.weight.T
        return mx.quantized_matmul(
            x,
            base.weight,
            base.scales,
            base.get("biases"),
            transpose=True,
            group_size=base.group_size,
            bits=base.bits,
            mode=base.mode,
        )


class LoRAEmbedding(Adapter):
    """Adds `scale * a @ b` to an embedding table, which may also serve as the head."""

    def __init__(self, embedding: nn.Module, rank: int, scale: float, dropout: float) -> None:
        vocabulary, dims = dense_weight(embedding).shape
        super().__init__((vocabulary, rank), (rank, dims), vocabulary, scale, dropout)
        self.embedding = embedding

    def __call__(self, tokens: mx.array) -> mx.array:
        y = self.embedding(tokens)
        return y + self.dropout((self.scale * self.lora_a[tokens]) @ self.lora_b).astype(y.dtype)

    def as_linear(self, x: mx.array) -> mx.array:
        return self._add_update(self.embedding.as_linear(x), x, self.lora_b.T, self.lora_a.T)

    def update(self) -> mx.array:
        return self.lora_a @ (self.scale * self.lora_b)


class DoRAEmbedding(LoRAEmbedding):
    """DoRA with one length for each token."""

    def __init__(self, embedding: nn.Module, rank: int, scale: float, dropout: float) -> None:
        super().__init__(embedding, rank, scale, dropout)
        self._squared_norms = _squared_norms(embedding)
        self.m = mx.sqrt(self._squared_norms)

    def __call__(self, tokens: mx.array) -> mx.array:
        adapted = self.embedding(tokens) + (self.scale * self.lora_a[tokens]) @ self.lora_b
        norms = mx.stop_gradient(mx.linalg.norm(adapted, axis=-1))
        y = super().__call__(tokens)
        return (self.m[tokens] / norms)[..., None].astype(y.dtype) * y

    def as_linear(self, x: mx.array) -> mx.array:
        down = mx.stop_gradient(self.lora_b.T)
        up = mx.stop_gradient(self.scale * self.lora_a.T)
        projected = self.embedding.as_linear(down.T.astype(x.dtype))
        norms = _adapted_norms(self._squared_norms, projected, down, up)
        return (self.m / norms).astype(x.dtype) * super().as_linear(x)

    def update(self) -> mx.array:
        return _renormalized(dense_weight(self.embedding), super().update(), self.m)


class LoRASwitchLinear(Adapter):
    """One adapter for each expert of a mixture."""

    def __init__(self, linear: nn.Module, rank: int, scale: float, dropout: float) -> None:
        experts, outputs, inputs = linear.num_experts, linear.output_dims, linear.input_dims
        super().__init__((experts, rank, inputs), (experts, outputs, rank), inputs, scale, dropout)
        self.linear = linear

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        def product(x: mx.array, weight: mx.array) -> mx.array:
            weight = weight.swapaxes(-1, -2)
            return mx.gather_mm(x, weight, rhs_indices=indices, sorted_indices=sorted_indices)

        down, up = self.cast_for(x, self.lora_a), self.cast_for(x, self.lora_b)
        update = product(self.scale * _project_down(product, self.dropout(x), down), up)
        return self.linear(x, indices, sorted_indices=sorted_indices) + update.astype(x.dtype)

    def update(self) -> mx.array:
        return (self.scale * self.lora_b) @ self.lora_a

    @staticmethod
    def cast_for(x: mx.array, weight: mx.array) -> mx.array:
        """Cast one of the adapter's weights to the type in which it is applied to `x`."""
        return _cast_like(x, weight) if on_gpu() else weight  # The CPU gathers only in float32.


def _cast_like(x: mx.array, weight: mx.array) -> mx.array:
    """Cast `weight` to bfloat16 if `x` is so, which each adapter would else copy to float32.

    Float16 has to pay that price: a young `lora_b` and its gradients are too small for its range.
    """
    return weight.astype(x.dtype) if x.dtype == mx.bfloat16 else weight


def _project_down(
    product: Callable[[mx.array, mx.array], mx.array], x: mx.array, down: mx.array
) -> mx.array:
    """Return `product(x, down)`.

    Its backward pass keeps no copy of `x`, nor `x` itself if that has a recipe.
    """
    recipe = recipe_of(x)
    if not recipe and x.dtype == down.dtype:
        return product(x, down)

    @mx.custom_function
    def narrow(x: mx.array, down: mx.array) -> mx.array:
        return product(x, down)

    @narrow.vjp
    def _(primals: Any, cotangent: mx.array, _: Any) -> list[mx.array]:
        again = recipe(cotangent) if recipe else mx.depends(primals[0], cotangent)
        return mx.vjp(product, [again, primals[1]], [cotangent])[1]

    return cast(mx.array, narrow(x, down))


def _renormalized(weight: mx.array, update: mx.array, lengths: mx.array) -> mx.array:
    """Return the update after which the weight's rows have these `lengths`."""
    adapted = weight + update
    return adapted * (lengths / mx.linalg.norm(adapted, axis=1))[:, None] - weight


def _squared_norms(layer: nn.Module) -> mx.array:
    return mx.square(dense_weight(layer).astype(mx.float32)).sum(axis=1)


def _adapted_norms(
    squared_norms: mx.array, projected: mx.array, down: mx.array, up: mx.array
) -> mx.array:
    """Compute the row norms of `W + (down @ up).T` from those of `W`.

    `projected` is `(W @ down).T`.

    Expanding the square leaves only products of rank size, so no dense weight is ever built.
    """
    return mx.sqrt(squared_norms + (up * (2 * projected + (down.T @ down) @ up)).sum(axis=0))
