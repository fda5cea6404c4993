"""Tensors that are read by mapping their file into memory. Each read maps anew, so its pages go with its array."""

import math
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import UInt8

from jaxcp.checkpoint.tensor import Tensor
from jaxcp.messages import InputError

_UNLOCKED_VALUES = 512  # NumPy keeps Python's lock while it works on 500 values or fewer

Bytes = UInt8[np.ndarray, " bytes"]


class Extent(NamedTuple):
    """A run of a file's bytes."""

    file: Path
    offset: int
    size: int

    def map(self, in_bulk: bool = False) -> Bytes:
        """Return the bytes, which the disk delivers as they are touched.

        `in_bulk` says that most of the file is wanted. Linux then reads it in huge pages, which is faster.
        """
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb", buffering=0) as file:
            pages = mmap.mmap(file.fileno(), skip + self.size, access=mmap.ACCESS_READ, offset=self.offset - skip)
        data = np.frombuffer(pages, np.uint8, self.size, skip)
        if in_bulk and sys.platform == "linux":
            with suppress(OSError):  # a kernel may be built without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
            np.broadcast_to(data[:1], _UNLOCKED_VALUES).copy()  # so that other threads run during the first wait
        return data


def mapped(path: Path, offset: int, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
    """Return the row-major tensor at `offset` in a file."""
    extent = Extent(path, offset, math.prod(shape) * np.dtype(dtype).itemsize)
    return mapped_within(extent, lambda _: 0, shape, dtype)


def mapped_within(extent: Extent, find_start: Callable[[Bytes], int], shape: Sequence[int], dtype: DTypeLike) -> Tensor:
    """Return a row-major tensor in `extent`. `find_start` tells from the extent's bytes where the values start."""
    count, dtype = math.prod(shape), np.dtype(dtype)

    def read(in_bulk: bool = False) -> np.ndarray:
        if not count:
            return np.empty(shape, dtype)
        try:
            data = extent.map(in_bulk)
        except (OSError, ValueError) as error:
            cause = f"{extent.file} was moved or changed after it was opened ({error})"
            raise InputError(f"{cause}; load it again") from error
        return np.frombuffer(data, dtype, count, find_start(data)).reshape(shape)

    return Tensor(
        tuple(shape),
        dtype,
        read,
        str(extent.file),
        read_rows=lambda rows: read()[rows],
        read_in_bulk=lambda rows: read(in_bulk=True)[rows],
    )
