"""Convs of a video `[b, t, h, w, c]` that is split by time or by height, whole or chunk by chunk."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxcp.kernels.conv import Pair, Triple, extent
from jaxcp.nn.linear import random_weight
from jaxcp.parallel.conv import causal_conv
from jaxcp.parallel.halo import PadMode
from jaxcp.parallel.split import Split
from jaxcp.parallel.video import depth_to_space


class ConvCache:
    """What the layers of a causal net remember, for one pass over one chunk.

    Make it from the `state` that the last chunk left, or from nothing at the start of a clip. Each layer reads its
    entry and writes the next chunk's, in the order of the pass. `state` is a pytree, to return from `jit` and donate.
    `frames` is the most that the clip will have; only layers that remember every frame need it. `last` says
    that no chunk follows, so nothing has to be kept.
    """

    def __init__(self, state: Sequence[Any] | None = None, frames: int | None = None, *, last: bool = False) -> None:
        self.first, self.last = state is None, last
        self.frames = frames
        self.state: tuple[Any, ...] = ()
        self._previous = state

    def read(self) -> Any:
        """What the layer whose turn it is wrote for the last chunk, or None in the first."""
        if self._previous is None:
            return None
        if len(self.state) >= len(self._previous):
            raise ValueError("this ConvCache is used up; make a new one for each chunk, from the last one's state")
        return self._previous[len(self.state)]

    def write(self, entry: Any) -> None:
        """Keep `entry` for the next chunk, and pass the turn on."""
        self.state = (*self.state, entry)


def _triple(value: int | Triple) -> Triple:
    return (value, value, value) if isinstance(value, int) else value


class CausalConv3d(nnx.Module):
    """A conv whose output k ends at input frame `k * stride`. It computes in the weight's dtype.

    `padding` is (before, after) for both rows and columns; by default they keep their size at stride 1.
    `mode` fills that padding and the time before the clip.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int | Triple = 3,
        *,
        stride: int | Triple = 1,
        dilation: int | Triple = 1,
        padding: Pair | None = None,
        mode: PadMode = "zeros",
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        kernel, self.stride, self.dilation, self.mode = _triple(kernel), _triple(stride), _triple(dilation), mode
        reach = [extent(size, step) - 1 for size, step in zip(kernel[1:], self.dilation[1:], strict=True)]
        if padding is not None and (min(padding) < 0 or sum(padding) > min(reach)):
            raise ValueError(f"padding {padding} must add up to between 0 and {min(reach)}, the kernel's span less one")
        self.padding = tuple(padding or (n // 2, n // 2) for n in reach)
        self.weight = random_weight((outputs, inputs, *kernel), inputs * math.prod(kernel), dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype))

    def __call__(self, x: Split, cache: ConvCache | None = None) -> Split:
        """Convolve a whole clip or, with a `cache`, its next chunk."""
        weight = self.weight[...]
        cache = None if weight.shape[2] == self.stride[0] == 1 else cache
        y, history = causal_conv(
            x.like(x.array.astype(weight.dtype)),
            weight,
            cache.read() if cache else None,
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            mode=self.mode,
            keep=cache is not None and not cache.last,
        )
        if cache:
            cache.write(history)
        return y.like(y.array + self.bias[...])


class Conv2d(nnx.Module):
    """A conv of each frame by itself, padded with zeros. It takes a `cache` so as to stand in for a `CausalConv3d`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        *,
        stride: int = 1,
        padding: Pair | None = None,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.stride, self.padding = stride, padding or ((kernel - 1) // 2,) * 2
        if min(self.padding) < 0 or sum(self.padding) >= kernel:
            raise ValueError(f"padding {padding} must add up to between 0 and {kernel - 1}, the kernel's span less one")
        self.weight = random_weight((outputs, inputs, kernel, kernel), inputs * kernel**2, dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype))

    def __call__(self, x: Split, cache: ConvCache | None = None) -> Split:
        y = self._convolve(x, stride=(1, self.stride, self.stride))
        return y.like(y.array + self.bias[...])

    def _convolve(self, x: Split, **options: Any) -> Split:
        weight = self.weight[...][:, :, None]
        return causal_conv(x.like(x.array.astype(weight.dtype)), weight, padding=(self.padding,) * 2, **options)[0]


class UpsampleConv2d(Conv2d):
    """Repeat each row and column, then apply a 3x3 conv."""

    def __init__(self, inputs: int, outputs: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, outputs, dtype=dtype, rngs=rngs)

    def __call__(self, x: Split, cache: ConvCache | None = None) -> Split:
        y = depth_to_space(self._convolve(x, upsample=True), "h w c", h=2, w=2)
        return y.like(y.array + self.bias[...])
