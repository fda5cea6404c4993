"""A checkpoint is a mapping from names to tensors that have not been read yet."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np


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


Tensors = Mapping[str, Tensor]
