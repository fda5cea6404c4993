"""One device's attention: a dense call for each span and each visiting block of keys, merged in float32.

The backward pass is written out, because a kernel's log-sum-exp has no gradient of its own. Each call is handed the
merged output, and the keys' gradients travel round the ring with them, back to their owner.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxcp.kernels import cudnn
from jaxcp.kernels.blockwise import Band, Heads, Keys, Lengths, LogSumExp
from jaxcp.parallel.spans import Run, Spans, overlap

SAVED = "self_attention"  # the name under which a remat policy can keep what the backward pass needs
_UNSEEN = 1e30  # as a log-sum-exp, it makes every weight zero


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything static about one attention."""

    kernel: ModuleType
    spans: Spans
    window: tuple[int, int] | None
    scale: float
    ring: str | None  # the mesh axis that the queries are split over
    keys_travel: bool
    striped: bool
    saved: bool

    @property
    def devices(self) -> int:
        """The length of the ring."""
        return jax.lax.axis_size(self.ring) if self.ring else 1

    @property
    def steps(self) -> int:
        """How many blocks of keys each device sees."""
        return self.devices if self.keys_travel else 1

    @property
    def merges(self) -> bool:
        """Whether any query is in more than one dense call."""
        return bool(self.ring) or any(overlap(a[0], b[0]) for a, b in itertools.combinations(self.spans, 2))

    def tiles(self, queries: int) -> bool:
        """Whether the spans' queries follow one another, from the first to the last."""
        return [0, *(end for (_, end), _ in self.spans)] == [*(start for (start, _), _ in self.spans), queries]

    def calls(self, q: Heads, k: Keys, lengths: Lengths, step: Any) -> Iterator[tuple[Run, Run, Lengths, Band]]:
        """The rows, columns and mask of each dense call, once the keys have moved `step` places."""
        rank = jax.lax.axis_index(self.ring) if self.ring else 0
        for queries, keys in self.spans:
            rows = Run(queries, q.shape[1], self.devices, self.striped, rank)
            columns = Run(keys, k.shape[1], self.steps, self.striped, (rank - step) % self.steps)
            counts = None if columns.count is None else jnp.broadcast_to(columns.count, len(k))
            if lengths is not None:
                counts = columns.rows_before(lengths.clip(*keys), columns.rank) - columns.start
            band = None
            if self.window:
                ahead = columns.position - rows.position
                band = -((self.window[0] + ahead) // rows.step), (self.window[1] - ahead) // rows.step
            yield rows, columns, counts, band

    def pass_on(self, x: Any) -> Any:
        """Send to the next device of the ring."""
        return jax.lax.ppermute(x, self.ring, [(i, (i + 1) % self.steps) for i in range(self.steps)])

    def circulate(self, visit: Callable[[Any, Any, Keys, Keys], Any], carry: Any, k: Keys, v: Keys) -> Any:
        """Visit each device's keys. A transfer does not wait for the visit beside it, so the two overlap."""

        def body(step: Any, state: tuple[Any, Keys, Keys]) -> tuple[Any, Keys, Keys]:
            return visit(step, *state), *self.pass_on(state[1:])

        if self.steps > 1:
            carry, k, v = jax.lax.fori_loop(0, self.steps - 1, body, (carry, k, v))
        return visit(self.steps - 1, carry, k, v)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def ring_attention(plan: Plan, q: Heads, k: Keys, v: Keys, lengths: Lengths) -> Heads:
    """Attend as `plan` says. `lengths` counts each sample's valid keys in the whole sequence."""
    return _forward(plan, q, k, v, lengths)[0]


def _forward(plan: Plan, q: Heads, k: Keys, v: Keys, lengths: Lengths) -> tuple[Heads, tuple[Any, ...]]:
    merging = plan.merges

    def attend(rows: Run, columns: Run, counts: Lengths, band: Band, k: Keys, v: Keys) -> tuple[Heads, LogSumExp]:
        if plan.kernel is cudnn and columns.span[0] == 0 and columns.width < k.shape[1]:
            counts = jnp.full(len(k), columns.width) if counts is None else counts  # it skips the rest: no copy
        else:
            k, v = columns.take(k), columns.take(v)
        return plan.kernel.forward(rows.take(q), k, v, counts, band, plan.scale)

    def visit(step: Any, carry: tuple[Heads, LogSumExp], k: Keys, v: Keys) -> tuple[Heads, LogSumExp]:
        out, lse = carry
        for rows, columns, counts, band in plan.calls(q, k, lengths, step):
            new, new_lse = attend(rows, columns, counts, band, k, v)
            if merging:
                new, new_lse = _merge(rows.take(out), rows.take(lse), new, rows.blank(new_lse, -jnp.inf))
            out, lse = rows.put(out, new), rows.put(lse, new_lse)
        return out, lse

    if not merging and plan.tiles(q.shape[1]):
        parts = [attend(*call, k, v) for call in plan.calls(q, k, lengths, 0)]
        out, lse = (jnp.concatenate(each, 1) for each in zip(*parts, strict=True))
    else:
        dtype = jnp.float32 if merging else q.dtype
        start = jnp.zeros_like(q, dtype), jnp.full_like(q[..., 0], -jnp.inf, jnp.float32)
        out, lse = plan.circulate(visit, start, k, v)
    out = out.astype(q.dtype)
    if plan.saved:
        out, lse = checkpoint_name(out, SAVED), checkpoint_name(lse, SAVED)
    return out, (q, k, v, lengths, out, lse)


def _merge(out: Heads, lse: LogSumExp, new: Heads, new_lse: LogSumExp) -> tuple[Heads, LogSumExp]:
    total = jnp.logaddexp(lse, new_lse)
    share = jnp.where(total == -jnp.inf, 0, jax.nn.sigmoid(new_lse - lse))
    return out + share[..., None] * (new - out), total


def _backward(plan: Plan, saved: tuple[Any, ...], dout: Heads) -> tuple[Heads, Keys, Keys, None]:
    q, k, v, lengths, out, lse = saved
    lse = jnp.where(lse == -jnp.inf, _UNSEEN, lse)

    def visit(step: Any, carry: tuple[Array, Array, Array], k: Keys, v: Keys) -> tuple[Array, Array, Array]:
        for rows, columns, counts, band in plan.calls(q, k, lengths, step):
            inputs = rows.take(q), columns.take(k), columns.take(v), rows.take(out), rows.blank(rows.take(lse), _UNSEEN)
            grads = plan.kernel.backward(*inputs, rows.take(dout), counts, band, plan.scale)
            runs = rows, columns, columns
            dq, dk, dv = (run.put(x, run.take(x) + dx) for run, x, dx in zip(runs, carry, grads, strict=True))
            carry = dq, dk, dv
        dq, dk, dv = carry
        return (dq, plan.pass_on(dk), plan.pass_on(dv)) if plan.steps > 1 else carry

    dq, dk, dv = plan.circulate(visit, tuple(jnp.zeros_like(x, jnp.float32) for x in (q, k, v)), k, v)
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


ring_attention.defvjp(_forward, _backward)
