"""The command line's flags. Scripts depend on them: only ever add."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..errors import H3Error
from ..geometry import DEFAULT_FRAMES, STILL_FRAMES
from ..media.mp4 import DEFAULT_CRF
from ..schedule import DEFAULT_STEPS
from . import commands


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise H3Error(f"{message}. See `{self.prog} --help`.")


def _path(text: str) -> Path:
    return Path(text).expanduser()  # cmd.exe leaves a ~ as it is


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="h3", description="Video and sound from MiniMax H3.", allow_abbrev=False)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., Any], summary: str) -> ArgumentParser:
        # No abbreviations: a flag added later would change what one means.
        sub = subparsers.add_parser(run.__name__, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        sub.set_defaults(run=run)
        return sub

    demo = command(commands.demo, "Check the install: render a clip of noise from tiny random weights.")
    demo.add_argument("-o", "--output", type=_path, default=Path("h3-demo.mp4"), help="default: %(default)s")

    tiny = command(commands.tiny, "Write a complete checkpoint of tiny random weights.")
    tiny.add_argument("folder", type=_path, metavar="DIR")
    tiny.add_argument("--layout", choices=["diffusers"], default="diffusers")
    tiny.add_argument("--seed", type=int, default=0, metavar="N")

    generate = command(commands.generate, "Make a clip with sound, or a still, from a prompt and keyframes.")
    _add_output_flags(generate)
    _add_request_flags(generate)

    decode = command(commands.decode, "Turn saved latents into a clip or a still.")
    decode.add_argument("latents", type=_path, metavar="LATENTS")
    _add_output_flags(decode)
    return parser


def _add_output_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=_path, required=True, metavar="DIR", help="the checkpoint folder")
    add("-o", "--output", type=_path, required=True, metavar="OUT", help="an .mp4, or a .png for a still")
    add(
        "--crf",
        type=int,
        default=DEFAULT_CRF,
        metavar="N",
        help="H.264 quality, 1 (best) to 51; default %(default)s",
    )
    add("--device", help="cpu, cuda, cuda:N or mps; default: the best there is")


def _add_request_flags(parser: ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True).add_argument
    prompt("--prompt", metavar="TEXT")
    prompt("--prompt-file", type=_path, metavar="F", help="a text file, in UTF-8 or UTF-16")
    length = parser.add_mutually_exclusive_group().add_argument
    length(
        "--frames",
        type=int,
        metavar="N",
        help=f"17k+5; default {DEFAULT_FRAMES}, or {STILL_FRAMES} for a .png",
    )
    length("--seconds", type=float, metavar="S", help="rounded up to the frame grid")
    add = parser.add_argument
    add("--allow-untrained-length", action="store_true", help="allow lengths outside 107 to 362 frames")
    add(
        "--width",
        type=int,
        default=0,
        metavar="N",
        help="a multiple of 32; default: follow the keyframe or ratio",
    )
    add("--height", type=int, default=0, metavar="N", help="as --width")
    add(
        "--aspect-ratio",
        default="16:9",
        metavar="W:H",
        help="used without a size or keyframe; default %(default)s",
    )
    add("--megapixels", type=float, default=0, metavar="X", help="used without a size; default: H3's own 768p")
    add("--first-frame", type=_path, metavar="F", help="a picture for the clip to start on")
    add("--last-frame", type=_path, metavar="F", help="a picture for the clip to end on")
    add("--steps", type=int, default=DEFAULT_STEPS, metavar="N", help="model forwards; default %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="default %(default)s")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where the device has it")
    add("--save-latents", type=_path, metavar="F", help="also save the latents, for `h3 decode`")
