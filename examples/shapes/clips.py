"""The training data: one shape that moves a pixel a frame, and stops if it meets an edge."""

import numpy as np
from jaxtyping import ArrayLike, Float

FRAMES, SIDE = 17, 64
BACKGROUND = (0.06, 0.06, 0.09)
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
SHAPES = ("circle", "square")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}

Clip = Float[np.ndarray, "frames height width 3"]


def caption(colour: str, shape: str, direction: str) -> str:
    """The prompt that describes a clip."""
    return f"a {colour} {shape} moving {direction}"


def any_colour(rng: np.random.Generator) -> Float[np.ndarray, "3"]:
    """A colour at full brightness, often a saturated one."""
    rgb = rng.uniform(-0.5, 1.5, 3).clip(0.001, 1)
    return rgb / rgb.max()


def draw(
    rng: np.random.Generator,
    colour: ArrayLike,
    shape: str,
    direction: str,
    *,
    anywhere: bool = False,
    turn: int = 0,
    background: ArrayLike = BACKGROUND,
) -> Clip:
    """A clip in [-1, 1]. The shape has room to move throughout, unless it may start `anywhere`.

    Up to frame `turn` it goes a random way, as a long video does before its prompt changes.
    """
    radius, steps = rng.uniform(10, 13), np.tile(DIRECTIONS[direction], (FRAMES - 1, 1))
    steps[:turn] = rng.choice(list(DIRECTIONS.values()))
    low, high, travel = radius + 2, SIDE - radius - 2, steps.sum(0) * (not anywhere)
    margin = 4 * anywhere  # long videos spend much of their time at an edge
    path = [rng.uniform(low - np.minimum(travel, 0) - margin, high - np.maximum(travel, 0) + margin).clip(low, high)]
    for step in steps:
        path.append((path[-1] + step).clip(low, high))
    x, y = np.abs(np.arange(SIDE) + 0.5 - np.transpose(path)[..., None]).astype(np.float32)
    distance = (np.hypot if shape == "circle" else np.maximum)(x[:, None], y[:, :, None])
    cover = (radius + 0.5 - distance).clip(0, 1)[..., None]
    back, front = (2 * np.asarray(rgb, np.float32) - 1 for rgb in (background, colour))
    return back + cover * (front - back)
