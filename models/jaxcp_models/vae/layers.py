"""The layers that the VAEs have in common, named as in diffusers. Each takes a split video and the conv cache."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxcp import Split
from jaxcp.nn import ConvCache, Linear
from jaxcp.parallel import frame_attention

Layer = Callable[[Split, ConvCache], Split]


@dataclasses.dataclass(frozen=True)
class Kit:
    """Makes a family's own kind of norm and conv."""

    norm: Callable[[int], Any]
    conv_class: Callable[..., Any]
    dtype: DTypeLike
    rngs: nnx.Rngs

    def conv(self, inputs: int, outputs: int, kernel: Any = 3, **options: Any) -> Any:
        """The family's conv."""
        return self.make(self.conv_class, inputs, outputs, kernel, **options)

    def make(self, layer: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Any layer that has weights."""
        return layer(*args, **options, dtype=self.dtype, rngs=self.rngs)


def add(x: Split, y: Split) -> Split:
    """The sum of two videos that are laid out alike."""
    return jax.tree.map(jnp.add, x, y)


def through(layers: Sequence[Layer] | nnx.List, x: Split, cache: ConvCache) -> Split:
    """Apply each layer in turn."""
    for layer in layers:
        x = layer(x, cache)
    return x


class ResBlock(nnx.Module):
    """Norm, SiLU and conv, twice, plus the input."""

    def __init__(self, inputs: int, outputs: int, kit: Kit) -> None:
        self.norm1, self.conv1 = kit.norm(inputs), kit.conv(inputs, outputs)
        self.norm2, self.conv2 = kit.norm(outputs), kit.conv(outputs, outputs)
        self.conv_shortcut = kit.conv(inputs, outputs, 1) if inputs != outputs else None

    def __call__(self, x: Split, cache: ConvCache) -> Split:
        y = self.conv1(self.norm1(x).map(jax.nn.silu), cache)
        y = self.conv2(self.norm2(y).map(jax.nn.silu), cache)
        return add(y, x if self.conv_shortcut is None else self.conv_shortcut(x))


class Stage(nnx.Module):
    """Blocks at one resolution, and the layers that lead to the next."""

    def __init__(self, inputs: int, outputs: int, blocks: int, resamplers: Sequence[Layer], kit: Kit) -> None:
        self.resnets = nnx.List([ResBlock(outputs if index else inputs, outputs, kit) for index in range(blocks)])
        self.resamplers = nnx.List(resamplers)

    def __call__(self, x: Split, cache: ConvCache) -> Split:
        return through([*self.resnets, *self.resamplers], x, cache)


class MidBlock(nnx.Module):
    """A block, attention with one head within each frame, and a block."""

    def __init__(self, width: int, kit: Kit) -> None:
        self.resnets = nnx.List([ResBlock(width, width, kit), ResBlock(width, width, kit)])
        self.norm = kit.norm(width)
        self.to_qkv, self.proj = kit.make(Linear, width, 3 * width), kit.make(Linear, width, width)

    def __call__(self, x: Split, cache: ConvCache) -> Split:
        x = self.resnets[0](x, cache)
        q, k, v = map(x.like, jnp.split(self.to_qkv(self.norm(x).array), 3, -1))
        return self.resnets[1](add(x, frame_attention(q, k, v).map(self.proj)), cache)


class Encoder(nnx.Module):
    """`widths` are the channels of the input, into the first stage, out of the last, and of the output."""

    def __init__(self, widths: tuple[int, int, int, int], stages: Sequence[Layer], kit: Kit) -> None:
        self.conv_in, self.down_blocks = kit.conv(*widths[:2]), nnx.List(stages)
        self.mid_block = MidBlock(widths[2], kit)
        self.norm_out, self.conv_out = kit.norm(widths[2]), kit.conv(*widths[2:])

    def __call__(self, x: Split, cache: ConvCache) -> Split:
        x = through([self.conv_in, *self.down_blocks, self.mid_block], x, cache)
        return self.conv_out(self.norm_out(x).map(jax.nn.silu), cache)


class Decoder(nnx.Module):
    """The mirror of `Encoder`."""

    def __init__(self, widths: tuple[int, int, int, int], stages: Sequence[Layer], kit: Kit) -> None:
        self.conv_in, self.mid_block = kit.conv(*widths[:2]), MidBlock(widths[1], kit)
        self.up_blocks = nnx.List(stages)
        self.norm_out, self.conv_out = kit.norm(widths[2]), kit.conv(*widths[2:])

    def __call__(self, z: Split, cache: ConvCache) -> Split:
        x = through([self.conv_in, self.mid_block, *self.up_blocks], z, cache)
        return self.conv_out(self.norm_out(x).map(jax.nn.silu), cache)
