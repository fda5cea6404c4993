"""JAX's splash attention, a Pallas kernel for TPUs, with the interface of `blockwise`. Elsewhere it is interpreted.

Its public gradient cannot run against the output of a larger set of keys, so this calls the rule under it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernels
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks
from jaxtyping import Array, Float

from jaxcp.kernels import blockwise
from jaxcp.kernels.blockwise import Band, Heads, Keys, Lengths, LogSumExp
from jaxcp.kernels.hardware import platform

BLOCK = 512
_LANES = 128  # a block is a multiple of this


def forward(q: Heads, k: Keys, v: Keys, lengths: Lengths, band: Band, scale: float) -> tuple[Heads, LogSumExp]:
    """As `blockwise.forward`, which serves a window: splash's masks are static, and a window's moves round a ring."""
    if band is not None:
        return blockwise.forward(q, k, v, lengths, band, scale)
    kernel, operands = _call(q, k, v, lengths, scale)
    with config._check_vma(False):  # the kernel does not say which mesh axes its results vary over
        out, (lse,) = jax.vmap(kernel)(*operands)
    return blockwise.without_keyless(_restored(out, q), _restored(lse, q[..., 0]), lengths)


def backward(
    q: Heads, k: Keys, v: Keys, out: Heads, lse: LogSumExp, dout: Heads, lengths: Lengths, band: Band, scale: float
) -> tuple[Heads, Keys, Keys]:
    """As `blockwise.backward`. A padded row of zeros in `dout` adds nothing to any gradient."""
    if band is not None:
        return blockwise.backward(q, k, v, out, lse, dout, lengths, band, scale)
    kernel, operands = _call(q, k, v, lengths, scale)

    def sample(q: Array, k: Array, v: Array, segments: Any, out: Array, lse: Array, dout: Array) -> Any:
        saved = q, k, v, segments, None, out, lse, kernel.dq_mask_info, kernel.dkv_mask_info
        return kernels._splash_attention_bwd(**kernel.kwargs, res=saved, do=dout)[3:6]

    rest = [_heads_first(x) for x in (out, lse, dout)]
    with config._check_vma(False):
        dq, dk, dv = jax.vmap(sample)(*operands, *rest)
    return _restored(dq, q).astype(jnp.float32) * scale, _restored(dk, k), _restored(dv, v)


def _block(tokens: int) -> int:
    return min(BLOCK, -(-tokens // _LANES) * _LANES)


def _heads_first(x: Float[Array, "b n h *d"]) -> Float[Array, "b h padded *d"]:
    padding = -x.shape[1] % _block(x.shape[1])
    return jnp.pad(x, [(0, padding if axis == 1 else 0) for axis in range(x.ndim)]).swapaxes(1, 2)


def _restored(result: Array, like: Array) -> Array:
    """The inverse of `_heads_first`. The addition, which the compiler drops, makes it vary as `like` does."""
    return result.swapaxes(1, 2)[:, : like.shape[1]] + jnp.zeros_like(like, result.dtype)


def _call(q: Heads, k: Keys, v: Keys, lengths: Lengths, scale: float) -> tuple[Any, list[Any]]:
    """Keys that do not count, padding among them, are in a segment of their own."""
    rows, columns, keys = _block(q.shape[1]), _block(k.shape[1]), k.shape[1]
    q, k, v = map(_heads_first, ((q.astype(jnp.float32) * scale).astype(q.dtype), k, v))
    segments = None
    if lengths is not None or k.shape[2] > keys:
        hidden = jnp.arange(k.shape[2]) >= (jnp.full(len(k), keys) if lengths is None else lengths)[:, None]
        segments = kernels.SegmentIds(jnp.zeros_like(q[:, 0, :, 0], jnp.int32), hidden.astype(jnp.int32))
    blocks: dict[str, Any] = {"block_q": rows, "block_kv": columns}
    kernel = kernels.make_splash_mha_single_device(
        masks.MultiHeadMask([masks.FullMask((q.shape[2], k.shape[2]))] * q.shape[1]),
        block_sizes=kernels.BlockSizes(
            **{name + end: size for name, size in blocks.items() for end in ("", "_dq", "_dkv")}
        ),
        save_residuals=True,
        interpret=platform() != "tpu",
    )
    return kernel, [q, k, v, segments]
