"""Make a clip with sound, or a still, from a prompt and any keyframes, guides, references or soundtrack."""

from argparse import ArgumentParser, Namespace

from ..console import Console
from ..parser import Result
from ..render import add_render_flags, check_render_flags, render
from ..request import read_request


def add_flags(parser: ArgumentParser) -> None:
    add_render_flags(parser)


def run(options: Namespace, console: Console) -> Result:
    check_render_flags(options)
    return render(options, *read_request(options, console), console)
