"""Which networks stay on the devices between stages and between calls: all that fit."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

import jaxcp

_GIB = 2**30


class Residency:
    """Loads a network when it is needed, and frees others only when memory is short."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[Any, Any]] = {}  # by name: what it was loaded for, and the network

    def make_room(self, mesh: Mesh, needed: int, keep: str | None = None) -> None:
        """Free networks, the largest first, until each device has `needed` bytes or only `keep` is left."""
        for name in sorted(self._held.keys() - {keep}, key=lambda name: -size_of(self._held[name][1])):
            if jaxcp.free_memory(mesh) < needed:
                del self._held[name]

    def room(self, mesh: Mesh) -> int:
        """The bytes that each device would have with no network loaded."""
        held = jax.tree.leaves([network for _, network in self._held.values()])
        return jaxcp.free_memory(mesh) + sum(leaf.addressable_data(0).nbytes for leaf in held)

    def get(self, name: str, mesh: Mesh, variant: Any, load: Callable[[], Any], weights: int, working: int) -> Any:
        """The network `name`, with room to work beside it. It is loaded again if the mesh or `variant` has changed."""
        if name in self._held and self._held[name][0] != (mesh, variant):
            del self._held[name]
        self.make_room(mesh, working + (0 if name in self._held else weights), keep=name)
        if name not in self._held:
            if weights > (free := jaxcp.free_memory(mesh)):
                raise jaxcp.InputError(
                    f"the {name}'s weights need {weights / _GIB:.1f} GiB on each device, and {free / _GIB:.1f} GiB "
                    "are free; use a 16-bit --dtype, a smaller model or larger devices"
                )
            self._held[name] = (mesh, variant), load()
        return self._held[name][1]


def size_of(network: Any) -> int:
    """The bytes of a network's weights, real or abstract."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(network))
