"""A flat Orbax checkpoint, a block at a time. Orbax itself takes whole arrays, so this uses TensorStore, as it does."""

import functools
import json
import math
import os
import re
import threading
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING

import numpy as np

from jaxcp.aliases import JsonObject, Shape
from jaxcp.checkpoint.extents import Extent, read_bytes_into
from jaxcp.checkpoint.stream import flushing, read_blocks
from jaxcp.checkpoint.tensor import Tensor, Tensors, damaged, one_line
from jaxcp.messages import InputError

if TYPE_CHECKING:  # it is imported only when a store is used
    from tensorstore import Future, KvStore, TensorStore

_VALUE = re.compile(r"value::(d/\w+):(\d+):(\d+)")  # a value's file, offset and size
_LONGEST_METADATA = 2**12
_PENDING = 32  # writes; each holds its block, and so an open file
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
_UNFIT = re.compile(r"\\|\.__lock/|[\udc80-\udcff]")  # TensorStore takes the first for a slash, and refuses the others


class _Reader:
    """Reads the arrays of one checkpoint, from any thread."""

    def __init__(self, folder: Path, table: Mapping[str, tuple[Shape, np.dtype]]) -> None:
        self.folder, self.table, self.address = folder, table, _address(folder)
        self._database = functools.cache(functools.partial(_database, self.address))
        self._extents = functools.cache(functools.partial(_find_extents, self.address))
        self._opened = functools.lru_cache(8)(self._open)
        self._chunks: dict[str, list[Extent]] = {}
        self._lock = threading.Lock()

    def read(self, name: str, rows: slice | EllipsisType = ...) -> np.ndarray:
        """Read rows through TensorStore."""
        try:
            return self._opened(name)[rows].read().result()
        except ValueError as error:
            raise damaged(self.folder, f"{name} cannot be read ({one_line(error)[:100]})") from error

    def read_into(self, name: str, rows: slice, out: np.ndarray) -> None:
        """Read rows of one chunk straight from the database's files. TensorStore would copy them twice on the way."""
        with suppress(OSError, ValueError):  # TensorStore then says what is wrong
            if extent := self.locate(name, rows):
                _read_extent(extent, out)
                return
        out[...] = self.read(name, rows).reshape(out.shape)

    def locate(self, name: str, rows: slice) -> Extent | None:
        """Find rows of one chunk in the database's files, if they lie there as they are."""
        if name not in self._chunks:
            self._chunks[name] = self._raw_chunks(name)
        if not (chunks := self._chunks[name]):
            return None
        shape, dtype = self.table[name]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        index, start = divmod(rows.start * row_bytes, chunks[0].size)
        return Extent(chunks[index].file, chunks[index].offset + start, (rows.stop - rows.start) * row_bytes)

    def _open(self, name: str) -> "TensorStore":
        shape, dtype = self.table[name]
        return _array(self._database(), name, {"schema": {"domain": {"shape": shape}}, "dtype": dtype.name})

    def _raw_chunks(self, name: str) -> list[Extent]:
        """List an array's chunks, if it is laid out as `write_orbax` does it: whole rows, uncompressed."""
        with self._lock:
            extents = self._extents()
        header = extents.get(f"{name}/zarr.json")
        if header is None or header.size > _LONGEST_METADATA:
            return []
        text = np.empty(header.size, np.uint8)
        _read_extent(header, text)
        tensor = Tensor(*self.table[name], functools.partial(self.read, name))
        if text.tobytes() != json.dumps(_metadata(tensor)).encode():
            return []
        blocks, other_axes = tensor.blocks(), "/0" * (len(tensor.shape) - 1)
        chunks = [extents.get(f"{name}/c/{index}{other_axes}") for index in range(len(blocks))]
        size = tensor.nbytes // tensor.shape[0] * blocks[0].stop
        whole = [chunk for chunk in chunks if chunk is not None and chunk.size == size]
        return whole if len(whole) == len(chunks) else []


def read_orbax(folder: Path, table: Mapping[str, tuple[Shape, np.dtype]]) -> dict[str, Tensor]:
    """Return the tensors that have these names, shapes and dtypes. Nothing is opened until one is read."""
    reader, tensors = _Reader(folder, table), {}
    for name, (shape, dtype) in table.items():
        read, read_into = functools.partial(reader.read, name), functools.partial(reader.read_into, name)
        locate = functools.partial(reader.locate, name)
        tensors[name] = Tensor(shape, dtype, read, str(folder), read_rows=read, read_into=read_into, locate=locate)
    return tensors


def _read_extent(extent: Extent, out: np.ndarray) -> None:
    with FileIO(extent.file) as file:
        read_bytes_into(file, extent.offset, out)


def _find_extents(address: str) -> dict[str, Extent]:
    """Locate the values that the root of the database's index lists. Tiny ones, which it holds itself, are left out."""
    import tensorstore

    files = tensorstore.KvStore.open({"driver": "file", "path": address}).result()
    root = tensorstore.ocdbt.dump(files).result()["versions"][-1]["root"]
    extents = {}
    for entry in tensorstore.ocdbt.dump(files, root.get("location")).result().get("entries", ()):
        if place := _VALUE.fullmatch(entry.get("indirect_value", "")):
            extents[entry["key"].decode()] = Extent(Path(address, place[1]), int(place[2]), int(place[3]))
    return extents


def write_orbax(folder: Path, tensors: Tensors) -> None:
    """Write what Orbax restores as a dict of NumPy arrays. Weights hardly shrink, so they are not compressed."""
    folder.mkdir()
    with flushing(folder):
        with closing(_writes(_database(_address(folder)), tensors)) as writes:
            _commit(folder, writes)
        leaf = {"value_type": "np.ndarray", "skip_deserialize": False}
        tree = {str((key,)): {"key_metadata": [{"key": key, "key_type": 2}], "value_metadata": leaf} for key in tensors}
        layout = {"use_ocdbt": True, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
        (folder / "_METADATA").write_text(json.dumps({"tree_metadata": tree, **layout}))
        (folder / "_CHECKPOINT_METADATA").write_text(json.dumps({"item_handlers": _HANDLER}))


def _writes(database: "KvStore", tensors: Tensors) -> Generator["Future", None, None]:
    """Start each write in turn, and yield its future. A block is one chunk, so none is read back."""
    with closing(read_blocks(tensors)) as blocks:
        for name, tensor in tensors.items():
            metadata = _metadata(tensor)
            yield database.write(f"{name}/zarr.json", json.dumps(metadata))
            array = _array(database, name, {"metadata": metadata, "open": True, "assume_metadata": True})
            for rows in tensor.blocks():
                values, chunk = next(blocks), array[rows] if tensor.shape else array
                yield chunk.write(values, can_reference_source_data_indefinitely=True).commit


def _commit(folder: Path, writes: Iterable["Future"]) -> None:
    """Run the writes, a few at a time, and return when all have ended."""
    pending: deque[Future] = deque()

    def wait_until(left: int) -> None:
        while len(pending) > left:
            if error := pending[0].exception():  # it stays in `pending`, since the wait may be interrupted
                if code := re.search(r"os_error_code='(\d+)'", str(error)):
                    raise OSError(int(code[1]), os.strerror(int(code[1])), str(folder)) from error
                raise OSError(f"cannot write {folder.name}: {str(error).partition(' [')[0]}")
            pending.popleft()

    try:
        for write in writes:
            pending.append(write)
            write.force()
            wait_until(_PENDING)
        wait_until(0)
    finally:
        for write in pending:  # or one of them would make the folder again after it was removed
            write.exception()


def _metadata(tensor: Tensor) -> JsonObject:
    """Describe an array in Zarr's terms. Each of the tensor's blocks is a chunk."""
    block_shape = (tensor.blocks()[0].stop, *tensor.shape[1:]) if tensor.shape else ()
    chunk = [max(1, size) for size in block_shape]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": tensor.shape,
        "data_type": np.dtype(tensor.dtype).name,
        "fill_value": False if tensor.dtype == bool else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
    }


def _address(folder: Path) -> str:
    """Return a folder's path as TensorStore needs it, with no `..`."""
    path = f"{folder.resolve().as_posix()}/"
    if unfit := _UNFIT.search(path):
        name = path[path.rfind("/", 0, unfit.start()) + 1 :].partition("/")[0]
        raise InputError(f"a store cannot be at a path with {name!r} in it; use a plainer name for that folder")
    return path


def _database(address: str) -> "KvStore":
    import tensorstore

    spec = {
        "driver": "ocdbt",
        "base": {"driver": "file", "path": address, "file_io_sync": False},  # `flushing` waits once, for all
        "cache_pool": {"total_bytes_limit": 2**26},  # for its index, which every read goes through
    }
    return tensorstore.KvStore.open(spec).result()


def _array(database: "KvStore", name: str, spec: JsonObject) -> "TensorStore":
    import tensorstore

    strict = {"driver": "zarr3", "fill_missing_data_reads": False, "store_data_equal_to_fill_value": True}
    return tensorstore.open({**strict, **spec}, kvstore=database / f"{name}/").result()
