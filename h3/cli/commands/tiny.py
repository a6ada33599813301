"""Write a complete checkpoint of tiny random weights."""

from argparse import ArgumentParser, Namespace

from ...checkpoints.kinds import Layout
from ...files import user_path
from ..console import Console
from ..parser import Result


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR")
    parser.add_argument(
        "--layout",
        choices=[layout.value for layout in Layout],
        default=Layout.DIFFUSERS.value,
        help="comfy: DIR is a ComfyUI models folder",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N")


def run(options: Namespace, console: Console) -> Result:
    from ...checkpoints.tiny import write_tiny

    write_tiny(options.folder, options.seed, Layout(options.layout))
    console.say(f"Wrote a tiny random checkpoint to {options.folder}.")
    return {"output": str(options.folder), "layout": options.layout}
