"""A video `[b, t, h, w, c]`, split by time or by height, and the resampling that keeps it so."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxcp.messages import InputError
from jaxcp.parallel.collectives import island
from jaxcp.parallel.halo import shard_halo
from jaxcp.parallel.mesh import CONTEXT, axis_size
from jaxcp.parallel.split import Split, pad_to_multiple, place, spec_of, split

SplitBy = Literal["time", "height"]
TIME, HEIGHT = 1, 2


def context_size() -> int:
    """How many devices of the current mesh a video is split over."""
    return axis_size(CONTEXT)


def choose_split(by: str | None, frames: int | None, rows: int) -> SplitBy:
    """Check `by`, or choose it for the current mesh from a net's coarsest grid. `frames` is None for a stream.

    Height comes first, since it divides the conv caches too. Time is for clips too low to give each device a row.
    """
    if by not in (None, "time", "height"):
        raise InputError(f"cannot split a video by {by!r}; use time or height")
    if by is None:
        return "height" if rows >= context_size() or (frames is not None and rows >= frames) else "time"
    return "time" if by == "time" else "height"


def split_video(x: Float[ArrayLike, "b t h w c"], by: SplitBy | None = None, stride: tuple[int, int] = (1, 1)) -> Split:
    """Split a video of any size over the context axes.

    `stride` is by how much the net to come shrinks time and height. Shards are made multiples of it, so that they
    line up at every strided conv and nothing is gathered, even for a clip of 1 + N frames.
    """
    x = jnp.asarray(x)
    by = choose_split(by, -(-x.shape[TIME] // stride[0]), -(-x.shape[HEIGHT] // stride[1]))
    axis = TIME if by == "time" else HEIGHT
    return _split(x, axis, stride[axis - 1], CONTEXT)


def _split(x: Array, axis: int, multiple: int, over: tuple[str, ...]) -> Split:
    devices = axis_size(over)
    padded = pad_to_multiple(place(x, axis, ()), axis, multiple * devices if devices > 1 else 1)
    return dataclasses.replace(split(padded, axis, over=over), length=x.shape[axis])


def aligned(x: Split, stride: int) -> Split:
    """`x` in shards that `stride` divides. If they are not so already, it is gathered and split again."""
    if x.stripes > 1 or x.array.ndim != 5 or x.axis > 3:
        raise ValueError("a video is [batch, time, height, width, channels], unstriped and with its channels whole")
    if not x.over:
        return x.like(x.gather())
    if x.array.shape[x.axis] % (stride * axis_size(x.over)) == 0:
        return x
    return _split(x.gather(), x.axis, stride, x.over)


def first_frame(x: Split) -> Bool[Array, "1 t 1 1 1"]:
    """True at frame 0; broadcasts against `x.array`."""
    mask = (jnp.arange(x.array.shape[TIME]) == 0).reshape(1, -1, 1, 1, 1)
    return place(mask, TIME, x.over) if x.axis == TIME else mask


def per_pixel(fn: Callable[[Float[Array, "n c"]], Float[Array, "n c"]], x: Split) -> Split:
    """Apply `fn` to each device's pixels, as one list."""
    return x.like(island(lambda a: fn(a.reshape(-1, a.shape[-1])).reshape(a.shape), spec_of(x.array), x.array))


def depth_to_space(x: Split, order: str, *, first: bool = True, t: int = 1, h: int = 1, w: int = 1) -> Split:
    """Unfold channels, ordered as `order` says ("c t h w", "t c", ...), into `t` frames, `h` rows and `w` columns.

    If this is a clip's `first` chunk, frame 0 keeps only the last of its `t` frames: 1 + N frames become 1 + tN.
    """
    x, factors = aligned(x, 1), {"t": t, "h": h, "w": w}
    drop = t - 1 if first else 0

    def unfold(a: Array) -> Array:
        a = einops.rearrange(a, "{1} -> {0}".format(*_patterns(order)), **factors)
        if drop and x.axis == TIME and x.over:  # every shard moves left, and fills up from its right
            a = shard_halo(a, x.over, TIME, 0, drop)
        return a[:, drop:]

    length = x.length * (1, t, h, w)[x.axis] - (drop if x.axis == TIME else 0)
    return Split(island(unfold, spec_of(x.array), x.array), x.axis, length)


def space_to_depth(x: Split, order: str, *, first: bool = True, t: int = 1, h: int = 1, w: int = 1) -> Split:
    """The reverse of `depth_to_space`. In a clip's `first` chunk, zero frames fill the group of frame 0."""
    front = t - 1 if first else 0
    _, frames, rows, columns, _ = x.shape
    if (frames + front) % t or rows % h or columns % w:
        raise ValueError(f"cannot fold {frames} frames of {rows}x{columns} by {t}x{h}x{w}")
    factor = (1, t, h, w)[x.axis]
    x = aligned(x, factor)

    def fold(a: Array) -> Array:
        if front:
            a = shard_halo(a, x.over if x.axis == TIME else (), TIME, front)
            a = jax.lax.slice_in_dim(a, 0, a.shape[TIME] // t * t, axis=TIME)
        return einops.rearrange(a, "{} -> {}".format(*_patterns(order)), t=t, h=h, w=w)

    return Split(island(fold, spec_of(x.array), x.array), x.axis, -(-x.length // factor))


def _patterns(order: str) -> tuple[str, str]:
    rest = " ".join(name for name in "thw" if name not in order.split())
    return "b (T t) (H h) (W w) c", f"b T H W ({rest} {order})"
