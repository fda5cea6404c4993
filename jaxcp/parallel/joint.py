"""One softmax over a long split sequence and a short one that every device holds, such as a video and its prompt."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxcp.kernels.blockwise import Heads
from jaxcp.parallel.attention import own_heads, shard_attention
from jaxcp.parallel.collectives import island, shard_all_to_all
from jaxcp.parallel.mesh import RING
from jaxcp.parallel.split import Split, mesh_axes_of, pad_to, place, spec_of, with_axis


def joint_attention(
    long: tuple[Split, Split, Split],
    short: tuple[Heads, Heads, Heads],
    *,
    long_lengths: Int[ArrayLike, " b"] | None = None,
    short_lengths: Int[ArrayLike, " b"] | None = None,
) -> tuple[Split, Heads]:
    """Every token attends to the valid tokens of both sequences, each given as (q, k, v). Returns both outputs.

    The short sequence is written where each sample's long one ends, so one length masks the padding of both.
    On a ring the long sequence must be striped, which spreads the short one evenly too.
    """
    first, samples, extra = long[0], len(long[0].array), short[0].shape[1]
    ulysses, ring = tuple(name for name in first.over if name != RING), RING if RING in first.over else None
    if ring and first.stripes == 1:
        raise ValueError("joint attention on a ring needs `split(..., striped=True)`")
    stripes = first.stripes

    def local(long: Array, short: Array, ends: Array, lengths: Array) -> tuple[Heads, Heads]:
        heads = long.shape[3]
        if ulysses:
            long, short = shard_all_to_all(long, ulysses, 3, 2), own_heads(short, ulysses)
        rows = long.shape[2]
        size = max(rows, -(-(first.length + extra) // stripes))
        positions = ends[:, None] + jnp.arange(extra)
        mine = positions % stripes == (jax.lax.axis_index(ring) if ring else 0)
        at = jnp.arange(len(ends))[:, None], jnp.where(mine, positions // stripes, size)
        joined = pad_to(long, 2, size).at[:, *at].set(short.astype(long.dtype), mode="drop")
        out = shard_attention(*joined, ring=ring, striped=stripes > 1, key_lengths=ends + lengths)
        out, rest = out[:, :rows], out.at[at].get(mode="fill", fill_value=0)
        if ulysses:
            out = shard_all_to_all(out, ulysses, 1, 2)
            owner = jnp.arange(jax.lax.axis_size(ulysses)).repeat(rest.shape[2])[:, None]
            rest = jnp.where(owner == jax.lax.axis_index(ulysses), jnp.tile(rest, (jax.lax.axis_size(ulysses), 1)), 0)
        return out[:, :, :heads], (jax.lax.psum(rest, first.over) if first.over else rest)[:, :, :heads]

    batch = mesh_axes_of(first.array, 0)
    lengths = [
        place(jnp.full(samples, whole) if given is None else jnp.asarray(given), 0, batch)
        for given, whole in ((long_lengths, first.length), (short_lengths, extra))
    ]
    specs = spec_of(first.array), with_axis(spec_of(first.array), 1, ())
    out, rest = island(local, specs, jnp.stack([x.array for x in long]), place(jnp.stack(short), 1, batch), *lengths)
    return first.like(out), rest
