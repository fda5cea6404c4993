"""A flat Orbax checkpoint, a block at a time. Orbax itself takes whole arrays, so this uses TensorStore, as it does."""

import functools
import json
import os
import re
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.checkpoint.stream import flushing, read_blocks
from jaxcp.checkpoint.tensor import Tensor, Tensors, damaged, one_line
from jaxcp.messages import InputError

_PENDING = 32  # writes; each holds its block, and so an open file
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
_UNFIT = re.compile(r"\\|\.__lock/|[\udc80-\udcff]")  # TensorStore takes the first for a slash, and refuses the others


def read_orbax(folder: Path, table: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> dict[str, Tensor]:
    """The tensors that have these names, shapes and dtypes. Nothing is opened until one is read."""
    database = functools.cache(functools.partial(_database, _address(folder)))

    @functools.lru_cache(8)
    def opened(name: str) -> Any:
        return _array(database(), name, {}, read=True, shape=table[name][0], dtype=table[name][1])

    def read(name: str, rows: Any = ...) -> np.ndarray:
        try:
            return opened(name)[rows].read().result()
        except ValueError as error:
            raise damaged(folder, f"{name} cannot be read ({one_line(error)[:100]})") from error

    reads = {name: functools.partial(read, name) for name in table}
    return {name: Tensor(*table[name], read, str(folder), read_rows=read) for name, read in reads.items()}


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


def _writes(database: Any, tensors: Tensors) -> Generator[Any, None, None]:
    """Start each write in turn, and yield its future. A block is one chunk, so none is read back."""
    with closing(read_blocks(tensors)) as blocks:
        for name, tensor in tensors.items():
            metadata = _metadata(tensor)
            yield database.write(f"{name}/zarr.json", json.dumps(metadata))
            array = _array(database, name, {"metadata": metadata}, open=True, assume_metadata=True)
            for rows in tensor.blocks():
                values, chunk = next(blocks), array[rows] if tensor.shape else array
                yield chunk.write(values, can_reference_source_data_indefinitely=True).commit


def _commit(folder: Path, writes: Iterable[Any]) -> None:
    """Take writes while few are under way, and return when all have ended."""
    pending: deque[Any] = deque()

    def until(left: int) -> None:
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
            until(_PENDING)
        until(0)
    finally:
        for write in pending:  # or one of them would make the folder again after it was removed
            write.exception()


def _metadata(tensor: Tensor) -> dict[str, Any]:
    chunk = [max(1, size) for size in (tensor.blocks()[0].stop, *tensor.shape[1:])][: len(tensor.shape)]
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
    """A folder's path as TensorStore needs it, with no `..`."""
    path = f"{folder.resolve().as_posix()}/"
    if unfit := _UNFIT.search(path):
        name = path[path.rfind("/", 0, unfit.start()) + 1 :].partition("/")[0]
        raise InputError(f"a store cannot be at a path with {name!r} in it; use a plainer name for that folder")
    return path


def _database(address: str) -> Any:
    import tensorstore

    spec = {
        "driver": "ocdbt",
        "base": {"driver": "file", "path": address, "file_io_sync": False},  # `flushing` waits once, for all
        "cache_pool": {"total_bytes_limit": 2**26},  # for its index, which every read goes through
    }
    return tensorstore.KvStore.open(spec).result()


def _array(database: Any, name: str, spec: Mapping[str, Any], **options: Any) -> Any:
    import tensorstore

    strict = {"driver": "zarr3", "fill_missing_data_reads": False, "store_data_equal_to_fill_value": True}
    return tensorstore.open({**strict, **spec}, kvstore=database / f"{name}/", **options).result()
