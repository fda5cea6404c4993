"""One forward pass of Wan2.1 14B."""

import dataclasses
from collections.abc import Callable

from benchmarks.cases import _wan
from jaxcp_models import catalog

LARGE = catalog.named("wan2.1-t2v-14b").dit
CONFIG = {True: LARGE, False: dataclasses.replace(LARGE, layers=1)}
SHAPE = {True: (21, 90, 160), False: (3, 24, 40)}


def describe(full: bool) -> str:
    """The work."""
    return "81x720x1280, 75,600 tokens" if full else "1 of 40 blocks, 9x192x320, 720 tokens"


def ours(full: bool) -> Callable:
    """jaxcp's side."""
    return _wan.our_forward(CONFIG[full], SHAPE[full], full)


def peer(full: bool, compiled: bool) -> Callable:
    """diffusers' side."""
    return _wan.peer_forward(_wan.peer_network(CONFIG[full], full), SHAPE[full], full, compiled)
