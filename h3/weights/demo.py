"""The demo model, a toy with H3's architecture: where it is, and the words that it knows."""

import re
from pathlib import Path
from typing import NamedTuple

from ..diffusion.geometry import Canvas

DEMO_MODEL = Path(__file__).with_name("demo_model")
DEMO_UPSCALER = DEMO_MODEL / "latent_upscale_models" / "demo_upscaler.safetensors"
DEMO_NOTE = "The demo model is a toy and not H3: it knows one moving object and its tone, at 128×96 or 256×192."


WIDTH, HEIGHT, FRAMES = 128, 96, 107
CANVAS = Canvas(WIDTH, HEIGHT)
LARGE_SCALE = 2  # the same world is also known at these many times the sides
LARGE_CANVAS = Canvas(LARGE_SCALE * WIDTH, LARGE_SCALE * HEIGHT)
STEPS = 6
LARGE_STEPS, LOW_RES_STEPS = 8, 6  # of a large clip, and those of them that can be small

COLOURS = {
    "red": (0.95, 0.15, 0.15),
    "green": (0.15, 0.85, 0.25),
    "blue": (0.20, 0.35, 1.00),
    "yellow": (0.95, 0.85, 0.15),
}
SHAPES = "ball", "box"
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
WORDS = {"colour": tuple(COLOURS), "shape": SHAPES, "direction": tuple(DIRECTIONS)}
PHRASING = "A {colour} {shape} moves {direction}."


class DemoScene(NamedTuple):
    colour: str
    shape: str
    direction: str

    def prompt(self, phrasing: str = PHRASING) -> str:
        return phrasing.format(**self._asdict())


def is_demo(path: Path) -> bool:
    """Says whether a network's file or folder is one of the demo model's."""
    return DEMO_MODEL.resolve() in path.resolve().parents


def missing_words(prompt: str) -> list[str]:
    """Returns the kinds of word (colour, shape, direction) that a demo prompt does not have exactly one of."""
    used = set(re.findall(r"[a-z]+", prompt.lower()))
    return [kind for kind, words in WORDS.items() if len(used.intersection(words)) != 1]
