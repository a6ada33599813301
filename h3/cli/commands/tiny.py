"""Write a complete checkpoint of tiny random weights."""

from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ...weights.kinds import Layout


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR")
    parser.add_argument(
        "--layout",
        choices=[layout.value for layout in Layout],
        default=Layout.DIFFUSERS.value,
        help="comfy: DIR is a ComfyUI models folder",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N")


def run(options: Namespace, reporter: Reporter) -> Result:
    from ...weights.tiny import write_tiny

    write_tiny(options.folder, options.seed, Layout(options.layout))
    reporter.log(f"Wrote a tiny random checkpoint to {options.folder}.")
    return {"output": str(options.folder), "layout": options.layout}
