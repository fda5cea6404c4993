"""The forms in which one parameter can be loaded. Each lists the arrays to upload, and makes the weight from them."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool

from jaxcp.checkpoint.copies import Source
from jaxcp.checkpoint.keys import Key
from jaxcp.checkpoint.lora import Lora
from jaxcp.checkpoint.merge import branch_uploads, merge
from jaxcp.checkpoint.tensor import Packed, Tensor, Tensors, not_finite
from jaxcp.checkpoint.upload import Upload
from jaxcp.nn.fp8 import Fp8Weight
from jaxcp.nn.quantised import FORMATS, QuantisedWeight
from jaxcp.parallel.stage_weights import per_stage
from jaxcp.parallel.weights import ShardedWeight, weight_layout

Weight = Array | jax.ShapeDtypeStruct | ShardedWeight | QuantisedWeight | Fp8Weight


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """One parameter of an abstract model, with its tensors and the LoRA's changes to it."""

    like: jax.ShapeDtypeStruct
    keys: Sequence[Key]
    tensors: Tensors
    changes: Lora = ()
    sharding: NamedSharding | None = None  # replicated, or dealt out to stages

    def __post_init__(self) -> None:
        """Refuse a key of the wrong size, whose rows would be filled with its neighbours' bytes."""
        layer_shape = self.like.shape[1:] if self.is_stack else self.like.shape
        for key in self.keys:
            place = layer_shape if key.rows is None else (len(key.rows), *layer_shape[1:])
            if math.prod(key.shape) != math.prod(place):
                raise ValueError(f"the key table puts {key.name}, of shape {key.shape}, in a place of shape {place}")

    @property
    def is_stack(self) -> bool:
        """Whether the first axis counts layers."""
        return self.keys[0].layer is not None

    @property
    def packs(self) -> dict[Key, Packed]:
        """The quantised tensors of a dense layer, if a device can expand them all. Else it is empty."""
        packs = {}
        for key in self.keys:
            packed = self.tensors[key.name].packed
            if packed is None or packed.format not in FORMATS or key.shape[1:] != self.like.shape[-1:]:
                return {}
            packs[key] = packed
        return packs

    def sources(self, tensor_of: Callable[[Key], Tensor] | None = None) -> dict[int | None, list[Source]]:
        """Group its tensors by layer, or those that `tensor_of` gives in their place."""
        layers = defaultdict(list)
        for key in self.keys:
            tensor = tensor_of(key) if tensor_of else self.tensors[key.name]
            layers[key.layer].append(Source(key.name, tensor, key.rows))
        return dict(layers)


class Form(Protocol):
    """How a parameter gets to the devices."""

    uploads: list[Upload]

    def build(self, arrays: Sequence[Array]) -> Weight:
        """Make the weight from the arrays of `uploads`."""

    def abstract(self) -> Weight:
        """Describe what `build` returns."""


class Dense:
    """A plain array, with the LoRA merged."""

    def __init__(self, param: Parameter, for_training: bool = False) -> None:
        self.param = param
        donated = bool(param.changes) or for_training
        self.uploads = [Upload(param.like.shape, param.like.dtype, param.sharding, param.sources(), None, donated)]

    def build(self, arrays: Sequence[Array]) -> Weight:
        return merge(arrays[0], self.param.changes, self.param.like.shape, self.param.sharding)

    def abstract(self) -> Weight:
        return self.uploads[0].abstract()


class ColumnShards:
    """A matrix that is never whole on a device. This process takes only its own devices' columns from the file."""

    def __init__(self, param: Parameter) -> None:
        assert param.sharding is not None
        self.param = param
        shape, self.sharding = weight_layout(param.like.shape, param.sharding.mesh)
        indices = self.sharding.addressable_devices_indices_map(shape).values()
        own = [range(shape[-1])[index[-1]] for index in indices if index]
        columns = slice(min(run.start for run in own), max(run.stop for run in own))
        reads_all = shape == param.like.shape and columns == slice(0, shape[-1])
        sources = param.sources()
        self.uploads = [Upload(shape, param.like.dtype, self.sharding, sources, None if reads_all else columns, True)]

    def build(self, arrays: Sequence[Array]) -> Weight:
        like = self.param.like
        return ShardedWeight(
            merge(arrays[0], self.param.changes, like.shape, self.sharding), like.shape[-1], like.dtype
        )

    def abstract(self) -> Weight:
        return ShardedWeight(self.uploads[0].abstract(), self.param.like.shape[-1], self.param.like.dtype)


class Quantised:
    """A dense layer's weight in the file's own bytes. With `branch`, the LoRA is a low-rank branch of it."""

    def __init__(self, param: Parameter, branch: bool = False) -> None:
        self.param, packs = param, param.packs
        self.formats = tuple(sorted({packed.format for packed in packs.values()}))
        widths = {packed.codes.shape[1] for packed in packs.values()}
        rows = param.like.shape[:-1]

        def row_format(key: Key) -> Tensor:
            return Tensor.of(np.broadcast_to(self.formats.index(packs[key].format), key.shape[0]))

        def row_scale(key: Key) -> Tensor:
            scale = packs[key].scale or Tensor.of(np.ones(1, np.float32))
            return Tensor(
                key.shape[:1], scale.dtype, lambda: np.broadcast_to(scale.read().ravel(), key.shape[0]), scale.file
            )

        codes = param.sources(lambda key: packs[key].codes)
        padded_columns = slice(0, max(widths)) if len(widths) > 1 else None
        self.uploads = [
            Upload((*rows, max(widths)), np.dtype(np.uint8), param.sharding, codes, padded_columns),
            Upload(rows, np.dtype(np.uint8), param.sharding, param.sources(row_format)),
            Upload(rows, np.dtype(np.float32), param.sharding, param.sources(row_scale)),
        ]
        if branch:
            self.uploads += branch_uploads(param.like, param.changes, param.sharding)

    def build(self, arrays: Sequence[Array]) -> QuantisedWeight:
        self._check_finite(self._weight(arrays[:3]))
        return self._weight(arrays)

    def abstract(self) -> Weight:
        return self._weight([cast(Array, upload.abstract()) for upload in self.uploads])

    def _weight(self, arrays: Sequence[Array]) -> QuantisedWeight:
        codes, row_format, row_scale, *branch = arrays
        like = self.param.like
        weight = QuantisedWeight(codes, row_format, row_scale, self.formats, like.shape[-1], like.dtype)
        if branch:
            weight.up, weight.down = branch
        return weight

    def _check_finite(self, weight: QuantisedWeight) -> None:
        param = self.param
        replicated = None if param.sharding is None else param.sharding.update(spec=jax.P())
        finite = np.asarray(jax.device_put(_finite_rows(weight), replicated))
        for key in param.keys:
            rows = finite if key.layer is None else finite[key.layer]
            if not (rows if key.rows is None else rows[key.rows]).all():
                raise not_finite(param.tensors[key.name], key.name, param.like.dtype)


class Expanded:
    """A plain array from quantised tensors. The device expands them, far faster than NumPy does."""

    def __init__(self, param: Parameter) -> None:
        self.quantised, self.dense = Quantised(param), Dense(param)
        self.uploads = self.quantised.uploads

    def build(self, arrays: Sequence[Array]) -> Weight:
        return self.dense.build([_expand(self.quantised.build(arrays))])

    def abstract(self) -> Weight:
        return self.dense.abstract()


@jax.jit
def _finite_rows(weight: QuantisedWeight) -> Bool[Array, "*layers outputs"]:
    if len(weight.shape) > 2:
        return per_stage(functools.partial(jax.lax.map, _finite_rows), weight)
    return jnp.isfinite(weight[...]).all(-1)


@jax.jit
def _expand(weight: QuantisedWeight) -> Array:
    return per_stage(lambda weight: weight[...], weight)
