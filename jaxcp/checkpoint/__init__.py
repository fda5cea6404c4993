"""Checkpoint files, key tables and streamed loading. Nothing here needs PyTorch or runs code from a file."""

from jaxcp.checkpoint.keys import Key, KeyTable, rename
from jaxcp.checkpoint.readers import read_tensors
from jaxcp.checkpoint.repo import Repo
from jaxcp.checkpoint.safetensors import write_safetensors
from jaxcp.checkpoint.tensor import Tensor, Tensors
from jaxcp.checkpoint.weights import abstract, export_weights, load_weights

__all__ = [
    "Key",
    "KeyTable",
    "Repo",
    "Tensor",
    "Tensors",
    "abstract",
    "export_weights",
    "load_weights",
    "read_tensors",
    "rename",
    "write_safetensors",
]
