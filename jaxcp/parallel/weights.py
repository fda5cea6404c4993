"""Weights that are spread over the whole mesh, and put together only where they are used."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxcp.parallel.mesh import CONTEXT, DATA
from jaxcp.parallel.split import Split, split

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedWeight:
    """Stands in for a weight whose last axis is padded with zeros and split. `weight[...]` gathers it, as `dtype`.

    A `Stack` scans over the shards, so only the layer that is running is ever whole.
    """

    array: Any
    length: int = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})  # `array` may be a more precise copy

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape without padding."""
        return (*self.array.shape[:-1], self.length) if self.array.ndim else ()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.array.ndim

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, int) and self.ndim > 1:  # one layer of a stack, without gathering the others
            return dataclasses.replace(self, array=self.array[index])[...]
        array = self.array.astype(self.dtype)
        return (Split(array, self.ndim - 1, self.length).gather() if self.ndim else array)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self[...].__array__(dtype)


def shard_weights(tree: Tree) -> Tree:
    """A model, or any pytree, with a `ShardedWeight` on the current mesh in place of each array."""
    return jax.tree.map(lambda x: x if is_sharded(x) else _shard(x), tree, is_leaf=is_sharded)


def is_sharded(node: Any) -> bool:
    """Whether a node of a pytree is a `ShardedWeight`."""
    return isinstance(node, ShardedWeight)


def on_mesh(x: ArrayLike) -> Array:
    """`x` on every device of the current mesh, unless it is on the mesh already."""
    x, mesh = jnp.asarray(x), jax.sharding.get_abstract_mesh()
    return x if mesh.empty or jax.typeof(x).sharding.mesh == mesh else jax.sharding.reshard(x, jax.P())


def _shard(weight: ArrayLike) -> ShardedWeight:
    x = on_mesh(weight)
    # A vector is small, and in a stack its one axis is the layers.
    array = split(x, -1, over=(DATA, *CONTEXT)).array if x.ndim > 1 else x
    return ShardedWeight(array, (1, *x.shape)[-1], x.dtype)
