"""Streaming a clip through a VAE from the host: two programs and a fixed amount of memory, whatever its length."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from jaxcp import InputError, free_memory, progress
from jaxcp.parallel import SplitBy, choose_split, context_size
from jaxcp_models.vae.base import (
    VAE,
    State,
    VAEConfig,
    as_floats,
    check_latents,
    chunk_lengths,
    decode_step,
    default_chunk,
    encode_step,
    latent_grid,
)

# A pass holds about this many frames of its largest activation for the caches, and for each frame of a chunk.
_CACHED, _LIVE = 25, 8
_LONGEST = 8  # latent frames a device; more would only pad the last chunk of a small clip


def decode_chunks(
    vae: VAE, latents: Float[ArrayLike, "t h w c"], mesh: Mesh, split: SplitBy | None = None, chunk: int | None = None
) -> Iterator[Float[np.ndarray, "n H W 3"]]:
    """Decode, and yield the frames as they finish, clamped to [-1, 1]. By default `chunk` follows from free memory."""
    vae.half("decoder")
    latents = np.asarray(latents, np.float32)
    frames, rows, columns = check_latents(vae.config, latents.shape)
    split, first, rest = plan(vae, mesh, frames, rows, columns, split, chunk)
    chunks = _rechunk([latents], first, rest)
    stride = vae.config.time_stride
    video = _run(
        functools.partial(decode_next, vae, split=split, last=not rest), chunks, rest, lambda n: n * stride, mesh
    )
    return progress(video, "decoding", _count(frames, first, rest))


def encode_chunks(
    vae: VAE,
    frames: Float[ArrayLike, "T H W 3"] | Iterable[Float[ArrayLike, "n H W 3"]],
    mesh: Mesh,
    split: SplitBy | None = None,
    chunk: int | None = None,
    length: int | None = None,
) -> Iterator[Float[np.ndarray, "n h w c"]]:
    """Encode a clip, given whole or in pieces of any size, and yield the posterior's mean as it finishes.

    `length` is how many frames the pieces hold, if that is known. Without it, Mochi's encoder gathers them first.
    """
    vae.half("encoder")
    config, stride = vae.config, vae.config.time_stride
    whole = isinstance(frames, np.ndarray | jax.Array)
    pieces = (as_floats(np.asarray(piece)) for piece in ([frames] if whole else frames))  # type: ignore[union-attr]
    if (head := next(pieces, None)) is None:
        raise InputError("there are no frames to encode; give at least one")
    if vae.encoder_keeps_all_frames and not whole and length is None:  # its keys will dwarf the pixels
        head, whole = np.concatenate([head, *pieces]), True
    length = len(head) if whole else length
    count, rows, columns = latent_grid(
        config, head.shape if whole or head.ndim != 4 else (length or 1, *head.shape[1:])
    )
    total = count if length else None
    split, first, rest = plan(vae, mesh, total, rows, columns, split, chunk)

    def checked(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        seen = 0
        for video in chunks:
            if (seen := seen + len(video)) > (length or seen):
                raise InputError(f"the clip has more than the {length} frames announced; correct `length`")
            latent_grid(config, (seen, *video.shape[1:]))
            yield video

    chunks = checked(_rechunk(itertools.chain([head], pieces), 1 + (first - 1) * stride, rest * stride))
    room = length + rest * stride if length and vae.encoder_keeps_all_frames else None
    step = functools.partial(encode_next, vae, split=split, frames=room, last=not rest)
    return progress(
        _run(step, chunks, rest * stride, lambda n: n // stride, mesh), "encoding", _count(total, first, rest)
    )


def plan(
    vae: VAE,
    mesh: Mesh,
    frames: int | None,
    rows: int,
    columns: int,
    split: SplitBy | None = None,
    chunk: int | None = None,
) -> tuple[SplitBy, int, int]:
    """For a latent grid: the split, and the latent frames in the first chunk and in each later one."""
    free = free_memory(mesh) if chunk is None else 0
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        split = choose_split(split, frames, rows)
        if chunk is None:
            itemsize = min(leaf.dtype.itemsize for leaf in jax.tree.leaves(vae))
            chunk, _ = choose_chunk(vae.config, rows, columns, split, itemsize, free)
        return split, *chunk_lengths(chunk, frames, split)


def choose_chunk(
    config: VAEConfig, rows: int, columns: int, split: SplitBy, itemsize: int, free: int
) -> tuple[int, int]:
    """The latent frames of a chunk, where each device of the current mesh has `free` bytes; and the bytes it takes."""
    by_time = context_size() if split == "time" else 1
    frame = rows * columns * config.space_stride**2 * config.values_per_pixel * itemsize * by_time / context_size()
    fits = (0.6 * free / frame - _CACHED) / (_LIVE * config.time_stride)
    share = int(max(1, min(fits, _LONGEST, default_chunk(config, rows, columns, split) // by_time)))
    share = 2 ** (share.bit_length() - 1)  # coarse, so that free memory may drift between calls
    return share * by_time, int(frame * (_CACHED + _LIVE * config.time_stride * share))


@functools.partial(jax.jit, static_argnames=("split", "last"), donate_argnames="state")
def decode_next(vae: VAE, state: State, latents: Array, split: SplitBy, last: bool = False) -> tuple[State, Array]:
    """The program that `decode_chunks` runs."""
    state, video = decode_step(vae, state, latents[None], split, last)
    return state, jnp.clip(video[0], -1, 1)


@functools.partial(jax.jit, static_argnames=("split", "frames", "last"), donate_argnames="state")
def encode_next(
    vae: VAE, state: State, video: Array, split: SplitBy, frames: int | None, last: bool = False
) -> tuple[State, Array]:
    """The program that `encode_chunks` runs."""
    state, moments = encode_step(vae, state, video[None], split, frames, last)
    return state, moments[0, ..., : vae.config.channels]


def _run(
    step: Callable[[State, np.ndarray], tuple[State, Array]],
    chunks: Iterable[np.ndarray],
    size: int,
    outputs: Callable[[int], int],
    mesh: Mesh,
) -> Iterator[np.ndarray]:
    """Pad later chunks to `size`, where n frames make `outputs(n)`. The devices run one chunk ahead of the caller."""
    state: State = None
    pending: list[tuple[Array, int | None]] = []
    for chunk in chunks:
        wanted = None if state is None else outputs(len(chunk))
        if state is not None and len(chunk) < size:
            chunk = np.pad(chunk, [(0, size - len(chunk)), (0, 0), (0, 0), (0, 0)])
        with jax.set_mesh(mesh):
            state, result = step(state, chunk)
        pending.append((result, wanted))
        if len(pending) > 1:
            result, wanted = pending.pop(0)
            yield np.asarray(result)[:wanted]
    del state
    yield from (np.asarray(result)[:wanted] for result, wanted in pending)


def _rechunk(pieces: Iterable[np.ndarray], first: int, rest: int) -> Iterator[np.ndarray]:
    held, size = None, first
    for piece in pieces:
        if held is not None and piece.shape[1:] != held.shape[1:]:
            raise InputError(
                f"frames change shape from {list(held.shape[1:])} to {list(piece.shape[1:])}; give one size"
            )
        held = piece if held is None or not len(held) else np.concatenate([held, piece])
        while 0 < size <= len(held):
            yield held[:size]
            held, size = held[size:], rest
    if held is not None and len(held):
        yield held


def _count(frames: int | None, first: int, rest: int) -> int | None:
    return None if frames is None else 1 + -(-(frames - first) // max(rest, 1))
