"""A model is a few parts (DiT, VAE, encoders). Each is a config and a set of unread tensors, in either layout."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, ClassVar, Generic, Literal, Protocol, Self, TypeVar

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxcp.checkpoint import KeyTable, Repo, Tensors, abstract, load_weights

Layout = Literal["original", "diffusers"]  # for an encoder, "diffusers" means transformers' names
Settings = Mapping[str, Any]  # what a config.json holds


class Config(Protocol):
    """A frozen dataclass that describes one network and its checkpoints."""

    kind: ClassVar[str]  # its name in the store

    @classmethod
    def read(cls, tensors: Tensors, settings: Settings) -> tuple[Self, Layout]:
        """Work the config and the layout out from names, shapes and config.json. Reads no values."""

    def settings(self, layout: Layout) -> dict[str, Any]:
        """The config.json that `read` turns back into this config."""

    def build(self, dtype: DTypeLike, rngs: nnx.Rngs) -> Any:
        """The network, with random weights."""

    def keys(self, layout: Layout) -> KeyTable:
        """Where the tensors of a checkpoint in `layout` go."""


C = TypeVar("C", bound=Config)


@functools.cache
def abstract_model(config: Config, dtype: DTypeLike = np.float32) -> Any:
    """The network's shapes, with nothing allocated. It is shared: do not change it."""
    return abstract(lambda rngs: config.build(dtype, rngs))


@dataclasses.dataclass(frozen=True, eq=False)
class Part(Generic[C]):
    """One network as a checkpoint holds it."""

    config: C
    tensors: Tensors
    layout: Layout = "original"

    @classmethod
    def read(cls, kind: type[C], tensors: Tensors, settings: Settings | None = None) -> "Part[C]":
        """Identify `tensors` as a network of this kind, and check every name and shape."""
        config, layout = kind.read(tensors, settings or {})
        part = cls(config, tensors, layout)
        part.table.check(tensors)
        return part

    @classmethod
    def find(cls, kind: type[C], repo: Repo, *patterns: str) -> "Part[C] | None":
        """The part in the files of the first glob that matches, read with the config.json beside them."""
        for pattern in patterns:
            if shards := repo.shards(pattern):
                settings = repo.json(str(PurePosixPath(shards[0]).with_name("config.json")))
                return cls.read(kind, repo.tensors(pattern), settings)
        return None

    @functools.cached_property
    def table(self) -> KeyTable:
        """The key table of this part's layout."""
        return self.config.keys(self.layout)

    def in_layout(self, layout: Layout) -> "Part[C]":
        """The same weights, bit for bit, as `layout` names and arranges them. Nothing is read yet."""
        if layout == self.layout:
            return self
        return Part(self.config, self.table.translate(self.tensors, self.config.keys(layout)), layout)

    def load(self, mesh: Mesh | None, dtype: DTypeLike, label: str | None = None) -> Any:
        """Stream the weights to the mesh's devices and return the network."""
        return load_weights(abstract_model(self.config, dtype), self.table, self.tensors, mesh, label=label)
