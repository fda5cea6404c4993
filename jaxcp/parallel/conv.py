"""A causal 3D conv of a split video."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcp.kernels.conv import Pair, Triple, conv3d, extent, upsampled_conv
from jaxcp.parallel.collectives import island, shard_broadcast
from jaxcp.parallel.halo import PadMode, shard_halo
from jaxcp.parallel.split import Split, spec_of, with_axis
from jaxcp.parallel.video import TIME, aligned

# A halo of frames this large travels while the rest of the shard is convolved. Hiding a smaller one, such as a row of a
# split by height, would not pay for the second conv.
OVERLAP_BYTES = 2**22


# Under its own jit, the many equal convs of a net are traced once.
@functools.partial(jax.jit, static_argnames=("stride", "dilation", "padding", "mode", "keep", "upsample"))
def causal_conv(
    x: Split,
    weight: Float[Array, "outputs inputs kt kh kw"],
    history: Array | None = None,
    *,
    padding: tuple[Pair, Pair],
    stride: Triple = (1, 1, 1),
    dilation: Triple = (1, 1, 1),
    mode: PadMode = "zeros",
    keep: bool = False,
    upsample: bool = False,
) -> tuple[Split, Array | None]:
    """Convolve a chunk that follows the frames `history`, or that starts its clip.

    With `keep`, also return the next chunk's history. That is split by height if `x` is, halo included, and is
    otherwise whole. `upsample` runs `upsampled_conv` in place of the plain one.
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
        a = jax.lax.optimization_barrier(a) if x.over else a  # or a norm before it stores float32 for the halo to read
        zeros = list(padding)  # what the conv itself can pad costs no copy
        for axis in (2, 3):
            if over[axis] or mode != "zeros":
                a, zeros[axis - 2] = extend(a, axis), (0, 0)
        clip = extend(a, TIME, history)
        if upsample:
            return upsampled_conv(clip, weight, (zeros[0], zeros[1])), None
        conv = functools.partial(conv3d, weight=weight, stride=stride, dilation=dilation, padding=(zeros[0], zeros[1]))
        halo = pads[TIME][0]
        large = halo * a.size // a.shape[TIME] * a.dtype.itemsize >= OVERLAP_BYTES
        if over[TIME] and large and steps[TIME] == 1 and 0 < halo == spans[TIME] - 1 < a.shape[TIME]:
            front, rest = jax.lax.optimization_barrier((clip[:, :halo], conv(a)))  # or XLA waits for the halo first
            y = jnp.concatenate([conv(jnp.concatenate([front, a[:, :halo]], TIME)), rest], TIME)
        else:
            y = conv(clip)
        if not keep:
            return y, None
        # The new history must replace the old one just now. Any earlier, XLA copies the old one; any later, it
        # holds on to the inputs of all convs.
        owner, last = divmod(frames - 1, a.shape[TIME])
        source, stop = (a, last + 1) if kept <= last + 1 else (clip, pads[TIME][0] + last + 1)
        y, source = jax.lax.optimization_barrier((y, source))
        y, tail = jax.lax.optimization_barrier((y, source[:, stop - kept : stop]))
        return y, shard_broadcast(tail, x.over, owner) if over[TIME] else tail

    spec = spec_of(x.array)
    y, tail = island(shard, (spec, with_axis(spec, TIME, ()) if keep else None), x.array, weight, history)
    return Split(y, x.axis, counts[x.axis]), tail
