"""Norms of a split video `[b, t, h, w, c]`. They compute in float32 and return float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxcp.nn.norms import rms_norm
from jaxcp.parallel.split import Split
from jaxcp.parallel.video import per_pixel


class ChannelNorm(nnx.Module):
    """Scales each pixel to a root mean square of 1, and then by `gamma`."""

    def __init__(self, channels: int, eps: float = 1e-24) -> None:
        self.gamma = nnx.Param(jnp.ones(channels, jnp.float32))
        self.eps = eps

    def __call__(self, x: Split) -> Split:
        # On a flat list of pixels, XLA finds the same GPU kernel in a fraction of the compile time.
        return x.like(per_pixel(lambda pixels: rms_norm(pixels, self.eps), x).array * self.gamma[...])


class GroupNorm(nnx.Module):
    """Normalises each frame by itself, over all its real rows wherever they lie."""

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
