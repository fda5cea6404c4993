"""Rotary position embeddings. Channel i pairs with channel i + half, which fuses better than neighbours do."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def rope_table(grid: Sequence[int], widths: Sequence[int], theta: float = 10_000.0) -> Float[Array, "n 2 half"]:
    """Cosines and sines for each position of `grid`, flattened. Axis a of the grid turns `widths[a]` channels."""
    parts = []
    for axis, (size, width) in enumerate(zip(grid, widths, strict=True)):
        angles = np.outer(np.arange(size), theta ** (-np.arange(0, width, 2) / width))  # float64
        part = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], 1), jnp.float32)
        part = jnp.expand_dims(part, [other for other in range(len(grid)) if other != axis])
        parts.append(jnp.broadcast_to(part, (*grid, 2, width // 2)))
    return jnp.concatenate(parts, -1).reshape(-1, 2, sum(widths) // 2)


def apply_rope(x: Float[Array, "b n h d"], table: Float[Array, "n *heads 2 half"]) -> Float[Array, "b n h d"]:
    """Rotate in float32, by one table for all heads or by one for each."""
    table = table[:, None] if table.ndim == 3 else table
    cos, sin = table[..., 0, :], table[..., 1, :]
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rope_order(heads: int, head_dim: int) -> Int[np.ndarray, " channels"]:
    """Where each query or key channel goes, for a checkpoint that was trained to rotate neighbouring pairs."""
    return np.arange(heads * head_dim).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
