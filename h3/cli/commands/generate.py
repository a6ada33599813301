"""Make a clip with sound, or a still, from a prompt and any keyframes, guides, references or soundtrack."""

from argparse import ArgumentParser, Namespace

from ...base.progress import Reporter
from ...distributed.launch import Result
from ..render import add_render_flags, render


def add_flags(parser: ArgumentParser) -> None:
    add_render_flags(parser)


def run(options: Namespace, reporter: Reporter) -> Result:
    return render(options, reporter)
