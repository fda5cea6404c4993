"""Tensors that lie in a file as they do in memory. Each `read` maps it anew, so its pages go with the array."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxcp.checkpoint.extents import Extent, map_bytes, read_bytes_into
from jaxcp.checkpoint.tensor import Tensor
from jaxcp.messages import InputError


def mapped(
    path: Path, offset: int, shape: Sequence[int], dtype: DTypeLike, header_size: Callable[[FileIO], int] = lambda _: 0
) -> Tensor:
    """Return the row-major tensor at `offset` in a file, or `header_size(file)` bytes after it."""
    count, dtype = math.prod(shape), np.dtype(dtype)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def read() -> np.ndarray:
        if not count:
            return np.empty(shape, dtype)
        with _reopened(path) as file:
            return map_bytes(file, offset + header_size(file), count * dtype.itemsize).view(dtype).reshape(shape)

    def locate(rows: slice) -> Extent:
        return Extent(path, offset + rows.start * row_bytes, (rows.stop - rows.start) * row_bytes)

    def read_into(rows: slice, out: np.ndarray) -> None:
        with _reopened(path) as file:
            read_bytes_into(file, locate(rows).offset + header_size(file), out)

    return Tensor(
        tuple(shape), dtype, read, str(path), read_rows=lambda rows: read()[rows], read_into=read_into, locate=locate
    )


@contextmanager
def _reopened(path: Path) -> Iterator[FileIO]:
    """Open a file that was whole when its tensors were listed, and explain a failure to read it."""
    try:
        with FileIO(str(path)) as file:
            yield file
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{path} was moved or changed after it was opened ({error}); load it again") from error
