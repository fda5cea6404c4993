"""cuDNN's flash attention, with the same interface as `blockwise`.

JAX's public wrapper rounds the log-sum-exp to 16 bits, and cannot run the backward pass against the output of a larger
set of keys. Merging needs both, so this binds the two primitives under that wrapper.
"""

import inspect
from typing import Any

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jaxtyping import Array

from jaxcp.kernels.blockwise import Band, Heads, Keys, Lengths, LogSumExp, without_keyless
from jaxcp.kernels.hardware import compute_capability


def serves(q: Heads, banded: bool) -> bool:
    """Whether cuDNN can take this call on the current mesh's devices."""
    width = q.shape[-1]
    return q.dtype.itemsize == 2 and not banded and width % 8 == 0 and width <= 128 and compute_capability() >= 8


def forward(q: Heads, k: Keys, v: Keys, lengths: Lengths, band: Band, scale: float) -> tuple[Heads, LogSumExp]:
    """As `blockwise.forward`."""
    if k.shape[1] == 1:  # which some versions refuse
        k, v, lengths = _even(k), _even(v), jnp.ones(len(k), jnp.int32) if lengths is None else lengths
    operands, options = _call(q, k, v, lengths, scale)
    out, lse = fused._dot_product_attention_fwd_p.bind(*operands, is_training=True, **options)
    return without_keyless(_typed(out, q), _typed(lse.swapaxes(1, 2), q[..., 0]), lengths)


def backward(
    q: Heads, k: Keys, v: Keys, out: Heads, lse: LogSumExp, dout: Heads, lengths: Lengths, band: Band, scale: float
) -> tuple[Heads, Keys, Keys]:
    """As `blockwise.backward`."""
    queries, keys = q.shape[1], k.shape[1]
    if keys % 2 and lengths is None:
        lengths = jnp.full(len(k), keys)
    q, k, v, out, lse, dout = map(_even, (q, k, v, out, lse, dout))
    operands, options = _call(q, k, v, lengths, scale)
    grads = fused._dot_product_attention_bwd_p.bind(*operands, lse.swapaxes(1, 2), out, dout, **options)
    dq, dk, dv = map(_typed, grads, (q, k, v))
    if lengths is not None:  # cuDNN promises nothing about the rows that it skips
        seen = (jnp.arange(k.shape[1]) < lengths[:, None])[..., None, None]
        dq, dk, dv = jnp.where(seen[:, :1], dq, 0), jnp.where(seen, dk, 0), jnp.where(seen, dv, 0)
    return dq[:, :queries], dk[:, :keys], dv[:, :keys]


def _typed(result: Array, like: Array) -> Array:
    """The primitives forget which mesh their inputs are on. The compiler drops the addition."""
    return result + jnp.zeros_like(like, result.dtype)


def _even(x: Array) -> Array:
    """The backward kernel refuses odd lengths. A row of zeros in `dout` adds nothing to any gradient."""
    return jnp.pad(x, [(0, x.shape[1] % 2 if axis == 1 else 0) for axis in range(x.ndim)])


def _call(q: Heads, k: Keys, v: Keys, lengths: Lengths, scale: float) -> tuple[list[Array], dict[str, Any]]:
    absent = jnp.zeros(0, q.dtype)
    sizes = [absent, absent]
    if lengths is not None:  # a sample with no keys is given one, and its result is dropped
        sizes = [jnp.full(len(q), q.shape[1], jnp.int32), jnp.maximum(lengths, 1).astype(jnp.int32)]
    options = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": fused.MaskType.NO_MASK if lengths is None else fused.MaskType.PADDING,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    }
    if "score_mod" in inspect.signature(fused.dot_product_attention).parameters:  # newer JAX
        options |= {"score_mod_name": None, "score_mod_jaxpr": None}
    return [q, k, v, absent, *sizes, absent, absent, absent, absent], options
