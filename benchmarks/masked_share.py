"""How attention's time falls with the share that a block-causal mask hides: `python -m benchmarks.masked_share`."""

import functools
import statistics
import timeit

import jax

import jaxcp

FRAMES, PER_FRAME = 24, 512


def main() -> None:
    """Print a line for each block length."""
    x = jax.random.normal(jax.random.key(0), (1, FRAMES * PER_FRAME, 2, 128), jaxcp.resolve_dtype())
    for block in (24, 12, 6, 2):
        spans = jaxcp.block_causal(x.shape[1], block * PER_FRAME)
        attend = jax.jit(functools.partial(jaxcp.attention, spans=spans))
        times = timeit.repeat(lambda attend=attend: attend(x, x, x).block_until_ready(), number=1, repeat=6)
        hidden = 1 - sum((end - start) * keys for (start, end), (_, keys) in spans) / x.shape[1] ** 2
        print(f"blocks of {block:2} frames: {hidden:4.0%} masked, {1000 * statistics.median(times[1:]):.0f} ms")


if __name__ == "__main__":
    main()
