"""A CPU's stand-in for fp8 hardware. Dense layers run the real code; cuDNN's kernel is modelled by its formula."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcp import nn
from jaxcp.kernels import blockwise, cudnn, fp8
from jaxcp.nn.fp8 import Fp8Weight


def _kernel(q, k, v, descale_q, descale_k, descale_v, descale_s, scale_s, scale_o, *, scale, **options):
    """Queries, keys, values, softmax weights and the result are all in fp8; sums are in float32."""
    assert {x.dtype for x in (q, k, v)} == {fp8.E4M3} and not options["is_training"]
    assert {x.shape for x in (descale_q, descale_k, descale_v, descale_s, scale_s, scale_o)} == {(1, 1, 1, 1)}
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    logits = jnp.einsum("bnhd,bmhd->bhnm", q, k) * descale_q * descale_k * scale
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    out = jnp.einsum("bhnm,bmhd->bnhd", (weights * scale_s).astype(fp8.E4M3).astype(jnp.float32), v)
    return [(out * descale_s * descale_v / weights.sum(-1).swapaxes(1, 2)[..., None] * scale_o).astype(fp8.E4M3)]


@contextlib.contextmanager
def as_on(capability):
    """Compute as a GPU of this compute capability would. A function that was traced before keeps its old trace."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in [
            (fp8, "compute_capability", lambda: capability),
            (cudnn, "compute_capability", lambda: capability),
            (cudnn, "forward", blockwise.forward),
            (fp8.fused, "_dot_product_attention_fp8_fwd_p", SimpleNamespace(bind=_kernel)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


def in_fp8(dit):
    """A network that was not loaded from a checkpoint, as `fp8=True` would have left it."""
    dit = jax.tree.map(lambda x: x, dit)
    for _, layer in nnx.iter_modules(dit.blocks):
        if isinstance(layer, nn.Linear):
            layer.weight.set_value(Fp8Weight.of(layer.weight[...]))
    return dit
