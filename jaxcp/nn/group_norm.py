"""Group norm of a split video."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxcp.parallel.split import Split


class GroupNorm(nnx.Module):
    """Normalises each frame of `[b, t, h, w, c]` by itself, over all its real rows wherever they lie, in float32."""

    def __init__(self, channels: int, groups: int = 32, eps: float = 1e-6) -> None:
        if channels % groups:
            raise ValueError(f"{groups} groups do not divide {channels} channels")
        self.weight = nnx.Param(jnp.ones(channels, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32))
        self.groups, self.eps = groups, eps

    def __call__(self, x: Split) -> Split:
        *_, rows, columns, channels = x.shape
        padded = x.array.shape[2:4] != (rows, columns)

        def mean(a: Array) -> Array:
            sums = (jnp.where(x.valid(), a, 0) if padded else a).sum((2, 3), keepdims=True)
            grouped = sums.reshape(*sums.shape[:-1], self.groups, channels // self.groups)
            return jnp.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape).reshape(sums.shape) / (
                rows * columns
            )

        a = x.array.astype(jnp.float32)
        a = a - mean(a)
        return x.like(a * (jax.lax.rsqrt(mean(jnp.square(a)) + self.eps) * self.weight[...]) + self.bias[...])
