"""Moving weights between a checkpoint and a model, a tensor at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxcp.checkpoint.keys import Key, KeyTable
from jaxcp.checkpoint.tensor import Tensor, Tensors
from jaxcp.messages import progress

Model = TypeVar("Model", bound=nnx.Module)

_HOST_BYTES = 2**26  # a stack larger than this is put together on the device, a layer at a time


def abstract(make: Callable[[nnx.Rngs], Model]) -> Model:
    """Build a model's shapes and allocate nothing."""
    return jax.eval_shape(lambda: make(nnx.Rngs(0)))


def load_weights(
    model: Model, table: KeyTable, tensors: Tensors, mesh: Mesh | None = None, *, label: str | None = None
) -> Model:
    """Check `tensors` against an abstract `model`, then return the model with their values on every device.

    `label` names a progress bar; without one, nothing is printed.
    """
    table.check(tensors)
    sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec())
    keys = defaultdict(list)
    for key in table.keys:
        keys[key.param].append(key)
    model = jax.tree.map(lambda leaf: leaf, model)  # a copy, so that the abstract model can be loaded again
    params = list(nnx.to_flat_state(nnx.state(model, nnx.Param)))
    for path, param in progress(params, label) if label else params:
        param.set_value(_load_param(param.get_value(), keys[path], tensors, sharding))
    return model


def export_weights(model: nnx.Module, table: KeyTable) -> dict[str, Tensor]:
    """The model's weights as the checkpoint of `table` names and shapes them. Each is fetched when it is read."""
    params = {path: param.get_value() for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))}

    def read(key: Key) -> np.ndarray:
        value = params[key.param]
        value = np.asarray(value if key.layer is None else value[key.layer])
        return (value if key.rows is None else value[key.rows]).reshape(key.shape)

    return {key.name: Tensor(key.shape, params[key.param].dtype, functools.partial(read, key)) for key in table.keys}


def _load_param(like: Any, keys: Sequence[Key], tensors: Tensors, sharding: NamedSharding | None) -> Array:
    if keys[0].layer is None:
        return jax.device_put(_assemble(like.shape, like.dtype, keys, tensors), sharding)
    layers = (
        _assemble(like.shape[1:], like.dtype, [key for key in keys if key.layer == layer], tensors)
        for layer in range(like.shape[0])
    )
    if like.size * like.dtype.itemsize <= _HOST_BYTES:
        return jax.device_put(np.stack(list(layers)), sharding)
    stack = jnp.zeros(like.shape, like.dtype, device=sharding)
    for index, layer in enumerate(layers):
        stack = _set_layer(stack, jax.device_put(layer, sharding), index).block_until_ready()
    return stack


def _assemble(shape: tuple[int, ...], dtype: np.dtype, keys: Sequence[Key], tensors: Tensors) -> np.ndarray:
    value = np.empty(shape, dtype)
    if sum(shape[0] if key.rows is None else len(key.rows) for key in keys) != shape[0]:
        raise ValueError(f"the key table does not fill {keys[0].param} exactly once")
    for key in keys:
        value[... if key.rows is None else key.rows] = tensors[key.name].read().reshape(-1, *shape[1:])
    return value


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: Array, layer: Array, index: int) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, layer, index, 0)
