"""A checkpoint is a mapping from names to tensors that have not been read yet."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from jaxcp.aliases import Shape
from jaxcp.checkpoint.extents import Extent
from jaxcp.messages import InputError

_BLOCK_BYTES = 2**24


class Packed(NamedTuple):
    """A quantised tensor as its file holds it: bytes in a named format, and a scale for all of it or for each row."""

    format: str
    codes: "Tensor"
    scale: "Tensor | None" = None


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor's shape and dtype, and the functions that read its values.

    `read_rows`, `read_into` and `locate` are optional. They take a slice of the first axis, and any thread may call
    them. `read_into(rows, out)` fills a contiguous array that has the size and the dtype of those rows. `locate(rows)`
    says roughly where they lie on disk, so that they can be read ahead. Both need a slice within one of `blocks`.
    """

    shape: Shape
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    file: str = "the checkpoint"
    packed: Packed | None = None
    read_rows: Callable[[slice], np.ndarray] | None = None
    read_into: Callable[[slice, np.ndarray], None] | None = None
    locate: Callable[[slice], Extent | None] | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        """Wrap values that are in memory already."""
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        """The size of what `read` returns."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def blocks(self) -> list[slice]:
        """Cut the first axis into at least one block, of about 16 MiB. Only the last may be shorter."""
        rows = self.shape[0] if self.shape else 1
        if not self.nbytes:
            return [slice(0, rows)]
        count = math.ceil(self.nbytes / _BLOCK_BYTES)
        step = math.ceil(rows / count)
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Read some rows, in any order. Where the file allows it, only the blocks that hold them are read."""
        if self.read_rows is None:
            return self.read()[rows]
        rows = np.arange(self.shape[0])[rows]  # checks the bounds, and makes negative indices positive
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for block in self.blocks():
            inside = (block.start <= rows) & (rows < block.stop)
            if inside.any():
                wanted = rows[inside]
                first, last = int(wanted.min()), int(wanted.max())
                taken[inside] = self.read_rows(slice(first, last + 1))[wanted - first]
        return taken

    def reshape(self, shape: Shape) -> "Tensor":
        """Return the same values in another shape, still unread."""
        return self if shape == self.shape else Tensor(shape, self.dtype, lambda: self.read().reshape(shape), self.file)

    def checked(self, name: str, dtype: DTypeLike | None = None) -> "Tensor":
        """Return the same values in `dtype`, still unread. Reading refuses NaN and infinity. Integers are not cast."""
        if not is_float(self.dtype):
            return self
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        read_rows = self.read_rows

        def cast(values: np.ndarray) -> np.ndarray:
            source = Tensor(values.shape, self.dtype, lambda: values, self.file)
            with np.errstate(all="ignore"):
                return check_finite(values.astype(dtype, copy=False), source, name)

        def read() -> np.ndarray:
            if read_rows is None or dtype == self.dtype or len(self.blocks()) == 1:
                return cast(self.read())
            values = np.empty(self.shape, dtype)  # filled by blocks, so that the tensor is never held twice
            for rows in self.blocks():
                values[rows] = cast(read_rows(rows))
            return values

        if read_rows is None:
            return Tensor(self.shape, dtype, read, self.file)
        return Tensor(self.shape, dtype, read, self.file, read_rows=lambda rows: cast(read_rows(rows)))


Tensors = Mapping[str, Tensor]


@functools.cache
def is_float(dtype: DTypeLike) -> bool:
    """Say whether `dtype` is a floating-point type, NumPy's own or not."""
    return "float" in np.dtype(dtype).name


def is_finite(values: np.ndarray) -> bool:
    """Say whether all values are finite. `np.isfinite` is slow on 16-bit types, and makes a copy."""
    if values.dtype == np.float32 and math.isfinite(np.einsum(values, list(range(values.ndim)), [])):
        return True  # a finite sum shows it in one pass; the largest bit patterns take two
    size = values.dtype.itemsize
    largest_finite = int(ml_dtypes.finfo(values.dtype).max.view(f"u{size}"))
    sign_bit = 1 << (8 * size - 1)
    largest_positive = int(values.view(f"i{size}").max(initial=0))
    largest_negative = int(values.view(f"u{size}").max(initial=0)) - sign_bit
    return max(largest_positive, largest_negative) <= largest_finite


def check_finite(values: np.ndarray, source: Tensor, name: str) -> np.ndarray:
    """Return `values`, which were made from `source`, unless one of them is not finite."""
    if not is_finite(values):
        raise not_finite(source, name, values.dtype)
    return values


def not_finite(source: Tensor, name: str, dtype: DTypeLike) -> InputError:
    """Return the error for a tensor that is not finite in `dtype`: the file is at fault, or the type is too narrow."""
    if is_finite(source.read()):
        return InputError(f"{source.file}: {name} has values too large for {np.dtype(dtype).name}; use a wider dtype")
    return InputError(f"{source.file}: {name} holds non-finite values (NaN or infinity); download or make it again")


def are_sizes(values: object) -> TypeGuard[Sequence[int]]:
    """Say whether a header's field is a list that NumPy can take as a shape, as strides or as offsets."""
    if not isinstance(values, list | tuple) or len(values) > 32:
        return False
    return all(type(value) is int and 0 <= value < 2**48 for value in values)


def damaged(path: Path | str, cause: object) -> InputError:
    """Return the error for a file that contradicts its own format."""
    return InputError(f"{path} is damaged: {one_line(cause)}; download or make it again")


def cut_off(path: Path, needed: int | None = None) -> InputError:
    """Return the error for a file that ends too soon."""
    promise = "" if needed is None else f" where its header needs {needed:,}"
    return InputError(f"{path} is cut off: it has {path.stat().st_size:,} bytes{promise}; download it again")


def one_line(text: object) -> str:
    """Shorten text from a file or a library to one printable line, for an error message."""
    printable = "".join(char if char.isprintable() else " " for char in str(text)[:200])
    return " ".join(printable.split())
