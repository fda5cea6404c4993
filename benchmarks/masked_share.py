"""How attention's time falls with the share that a block-causal mask hides: `python -m benchmarks.masked_share`."""

import functools
import timeit

import jax

import jaxcp

FRAMES, PER_FRAME = 24, 512


def main() -> None:
    """Print a line for each block length: the best of ten rounds, each of which takes every length in turn."""
    x = jax.random.normal(jax.random.key(0), (1, FRAMES * PER_FRAME, 2, 128), jaxcp.resolve_dtype())
    masks = {block: jaxcp.block_causal(x.shape[1], block * PER_FRAME) for block in (24, 12, 6, 2)}
    calls = [jax.jit(functools.partial(jaxcp.attention, spans=spans)) for spans in masks.values()]
    rounds = [[timeit.timeit(lambda f=f: f(x, x, x).block_until_ready(), number=1) for f in calls] for _ in range(10)]
    for (block, spans), times in zip(masks.items(), zip(*rounds, strict=True), strict=True):
        hidden = 1 - sum((end - start) * keys for (start, end), (_, keys) in spans) / x.shape[1] ** 2
        print(f"blocks of {block:2} frames: {hidden:4.0%} masked, {1000 * min(times):.0f} ms")


if __name__ == "__main__":
    main()
