"""Masks as spans, and what a span of the whole sequence means to each device of a ring."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcp.parallel.split import pad_to

Span = tuple[int, int]  # half open
Spans = Sequence[tuple[Span, Span]]  # these queries see these keys


def block_causal(tokens: int, block: int) -> Spans:
    """The mask in which each `block` tokens see themselves and all before them. The last block may be short."""
    ends = [min(end, tokens) for end in range(block, tokens + block, block)]
    return tuple(((start, end), (0, end)) for start, end in itertools.pairwise([0, *ends]))


def check_spans(spans: Spans, queries: int, keys: int) -> None:
    """Refuse a span outside its sequence, and a pair of tokens that would be counted twice."""
    for pair in spans:
        if not all(0 <= start < end <= size for (start, end), size in zip(pair, (queries, keys), strict=True)):
            raise ValueError(f"the span {pair} is empty or lies outside {queries} queries and {keys} keys")
    for one, other in itertools.combinations(spans, 2):
        if overlap(one[0], other[0]) and overlap(one[1], other[1]):
            raise ValueError(f"the spans {one} and {other} overlap; name each pair of a query and a key once")


def overlap(one: Span, other: Span) -> bool:
    """Whether two spans share a position."""
    return one[0] < other[1] and other[0] < one[1]


@dataclasses.dataclass(frozen=True)
class Run:
    """The part of `span` that device `rank` holds, in a sequence of which `devices` hold `size` rows each.

    Every device slices the same number of rows, `width`. Where they start and how many count may differ by device.
    """

    span: Span
    size: int
    devices: int
    striped: bool
    rank: Any

    def rows_before(self, position: Any, rank: Any) -> Any:
        """How many of a device's rows lie before `position`."""
        if self.striped:
            return (position - rank + self.devices - 1) // self.devices
        return (position - rank * self.size).clip(0, self.size)

    @property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        start, end = (self.rows_before(position, np.arange(self.devices)) for position in self.span)
        return start, end - start

    def _mine(self, values: np.ndarray) -> Any:
        return int(values[0]) if (values == values[0]).all() else jnp.asarray(values)[self.rank]

    @property
    def width(self) -> int:
        """The most rows that any device has in the span."""
        return int(self._table[1].max())

    @property
    def start(self) -> Any:
        """This device's first row in the span."""
        return self._mine(self._table[0])

    @property
    def count(self) -> Any:
        """How many of the `width` rows are in the span, or None if all are, on every device."""
        return None if (self._table[1] == self.width).all() else self._mine(self._table[1])

    @property
    def step(self) -> int:
        """The distance in the whole sequence between two neighbouring rows."""
        return self.devices if self.striped else 1

    @property
    def position(self) -> Any:
        """Where row `start` is in the whole sequence."""
        return self.start * self.step + self.rank * (1 if self.striped else self.size)

    def take(self, x: Array) -> Array:
        """The `width` rows of `x` from `start` on."""
        return jax.lax.dynamic_slice_in_dim(self._with_room(x), self.start, self.width, 1)

    def put(self, x: Array, rows: Array) -> Array:
        """`x`, with those rows replaced."""
        return jax.lax.dynamic_update_slice_in_dim(self._with_room(x), rows, self.start, 1)[:, : self.size]

    def blank(self, rows: Array, fill: float) -> Array:
        """Overwrite those of the `width` rows that are not in the span."""
        if self.count is None:
            return rows
        return jnp.where((jnp.arange(self.width) < self.count).reshape(-1, *[1] * (rows.ndim - 2)), rows, fill)

    def _with_room(self, x: Array) -> Array:
        """A dynamic slice that ran off the end would be moved back without a word."""
        return pad_to(x, 1, max(self.size, int(self._table[0].max()) + self.width))
