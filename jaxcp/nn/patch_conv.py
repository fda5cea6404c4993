"""A 2D conv that sees fresh rows of its own, and its neighbours' rows as they were a denoising step ago."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxcp.kernels.conv import Pair, conv3d
from jaxcp.nn.conv import ConvCache
from jaxcp.nn.linear import random_weight
from jaxcp.parallel.split import Split
from jaxcp.parallel.stale_conv import HaloMode, output_size, stale_conv
from jaxcp.parallel.video import HEIGHT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patch:
    """The rows from `start` on of pictures that have `height` rows. `like` and `map` are as a `Split`'s."""

    array: Any
    start: int = dataclasses.field(metadata={"static": True})
    height: int = dataclasses.field(metadata={"static": True})

    def like(self, array: Array) -> "Patch":
        """Another array in the same place."""
        return dataclasses.replace(self, array=array)

    def map(self, fn: Callable[[Array], Array]) -> "Patch":
        """Apply a function that treats each row by itself."""
        return self.like(fn(self.array))


class PatchCache(ConvCache):
    """What a net's `PatchConv2d` layers remember, for one pass. Make it from the `state` that the last pass left.

    `halo` says where a `Split` gets its neighbours' rows: "sync" waits for them, "stale" takes the last pass's and
    sends its own on, and "none" keeps those that it has. Warm up with "sync"; a pass with no `state` is one too.
    """

    def __init__(self, state: Sequence[Any] | None = None, halo: HaloMode = "sync") -> None:
        if halo not in get_args(HaloMode):
            raise ValueError(f"unknown halo mode {halo!r}; use one of {', '.join(get_args(HaloMode))}")
        super().__init__(state)
        self.halo = halo


Rows = TypeVar("Rows", Array, Patch, Split)


class PatchConv2d(nnx.Module):
    """A conv of images `[b, h, w, c]` or frames `[b, t, h, w, c]`, padded with zeros. It returns the kind it is given.

    - An array is convolved whole, and fills the cache.
    - A `Patch` replaces its rows in the cache, and gives the output rows whose windows are centred in it. The patches
      of a picture so give the patches of the result, and layers chain. Rows that were never seen count as zeros.
    - A `Split` by height gets its neighbours' rows as the cache's `halo` says.

    `kernel` and `stride` are a number or (rows, columns). `padding` is a number, (before, after), or such a pair for
    the rows and one for the columns; by default the size is kept at stride 1. A kernel one row high caches nothing.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int | Pair = 3,
        *,
        stride: int | Pair = 1,
        padding: int | Pair | tuple[Pair, Pair] | None = None,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        kernel, self.stride = _pair(kernel), _pair(stride)
        sides = np.broadcast_to([((n - 1) // 2, n // 2) for n in kernel] if padding is None else padding, (2, 2))
        if min(*kernel, *self.stride) < 1 or sides.min() < 0:
            raise ValueError(f"kernel {kernel} and stride {stride} must be 1 or more, and padding {padding} 0 or more")
        self.padding = _pair(sides[0]), _pair(sides[1])
        self.weight = random_weight((outputs, inputs, *kernel), inputs * math.prod(kernel), dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype))

    def __call__(self, x: Rows, cache: PatchCache | None = None) -> Rows:
        if not isinstance(x, Patch | Split):
            return self(Patch(jnp.asarray(x), 0, x.shape[-3]), cache).array
        weight, rank = self.weight[...][:, :, None], x.array.ndim
        if rank not in (4, 5) or (isinstance(x, Split) and x.axis != rank - 3):
            raise ValueError("PatchConv2d takes [b, h, w, c] or [b, t, h, w, c], whole, in patches or split by height")
        video = (x.array if rank == 5 else x.array[:, None]).astype(weight.dtype)
        cache = cache if weight.shape[3] > 1 else None
        kept = cache.read() if cache else None
        y: Any
        if isinstance(x, Split) and x.over:
            rows, mode = Split(video, HEIGHT, x.length, x.stripes), cache.halo if cache else "sync"
            y, kept = stale_conv(rows, weight, kept, stride=self.stride, padding=self.padding, mode=mode)
            y = dataclasses.replace(y, axis=x.axis)
        elif isinstance(x, Split):  # one device has no neighbours
            y, kept = self._patch(Patch(video[:, :, : x.length], 0, x.length), weight, None)[0], None
            y = Split(y.array, x.axis, y.height)
        elif cache is None and weight.shape[3] > 1 and video.shape[HEIGHT] != x.height:
            raise ValueError("a patch needs the rows around it; pass a PatchCache")
        else:
            y, kept = self._patch(x.like(video), weight, kept)
        if cache:
            cache.write(kept)
        return y.like((y.array if rank == 5 else y.array[:, 0]) + self.bias[...])

    def _patch(self, x: Patch, weight: Array, seen: Float[Array, "b t h w c"] | None) -> tuple[Patch, Array]:
        kernel, step, (before, after) = weight.shape[3], self.stride[0], self.padding[0]
        stop, shape = x.start + x.array.shape[HEIGHT], (*x.array.shape[:2], x.height, *x.array.shape[3:])
        if not 0 <= x.start <= stop <= x.height:
            raise ValueError(f"rows {x.start} to {stop} lie outside a picture of {x.height}")
        if seen is not None and seen.shape != shape:
            raise ValueError("the cache was filled at another size or on another mesh; start a new PatchCache")
        seen = jnp.zeros_like(x.array, shape=shape) if seen is None else seen
        seen = jax.lax.dynamic_update_slice_in_dim(seen, x.array, x.start, HEIGHT)
        rows = output_size(x.height, kernel, step, self.padding[0])

        def edge(row: int) -> int:  # how many windows are centred above `row`; the end patches get the padding's too
            inside = min(rows, max(0, math.ceil((row + before - (kernel - 1) // 2) / step)))
            return 0 if row == 0 else rows if row == x.height else inside

        first, count = edge(x.start), edge(stop) - edge(x.start)
        padded = jnp.pad(seen, [(before, after) if axis == HEIGHT else (0, 0) for axis in range(5)])
        top = min(first, rows - 1) * step  # a thin patch can own no row, and a conv cannot make none
        window = padded[:, :, top : top + (max(count, 1) - 1) * step + kernel]
        y = conv3d(window, weight, (1, *self.stride), padding=((0, 0), self.padding[1]))
        return Patch(y[:, :, :count], first, rows), seen


def _pair(value: Any) -> Pair:
    first, second = np.broadcast_to(value, 2).tolist()
    return first, second
