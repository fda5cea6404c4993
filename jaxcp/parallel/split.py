"""Splitting an axis of any length over the mesh: pad at the end, and carry the true length."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Bool

from jaxcp.parallel.mesh import CONTEXT, RING, axis_size, live_axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """An array whose `axis` is padded with finite values and split over the mesh. Made by `split`.

    With `stripes` of n, the array holds positions 0, n, 2n, ..., then 1, n + 1, ..., and so on.
    """

    array: Any
    axis: int = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})
    stripes: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape without padding."""
        return (*self.array.shape[: self.axis], self.length, *self.array.shape[self.axis + 1 :])

    @property
    def over(self) -> tuple[str, ...]:
        """The mesh axes that `axis` is split over. Empty on one device."""
        return mesh_axes_of(self.array, self.axis)

    def like(self, array: Array) -> "Split":
        """Another array that is laid out as this one is."""
        return dataclasses.replace(self, array=array)

    def map(self, fn: Callable[[Array], Array]) -> "Split":
        """Apply a function that treats each position along `axis` by itself."""
        return self.like(fn(self.array))

    def valid(self) -> Bool[Array, "..."]:
        """True at real positions and False at padding; broadcasts against `array`."""
        shape = [self.length if axis == self.axis else 1 for axis in range(self.array.ndim)]
        ones = pad_to(jnp.ones(shape, bool), self.axis, self.array.shape[self.axis])
        return place(stripe(ones, self.axis, self.stripes), self.axis, self.over)

    def lookup(self, table: Array) -> Array:
        """`table[:, self]` for a split list of indices: a value for each frame, say, spread to that frame's tokens."""
        if not any(spec := with_axis(spec_of(table), 1, self.over)):
            return table[:, self.array]
        return table.at[:, self.array].get(out_sharding=spec)

    def gather(self) -> Array:
        """The whole array without its padding, on every device."""
        whole = place(self.array, self.axis, ())
        whole = stripe(whole, self.axis, whole.shape[self.axis] // self.stripes)
        return jax.lax.slice_in_dim(whole, 0, self.length, axis=self.axis)


def split(x: ArrayLike, axis: int, *, over: str | Sequence[str] = CONTEXT, striped: bool = False) -> Split:
    """Pad `axis` with zeros until it divides, and split it over the mesh axes `over`.

    `striped` deals positions out to the ring's devices in turn, which shares the work under a causal mask evenly.
    It suits tokens; an op that needs a position's neighbours, such as a conv, cannot use it.
    """
    x = jnp.asarray(x)
    axis, over = axis % x.ndim, live_axes(over)
    stripes = axis_size(RING) if striped and RING in over else 1
    padded = pad_to_multiple(place(x, axis, ()), axis, axis_size(over))
    return Split(place(stripe(padded, axis, stripes), axis, over), axis, x.shape[axis], stripes)


def spec_of(x: Array) -> PartitionSpec:
    """The sharding in an array's type, with an entry for every axis."""
    spec = jax.typeof(x).sharding.spec
    return PartitionSpec(*spec, *[None] * (x.ndim - len(spec)))


def mesh_axes_of(x: Array, axis: int) -> tuple[str, ...]:
    """The mesh axes that `axis` of `x` is split over."""
    entry = spec_of(x)[axis]
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def with_axis(spec: PartitionSpec, axis: int, over: Sequence[str]) -> PartitionSpec:
    """`spec`, but with `axis` split over `over`."""
    return PartitionSpec(*spec[:axis], tuple(over) or None, *spec[axis + 1 :])


def place(x: Array, axis: int, over: Sequence[str]) -> Array:
    """Split `axis`, which must divide, over `over`, and leave the other axes as they are."""
    if mesh_axes_of(x, axis) == tuple(over):
        return x
    return jax.sharding.reshard(x, with_axis(spec_of(x), axis, over))


def pad_to(x: Array, axis: int, size: int) -> Array:
    """Append zeros until `axis` has `size` entries."""
    if size == x.shape[axis]:
        return x
    return jnp.pad(x, [(0, size - x.shape[axis] if i == axis else 0) for i in range(x.ndim)])


def pad_to_multiple(x: Array, axis: int, multiple: int) -> Array:
    """Append zeros until `multiple` divides `axis`."""
    return pad_to(x, axis, x.shape[axis] + -x.shape[axis] % multiple)


def stripe(x: Array, axis: int, stripes: int) -> Array:
    """Deal the entries of an unsplit axis into `stripes` runs. Striping by `size // stripes` undoes it."""
    if stripes in (1, x.shape[axis]):
        return x
    dealt = x.reshape(*x.shape[:axis], -1, stripes, *x.shape[axis + 1 :])
    return dealt.swapaxes(axis, axis + 1).reshape(x.shape)
