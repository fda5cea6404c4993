"""A checkpoint is a mapping from names to tensors that have not been read yet."""

import dataclasses
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.messages import InputError


@dataclasses.dataclass(frozen=True)
class Tensor:
    """What a file's header says of a tensor, and the way to get its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    file: str = "the checkpoint"

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        """Wrap values that are in memory already."""
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        """The size of what `read` returns."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def reshape(self, shape: tuple[int, ...]) -> "Tensor":
        """The same values in another shape, still unread."""
        return self if shape == self.shape else Tensor(shape, self.dtype, lambda: self.read().reshape(shape), self.file)


Tensors = Mapping[str, Tensor]


def mapped(path: Path, offset: int, shape: Sequence[int], dtype: Any) -> Tensor:
    """The tensor at `offset` in a file. Each read maps it anew, so its pages are given back with the array."""
    count, dtype = math.prod(shape), np.dtype(dtype)

    def read() -> np.ndarray:
        if not count:
            return np.empty(shape, dtype)
        skip = offset % mmap.ALLOCATIONGRANULARITY
        try:
            with path.open("rb") as file:
                size = skip + count * dtype.itemsize
                pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset - skip)
        except (OSError, ValueError) as error:
            raise InputError(f"{path} was moved or changed after it was opened ({error}); load it again") from error
        return np.frombuffer(pages, dtype, count, skip).reshape(shape)

    return Tensor(tuple(shape), dtype, read, str(path))


def are_sizes(values: Any) -> bool:
    """Whether a header's field is a list that NumPy can take as a shape, as strides or as offsets."""
    if not isinstance(values, list | tuple) or len(values) > 32:
        return False
    return all(type(value) is int and 0 <= value < 2**48 for value in values)


def damaged(path: Path | str, cause: object) -> InputError:
    """The error for a file that contradicts its own format."""
    return InputError(f"{path} is damaged: {one_line(cause)}; download or make it again")


def cut_off(path: Path, needed: int | None = None) -> InputError:
    """The error for a file that ends too soon."""
    promise = "" if needed is None else f" where its header needs {needed:,}"
    return InputError(f"{path} is cut off: it has {path.stat().st_size:,} bytes{promise}; download it again")


def one_line(text: object) -> str:
    """Text from a file or a library, made fit for an error message."""
    return " ".join("".join(char if char.isprintable() else " " for char in str(text)[:200]).split())
