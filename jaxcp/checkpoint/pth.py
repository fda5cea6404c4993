"""PyTorch's own files, without PyTorch. The pickle in one may make dicts and inert records, and nothing else."""

import collections
import io
import itertools
import math
import mmap
import os
import pickle
import pickletools
import struct
import zipfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcp.checkpoint.extents import Extent, read_bytes_into
from jaxcp.checkpoint.mapped import mapped
from jaxcp.checkpoint.safetensors import DTYPES
from jaxcp.checkpoint.stream import as_bytes, flushing, read_blocks
from jaxcp.checkpoint.tensor import Tensor, Tensors, are_sizes, cut_off, damaged, one_line
from jaxcp.files import atomic_path
from jaxcp.messages import InputError, note

_TYPES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
    "torch.storage.UntypedStorage": "U8",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
}
WEIGHT_ENTRIES = ("state_dict", "module", "model")  # where training scripts put the weights
_GENERATOR_ENTRIES = ("generator_ema", "generator", "generator_lora")  # and where distillation scripts do
_ZIP_HEADER = 30  # bytes, which end with the lengths of the name and the padding that follow them

Entries = dict[str, "Tensor | Entries"]


class _Storage(NamedTuple):
    """The bytes that tensors are views of. In a zip file, their extent starts with a header."""

    extent: Extent
    size: int
    has_header: bool

    def header_size(self, file: io.FileIO) -> int:
        """Count the bytes of the extent that come before the storage.

        This waits until the values are read. The headers lie all over the file, so each would cost a seek.
        """
        if not self.has_header:
            return 0
        lengths = np.empty(2, "<u2")
        read_bytes_into(file, self.extent.offset + _ZIP_HEADER - lengths.nbytes, lengths)
        size = _ZIP_HEADER + sum(lengths.tolist())
        if size + self.size > self.extent.size:
            raise damaged(self.extent.file, "an entry reaches outside its place in the file")
        return size


class _View(NamedTuple):
    storage: str
    code: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Settings:
    """Stands in for the `argparse.Namespace` that training scripts save beside the weights."""

    def __setstate__(self, state: object) -> None:
        """Drop the settings."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.path = path
        self.storages: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> object:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return collections.OrderedDict
            case "argparse.Namespace":
                return _Settings
            case "torch._utils._rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View._make((*storage, offset, shape, strides))
            case "torch._utils._rebuild_tensor_v3":
                return lambda storage, *args: _View(storage[0], args[5], *args[:3])
            case "torch._utils._rebuild_parameter":
                return lambda data, *_: data
            case known if known in _TYPES:
                return _TYPES[known]
        raise InputError(
            f"{self.path} asks to run {one_line(f'{module}.{name}')}, and jaxcp runs no code from a checkpoint; "
            "use a safetensors copy, or a file that holds a plain state dict"
        )

    def persistent_load(self, pid: tuple[str, ...]) -> tuple[str, str]:
        _, code, key, *_ = pid
        self.storages[key] = code
        return key, code


def is_pth(head: bytes) -> bool:
    """Tell from a file's first bytes whether `torch.save` may have written it."""
    return head[8:9] != b"{" and head.startswith((b"PK\x03\x04", b"\x80"))


def read_pth(path: Path, preferred: str | None = None) -> dict[str, Tensor]:
    """Return the tensors of a state dict that `torch.save` wrote, alone or as an entry of a training checkpoint.

    Of several entries it takes the `preferred` one, if the file has that.
    """
    whole = state = read_pth_entries(path)
    for name in WEIGHT_ENTRIES:
        if isinstance(entry := state.get(name), dict):
            state = entry
    # A GAN's checkpoint holds several networks. Take the generator's moving average, or else the generator.
    generators = [whole.get("ema_state_dict"), state.get("gen_model"), *map(whole.get, _GENERATOR_ENTRIES)]
    chosen = next(filter(_tensors_in, [whole.get(preferred or ""), state, *generators]), None)
    tensors = _tensors_in(chosen)
    # A moving average, say, has the same names as the weights that it follows.
    alike = [name for name, entry in whole.items() if _tensors_in(entry).keys() & tensors.keys()]
    if not tensors and (alike := [name for name, entry in whole.items() if _tensors_in(entry)]):
        raise InputError(
            f"{path} holds the entries {one_line(', '.join(alike))}; name one, as in {path}#{one_line(alike[0])}"
        )
    if preferred not in alike and (others := [name for name in alike if whole[name] is not chosen]):
        taken = next((name for name in alike if whole[name] is chosen), "plain weights")
        note(f"{path}: taking its {taken}, not its {', '.join(others)}; to choose, write {path}#{others[0]}")
    return tensors


def read_entry(path: Path, name: str) -> dict[str, Tensor]:
    """Return the tensors of one entry of a training checkpoint."""
    entries = {key: _tensors_in(entry) for key, entry in read_pth_entries(path).items()}
    if not entries.get(name):
        known = one_line(", ".join(key for key, tensors in entries.items() if tensors)) or "none"
        raise InputError(f"{path} has no entry {name!r}; its entries are: {known}")
    return entries[name]


def _tensors_in(state: "Tensor | Entries | None") -> dict[str, Tensor]:
    if not isinstance(state, dict):
        return {}
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}


def read_pth_entries(path: Path) -> Entries:
    """Return the tensors that `torch.save` wrote, in their nested dicts."""

    def entries(state: object, depth: int) -> Entries:
        found = converted[id(state)] = {}
        for name, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, _View):
                found[str(name)] = _tensor(path, name, value, storages)
            elif isinstance(value, dict) and depth:
                found[str(name)] = converted[id(value)] if id(value) in converted else entries(value, depth - 1)
        return found

    converted: dict[int, Entries] = {}  # a pickle can name one dict many times
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            state, storages = _read_zip(path, data) if data[:2] == b"PK" else _read_legacy(path, data)
        return entries(state, len(WEIGHT_ENTRIES))
    except InputError:
        raise
    except Exception as error:  # a broken pickle or zip file can raise nearly anything
        raise damaged(path, f"it is not a whole PyTorch file ({type(error).__name__}: {error})") from error


def write_pth(path: str | os.PathLike[str], tensors: Tensors) -> None:
    """Write what `torch.save` would of a state dict, a block at a time. It appears whole or not at all."""
    items = b"".join(_plain(name) + _pickled(str(key), tensor) for key, (name, tensor) in enumerate(tensors.items()))
    state = pickle.PROTO + b"\x02" + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP
    with (
        atomic_path(path) as draft,
        flushing(draft),
        draft.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
        closing(read_blocks(tensors)) as blocks,
    ):
        for name, data in {"data.pkl": state, "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, tensor in enumerate(tensors.values()):
            entry = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(file.tell() + 54 + len(entry.filename)) % 64  # values start 64-byte aligned, after a header
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as values:
                for _ in tensor.blocks():
                    values.write(as_bytes(next(blocks)))


def _plain(value: object) -> bytes:
    """Pickle a plain value, without the opcodes that start and end a pickle."""
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def _pickled(key: str, tensor: Tensor) -> bytes:
    """Pickle the call that rebuilds `tensor`. `pickle` cannot, since it imports every name that it writes."""

    def named(name: str) -> bytes:
        return pickle.GLOBAL + "{}\n{}\n".format(*name.rsplit(".", 1)).encode()

    def together(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    kind = next(name for name, code in _TYPES.items() if DTYPES[code] == tensor.dtype)
    typed = kind.endswith("Storage")  # newer dtypes have no storage class, and come as one more argument
    storage = named(kind if typed else "torch.storage.UntypedStorage")
    storage = together(_plain("storage"), storage, *map(_plain, (key, "cpu", math.prod(tensor.shape))))
    strides = _row_major(tensor.shape)
    hooks = named("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = [storage + pickle.BINPERSID, *map(_plain, (0, tensor.shape, strides, False)), hooks]
    if typed:
        return named("torch._utils._rebuild_tensor_v2") + together(*arguments) + pickle.REDUCE
    return named("torch._utils._rebuild_tensor_v3") + together(*arguments, named(kind)) + pickle.REDUCE


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor, in values."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _unpickle(path: Path, data: mmap.mmap | io.BytesIO) -> tuple[object, dict[str, str]]:
    """Load the pickle at the current position. Also return the type of each storage that it names."""
    start = data.tell()
    # The unpickler allocates whatever a length or an index asks for, so walk the opcodes first.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):  # type: ignore[arg-type]
        if opcode.name.endswith("PUT") and int(argument or 0) > count + 1:
            raise damaged(path, "its pickle points outside itself")
    length = data.tell() - start
    data.seek(start)
    unpickler = _Unpickler(path, data.read(length))
    return unpickler.load(), unpickler.storages


def _read_zip(path: Path, data: mmap.mmap) -> tuple[object, dict[str, _Storage]]:
    """Read the format of PyTorch 1.6 and later: an uncompressed zip of one pickle and the storages."""
    if not zipfile.is_zipfile(path):  # the table of contents comes last
        raise cut_off(path)
    storages, records = {}, {}
    with zipfile.ZipFile(path) as archive:
        starts = {entry.header_offset for entry in archive.infolist()}
        ends = dict(itertools.pairwise(sorted({*starts, len(data)})))
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise InputError(f"{path} is a compressed archive, not a PyTorch file; unpack it first")
            start = entry.header_offset
            least_end = start + _ZIP_HEADER + entry.file_size
            if least_end > len(data):
                raise cut_off(path, least_end)
            if start < 0 or least_end > ends[start]:
                raise damaged(path, "an entry reaches outside its place in the file")
            name = entry.filename.partition("/")[2]
            if name in ("data.pkl", "byteorder"):
                records[name] = archive.read(entry)
            extent = Extent(path, start, ends[start] - start)
            storages[name.removeprefix("data/")] = _Storage(extent, entry.file_size, has_header=True)
    if records.get("byteorder", b"").startswith(b"b"):
        raise InputError(f"{path} was written on a big-endian machine; use a safetensors copy")
    return _unpickle(path, io.BytesIO(records["data.pkl"]))[0], storages


def _read_legacy(path: Path, data: mmap.mmap) -> tuple[object, dict[str, _Storage]]:
    """Read the format from before PyTorch 1.6: five pickles, then each storage behind its length."""
    _magic, _protocol, _system, (state, codes), (keys, _) = (_unpickle(path, data) for _ in range(5))
    if not isinstance(keys, list):
        raise damaged(path, "it does not list its storages")
    storages, end = {}, data.tell()
    for key in keys:
        size = int.from_bytes(data[end : end + 8], "little") * DTYPES[codes[key]].itemsize
        storages[key] = _Storage(Extent(path, end + 8, size), size, has_header=False)
        end += 8 + size
        if end > len(data):
            raise cut_off(path, end)
    return state, storages


def _tensor(path: Path, name: str, view: _View, storages: dict[str, _Storage]) -> Tensor:
    dtype, storage = DTYPES[view.code], storages[view.storage]
    if not (are_sizes(view.shape) and are_sizes(view.strides) and are_sizes([view.offset])):
        raise damaged(path, f"{name} has no valid shape")
    count = math.prod(view.shape)
    last = sum((length - 1) * step for length, step in zip(view.shape, view.strides, strict=True))
    reach = last + 1 if count else 0
    if max(count, view.offset + reach) * dtype.itemsize > storage.size:
        raise damaged(path, f"the shape of {name} reaches outside its place in the file")

    offset = storage.extent.offset + view.offset * dtype.itemsize
    axes = zip(view.shape, view.strides, _row_major(view.shape), strict=True)
    if all(length == 1 or step == contiguous for length, step, contiguous in axes):
        return mapped(path, offset, view.shape, dtype, storage.header_size)
    flat = mapped(path, offset, [reach], dtype, storage.header_size)
    strides = [step * dtype.itemsize for step in view.strides]

    def read() -> np.ndarray:
        return np.ndarray(view.shape, dtype, flat.read().view(np.uint8), 0, strides)

    return Tensor(tuple(view.shape), dtype, read, flat.file, read_rows=lambda rows: read()[rows])
