"""Checkpoint files, key tables and streamed loading. Nothing here needs PyTorch or runs code from a file."""

from jaxcp.checkpoint.keys import Key, KeyTable, rename
from jaxcp.checkpoint.tensor import Tensor, Tensors
from jaxcp.checkpoint.weights import abstract, export_weights, load_weights

__all__ = ["Key", "KeyTable", "Tensor", "Tensors", "abstract", "export_weights", "load_weights", "rename"]
