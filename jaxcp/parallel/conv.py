"""A causal 3D conv of a split video."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcp.kernels.conv import Pair, Triple, conv3d, extent, upsampled_conv
from jaxcp.parallel.collectives import island, shard_broadcast
from jaxcp.parallel.halo import PadMode, shard_halo
from jaxcp.parallel.split import Split, spec_of, with_axis
from jaxcp.parallel.video import HEIGHT, TIME, aligned

# With a halo of frames this large, or a shard of rows, the halo travels while the rest of the shard is convolved. Below
# that, hiding the transfer would not pay for the extra convs.
OVERLAP_BYTES = 2**22
WIDTH = 3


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
    reach = spans[x.axis] - 1

    def extend(a: Array, axis: int, history: Array | None = None) -> Array:
        before, after = pads[axis]
        if over[axis]:  # a shard reads on as far as its own last window does
            after = max(0, spans[axis] - steps[axis] - before)
        length = x.length if over[axis] and pads[axis][1] else None  # padding matters only if a window reaches it
        return shard_halo(a, over[axis], axis, before, after, mode=mode, length=length, history=history)

    def conv(a: Array, weight: Array, rows: Pair, columns: Pair) -> Array:
        if upsample:
            return upsampled_conv(a, weight, (rows, columns))
        return conv3d(a, weight, stride, dilation, (rows, columns))

    def rows_apart(a: Array, history: Array | None, conv: Callable[..., Array]) -> tuple[Array, Array]:
        """The result, and `a` with its halos. First the shard as if alone, then each edge as its halo arrives."""
        (above, below), size = pads[HEIGHT], a.shape[HEIGHT]
        halo = functools.partial(shard_halo, axis_name=x.over, axis=HEIGHT, mode=mode, length=x.length)

        def clip(rows: Array, start: int) -> Array:
            return extend(rows, TIME, None if history is None else history[:, :, start : start + rows.shape[HEIGHT]])

        y = conv(clip(halo(a, before=0), above), rows=(above, below))
        y, a, top = jax.lax.optimization_barrier((y, a, halo(a, before=above)[:, :, : above + reach]))
        y = y.at[:, :, :above].set(conv(clip(top, 0), rows=(0, 0)))
        y, a, bottom = jax.lax.optimization_barrier((y, a, halo(a, before=0, after=below)[:, :, size - reach :]))
        y = y.at[:, :, size - below :].set(conv(clip(bottom, size - below), rows=(0, 0)))
        y, a = jax.lax.optimization_barrier((y, a))
        return y, jnp.concatenate([top[:, :, :above], halo(a, before=0), bottom[:, :, reach:]], HEIGHT)

    def shard(a: Array, weight: Array, history: Array | None) -> tuple[Array, Array | None]:
        a = jax.lax.optimization_barrier(a) if x.over else a  # or a norm before it stores float32 for the halo to read
        rows, columns = padding  # what the conv itself can pad costs no copy
        if over[WIDTH] or mode != "zeros":
            a, columns = extend(a, WIDTH), (0, 0)
        own = functools.partial(conv, weight=weight, columns=columns)
        apart = steps[x.axis] == 1 and 0 < reach == sum(pads[x.axis]) < a.shape[x.axis]
        if by_rows := apart and over[HEIGHT] and all(rows) and a.nbytes >= OVERLAP_BYTES:
            y, a = rows_apart(a, history, own)
        else:
            if over[HEIGHT] or mode != "zeros":
                a, rows = extend(a, HEIGHT), (0, 0)
            own = functools.partial(own, rows=rows)
            if apart and over[TIME] and reach * a.nbytes // a.shape[TIME] >= OVERLAP_BYTES:
                front = extend(a, TIME, history)[:, :reach]
                front, rest = jax.lax.optimization_barrier((front, own(a)))  # or XLA waits for the halo first
                y = jnp.concatenate([own(jnp.concatenate([front, a[:, :reach]], TIME)), rest], TIME)
            else:
                y = own(extend(a, TIME, history))
        if not keep:
            return y, None
        # The new history must replace the old one just now. Any earlier, XLA copies the old one; any later, it
        # holds on to the inputs of all convs.
        owner, last = divmod(frames - 1, a.shape[TIME])
        source, stop = (a, last + 1) if kept <= last + 1 else (extend(a, TIME, history), pads[TIME][0] + last + 1)
        if not by_rows:
            y, source = jax.lax.optimization_barrier((y, source))
        y, tail = jax.lax.optimization_barrier((y, source[:, stop - kept : stop]))
        return y, shard_broadcast(tail, x.over, owner) if over[TIME] else tail

    spec = spec_of(x.array)
    y, tail = island(shard, (spec, with_axis(spec, TIME, ()) if keep else None), x.array, weight, history)
    return Split(y, x.axis, counts[x.axis]), tail
