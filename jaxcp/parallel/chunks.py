"""A function of each token, a few tokens at a time."""

from collections.abc import Callable

import jax
from einops import rearrange
from jaxtyping import Array, Float

from jaxcp.parallel.collectives import island
from jaxcp.parallel.split import pad_to_multiple, spec_of


def in_chunks(fn: Callable[[Array], Array], x: Float[Array, "b n i"], chunks: int) -> Float[Array, "b n o"]:
    """`fn(x)`, for an `fn` that treats each token by itself. Each device cuts its own tokens, so no data moves."""
    if chunks == 1:
        return fn(x)
    spec, tokens = spec_of(x), jax.typeof(x).sharding.shard_shape(x.shape)[1] if any(spec_of(x)) else x.shape[1]

    def cut(x: Array) -> Array:
        return rearrange(pad_to_multiple(x, 1, chunks), "b (k n) c -> k b n c", k=chunks)

    pieces = jax.lax.map(fn, island(cut, jax.P(None, *spec), x))
    return island(lambda y: rearrange(y, "k b n c -> b (k n) c")[:, :tokens], spec, pieces)
