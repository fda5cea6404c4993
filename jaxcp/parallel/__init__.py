"""Everything that crosses devices. Nothing outside this package calls a collective or `shard_map`."""

from jaxcp.parallel.collectives import all_to_all, broadcast, shard_all_to_all, shard_broadcast
from jaxcp.parallel.mesh import auto_mesh, describe_mesh, make_mesh
from jaxcp.parallel.split import Split, split

__all__ = [
    "Split",
    "all_to_all",
    "auto_mesh",
    "broadcast",
    "describe_mesh",
    "make_mesh",
    "shard_all_to_all",
    "shard_broadcast",
    "split",
]
