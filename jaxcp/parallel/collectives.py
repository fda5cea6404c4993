"""Broadcast and all-to-all. Each has a `shard_` form for code that already runs inside `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.parallel.mesh import RING, axis_size
from jaxcp.parallel.split import Split, mesh_axes_of, pad_to_multiple, place, spec_of, stripe, with_axis

AxisName = str | tuple[str, ...]


def island(fn: Callable[..., Any], out_specs: Any, *args: Any) -> Any:
    """Run `fn` on each device's shards of the pytrees `args`, as their types say they are split."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:  # weights may be on a mesh that the caller did not set, and new arrays have to join them there
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
        with jax.sharding.use_abstract_mesh(next((own for own in meshes if not own.empty), mesh)):
            return fn(*args)
    if mesh.size == 1 or set(mesh.manual_axes) == set(mesh.axis_names):  # the arrays are shards already
        return fn(*args)
    return jax.shard_map(fn, in_specs=jax.tree.map(spec_of, args), out_specs=out_specs)(*args)


def per_sample(fn: Callable[[Array], Array], x: Array) -> Array:
    """Apply `fn`, which keeps the batch first, to each device's samples. JAX refuses most reshapes of a split batch."""
    batch = mesh_axes_of(x, 0)
    for axis in range(1, x.ndim):
        x = place(x, axis, ())
    return island(fn, jax.P(batch), x) if batch else fn(x)


def shard_broadcast(x: Array, axis_name: AxisName, source: int = 0) -> Array:
    """Give every device the `x` of device `source`, which also gets the whole gradient."""
    mine = jnp.where(jax.lax.axis_index(axis_name) == source, x, jnp.zeros_like(x))
    return jax.lax.psum(mine, axis_name).astype(x.dtype)


def shard_all_to_all(x: Array, axis_name: AxisName, split_axis: int, concat_axis: int) -> Array:
    """Scatter `split_axis`, padded with zeros until it divides, and gather `concat_axis`."""
    split_axis, concat_axis = split_axis % x.ndim, concat_axis % x.ndim
    x = pad_to_multiple(x, split_axis, jax.lax.axis_size(axis_name))
    return jax.lax.all_to_all(x, axis_name, split_axis, concat_axis, tiled=True)


def broadcast(x: Split, source: int = 0) -> Array:
    """Give every device the shard that device `source` holds, without its padding."""
    devices = axis_size(x.over)
    if x.stripes > 1 or not 0 <= source < devices:
        raise ValueError(f"broadcast needs an unstriped split and a source from 0 to {devices - 1}")
    if not x.over:
        return x.gather()
    shard = island(lambda a: shard_broadcast(a, x.over, source), with_axis(spec_of(x.array), x.axis, ()), x.array)
    size = shard.shape[x.axis]
    return jax.lax.slice_in_dim(shard, 0, min(size, max(0, x.length - source * size)), axis=x.axis)


def all_to_all(x: Split, axis: int, *, striped: bool = False) -> Split:
    """Move the split to another axis in one exchange. Neither axis has to divide; `striped` is as in `split`."""
    axis %= x.array.ndim
    if axis == x.axis:
        return x
    over: Sequence[str] = x.over
    stripes = axis_size(RING) if striped and RING in over else 1
    array = stripe(pad_to_multiple(place(x.array, axis, ()), axis, axis_size(over)), axis, stripes)
    if over:
        spec = with_axis(with_axis(spec_of(array), x.axis, ()), axis, over)
        array = island(lambda a: shard_all_to_all(a, x.over, axis, x.axis), spec, array)
    return Split(x.like(array).gather(), axis, x.array.shape[axis], stripes)
