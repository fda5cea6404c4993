"""Writing at the disk's speed: blocks are read ahead of the writer, and sent to the disk behind it."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from jaxcp.checkpoint.tensor import Tensors

_READERS = 4
_AHEAD = 16  # blocks
_FLUSH_SECONDS = 0.05


def read_blocks(tensors: Tensors) -> Generator[np.ndarray, None, None]:
    """The values of each of `Tensor.blocks`, tensor after tensor, in row-major order."""
    ahead: deque[Future[np.ndarray]] = deque()

    def until(left: int) -> Iterator[np.ndarray]:
        while len(ahead) > left:
            yield ahead.popleft().result()

    with ThreadPoolExecutor(_READERS) as readers:
        for tensor in tensors.values():
            if tensor.read_rows and tensor.shape:
                for rows in tensor.blocks():
                    ahead.append(readers.submit(tensor.read_rows, rows))
                    yield from until(_AHEAD)
            else:  # on this thread, since it may come from a device, under this thread's mesh
                yield from until(0)
                yield from _copies(np.asarray(tensor.read(), tensor.dtype), tensor.blocks())
        yield from until(0)


def as_bytes(values: np.ndarray) -> memoryview:
    """The values in row-major order, as a file holds them."""
    return np.ascontiguousarray(values).reshape(values.size).view(np.uint8).data


@contextmanager
def flushing(path: Path) -> Iterator[None]:
    """Send a file or folder to the disk while the block writes it, and wait for the disk at the end.

    Left alone, Linux fills the memory with what is written, and only then starts on the disk.
    """
    done = threading.Event()

    def files() -> list[Path]:
        return [Path(folder, name) for folder, _, names in os.walk(path) for name in names] if path.is_dir() else [path]

    def behind() -> None:
        while hasattr(os, "posix_fadvise") and not done.wait(_FLUSH_SECONDS):
            for name in files():
                with suppress(OSError), name.open("rb", buffering=0) as file:  # the writer may have renamed it
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    thread = threading.Thread(target=behind, daemon=True)
    try:
        thread.start()
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
    for name in files():
        with name.open("rb+") as file:
            os.fsync(file)


def _copies(values: np.ndarray, blocks: list[slice]) -> Iterator[np.ndarray]:
    """A view would keep all of `values` alive while the next tensor is read."""
    yield from [values] if len(blocks) == 1 else (values[rows].copy() for rows in blocks)
