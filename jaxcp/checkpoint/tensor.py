"""A checkpoint is a mapping from names to tensors that have not been read yet."""

import dataclasses
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxcp.messages import InputError

_BLOCK_BYTES = 2**24


class Packed(NamedTuple):
    """A quantised tensor as its file holds it: bytes in a named format, and a scale for all of it or for each row."""

    format: str
    codes: "Tensor"
    scale: "Tensor | None" = None


@dataclasses.dataclass(frozen=True)
class Tensor:
    """What a file's header says of a tensor, and the way to get its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    file: str = "the checkpoint"
    packed: Packed | None = None
    read_rows: Callable[[slice], np.ndarray] | None = None  # a part of the first axis; any thread may call it

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        """Wrap values that are in memory already."""
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        """The size of what `read` returns."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def blocks(self) -> list[slice]:
        """The first axis in pieces of one length, but for the last, and of about 16 MiB. There is at least one."""
        rows = (*self.shape, 1)[0]
        step = math.ceil(rows / math.ceil(self.nbytes / _BLOCK_BYTES)) if self.nbytes else max(rows, 1)
        return [slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Some rows, in any order. Where the file allows it, only the blocks that hold them are read."""
        if self.read_rows is None:
            return self.read()[rows]
        rows, taken = np.arange(self.shape[0])[rows], np.empty((len(rows), *self.shape[1:]), self.dtype)
        for block in self.blocks():
            if len(wanted := rows[inside := (block.start <= rows) & (rows < block.stop)]):
                taken[inside] = self.read_rows(slice(first := int(wanted.min()), int(wanted.max()) + 1))[wanted - first]
        return taken

    def reshape(self, shape: tuple[int, ...]) -> "Tensor":
        """The same values in another shape, still unread."""
        return self if shape == self.shape else Tensor(shape, self.dtype, lambda: self.read().reshape(shape), self.file)

    def checked(self, name: str, dtype: Any = None) -> "Tensor":
        """The same values in `dtype`, still unread. Reading refuses any that are not finite. Integers are let be."""
        if not is_float(self.dtype):
            return self
        dtype = np.dtype(self.dtype if dtype is None else dtype)

        def cast(values: np.ndarray) -> np.ndarray:
            source = Tensor(values.shape, self.dtype, lambda: values, self.file)
            with np.errstate(all="ignore"):
                return check_finite(values.astype(dtype, copy=False), source, name)

        def read() -> np.ndarray:
            if self.read_rows is None or dtype == self.dtype or len(self.blocks()) == 1:
                return cast(self.read())
            values = np.empty(self.shape, dtype)  # in pieces, so that it is never held twice
            for rows in self.blocks():
                values[rows] = cast(self.read_rows(rows))
            return values

        read_rows = self.read_rows
        return Tensor(self.shape, dtype, read, self.file, read_rows=read_rows and (lambda rows: cast(read_rows(rows))))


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

    def read_rows(rows: slice) -> np.ndarray:
        return read()[rows]  # only pages that are touched are fetched

    return Tensor(tuple(shape), dtype, read, str(path), read_rows=read_rows)


def is_float(dtype: Any) -> bool:
    """Whether `dtype` is a floating-point type, NumPy's own or not."""
    return "float" in np.dtype(dtype).name


def is_finite(values: np.ndarray) -> bool:
    """Judged by the largest bit pattern of each sign: `np.isfinite` is slow on 16-bit types, and makes a copy."""
    size = values.dtype.itemsize
    limit, sign = int(ml_dtypes.finfo(values.dtype).max.view(f"u{size}")), 1 << (8 * size - 1)
    return int(values.view(f"i{size}").max(initial=0)) <= limit >= int(values.view(f"u{size}").max(initial=0)) - sign


def check_finite(values: np.ndarray, source: Tensor, name: str) -> np.ndarray:
    """Return `values`, which were made from `source`, unless one of them is not finite."""
    if not is_finite(values):
        raise not_finite(source, name, values.dtype)
    return values


def not_finite(source: Tensor, name: str, dtype: Any) -> InputError:
    """The error for a tensor that is not finite in `dtype`: either the file is at fault, or the type is too narrow."""
    if is_finite(source.read()):
        return InputError(f"{source.file}: {name} has values too large for {np.dtype(dtype).name}; use a wider dtype")
    return InputError(f"{source.file}: {name} holds non-finite values (NaN or infinity); download or make it again")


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
