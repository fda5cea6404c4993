"""A network small enough to load in milliseconds, with every twist that a key table can have."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcp.checkpoint import KeyTable, Tensor, abstract, read_tensors
from jaxcp.nn import Linear, Stack
from jaxcp_models.parts.part import Part, abstract_model


class Block(nnx.Module):
    def __init__(self, dim, dtype, rngs):
        self.qk = Linear(dim, 8, dtype=dtype, rngs=rngs)
        self.out = Linear(8, dim, bias=False, dtype=dtype, rngs=rngs)
        self.modulation = nnx.Param(jnp.zeros((2, dim)))


class Toy(nnx.Module):
    def __init__(self, dim, dtype, rngs):
        self.patch = Linear(12, dim, dtype=dtype, rngs=rngs)
        self.blocks = Stack(lambda rngs: Block(dim, dtype, rngs), 2, rngs)

    def __call__(self, x):
        def step(block, x, _):
            return x * block.modulation[0] + block.out(jnp.tanh(block.qk(x))), None

        return self.blocks.scan(step, self.patch(x).astype(jnp.float32))[0]


@dataclasses.dataclass(frozen=True)
class ToyConfig:
    """The original layout splits `qk` and permutes q's rows; the other keeps it fused, with its halves swapped."""

    kind: ClassVar[str] = "toy"
    dim: int = 32

    @classmethod
    def read(cls, tensors, settings):
        return cls(**settings), "diffusers" if any("fused" in name for name in tensors) else "original"

    def settings(self, layout):
        return {"dim": self.dim}

    def build(self, dtype, rngs):
        return Toy(self.dim, dtype, rngs)

    def keys(self, layout):
        def spell(key):
            if ".qk." in key.name and layout == "original":
                for name, rows in ("self_attn.q", [0, 2, 1, 3]), ("self_attn.k", [4, 5, 6, 7]):
                    name = key.name.replace("qk", name)
                    yield dataclasses.replace(key, name=name, shape=(4, *key.shape[1:]), rows=np.array(rows))
            elif ".qk." in key.name:
                yield dataclasses.replace(key, name=key.name.replace("qk", "fused"), rows=np.roll(np.arange(8), 4))
            elif key.name == "patch.weight":
                yield dataclasses.replace(key, shape=(self.dim, 3, 1, 2, 2))
            else:
                yield dataclasses.replace(key, shape=(1, *key.shape)) if "modulation" in key.name else key

        return KeyTable.of(abstract_model(self), ["idle*"]).expanded(spell)


def arrays(dim=32, layout="original", seed=0):
    rng = np.random.default_rng(seed)
    return {key.name: rng.normal(size=key.shape).astype(np.float32) for key in ToyConfig(dim).keys(layout).keys}


def lazy(arrays):
    return {name: Tensor.of(np.asarray(value)) for name, value in arrays.items()}


def part(values=None, dim=32):
    return Part.read(ToyConfig, lazy(arrays(dim) if values is None else values), {"dim": dim})


def assert_identical(actual, expected):
    """Two sets of tensors have the same names, shapes, dtypes and bits."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        got, want = actual[name].read(), tensor.read()
        assert (got.shape, got.dtype, got.tobytes()) == (want.shape, want.dtype, want.tobytes()), name
        assert (actual[name].shape, actual[name].dtype) == (want.shape, want.dtype), name


def read(path, dim=32):
    return Part.read(ToyConfig, read_tensors(path), {"dim": dim})


def wide_stack(read_rows):
    """A stack of 16 layers of 256 KiB, whose tensors call `read_rows`."""
    like = abstract(
        lambda rngs: Stack(lambda rngs: Linear(256, 256, bias=False, dtype=np.float32, rngs=rngs), 16, rngs)
    )
    table = KeyTable.of(like)
    tensor = Tensor((256, 256), np.dtype(np.float32), None, read_rows=read_rows)
    return like, table, dict.fromkeys((key.name for key in table.keys), tensor)
