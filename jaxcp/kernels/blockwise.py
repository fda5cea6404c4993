"""Attention a block at a time, in plain JAX: any device, any dtype, and no array of every query against every key.

Blocks that `lengths` or `band` rule out are never visited.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcp.kernels.hardware import matmul_precision

BLOCK = 512

Heads = Float[Array, "b n h d"]
Keys = Float[Array, "b m h d"]
LogSumExp = Float[Array, "b n h"]
Lengths = Int[Array, " b"] | None  # keys from this position on are masked
Band = tuple[Any, Any] | None  # query i sees key j if low <= j - i <= high


def forward(q: Heads, k: Keys, v: Keys, lengths: Lengths, band: Band, scale: float) -> tuple[Heads, LogSumExp]:
    """The output and its float32 log-sum-exp. A query that sees no key gets 0 and -inf."""
    tiles = _Tiles(q.shape[1], k.shape[1], lengths, band)
    keys, values = _blocks(k), _blocks(v)

    def row(i: Array, query: Array) -> tuple[Array, Array]:
        def visit(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, weight, peak = carry
            logits = tiles.masked(_dot("bhnd,bhmd->bhnm", query, keys[j]) * scale, i, j)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            p, decay = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
            total = total * decay + _dot("bhnm,bhmd->bhnd", p.astype(v.dtype), values[j])
            return total, weight * decay + p.sum(-1, keepdims=True), new_peak

        zeros = jnp.zeros_like(query, jnp.float32)
        start = zeros, zeros[..., :1], zeros[..., :1] + jnp.finfo(jnp.float32).min
        total, weight, peak = tiles.for_keys(i, visit, start)
        return (total / jnp.where(weight > 0, weight, 1)).astype(q.dtype), peak + jnp.log(weight)

    _, (out, lse) = _for_queries(lambda carry, i, query: (carry, row(i, query)), None, _blocks(q))
    return _whole(out, q.shape[1]), _whole(lse, q.shape[1])[..., 0]


def backward(
    q: Heads, k: Keys, v: Keys, out: Heads, lse: LogSumExp, dout: Heads, lengths: Lengths, band: Band, scale: float
) -> tuple[Heads, Keys, Keys]:
    """These keys' share of the gradients. `out` and the finite `lse` may cover more keys than these."""
    tiles = _Tiles(q.shape[1], k.shape[1], lengths, band)
    keys, values = _blocks(k), _blocks(v)
    delta = (out.astype(jnp.float32) * dout).sum(-1, keepdims=True)

    def row(carry: tuple[Array, Array], i: Array, blocks: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        query, dout, lse, delta = blocks

        def visit(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq, dk, dv = carry
            p = jnp.exp(tiles.masked(_dot("bhnd,bhmd->bhnm", query, keys[j]) * scale, i, j) - lse)
            ds = (p * (_dot("bhnd,bhmd->bhnm", dout, values[j]) - delta) * scale).astype(q.dtype)
            dk = _add_block(dk, j, _dot("bhnm,bhnd->bhmd", ds, query))
            dv = _add_block(dv, j, _dot("bhnm,bhnd->bhmd", p.astype(q.dtype), dout))
            return dq + _dot("bhnm,bhmd->bhnd", ds, keys[j]), dk, dv

        dq, dk, dv = tiles.for_keys(i, visit, (jnp.zeros_like(query, jnp.float32), *carry))
        return (dk, dv), dq

    start = jnp.zeros_like(keys, jnp.float32), jnp.zeros_like(values, jnp.float32)
    (dk, dv), dq = _for_queries(row, start, tuple(map(_blocks, (q, dout, lse[..., None], delta))))
    return _whole(dq, q.shape[1]), _whole(dk, k.shape[1]), _whole(dv, k.shape[1])


def without_keyless(out: Heads, lse: LogSumExp, lengths: Lengths) -> tuple[Heads, LogSumExp]:
    """Give a sample with no keys the result that `forward` promises, whatever another kernel made of it."""
    if lengths is None:
        return out, lse
    some = (lengths > 0)[:, None, None]
    return jnp.where(some[..., None], out, 0), jnp.where(some, lse, -jnp.inf)


class _Tiles:
    """Which keys each block of queries sees."""

    def __init__(self, queries: int, keys: int, lengths: Lengths, band: Band) -> None:
        self.rows, (self.count, self.columns) = _tiling(queries)[1], _tiling(keys)
        self.keys, self.lengths, self.band = keys, lengths, band

    def masked(self, logits: Float[Array, "b h n m"], i: Array, j: Array) -> Float[Array, "b h n m"]:
        if self.lengths is None and self.band is None and self.count * self.columns == self.keys:
            return logits
        key = j * self.columns + jnp.arange(self.columns)
        seen: Bool[Array, "..."] = key < (self.keys if self.lengths is None else self.lengths[:, None, None, None])
        if self.band is not None:
            offset = key - (i * self.rows + jnp.arange(self.rows))[:, None]
            seen &= (self.band[0] <= offset) & (offset <= self.band[1])
        return jnp.where(seen, logits, -jnp.inf)

    def for_keys(self, i: Array, visit: Callable[[Any, Any], Any], carry: Any) -> Any:
        if self.count == 1:
            return visit(0, carry)
        first: Any = 0
        end: Any = self.keys if self.lengths is None else self.lengths.max()
        if self.band is not None:
            first = jnp.maximum(0, i * self.rows + self.band[0])
            end = jnp.minimum(end, (i + 1) * self.rows + self.band[1])
        return jax.lax.fori_loop(first // self.columns, -(-end // self.columns), visit, carry)


def _for_queries(row: Callable[[Any, Any, Any], Any], carry: Any, blocks: Any) -> Any:
    count = len(jax.tree.leaves(blocks)[0])
    return jax.lax.scan(lambda carry, x: row(carry, *x), carry, (jnp.arange(count), blocks), unroll=count == 1)


def _tiling(size: int) -> tuple[int, int]:
    count = -(-size // BLOCK)
    return count, -(-size // count)


def _blocks(x: Float[Array, "b n h d"]) -> Float[Array, "blocks b h rows d"]:
    count, rows = _tiling(x.shape[1])
    x = jnp.pad(x, ((0, 0), (0, count * rows - x.shape[1]), (0, 0), (0, 0)))
    return x.reshape(len(x), count, rows, *x.shape[2:]).transpose(1, 0, 3, 2, 4)


def _whole(blocks: Float[Array, "blocks b h rows d"], size: int) -> Float[Array, "b n h d"]:
    x = blocks.transpose(1, 0, 3, 2, 4)
    return x.reshape(len(x), -1, *x.shape[3:])[:, :size]


def _add_block(blocks: Array, j: Array, update: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[j] + update, j, 0)


def _dot(pattern: str, a: Array, b: Array) -> Array:
    return jnp.einsum(pattern, a, b, precision=matmul_precision(a.dtype), preferred_element_type=jnp.float32)
