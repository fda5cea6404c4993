"""Each device loads its own samples, and one exchange gives every device a slice of every sample."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcp.messages import InputError
from jaxcp.parallel.collectives import all_to_all
from jaxcp.parallel.mesh import CONTEXT, DATA, RING, axis_size, live_axes
from jaxcp.parallel.split import Split, pad_to_multiple, spec_of, stripe

Tree = TypeVar("Tree")


class Sample(NamedTuple):
    """One clip, or a still image as a clip of one frame. The arrays may be memory maps."""

    patches: Float[np.ndarray, "t h w c"]  # its latents, with a token at each place of the grid
    text: Float[np.ndarray, "m d"]  # without padding
    channels: Float[np.ndarray, "t h w k"] | None = None  # more for each token, which is never noised
    extras: Mapping[str, ArrayLike] | None = None  # whatever else the model takes, such as a frame rate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Samples on the devices that loaded them. Made by `Batch.of`.

    Each array is `[groups, samples, length, ...]`, with a group for each place along the mesh's `data` axis and its
    samples split over the other axes.
    """

    arrays: dict[str, Split]
    extras: dict[str, Split]  # flattened
    empty: Float[Array, "e d"]  # what a dropped caption becomes
    size: int = dataclasses.field(metadata={"static": True})
    grid: tuple[int, int, int] = dataclasses.field(metadata={"static": True})
    extra_shapes: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        samples: Sequence[Sample],
        *,
        frames: int | None = None,
        text_length: int | None = None,
        empty: Float[np.ndarray, "e d"] | None = None,
    ) -> "Batch":
        """Load any number of samples of one height and width on the current mesh.

        Clips are padded to `frames` and texts to `text_length`, by default the longest. `empty` is the text of an
        empty caption, by default no tokens at all.
        """
        if len({_signature(sample) for sample in samples}) != 1:
            raise InputError("a batch needs one or more samples that differ only in length; group them by size")
        first = samples[0]
        empty = np.zeros((0, first.text.shape[1])) if empty is None else empty
        longest = max(len(sample.patches) for sample in samples), max(len(empty), *(len(s.text) for s in samples))
        frames, text_length = frames or longest[0], text_length or longest[1]
        if longest[0] > frames or longest[1] > text_length:
            raise InputError(f"the samples have up to {longest[0]} frames and {longest[1]} text tokens; allow as many")
        grid = (frames, *first.patches.shape[1:3])
        arrays = {
            "mask": _load([np.ones(len(sample.patches), bool) for sample in samples], frames),
            "text": _load([sample.text for sample in samples], text_length),
            "text_mask": _load([np.ones(len(sample.text), bool) for sample in samples], text_length),
        }
        for name in ("patches", "channels")[: 1 + (first.channels is not None)]:
            clips = [getattr(sample, name) for sample in samples]
            arrays[name] = _load([clip.reshape(-1, clip.shape[-1]) for clip in clips], math.prod(grid))
        shapes = _signature(first)[-1]
        extras = {
            name: _load([np.ravel((sample.extras or {})[name]) for sample in samples], math.prod(shape))
            for name, shape in shapes
        }
        return cls(arrays, extras, np.asarray(empty, np.float32), len(samples), grid, shapes)  # type: ignore[arg-type]


def to_sequence(batch: Tree, *, striped: bool = False) -> Tree:
    """Turn a pytree of `Split`s of the same samples into `Split`s of the axis that follows the samples'.

    The arrays travel packed, in one all-to-all; integers take a second. No length has to divide.
    """
    leaves, structure = jax.tree.flatten(batch, is_leaf=lambda node: isinstance(node, Split))
    first = leaves[0]
    if any((x.shape[: x.axis + 1], x.over) != (first.shape[: first.axis + 1], first.over) for x in leaves):
        raise ValueError("to_sequence takes arrays that are all split over the same samples, in the same way")
    axis, devices = first.axis + 1, axis_size(first.over)
    stripes = axis_size(RING) if striped and RING in first.over else 1
    padded = [stripe(pad_to_multiple(x.array, axis, devices), axis, stripes) for x in leaves]
    carriers = [x.dtype if jnp.issubdtype(x.dtype, jnp.integer) else jnp.dtype(jnp.float32) for x in padded]
    moved = {}
    for carrier in dict.fromkeys(carriers):
        group = [i for i, dtype in enumerate(carriers) if dtype == carrier]
        parcels = [
            reshape(padded[i], (*first.array.shape[:axis], devices, -1), spec_of(first.array)[:axis]).astype(carrier)
            for i in group
        ]
        packed = all_to_all(first.like(jnp.concatenate(parcels, -1)), axis).array
        ends = np.cumsum([parcel.shape[-1] for parcel in parcels])
        for i, parcel in zip(group, jnp.split(packed, ends[:-1], -1), strict=True):
            array = reshape(parcel, (*packed.shape[:axis], *padded[i].shape[axis:]), spec_of(packed)[: axis + 1])
            moved[i] = Split(array.astype(padded[i].dtype), axis, leaves[i].shape[axis], stripes)
    return jax.tree.unflatten(structure, [moved[i] for i in range(len(leaves))])


def reshape(x: Array, shape: tuple[int, ...], spec: Sequence[Any]) -> Array:
    """Reshape, with the result's leading axes split as `spec` says. JAX infers that only in the simplest cases."""
    return x.reshape(shape, out_sharding=jax.P(*spec) if any(spec) else None)


def _signature(sample: Sample) -> tuple[Any, ...]:
    if sample.patches.ndim != 4 or sample.text.ndim != 2 or not sample.patches.size:
        raise InputError("a sample needs patches of [frames, rows, columns, channels] and a text of [tokens, channels]")
    if sample.channels is not None and sample.channels.shape[:-1] != sample.patches.shape[:-1]:
        raise InputError("a sample's channels and patches differ in frames, rows or columns; give both on one grid")
    extras = tuple(sorted((name, np.shape(x)) for name, x in (sample.extras or {}).items()))
    return sample.patches.shape[1:], sample.text.shape[1], np.shape(sample.channels)[1:], extras  # type: ignore[arg-type]


def _load(rows: Sequence[np.ndarray], length: int) -> Split:
    """Sample i goes to place `divmod(i, each)`. The places that are left over hold zeros, and so a mask of False."""
    groups = axis_size(DATA)
    each = -(-len(rows) // groups)
    shape = groups, each + -each % axis_size(CONTEXT), length, *rows[0].shape[1:]
    dtype = {"b": bool, "i": np.int32, "u": np.uint32}.get(rows[0].dtype.kind, np.float32)

    def shard(index: tuple[slice, ...]) -> np.ndarray:
        own_groups, own_places = range(groups)[index[0]], range(shape[1])[index[1]]
        block = np.zeros((len(own_groups), len(own_places), *shape[2:]), dtype)
        for g, p in np.ndindex(block.shape[:2]):
            if own_places[p] < each and (i := own_groups[g] * each + own_places[p]) < len(rows):
                block[g, p, : len(rows[i])] = rows[i]
        return block

    if (mesh := jax.sharding.get_mesh()).empty:
        return Split(jnp.asarray(shard(np.s_[:, :])), 1, each)
    sharding = jax.NamedSharding(mesh, jax.P(live_axes(DATA) or None, live_axes(CONTEXT) or None))
    return Split(jax.make_array_from_callback(shape, sharding, shard), 1, each)  # type: ignore[arg-type]
