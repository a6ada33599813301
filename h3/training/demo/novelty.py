"""A dataset to try fine-tuning on: clips of something that the demo model has never seen."""

from pathlib import Path

import numpy as np

from ...base.errors import H3Error
from ...base.files import whole_file
from ...media.writer import write_frames
from . import world
from .latent_space import CANVAS
from .words import DIRECTIONS

WORD, COLOUR = "zib", (0.90, 0.20, 0.90)  # a magenta ball
CLIPS, FRAMES = 16, 39


def caption(direction: str) -> str:
    return f"A {WORD} moves {direction}."


def write_novel_clips(folder: Path) -> Path:
    """Writes the demo's fine-tuning clips that the folder lacks, each with its caption beside it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise H3Error(f"Cannot write to the folder {folder}: {error.strerror}.") from None
    for number in range(CLIPS):
        direction, clip = list(DIRECTIONS)[number % len(DIRECTIONS)], folder / f"{WORD}-{number + 1:02}.mp4"
        if not clip.exists():
            path = world.straight_path(
                world.start_of(direction, np.random.default_rng(number)), direction, FRAMES
            )
            frames = (255 * world.draw(COLOUR, "ball", path)).round().byte().numpy()
            with whole_file(clip.with_suffix(".txt")) as file:
                file.write(f"{caption(direction)}\n".encode())
            with whole_file(clip) as file:
                write_frames(file, CANVAS, frames, world.play(path).numpy())
    return folder
