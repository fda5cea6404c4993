"""Low-rank adapters: a second, narrow path beside each dense layer of a model's blocks."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxcp.checkpoint import Change, Key, Tensor
from jaxcp.kernels.hardware import matmul_precision
from jaxcp.messages import InputError
from jaxcp.nn import Linear, Stack

Model = TypeVar("Model", bound=nnx.Module)


class LoraLinear(Linear):
    """A dense layer whose weight acts as `weight + up @ down`.

    The sum is never formed: in 16 bits it would round small changes away, and it would cost a full-size gradient.
    """

    def __init__(self, base: Linear, rank: int, rng: np.random.Generator) -> None:
        *layers, outputs, inputs = base.weight.shape
        self.weight, self.bias = base.weight, base.bias
        down = rng.standard_normal((*layers, rank, inputs), np.float32) * inputs**-0.5
        self.down = nnx.LoRAParam(down.astype(base.weight.dtype))
        self.up = nnx.LoRAParam(np.zeros((*layers, outputs, rank), base.weight.dtype))

    def __call__(
        self, x: Float[Array, "*batch inputs"], bound: Float[Array, "*batch inputs"] | None = None
    ) -> Float[Array, "*batch outputs"]:
        narrow = x
        for weight in self.down[...], self.up[...]:
            precision = matmul_precision(weight.dtype)
            narrow = jnp.einsum("...i,oi->...o", narrow.astype(weight.dtype), weight, precision=precision)
        return super().__call__(x, bound) + narrow


def add_lora(model: Model, rank: int, seed: int = 0) -> Model:
    """`model` with an adapter on each `Linear` in its `Stack`s. It computes what it did, and only adapters train."""
    if rank < 1:
        raise InputError(f"a LoRA's rank is {rank}; use a whole number from 1 up")
    rng = np.random.default_rng(seed)

    def replace(kind: type, fn: Any, tree: Any) -> Any:
        return jax.tree.map(lambda x: fn(x) if type(x) is kind else x, tree, is_leaf=lambda x: type(x) is kind)

    model = replace(Stack, lambda stack: replace(Linear, lambda layer: LoraLinear(layer, rank, rng), stack), model)
    if not _adapters(model):
        raise InputError("the model has no jaxcp.nn.Linear in a Stack, so a LoRA has nothing to adapt; train all of it")
    return model


def lora_changes(model: nnx.Module) -> list[Change]:
    """What a model's adapters add to its weights, as `lora_tensors` and `load_weights` take it."""
    changes = []
    for path, adapter in _adapters(model):
        for layer, (up, down) in enumerate(
            zip(np.asarray(adapter.up[...]), np.asarray(adapter.down[...]), strict=True)
        ):
            key = Key(".".join(map(str, path)), (len(up), down.shape[1]), (*path, "weight"), layer)
            changes.append(Change(key, Tensor.of(up), Tensor.of(down)))
    return changes


def _adapters(model: nnx.Module) -> list[tuple[tuple[Any, ...], LoraLinear]]:
    return [(path, node) for path, node in nnx.iter_modules(model) if isinstance(node, LoraLinear)]
