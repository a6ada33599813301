"""The flags that name the result, and writing it."""

from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

from ..base.files import user_path
from ..distributed.launch import Result
from ..media.mp4 import DEFAULT_CRF
from ..pipeline.outputs import is_still

if TYPE_CHECKING:
    from ..pipeline.clip import Clip


def add_output_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=user_path, required=True, metavar="OUT", help="an .mp4, or a .png for a still")
    add(
        "--crf",
        type=int,
        default=DEFAULT_CRF,
        metavar="N",
        help="H.264 quality, 1 (best) to 51; default %(default)s",
    )


def write_output(clip: "Clip", output: Path, crf: int = DEFAULT_CRF) -> Result:
    """Saves the clip, and gives what --json says of it."""
    clip.save(output, crf=crf)
    size = {"width": clip.width, "height": clip.height, "frames": clip.num_frames, "seconds": clip.seconds}
    health = None if is_still(output) else clip.health.to_json()
    return {**clip.settings, "output": str(output), **size, "health": health}
