"""Equal layers, stored as one so that they compile once."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
from flax import nnx

from jaxcp.parallel.ring import SAVED

Layer = TypeVar("Layer", bound=nnx.Module)
Carry = TypeVar("Carry")


class Stack(nnx.Module, Generic[Layer]):
    """`count` layers whose weights share a leading axis. Checkpoints see them as a list."""

    def __init__(self, make: Callable[[nnx.Rngs], Layer], count: int, rngs: nnx.Rngs) -> None:
        self.layers = jax.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
        self.count = count

    def scan(
        self, step: Callable[[Layer, Carry, Any], tuple[Carry, Any]], carry: Carry, xs: Any = None, remat: bool = False
    ) -> Any:
        """As `lax.scan`, with `step(layer, carry, x) -> (carry, y)`.

        With `remat`, the backward pass runs each layer again, all but its self-attention, whose output is kept.
        Sharded weights are then gathered again too, so no more than a layer of them is whole at any time.
        """
        if remat:
            step = jax.checkpoint(step, policy=jax.checkpoint_policies.save_only_these_names(SAVED), prevent_cse=False)
        return jax.lax.scan(lambda carry, pair: step(pair[0], carry, pair[1]), carry, (self.layers, xs))

    def map(self, fn: Callable[[Layer], Any]) -> Any:
        """`fn` of each layer, stacked. A backward pass runs it again, and so keeps no gathered weights."""
        return self.scan(lambda layer, carry, _: (carry, fn(layer)), None, remat=True)[1]
