"""TeaCache: while the model's input barely changes, add what the blocks added last time instead of running them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool

Tokens = TypeVar("Tokens")


@dataclasses.dataclass(frozen=True)
class TeaCache:
    """When to skip. The polynomial, highest power first, turns a change in the signal into a change in the output."""

    coefficients: tuple[float, ...] = (1.0, 0.0)
    warmup: int = 1  # steps at the start that always run
    final: int = 1  # and at the end

    def skips(self, signals: Iterable[ArrayLike], threshold: float) -> Bool[np.ndarray, " steps"]:
        """Which steps to skip, from each step's signal. Worked out on the host, so every device is told the same."""
        changes, previous = [], None
        for signal in (np.asarray(signal, np.float64) for signal in signals):
            changes.append(np.inf if previous is None else np.abs(signal - previous).mean() / np.abs(previous).mean())
            previous = signal
        skips, drift = np.zeros(len(changes), bool), 0.0
        for step in range(max(self.warmup, 1), len(changes) - self.final):
            drift += np.polyval(self.coefficients, changes[step])
            skips[step] = threshold > 0 and drift < threshold  # a polynomial can go negative, so 0 must mean "never"
            drift = drift if skips[step] else 0.0
        return skips


def run_or_reuse(
    blocks: Callable[[Tokens], Tokens], x: Tokens, residual: Tokens, skip: Bool[ArrayLike, ""]
) -> tuple[Tokens, Tokens]:
    """`blocks(x)`, or if `skip`, `x + residual`; and the residual to keep. Each sample of a batch has its own."""

    def run() -> tuple[Tokens, Tokens]:
        out = blocks(x)
        return out, jax.tree.map(jnp.subtract, out, x)

    return jax.lax.cond(skip, lambda: (jax.tree.map(jnp.add, x, residual), residual), run)
