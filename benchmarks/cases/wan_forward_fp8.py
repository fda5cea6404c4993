"""`wan_forward` with `--fp8`, against the same peer. A device without fp8 only expands the weights."""

from collections.abc import Callable

from benchmarks.cases import _wan
from benchmarks.cases.wan_forward import CONFIG, SHAPE, describe, peer

__all__ = ["describe", "ours", "peer"]


def ours(full: bool) -> Callable:
    """jaxcp's side."""
    return _wan.our_forward(CONFIG[full], SHAPE[full], full, fp8=True)
