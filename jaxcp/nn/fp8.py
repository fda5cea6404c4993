"""A dense layer's weight in fp8, with a scale for each output."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcp.kernels import fp8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Weight:
    """Stands in for a weight: `weight[...]` gives its values, as `dtype`. `codes` may be sharded or offloaded."""

    codes: Any
    scale: Float[Array, "*layers outputs"]
    dtype: Any = dataclasses.field(metadata={"static": True})

    @staticmethod
    @jax.jit
    def of(weight: Float[Array, "*layers outputs inputs"]) -> "Fp8Weight":
        """`weight`, rounded."""
        codes, scale = fp8.quantise(weight, -1)
        return Fp8Weight(codes, scale[..., 0], weight.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self.codes.shape

    def __getitem__(self, index: Any) -> Array:
        return (self.codes[...].astype(jnp.float32) * self.scale[..., None]).astype(self.dtype)[index]
