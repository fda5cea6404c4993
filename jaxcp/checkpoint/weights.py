"""Moving weights between a checkpoint and a model, a tensor at a time."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxcp.checkpoint.keys import Key, KeyTable
from jaxcp.checkpoint.lora import Delta, Lora, by_place, delta
from jaxcp.checkpoint.tensor import Tensor, Tensors, check_finite, not_finite
from jaxcp.messages import InputError, progress
from jaxcp.nn import Linear
from jaxcp.nn.fp8 import Fp8Weight
from jaxcp.nn.quantised import FORMATS, QuantisedWeight
from jaxcp.parallel.hosts import put
from jaxcp.parallel.mesh import STAGE
from jaxcp.parallel.stage_weights import join_stages, layers_per_stage, per_stage
from jaxcp.parallel.weights import ShardedWeight, shard_weights, to_host, weight_layout

Model = TypeVar("Model", bound=nnx.Module)
Placement = NamedSharding | None

_HOST_BYTES = 2**26  # a stack larger than this is put together on the device, a layer at a time
_RANK_STEP = 64  # ranks are padded to a multiple of this, so that LoRAs of like size share compiled programs


def abstract(make: Callable[[nnx.Rngs], Model]) -> Model:
    """Build a model's shapes and allocate nothing."""
    return jax.eval_shape(lambda: make(nnx.Rngs(0)))


def load_weights(
    model: Model,
    table: KeyTable,
    tensors: Tensors,
    mesh: Mesh | None = None,
    *,
    lora: Lora = (),
    keep_quantised: bool = False,
    fp8: bool = False,
    shard: bool = False,
    offload: bool = False,
    staged: bool = False,
    label: str | None = None,
) -> Model:
    """Check `tensors` against an abstract `model`, then return the model with their values on every device.

    `lora` is merged there, and leaves the model's structure as it was. With `keep_quantised`, dense layers keep fp8 and
    GGUF weights as the file has them, and `lora` becomes a low-rank branch of each. With `shard`, weights are spread
    over the mesh. With `offload` too, the shards of stacks go to pinned host memory. `label` names a progress bar.
    With `staged`, the devices of each `stage` get only their own run of every stack's layers. With `fp8`, the dense
    layers of stacks are rounded to it once `lora` is merged, and multiply in it on devices that can.
    """
    table.check(tensors)
    keys, changes = _by_param(table.keys, lambda key: key), _by_param(lora, lambda change: change.key)
    # Flax leaves what it flattens in a reference cycle, which would keep the copy's weights after they are dropped.
    paths = nnx.to_flat_state(nnx.state(model, nnx.Param)).paths
    model = jax.tree.map(lambda leaf: leaf, model)  # a copy, so that the abstract model can be loaded again
    # Expanding on the device is quicker, but would make a whole stack where only a shard is wanted.
    packed = _packed_layers(model, keys, tensors) if keep_quantised or not shard else {}
    state: Any = nnx.state(model)  # a filter would flatten it too
    params = [(path, functools.reduce(operator.getitem, path, state)) for path in paths]

    rounded = _stacked_layers(model, keys) if fp8 else set()

    def placed(value: Any, path: Any) -> Any:
        value = shard_weights(value) if shard and mesh is not None else value
        value = _in_fp8(value) if path in rounded else value
        return to_host(value) if shard and offload and mesh is not None and keys[path][0].layer is not None else value

    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):  # the caller's may be another
        for path, param in progress(params, label) if label else params:
            like, stacked = param.get_value(), keys[path][0].layer is not None
            dealt = staged and stacked
            sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec(*[STAGE] * dealt))
            if shard and mesh is not None and path not in packed and like.ndim == 2 + stacked:
                param.set_value(placed(_load_shards(like, keys[path], tensors, changes[path], mesh), path))
                continue
            if path not in packed:
                value = _load_dense(like, keys[path], tensors, sharding)
            else:  # the device expands a weight far faster than NumPy does
                weight = _load_packed(like, keys[path], tensors, sharding)
                if keep_quantised and all(change.down for change in changes[path]):
                    if lora:
                        weight.up, weight.down = _branch(like, keys[path], changes[path], sharding)
                    packed[path].weight = placed(weight, path) if stacked else weight  # type: ignore[assignment]
                    continue
                value = _expand(weight)
            param.set_value(placed(_merged(value, changes[path], sharding), path))
    return model


def loaded_bytes(
    model: nnx.Module,
    table: KeyTable,
    tensors: Tensors,
    *,
    keep_quantised: bool = False,
    fp8: bool = False,
    stages: int = 1,
) -> int:
    """What `load_weights` would put on each device, low-rank branches aside. Reads no values."""
    keys = _by_param(table.keys, lambda key: key)
    packed, total = _packed_layers(model, keys, tensors) if keep_quantised else {}, 0
    rounded = _stacked_layers(model, keys) if fp8 else set()
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        like = param.get_value()
        shape = like.shape if keys[path][0].layer is None else (layers_per_stage(len(like), stages), *like.shape[1:])
        if path in packed:
            total += math.prod(shape[:-1]) * (_row_bytes(keys[path], tensors) + 5)  # its format and its scale
        elif path in rounded:
            total += math.prod(shape[:-1]) * (shape[-1] + 4)
        else:
            total += math.prod(shape) * like.dtype.itemsize
    return total


def export_weights(model: nnx.Module, table: KeyTable) -> dict[str, Tensor]:
    """The model's weights as the checkpoint of `table` names and shapes them. Each is fetched when it is read."""
    if any(isinstance(layer.weight, QuantisedWeight) for layer in _dense_layers(model).values()):
        raise InputError("the model's weights are quantised; load it without keep_quantised to export them")
    params = {path: param.get_value() for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))}

    def read(key: Key) -> np.ndarray:
        value = params[key.param]
        value = np.asarray(value if key.layer is None else value[key.layer])
        return (value if key.rows is None else value[key.rows]).reshape(key.shape)

    return {key.name: Tensor(key.shape, params[key.param].dtype, functools.partial(read, key)) for key in table.keys}


def _by_param(items: Sequence[Any], key_of: Callable[[Any], Key]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key_of(item).param].append(item)
    return groups


def _upload(
    shape: tuple[int, ...], dtype: Any, keys: Sequence[Key], read: Callable[[Key], np.ndarray], sharding: Placement
) -> Array:
    """An array whose rows come from `read(key)` for each of the keys of one parameter."""

    def assemble(shape: tuple[int, ...], keys: Sequence[Key]) -> np.ndarray:
        value = np.empty(shape, dtype)
        if sum(shape[0] if key.rows is None else len(key.rows) for key in keys) != shape[0]:
            raise ValueError(f"the key table does not fill {keys[0].param} exactly once")
        for key in keys:
            value[... if key.rows is None else key.rows] = read(key).reshape(-1, *shape[1:])
        return value

    if keys[0].layer is None:
        return put(assemble(shape, keys), sharding)
    return _stack(shape, dtype, lambda layer: assemble(shape[1:], [k for k in keys if k.layer == layer]), sharding)


def _is_staged(sharding: Placement) -> TypeGuard[NamedSharding]:
    return sharding is not None and sharding.spec == PartitionSpec(STAGE)


def _stack(shape: tuple[int, ...], dtype: Any, read: Callable[[int], np.ndarray], sharding: Placement) -> Array:
    def run(indices: range, sharding: Placement) -> Array:
        layers = (read(index) if index < shape[0] else np.zeros(shape[1:], dtype) for index in indices)
        if len(indices) * math.prod(shape[1:]) * np.dtype(dtype).itemsize <= _HOST_BYTES:
            return put(np.stack(list(layers)), sharding)
        stack = jnp.zeros((len(indices), *shape[1:]), dtype, device=sharding)
        for index, layer in enumerate(layers):
            stack = _set_layer(stack, put(layer[None], sharding), index).block_until_ready()
        return stack

    mesh: Any = sharding and sharding.mesh
    return join_stages(shape, run, mesh) if _is_staged(sharding) else run(range(shape[0]), sharding)


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: Array, layer: Array, index: int) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, layer, index, 0)


def _load_dense(like: Any, keys: Sequence[Key], tensors: Tensors, sharding: Placement) -> Array:
    def read(key: Key) -> np.ndarray:
        return tensors[key.name].checked(key.name, like.dtype).read()

    return _upload(like.shape, like.dtype, keys, read, sharding)


def _load_shards(like: Any, keys: Sequence[Key], tensors: Tensors, changes: Lora, mesh: Mesh) -> ShardedWeight:
    """A matrix that is never whole on a device. This process takes only its own devices' columns from the file."""
    (shape, sharding), columns = weight_layout(like.shape, mesh), like.shape[-1]
    own: Any = sharding.addressable_devices_indices_map(shape)
    spans = [index[-1].indices(shape[-1]) for index in own.values()]
    start, end = min(min(spans)[0], columns), min(max(spans)[1], columns)

    def read(key: Key) -> np.ndarray:
        whole = tensors[key.name].reshape((math.prod(key.shape) // columns, columns))
        own = Tensor((whole.shape[0], end - start), whole.dtype, lambda: whole.read()[:, start:end], whole.file)
        return np.pad(own.checked(key.name, like.dtype).read(), [(0, 0), (start, shape[-1] - end)])

    def in_columns(added: Delta) -> Delta:
        def spread(x: np.ndarray) -> Array:
            return jax.device_put(np.pad(x, [(0, 0), (0, shape[-1] - columns)]), weight_layout(x.shape, mesh)[1])

        down, full = jax.tree.map(spread, (added.down, added.full))
        return Delta(added.up, down, full)

    value = _merged(_upload(shape, like.dtype, keys, read, sharding), changes, sharding, like.shape, in_columns)
    return ShardedWeight(value, columns, like.dtype)


def _dense_layers(model: nnx.Module) -> dict[Any, Linear]:
    """By the path of each one's weight."""
    return {(*path, "weight"): node for path, node in nnx.iter_modules(model) if isinstance(node, Linear)}


def _stacked_layers(model: nnx.Module, keys: dict[Any, list[Key]]) -> set[Any]:
    return {path for path in _dense_layers(model) if keys[path] and keys[path][0].layer is not None}


def _in_fp8(value: Array | ShardedWeight) -> Fp8Weight:
    if not isinstance(value, ShardedWeight):
        return jax.block_until_ready(Fp8Weight.of(value))
    small = _in_fp8(value.array)
    return dataclasses.replace(small, codes=ShardedWeight(small.codes, value.length, small.codes.dtype))


def _packed_layers(model: nnx.Module, keys: dict[Any, list[Key]], tensors: Tensors) -> dict[Any, Linear]:
    """The dense layers whose weight the device can expand, by that weight's path."""

    def fits(key: Key, inputs: int) -> bool:
        packed = tensors[key.name].packed
        return packed is not None and packed.format in FORMATS and key.shape[1:] == (inputs,)

    return {
        path: layer
        for path, layer in _dense_layers(model).items()
        if keys[path] and all(fits(key, layer.weight.get_value().shape[-1]) for key in keys[path])
    }


def _row_bytes(keys: Sequence[Key], tensors: Tensors) -> int:
    return max(packed.codes.shape[1] for key in keys if (packed := tensors[key.name].packed))


def _load_packed(like: Any, keys: Sequence[Key], tensors: Tensors, sharding: Placement) -> QuantisedWeight:
    packs = {key: packed for key in keys if (packed := tensors[key.name].packed)}
    formats, width = tuple(sorted({packed.format for packed in packs.values()})), _row_bytes(keys, tensors)

    def codes(key: Key) -> np.ndarray:
        values = packs[key].codes.read()
        return values if values.shape[1] == width else np.pad(values, [(0, 0), (0, width - values.shape[1])])

    def row_format(key: Key) -> np.ndarray:
        return np.full(key.shape[0], formats.index(packs[key].format))

    def row_scale(key: Key) -> np.ndarray:
        scale = packs[key].scale
        return np.broadcast_to(1.0 if scale is None else scale.read().reshape(-1), key.shape[0])

    weight = QuantisedWeight(
        _upload((*like.shape[:-1], width), np.uint8, keys, codes, sharding),
        _upload(like.shape[:-1], np.uint8, keys, row_format, sharding),
        _upload(like.shape[:-1], np.float32, keys, row_scale, sharding),
        formats,
        like.shape[-1],
        like.dtype,
    )
    finite = np.asarray(jax.device_put(_finite_rows(weight), sharding and sharding.update(spec=PartitionSpec())))
    for key in keys:
        if not (finite if key.layer is None else finite[key.layer])[... if key.rows is None else key.rows].all():
            raise not_finite(tensors[key.name], key.name, like.dtype)
    return weight


@jax.jit
def _finite_rows(weight: QuantisedWeight) -> Array:
    if len(weight.shape) > 2:
        return per_stage(functools.partial(jax.lax.map, _finite_rows), weight)
    return jnp.isfinite(weight[...]).all(-1)


@jax.jit
def _expand(weight: QuantisedWeight) -> Array:
    return per_stage(lambda weight: weight[...], weight)


def _padded(shape: tuple[int, ...], changes: Lora, rank: int) -> Delta:
    """The changes to one layer of a parameter, with zeros up to `rank`."""
    up, down, full = delta(Key("", shape, ()), changes)
    return Delta(np.pad(up, [(0, 0), (0, rank - len(down))]), np.pad(down, [(0, rank - len(down)), (0, 0)]), full)


def _rank(changes: Lora) -> int:
    return -(-sum(change.down.shape[0] for change in changes if change.down) // _RANK_STEP) * _RANK_STEP


def _branch(like: Any, keys: Sequence[Key], changes: Lora, sharding: Placement) -> tuple[Array, Array]:
    (outputs, inputs), places = like.shape[-2:], by_place(changes)
    rank = max([_RANK_STEP, *map(_rank, places.values())])

    def factor(which: int, layer: int | None) -> np.ndarray:
        found = places.get((keys[0].param, layer), [])
        value = _padded((outputs, inputs), found, rank)[which].astype(like.dtype)  # type: ignore[union-attr]
        return check_finite(value, found[0].up, f"the change to {found[0].key.name}") if found else value

    def upload(which: int, shape: tuple[int, int]) -> Array:
        if keys[0].layer is None:
            return jax.device_put(factor(which, None), sharding)
        return _stack((like.shape[0], *shape), like.dtype, functools.partial(factor, which), sharding)

    return upload(0, (outputs, rank)), upload(1, (rank, inputs))


def _merged(
    value: Array, changes: Lora, sharding: Placement, shape: tuple[int, ...] = (), lay_out: Callable | None = None
) -> Array:
    """For a sharded `value`: `shape` is without its padding, and `lay_out` shards a change as it is sharded."""
    for (_, layer), found in by_place(changes).items():
        added = _padded((shape or value.shape)[layer is not None :], found, _rank(found))
        if _is_staged(sharding):
            value, finite = _add_on_stage(value, jax.device_put(np.arange(len(value)) == layer, sharding), added)
        else:
            value, finite = _add(value, layer, lay_out(added) if lay_out else jax.device_put(added, sharding))
        if not finite:
            raise InputError(f"{found[0].up.file} makes {found[0].key.name} overflow; lower the LoRA's strength")
    return value


@functools.partial(jax.jit, donate_argnums=0)
def _add(value: Array, layer: int | None, added: Delta) -> tuple[Array, Array]:
    base = value if layer is None else jax.lax.dynamic_index_in_dim(value, layer, keepdims=False)
    change = jnp.matmul(added.up, added.down, precision="highest") + (0 if added.full is None else added.full)
    merged = (base.astype(jnp.float32) + change.reshape(base.shape)).astype(value.dtype)
    value = merged if layer is None else jax.lax.dynamic_update_index_in_dim(value, merged, layer, 0)
    return value, jnp.isfinite(merged).all()


@functools.partial(jax.jit, donate_argnums=0)
def _add_on_stage(value: Array, is_layer: Array, added: Delta) -> tuple[Array, Array]:
    def add(value: Array, is_layer: Array, added: Delta) -> tuple[Array, Array]:  # the other stages add zeros
        value, finite = _add(value, is_layer.argmax(), jax.tree.map(lambda x: x * is_layer.any(), added))
        return value, finite[None]

    value, finite = per_stage(add, value, is_layer, added)
    return value, finite.all()
