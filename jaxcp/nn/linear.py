"""Dense layers. Weights keep PyTorch's names and axis order, so loading them moves no data about."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxcp.kernels.hardware import matmul_precision


def random_weight(shape: tuple[int, ...], fan_in: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    """A weight that keeps the variance of a sum over `fan_in` inputs."""
    return nnx.Param((jax.random.normal(rngs.params(), shape) * fan_in**-0.5).astype(dtype))


class Linear(nnx.Module):
    """`x @ weight.T + bias`, computed in the weight's dtype."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.weight = random_weight((outputs, inputs), inputs, dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        weight = self.weight[...]
        y = jnp.einsum("...i,oi->...o", x.astype(weight.dtype), weight, precision=matmul_precision(weight.dtype))
        return y if self.bias is None else y + self.bias[...]
