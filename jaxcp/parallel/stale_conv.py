"""A 2D conv of frames that are split by height, which can make do with the halo of an earlier step."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcp.kernels.conv import Pair, conv3d
from jaxcp.parallel.collectives import island
from jaxcp.parallel.halo import shard_halo
from jaxcp.parallel.mesh import axis_size
from jaxcp.parallel.split import Split, spec_of
from jaxcp.parallel.video import HEIGHT, aligned

HaloMode = Literal["sync", "stale", "none"]


def output_size(size: int, kernel: int, stride: int, padding: Pair) -> int:
    """How many windows fit along an axis."""
    if size + sum(padding) < kernel:
        raise ValueError(f"a kernel of {kernel} does not fit {size} positions padded by {padding}")
    return (size + sum(padding) - kernel) // stride + 1


@functools.partial(jax.jit, static_argnames=("stride", "padding", "mode"))
def stale_conv(
    x: Split,
    weight: Float[Array, "outputs inputs 1 kh kw"],
    halo: Array | None,
    *,
    stride: Pair,
    padding: tuple[Pair, Pair],
    mode: HaloMode,
) -> tuple[Split, Array]:
    """Convolve a video split by height. Also return the next step's `halo`: the rows above and below each shard."""
    kernel, step, before = weight.shape[3], stride[0], padding[0][0]
    rows, after = output_size(x.length, kernel, step, padding[0]), max(0, kernel - step - before)
    x = aligned(x, step)
    if x.array.shape[HEIGHT] < rows * step:  # so much padding that the result outgrows the shards
        x = aligned(x, step * -(-rows // axis_size(x.over)))

    def shard(a: Array, weight: Array, halo: Array | None) -> tuple[Array, Array]:
        size, fresh = a.shape[HEIGHT], shard_halo(a, x.over, HEIGHT, before, after)
        sent = jnp.concatenate([fresh[:, :, :before], fresh[:, :, before + size :]], HEIGHT)
        if halo is None or mode == "sync":
            a = fresh
        elif halo.shape != sent.shape:
            raise ValueError("the cache was filled at another size or on another mesh; start a new PatchCache")
        else:  # nothing below needs `fresh`, so its transfer overlaps with whatever is computed next
            a = jnp.concatenate([halo[:, :, :before], a, halo[:, :, before:]], HEIGHT)
            sent = halo if mode == "none" else sent
        return conv3d(a[:, :, : size - step + kernel], weight, (1, *stride), padding=((0, 0), padding[1])), sent

    spec = spec_of(x.array)
    array = x.array if x.length == x.array.shape[HEIGHT] else jnp.where(x.valid(), x.array, 0)
    y, halo = island(shard, (spec, spec), array, weight, halo)
    return Split(y, HEIGHT, rows), halo
