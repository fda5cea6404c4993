"""Copying a checkpoint's tensors into host arrays: a block at a time, on several threads, ahead of their use."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jaxcp.checkpoint.extents import Extent, prefetch
from jaxcp.checkpoint.tensor import Tensor, is_finite, is_float, not_finite

_THREADS = min(8, max(2, os.cpu_count() or 1))
_BLOCK_BYTES = 2**23  # small enough to be in the processor's cache still when it is checked
_MOST_PENDING = 256  # blocks, however small
_PREFETCH_THREADS = 2
_PREFETCH_BYTES = 2**25  # at a time on each thread


class Source(NamedTuple):
    """A tensor, and the rows of a parameter's layer that it fills: all of them if `rows` is None."""

    name: str
    tensor: Tensor
    rows: Int[np.ndarray, " rows"] | None = None


class Copy(NamedTuple):
    """Work that fills one block of a host array."""

    run: Callable[[], None]
    nbytes: int
    any_thread: bool  # else the tensor may come from a device, under the calling thread's mesh
    locate: Callable[[], Extent | None] | None = None  # finds what it will read


class _Prefetcher:
    """Reads for the copies that wait their turn. Without it, the disk would idle while the copies compute."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_PREFETCH_THREADS, "jaxcp-prefetch")
        self._locators: list[Callable[[], Extent | None]] = []
        self._nbytes = 0

    def add(self, copy: Copy) -> None:
        """Have the copy's bytes read, once enough have gathered."""
        if copy.locate is None:
            return
        self._locators.append(copy.locate)
        self._nbytes += copy.nbytes
        if self._nbytes >= _PREFETCH_BYTES or len(self._locators) >= _MOST_PENDING // 2:
            self.flush()

    def flush(self) -> None:
        """Start reading what has gathered. An exception is dropped, since the copy itself will meet it."""
        extents = (locate() for locate in self._locators)
        _submit(self.pool, partial(prefetch, filter(None, extents)))
        self._locators, self._nbytes = [], 0


def copies_of(source: Source, matrix: Shaped[np.ndarray, "rows width"], columns: slice | None) -> Iterator[Copy]:
    """Yield the copies that put `source` into `matrix`, cast and checked. Outside `columns`, its rows get zeros."""
    tensor = source.tensor
    count = len(matrix) if source.rows is None else len(source.rows)
    any_thread = tensor.read_rows is not None
    if not tensor.nbytes:
        return
    if not any_thread or tensor.shape[:1] != (count,):
        yield Copy(partial(_copy_whole, source, matrix, columns), tensor.nbytes, any_thread)
        return
    for block in _small_blocks(tensor):
        nbytes = tensor.nbytes // count * (block.stop - block.start)
        locate = partial(tensor.locate, block) if tensor.locate else None
        yield Copy(partial(_copy_block, source, block, matrix, columns), nbytes, any_thread, locate)


def fill_ahead(
    arrays: Iterable[tuple[np.ndarray, Iterable[Copy]]], ahead_bytes: int
) -> Generator[np.ndarray, None, None]:
    """Yield each array once its copies have run. While the caller uses it, `ahead_bytes` of the next ones are read."""
    pending: deque[tuple[Future[None], int] | np.ndarray] = deque()  # each array comes after its copies
    pending_bytes = 0

    def finish_oldest() -> Iterator[np.ndarray]:
        nonlocal pending_bytes
        if isinstance(oldest := pending.popleft(), np.ndarray):
            yield oldest
        else:
            future, nbytes = oldest
            future.result()
            pending_bytes -= nbytes

    pool, prefetcher = ThreadPoolExecutor(_THREADS, "jaxcp-load"), _Prefetcher()
    try:
        for array, copies in arrays:
            for copy in copies:
                while pending and (pending_bytes + copy.nbytes > ahead_bytes or len(pending) > _MOST_PENDING):
                    yield from finish_oldest()
                prefetcher.add(copy)
                pending.append((_start(pool, copy), copy.nbytes))
                pending_bytes += copy.nbytes
            pending.append(array)
        prefetcher.flush()
        while pending:
            yield from finish_oldest()
    finally:
        prefetcher.pool.shutdown(wait=False, cancel_futures=True)
        pool.shutdown(cancel_futures=True)  # so an error or an interrupt waits only for the work that has begun
        prefetcher.pool.shutdown()


def _small_blocks(tensor: Tensor) -> Iterator[slice]:
    """Cut each of the tensor's blocks into pieces of at most `_BLOCK_BYTES`, or of one row."""
    step = max(1, _BLOCK_BYTES * tensor.shape[0] // tensor.nbytes)
    for block in tensor.blocks():
        for start in range(block.start, block.stop, step):
            yield slice(start, min(start + step, block.stop))


def _start(pool: ThreadPoolExecutor, copy: Copy) -> Future[None]:
    if not copy.any_thread:
        copy.run()
        done: Future[None] = Future()
        done.set_result(None)
        return done
    return _submit(pool, copy.run)


def _submit(pool: ThreadPoolExecutor, run: Callable[[], None]) -> Future[None]:
    try:
        return pool.submit(run)
    except RuntimeError as error:
        if "shutdown" in str(error):  # the main thread has ended, so a load in the background ends too, quietly
            raise SystemExit from None
        raise


def _copy_whole(source: Source, matrix: np.ndarray, columns: slice | None) -> None:
    rows = slice(0, len(matrix)) if source.rows is None else source.rows
    _store(source, source.tensor.read(), matrix, rows, columns)


def _copy_block(source: Source, block: slice, matrix: np.ndarray, columns: slice | None) -> None:
    tensor = source.tensor
    rows = block if source.rows is None else _as_slice(source.rows[block])
    if tensor.read_into is None or columns is not None:
        assert tensor.read_rows is not None
        _store(source, tensor.read_rows(block), matrix, rows, columns)
    elif isinstance(rows, slice) and tensor.dtype == matrix.dtype:
        tensor.read_into(block, matrix[rows])
        _check(source, matrix[rows])
    else:
        values = np.empty((block.stop - block.start, *tensor.shape[1:]), tensor.dtype)
        tensor.read_into(block, values)
        _store(source, values, matrix, rows, columns)


def _as_slice(rows: np.ndarray) -> slice | np.ndarray:
    """Return consecutive rows as a slice, which NumPy indexes without a copy."""
    is_consecutive = rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_consecutive else rows


def _store(
    source: Source, values: np.ndarray, matrix: np.ndarray, rows: slice | np.ndarray, columns: slice | None
) -> None:
    values = values.reshape(len(matrix[rows, :0]), -1)
    place = slice(None)
    if columns is not None:
        place = slice(*columns.indices(values.shape[1]))
        values = values[:, place]
        matrix[rows, : place.start] = 0
        matrix[rows, place.stop :] = 0
    with np.errstate(all="ignore"):  # `_check` names a tensor that overflows
        if isinstance(rows, slice):
            matrix[rows, place] = values
            _check(source, matrix[rows, place])
        else:
            values = values.astype(matrix.dtype, copy=False)
            _check(source, values)
            bits = f"u{matrix.itemsize}"  # NumPy scatters its own types far faster than bf16
            matrix.view(bits)[rows, place] = values.view(bits)


def _check(source: Source, values: np.ndarray) -> None:
    if is_float(values.dtype) and not is_finite(values):
        raise not_finite(source.tensor, source.name, values.dtype)
