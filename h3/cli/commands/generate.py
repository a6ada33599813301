"""Make a clip with sound, or a still, from a prompt and any keyframes, guides, references or soundtrack."""

from argparse import ArgumentParser, Namespace
from functools import partial

from ..console import Console
from ..parser import Result
from ..render import add_render_flags, render
from ..request import read_request


def add_flags(parser: ArgumentParser) -> None:
    add_render_flags(parser)


def run(options: Namespace, console: Console) -> Result:
    return render(options, console, partial(read_request, options))
