"""PipeFusion's PSNR against the exact video, on the demo model: `python -m benchmarks.pipefusion_error [SHEET.png]`.

The sheet has the exact frames of each clip, and under them PipeFusion's with four stages and the default warm-up.
"""

import sys

import jax
import numpy as np

import jaxcp
import jaxcp_models

PROMPTS = (
    "a red circle moving left",
    "a blue square moving up",
    "a green square moving right",
    "a yellow circle moving down",
)
SETTINGS = ((2, {}), (4, {}), (4, {"warmup": 1}), (4, {"warmup": 10}))


def psnr(video: np.ndarray, exact: np.ndarray, axis: tuple[int, ...] | None = None) -> np.ndarray:
    """In dB, for values in [-1, 1]."""
    return 10 * np.log10(4 / np.square(np.float64(video) - exact).mean(axis))


def tear(videos: np.ndarray, exact: np.ndarray) -> float:
    """The most by which any two neighbouring frames or rows differ more than in the exact clips, as a share of the most
    by which those differ."""

    def jumps(x: np.ndarray, axis: int) -> np.ndarray:
        return np.moveaxis(np.abs(np.diff(x, axis=axis)), axis, 0).mean((1, 2, 3, 4))

    return max((jumps(videos, axis) - jumps(exact, axis)).max() / jumps(exact, axis).max() for axis in (1, 2))


def main(sheet: str | None = None) -> None:
    """Print a line for each setting."""
    jax.config.update("jax_num_cpu_devices", 4)
    pipes = {n: jaxcp_models.load("demo", mesh=jaxcp.make_mesh(stage=n), dtype="fp32") for n in (1, 2, 4)}

    def clips(stages: int, options: dict[str, int]) -> np.ndarray:
        return np.stack([pipes[stages](prompt, seed=seed, **options) for seed, prompt in enumerate(PROMPTS)])

    exact = clips(1, {})
    for stages, options in SETTINGS:
        videos = clips(stages, options)
        each, frames = psnr(videos, exact, (1, 2, 3, 4)), psnr(videos, exact, (2, 3, 4))
        print(
            f"stage={stages} {options}: mean {each.mean():.1f}, worst clip {each.min():.1f}, frame {frames.min():.1f}"
        )
        print(f"  tear {tear(videos, exact):.0%}", flush=True)
        if sheet and (stages, options) == (4, {}):
            rows = [np.concatenate(clip, 1) for pair in zip(exact, videos, strict=True) for clip in pair]
            jaxcp_models.save_video(np.concatenate(rows)[None], sheet)


if __name__ == "__main__":
    main(*sys.argv[1:2])
