"""Attention in a split video `[b, t, h, w, c]`: within each frame, or over time at each pixel."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from jaxcp.kernels.hardware import matmul_precision
from jaxcp.parallel.attention import shard_attention
from jaxcp.parallel.collectives import island, shard_all_to_all
from jaxcp.parallel.split import Split, pad_to, spec_of
from jaxcp.parallel.video import TIME

Memory = tuple[Array, Array]  # keys and values `[b, room, pixels, 2c]`, split by pixel, and how many frames they hold


@jax.jit
def frame_attention(q: Split, k: Split, v: Split) -> Split:
    """One head over the pixels of each frame. If frames are split, keys and values are gathered and queries stay."""

    def attend(queries: Array, pairs: Array) -> Array:
        if q.axis > TIME and q.over:
            pairs = jax.lax.all_gather(pairs, q.over, axis=q.axis, tiled=True)
            pairs = jax.lax.slice_in_dim(pairs, 0, q.length, axis=q.axis)
        frames, width = queries.shape[0] * queries.shape[1], queries.shape[-1]
        tokens = (a.reshape(frames, -1, 1, width) for a in (queries, *jnp.split(pairs, 2, -1)))
        return shard_attention(*tokens).reshape(queries.shape)

    return q.like(island(attend, spec_of(q.array), q.array, jnp.concatenate([k.array, v.array], -1)))


@functools.partial(jax.jit, static_argnames=("heads", "room"))
def time_attention(
    q: Split, k: Split, v: Split, heads: int, memory: Memory | None = None, room: int = 0
) -> tuple[Split, Memory]:
    """Each pixel attends to itself in this and all earlier frames, those of the last chunks' `memory` included.

    A clip's first chunk makes the memory, with `room` for all the clip's frames; it must be enough.
    """
    frames, by_time = q.shape[TIME], q.over if q.axis == TIME else ()

    def attend(qkv: Array, memory: Memory | None) -> tuple[Array, Memory]:
        shape = qkv.shape
        qkv = qkv.reshape(*shape[:2], -1, shape[-1])
        qkv = shard_all_to_all(qkv, by_time, 2, TIME) if by_time else qkv
        queries, pairs = jnp.split(qkv[:, :frames], [shape[-1] // 3], -1)
        if memory is None:
            start, kept = jnp.zeros((), jnp.int32), pad_to(pairs, TIME, max(room, frames))
        else:
            start = memory[1]
            kept = pairs = jax.lax.dynamic_update_slice_in_dim(memory[0], pairs, start, TIME)
        queries, keys, values = (a.reshape(*a.shape[:3], heads, -1) for a in (queries, *jnp.split(pairs, 2, -1)))
        einsum = functools.partial(jnp.einsum, precision=matmul_precision(qkv.dtype))
        logits = einsum("bqphd,bkphd->bphqk", queries, keys, preferred_element_type=jnp.float32)
        seen = jnp.arange(keys.shape[TIME]) <= start + jnp.arange(frames)[:, None]
        weights = jax.nn.softmax(jnp.where(seen, logits * keys.shape[-1] ** -0.5, -jnp.inf))
        out = pad_to(einsum("bphqk,bkphd->bqphd", weights.astype(values.dtype), values), TIME, qkv.shape[TIME])
        out = shard_all_to_all(out, by_time, TIME, 2)[:, :, : shape[2] * shape[3]] if by_time else out
        return out.reshape(*shape[:4], -1), (kept, start + frames)

    spec = spec_of(q.array)
    specs = spec, (PartitionSpec(spec[0], None, q.over or None, None), PartitionSpec())
    qkv = jnp.concatenate([x.array.astype(v.array.dtype) for x in (q, k, v)], -1)
    out, memory = island(attend, specs, qkv, memory)
    return q.like(out), memory
