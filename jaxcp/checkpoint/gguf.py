"""GGUF files. The header is read here: the `gguf` package trusts its counts, and is slow over a tokenizer."""

import math
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import ml_dtypes
import numpy as np

from jaxcp.checkpoint.mapped import mapped
from jaxcp.checkpoint.tensor import Packed, Tensor, are_sizes, cut_off, damaged
from jaxcp.messages import InputError
from jaxcp.parallel.sharding import round_up

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {
    "BF16": ml_dtypes.bfloat16,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI-GGUF reshapes a tensor whose rows are no whole number of blocks


_Field: TypeAlias = "int | float | str | Sequence[_Field]"


class _Header:
    """A cursor that reads through a GGUF file's header."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data
        self.at = len(b"GGUF")

    def numbers(self, code: str, count: int) -> tuple[int, ...]:
        """Read `count` numbers of a `struct` type."""
        start = self._advance(struct.calcsize(f"<{code}") * count)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def number(self, code: str) -> int:
        """Read one number of a `struct` type."""
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        """Read a string, which follows its length."""
        start = self._advance(self.number("Q"))
        return self.data[start : self.at].decode(errors="replace")

    def value(self, kind: int) -> _Field:
        """Read a field's value, of one of GGUF's kinds."""
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(_SCALARS[kind])
        kind, count = self.number("I"), self.number("Q")
        if count > 2**22:
            raise damaged(self.path, f"its header claims a list of {count:,} values")
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind], count)
        return [self.value(kind) for _ in range(count)]

    def _advance(self, size: int) -> int:
        """Move past `size` bytes, and return where they start."""
        start = self.at
        self.at += size
        if self.at > len(self.data):
            raise cut_off(self.path, self.at)
        return start


def read_gguf(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a GGUF file. Quantised ones read as float32."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _Header(path, data)
        version = header.number("I")
        tensor_count, field_count = header.numbers("Q", 2)
        if version not in (2, 3):
            raise InputError(f"{path} is GGUF version {version}, and jaxcp reads 2 and 3; use another copy")
        if max(tensor_count, field_count) > 2**18:
            raise damaged(path, f"its header claims {tensor_count:,} tensors and {field_count:,} fields")
        try:
            fields = {header.text(): header.value(header.number("I")) for _ in range(field_count)}
        except (KeyError, RecursionError) as error:
            raise damaged(path, "its header holds a field of no known type") from error
        entries = []
        for _ in range(tensor_count):
            name, rank = header.text(), header.number("I")
            if rank > 8:
                raise damaged(path, f"{name} has no valid shape")
            shape = header.numbers("Q", rank)[::-1]
            kind, offset = header.number("I"), header.number("Q")
            entries.append((name, shape, kind, offset))
    alignment = fields.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise damaged(path, "its alignment is not a positive number")
    size = path.stat().st_size
    start = round_up(header.at, alignment)  # where the values begin
    tensors, end = {}, 0
    for name, shape, kind, offset in sorted(entries, key=lambda entry: entry[3]):
        true_shape = fields.get(_TRUE_SHAPE + name, shape)
        if not (are_sizes(shape) and are_sizes(true_shape) and math.prod(true_shape) == math.prod(shape)):
            raise damaged(path, f"{name} has no valid shape")
        if offset != round_up(end, alignment):
            raise damaged(path, f"{name} does not start where the tensor before it ends")
        tensor = _tensor(path, name, start + offset, shape, kind)
        end = offset + (tensor.packed.codes if tensor.packed else tensor).nbytes
        if start + end > size:
            raise cut_off(path, start + end)
        tensors[name] = tensor.reshape(tuple(true_shape))
    return tensors


def _tensor(path: Path, name: str, offset: int, shape: tuple[int, ...], number: int) -> Tensor:
    import gguf

    kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == number), None)
    if kind is None:
        raise InputError(f"{path} uses the unknown GGUF type {number}; upgrade the gguf package, or download it again")
    if kind.name in _PLAIN:
        return mapped(path, offset, shape, _PLAIN[kind.name])
    values, size = gguf.GGML_QUANT_SIZES[kind]
    if not shape or not math.prod(shape) or shape[-1] % values:
        raise damaged(path, f"the rows of {name} are no whole number of {kind.name} blocks")
    codes = mapped(path, offset, (math.prod(shape[:-1]), shape[-1] // values * size), np.uint8)

    def read(rows: slice = slice(None)) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):  # the loader names a tensor that is not finite
                return gguf.dequantize(codes.read()[rows], kind).reshape(-1, *shape[1:])
        except NotImplementedError as error:
            raise InputError(f"{path} holds {kind.name} tensors, which cannot be read; use Q8_0 or a K type") from error

    read_rows = read if len(shape) == 2 else None
    return Tensor(shape, np.dtype(np.float32), read, str(path), Packed(kind.name, codes), read_rows)
