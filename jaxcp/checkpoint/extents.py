"""Runs of a file's bytes: reading them, mapping them into memory, and having the disk read them ahead."""

import itertools
import mmap
import sys
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

_TOUCH_BYTES = 2**16  # close enough together for the system to read all that lies between


class Extent(NamedTuple):
    """A run of a file's bytes."""

    file: Path
    offset: int
    size: int


def read_bytes_into(file: FileIO, offset: int, out: np.ndarray) -> None:
    """Fill a contiguous array with a file's bytes from `offset` on."""
    unfilled = out.reshape(-1).view(np.uint8).data
    file.seek(offset)
    while unfilled:
        count = file.readinto(unfilled)
        if not count:
            raise OSError("it ends too soon")
        unfilled = unfilled[count:]


def map_bytes(file: FileIO, offset: int, size: int, huge_pages: bool = False) -> UInt8[np.ndarray, " size"]:
    """Return a file's bytes, which the disk delivers as they are touched. Linux reads them faster in huge pages."""
    skip = offset % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(file.fileno(), skip + size, access=mmap.ACCESS_READ, offset=offset - skip)
    if huge_pages and sys.platform == "linux":
        with suppress(OSError):  # a kernel may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size, skip)


def prefetch(extents: Iterable[Extent]) -> None:
    """Read extents into the system's file cache.

    One NumPy call touches all those of a file, so the disk never waits for Python's lock between them.
    """
    for path, group in itertools.groupby(sorted(extents), lambda extent: extent.file):
        offsets = np.concatenate([np.arange(offset, offset + size, _TOUCH_BYTES) for _, offset, size in group])
        first, last = int(offsets.min()), int(offsets.max())
        with FileIO(path) as file:
            map_bytes(file, first, last + 1 - first, huge_pages=True).take(offsets - first)
