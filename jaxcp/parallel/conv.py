"""A causal 3D conv of a split video."""

import functools

import jax
from jaxtyping import Array, Float

from jaxcp.kernels.conv import Pair, Triple, conv3d, extent
from jaxcp.parallel.collectives import island, shard_broadcast
from jaxcp.parallel.halo import PadMode, shard_halo
from jaxcp.parallel.split import Split, spec_of, with_axis
from jaxcp.parallel.video import TIME, aligned


# Under its own jit, the many equal convs of a net are traced once.
@functools.partial(jax.jit, static_argnames=("stride", "dilation", "padding", "mode", "keep"))
def causal_conv(
    x: Split,
    weight: Float[Array, "outputs inputs kt kh kw"],
    history: Array | None,
    *,
    stride: Triple,
    dilation: Triple,
    padding: tuple[Pair, Pair],
    mode: PadMode,
    keep: bool,
) -> tuple[Split, Array | None]:
    """Convolve a chunk that follows the frames `history`, or that starts its clip.

    With `keep`, also return the next chunk's history. That is split by height if `x` is, and is otherwise whole.
    """
    steps, spans = (1, *stride), (1, *map(extent, weight.shape[2:], dilation))
    pads = ((0, 0), (spans[TIME] - 1 if history is None else history.shape[TIME], 0), *padding)
    counts = [
        (n + sum(pad) - span) // step + 1 for n, pad, span, step in zip(x.shape[:4], pads, spans, steps, strict=True)
    ]
    frames = x.shape[TIME]
    kept = pads[TIME][0] + frames - counts[TIME] * steps[TIME]
    if min(counts) < 1 or (keep and kept < 0):
        raise ValueError(f"a chunk of shape {x.shape} does not fit a conv that spans {spans[1:]} at stride {stride}")
    x = aligned(x, steps[x.axis])
    over = [x.over if axis == x.axis else () for axis in range(4)]

    def extend(a: Array, axis: int, history: Array | None = None) -> Array:
        before, after = pads[axis]
        if over[axis]:  # a shard reads on as far as its own last window does
            after = max(0, spans[axis] - steps[axis] - before)
        length = x.length if over[axis] and pads[axis][1] else None  # padding matters only if a window reaches it
        return shard_halo(a, over[axis], axis, before, after, mode=mode, length=length, history=history)

    def shard(a: Array, weight: Array, history: Array | None) -> tuple[Array, Array | None]:
        owner, last = divmod(frames - 1, a.shape[TIME])
        a = extend(a, TIME, history)
        stop = pads[TIME][0] + last + 1
        tail = a[:, stop - kept : stop] if keep else None
        if tail is not None and over[TIME]:
            tail = shard_broadcast(tail, x.over, owner)
        zeros = list(padding)  # what the conv itself can pad costs no copy
        for axis in (2, 3):
            if over[axis] or mode != "zeros":
                a, zeros[axis - 2] = extend(a, axis), (0, 0)
        return conv3d(a, weight, stride, dilation, (zeros[0], zeros[1])), tail

    spec = spec_of(x.array)
    y, tail = island(shard, (spec, with_axis(spec, TIME, ()) if keep else None), x.array, weight, history)
    return Split(y, x.axis, counts[x.axis]), tail
