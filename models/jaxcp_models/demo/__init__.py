"""The small trained model that ships with the package. examples/shapes holds its recipe."""

import re
from collections.abc import Iterable
from pathlib import Path

from jaxcp_models.presets import Preset
from jaxcp_models.wan.config import WanConfig

FOLDER = Path(__file__).with_name("weights")

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square")
DIRECTIONS = ("left", "right", "up", "down")
WORDS = ("a", "moving", *COLOURS, *SHAPES, *DIRECTIONS)
SPARE_WORDS = ("orange", "purple", "cyan", "magenta", "pink", "white")  # each has a token, for a LoRA to give a meaning

PRESET = Preset(
    name="demo",
    dit=WanConfig(
        dim=128, ffn_dim=384, heads=4, layers=4, in_channels=8, out_channels=8, freq_dim=64, text_dim=32, text_length=12
    ),
    frames=17,
    height=64,
    width=64,
    fps=16,
    steps=30,
    shift=3.0,
    guidance=2.0,
    image="first frame",
    overlap=5,
)


def notes(prompts: Iterable[str], *, chosen: bool = False) -> list[str]:
    """What to tell the user: what the model is, unless it was `chosen` by name, and which words it never learnt."""
    colours, shapes, directions = ("|".join(words) for words in (COLOURS, SHAPES, DIRECTIONS))
    lines = [
        f'the built-in demo model draws only "a {colours} {shapes} moving {directions}"; '
        "for a real one, add --model Wan-AI/Wan2.1-T2V-1.3B"
    ] * (not chosen)
    words = dict.fromkeys(word for prompt in prompts for word in re.findall(r"\w+", prompt.lower()))
    if unknown := [word for word in words if word not in WORDS]:
        listed = ", ".join(unknown[:8]) + ", ..." * (len(unknown) > 8)
        lines.append(f"the demo model was not trained on these words: {listed}; it knows {', '.join(WORDS)}")
    return lines
