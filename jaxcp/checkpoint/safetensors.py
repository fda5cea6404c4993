"""The safetensors format: a JSON header, then raw values. The library's NumPy side has no fp8 and cannot stream."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxcp.aliases import JsonObject
from jaxcp.checkpoint.mapped import mapped
from jaxcp.checkpoint.stream import as_bytes, flushing, read_blocks
from jaxcp.checkpoint.tensor import Tensor, Tensors, are_sizes, cut_off, damaged, one_line
from jaxcp.files import atomic_path
from jaxcp.messages import InputError

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_LONGEST_HEADER = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], JsonObject]:
    """Return the file's tensors and its metadata. Reads the header alone."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > _LONGEST_HEADER:
            raise damaged(path, f"its header claims to be {start:,} bytes long")
        if start > size:
            raise cut_off(path, start)
        try:
            header = dict(json.loads(file.read(start - 8)))
            metadata = dict(header.pop("__metadata__", None) or {})
            entries = [(entry["data_offsets"], name, entry["shape"], entry["dtype"]) for name, entry in header.items()]
            entries.sort()
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise damaged(path, "its header is not a table of tensors") from error
    tensors, end = {}, 0
    for span, name, shape, code in entries:
        if (dtype := DTYPES.get(str(code))) is None:
            raise InputError(
                f"{path}: {one_line(name)} has the type {one_line(code)}, which jaxcp cannot read; "
                "use an fp32, fp16, bf16, fp8 or GGUF file"
            )
        if not are_sizes(shape) or span != [end, end + math.prod(shape) * dtype.itemsize]:
            raise damaged(path, f"the shape of {name} does not fit its place in the file")
        tensors[name] = mapped(path, start + end, shape, dtype)
        end += tensors[name].nbytes
    if start + end > size:
        raise cut_off(path, start + end)
    return tensors, metadata


def write_safetensors(
    path: str | os.PathLike[str], tensors: Tensors, metadata: Mapping[str, str] | None = None
) -> None:
    """Write a safetensors file, a block at a time. The file appears whole or not at all."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    names = sorted(tensors, key=lambda name: -np.dtype(tensors[name].dtype).itemsize)  # keeps each one aligned
    header: JsonObject = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name in names:
        tensor = tensors[name]
        span = [end, end + tensor.nbytes]
        end += tensor.nbytes
        header[name] = {"dtype": codes[np.dtype(tensor.dtype)], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_path(path) as draft, flushing(draft), draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        with closing(read_blocks({name: tensors[name] for name in names})) as blocks:
            file.writelines(map(as_bytes, blocks))
