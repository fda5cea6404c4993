"""Moving weights between a checkpoint and a model, a few blocks at a time."""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from jaxcp.checkpoint.keys import Key, KeyTable
from jaxcp.checkpoint.lora import Lora
from jaxcp.checkpoint.parameters import ColumnShards, Dense, Expanded, Form, Parameter, Quantised, Weight
from jaxcp.checkpoint.tensor import Tensor, Tensors
from jaxcp.checkpoint.upload import upload
from jaxcp.messages import InputError, progress
from jaxcp.nn import Linear
from jaxcp.nn.fp8 import Fp8Weight
from jaxcp.nn.quantised import QuantisedWeight
from jaxcp.parallel.mesh import STAGE
from jaxcp.parallel.stage_weights import layers_per_stage
from jaxcp.parallel.weights import ShardedWeight, shard_weights, to_host

Model = TypeVar("Model", bound=nnx.Module)
Item = TypeVar("Item")


class _Step(NamedTuple):
    """The loading of one parameter: its form, and what is then done to it on the devices."""

    variable: nnx.Param  # the abstract model's
    form: Form
    is_stack: bool
    shard: bool
    fp8: bool
    offload: bool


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
    """Check `tensors` against an abstract `model`, then return the model with their values on every device of `mesh`.

    Several threads may load at once.

    Args:
        lora: Changes to merge on the devices. They leave the model's structure as it was.
        keep_quantised: Dense layers keep fp8 and GGUF weights as the file has them, with `lora` as a low-rank branch.
        fp8: Round the dense layers of stacks to fp8 once `lora` is merged. They multiply in it on devices that can.
        shard: Spread the weights over the mesh.
        offload: With `shard`, keep the shards of stacks in pinned host memory.
        staged: Give the devices of each `stage` only their own run of every stack's layers.
        label: The name of a progress bar.
    """
    table.check(tensors)
    steps = _plan(model, table, tensors, mesh, lora, keep_quantised, fp8, shard, offload, staged)
    uploads = [array for step in steps for array in step.form.uploads]
    weights = []
    with _using(mesh), contextlib.closing(upload(uploads)) as arrays:
        for step in progress(steps, label) if label else steps:
            weight = step.form.build([next(arrays) for _ in step.form.uploads])
            weight = jax.block_until_ready(_shard_and_round(step, weight))
            weights.append(to_host(weight) if step.offload else weight)
    return _with_weights(model, steps, weights)


def loaded_shapes(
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
) -> Model:
    """Return what `load_weights` would, with the shape, dtype and sharding of each array. Reads no values.

    A program can be compiled for the result while the weights load.
    """
    table.check(tensors)
    steps = _plan(model, table, tensors, mesh, lora, keep_quantised, fp8, shard, offload, staged)

    def on_mesh(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = x.sharding.spec if isinstance(x.sharding, NamedSharding) else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=None if mesh is None else NamedSharding(mesh, spec))

    weights = []
    with _using(mesh):
        for step in steps:
            weight = step.form.abstract()
            if step.shard or step.fp8:
                weight = jax.tree.map(on_mesh, jax.eval_shape(functools.partial(_shard_and_round, step), weight))
            weights.append(to_host(weight) if step.offload else weight)
    return _with_weights(model, steps, weights)


def loaded_bytes(
    model: nnx.Module,
    table: KeyTable | None = None,
    tensors: Tensors | None = None,
    *,
    keep_quantised: bool = False,
    fp8: bool = False,
    stages: int = 1,
) -> int:
    """Count the bytes that `load_weights` would put on each device, low-rank branches aside. Reads no values.

    Only `keep_quantised` needs a `table` and `tensors`.
    """
    table = table or KeyTable.of(model)
    total = 0
    for step in _plan(model, table, tensors, keep_quantised=keep_quantised, fp8=fp8):
        weight = step.form.abstract()
        if step.fp8:
            weight = jax.eval_shape(Fp8Weight.of, weight)
        for array in jax.tree.leaves(weight):
            shape = (layers_per_stage(len(array), stages), *array.shape[1:]) if step.is_stack else array.shape
            total += math.prod(shape) * array.dtype.itemsize
    return total


def export_weights(model: nnx.Module, table: KeyTable) -> dict[str, Tensor]:
    """Return the model's weights as the checkpoint of `table` names and shapes them. Each is fetched when read."""
    nodes = dict(nnx.iter_graph(model))
    if any(isinstance(node, QuantisedWeight) for node in nodes.values()):
        raise InputError("the model's weights are quantised; load it without keep_quantised to export them")
    params = {path: node.get_value() for path, node in nodes.items() if isinstance(node, nnx.Param)}

    def read(key: Key) -> np.ndarray:
        value = params[key.param]
        value = np.asarray(value if key.layer is None else value[key.layer])
        return (value if key.rows is None else value[key.rows]).reshape(key.shape)

    return {key.name: Tensor(key.shape, params[key.param].dtype, functools.partial(read, key)) for key in table.keys}


def _plan(
    model: nnx.Module,
    table: KeyTable,
    tensors: Tensors | None,
    mesh: Mesh | None = None,
    lora: Lora = (),
    keep_quantised: bool = False,
    fp8: bool = False,
    shard: bool = False,
    offload: bool = False,
    staged: bool = False,
) -> list[_Step]:
    """Choose each parameter's form. Without `tensors`, the steps give sizes but cannot be run."""
    keys = _by_param(table.keys, lambda key: key)
    changes = _by_param(lora, lambda change: change.key)
    if tensors is None:
        tensors = {key.name: Tensor.of(np.broadcast_to(np.float32(0), key.shape)) for key in table.keys}
    shard = shard and mesh is not None
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Linear | nnx.Variable))
    linear_weights = {id(node.weight) for node in nodes if isinstance(node, Linear)}
    steps = []
    for path, variable in _params(model).items():
        if path not in keys:
            raise ValueError(f"the key table has no tensor for {path}")
        value = variable.get_value()
        is_stack = keys[path][0].layer is not None
        spec = jax.P(STAGE) if staged and is_stack else jax.P()
        sharding = None if mesh is None else NamedSharding(mesh, spec)
        like = jax.ShapeDtypeStruct(value.shape, value.dtype)
        param = Parameter(like, keys[path], tensors, changes.get(path, ()), sharding)
        is_linear = id(variable) in linear_weights
        form = _choose_form(param, is_linear, keep_quantised, shard, has_lora=bool(lora))
        is_quantised = isinstance(form, Quantised)
        is_sharded = shard and (is_stack or not is_quantised)
        is_rounded = fp8 and is_linear and is_stack and not is_quantised
        is_offloaded = offload and shard and is_stack
        steps.append(_Step(variable, form, is_stack, is_sharded, is_rounded, is_offloaded))
    return steps


def _choose_form(param: Parameter, is_linear: bool, keep_quantised: bool, shard: bool, has_lora: bool) -> Form:
    # Expanding on the device is quicker, but would make a whole stack where only a shard is wanted.
    if is_linear and (keep_quantised or not shard) and param.packs:
        if keep_quantised and all(change.down for change in param.changes):
            return Quantised(param, branch=has_lora)
        return Expanded(param)
    is_matrix = param.like.ndim == (3 if param.is_stack else 2)
    return ColumnShards(param) if shard and is_matrix else Dense(param, for_training=shard)


def _params(model: nnx.Module) -> dict[str, nnx.Param]:
    """Find the model's parameters, each under its first dotted path.

    JAX walks a model several times faster than Flax does, and the disk waits for this.
    """
    found: dict[int, tuple[str, nnx.Param]] = {}
    for path, leaf in jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        if isinstance(leaf, nnx.Param):
            found.setdefault(id(leaf), (jax.tree_util.keystr(path, simple=True, separator="."), leaf))
    return dict(found.values())


def _by_param(items: Iterable[Item], key_of: Callable[[Item], Key]) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[".".join(map(str, key_of(item).param))].append(item)
    return dict(groups)


def _using(mesh: Mesh | None) -> contextlib.AbstractContextManager[object]:
    """Set the mesh for this thread, whose own may be another."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def _shard_and_round(step: _Step, weight: Weight) -> Weight:
    if step.shard:
        weight = shard_weights(weight)
    if not step.fp8:
        return weight
    if not isinstance(weight, ShardedWeight):
        return Fp8Weight.of(weight)
    rounded = Fp8Weight.of(weight.array)
    return dataclasses.replace(rounded, codes=ShardedWeight(rounded.codes, weight.length, rounded.codes.dtype))


def _with_weights(model: Model, steps: Sequence[_Step], weights: Sequence[Weight]) -> Model:
    """Return a copy of the abstract model that holds `weights`.

    It is built as a pytree. Flax's graph functions leave reference cycles, which would keep a dropped model's weights.
    """
    by_variable = {id(step.variable): weight for step, weight in zip(steps, weights, strict=True)}

    def fill(leaf: PyTree) -> PyTree:
        weight = by_variable.get(id(leaf))
        if isinstance(weight, QuantisedWeight):  # it takes the place of the whole `Param`
            return weight
        if not isinstance(leaf, nnx.Variable):
            return leaf
        variable = leaf.copy()
        if weight is not None:
            variable.set_value(weight)
        return variable

    return jax.tree.map(fill, model, is_leaf=lambda node: isinstance(node, nnx.Variable))
