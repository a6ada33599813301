"""The command-line flags that name the output file, and say how it is written."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..base.files import user_path
from ..media.formats import DEFAULT_CRF
from ..pipeline.deliver.outputs import Delivery, check_outputs

_OUTPUT = (
    "an .mp4, .mov (ProRes), .mkv (lossless) or .webm; a .wav or .flac for the sound alone; "
    "a name like f_%%05d.png for numbered frames, or another .png for a still"
)


def add_output_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=user_path, required=True, metavar="OUT", help=_OUTPUT)
    add_delivery_flags(parser)


def add_delivery_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--crf",
        type=int,
        default=DEFAULT_CRF,
        metavar="N",
        help="the quality of H.264, HEVC and VP9, 1 (best) to 51; default %(default)s",
    )
    add("--codec", metavar="NAME", help="hevc for a 10-bit .mp4; the default follows the extension")
    add("--trim-to", type=float, metavar="S", help="end picture and sound after exactly so many seconds")
    add("--match-color", action="store_true", help="take out the drift in colour along a chain of extensions")


def save_keywords(options: Namespace) -> dict[str, Any]:
    """Turns the parsed output flags into the keywords of `Clip.save`."""
    return {field.name: getattr(options, field.name) for field in fields(Delivery)}


def check_output_flags(options: Namespace, latents: Path | None = None, inputs: Iterable[Path] = ()) -> None:
    check_outputs(options.output, latents, inputs, Delivery(**save_keywords(options)))
