"""The argument parser, with a subcommand for each module of `commands`."""

import importlib
import pkgutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

from ..base.errors import H3Error
from ..base.progress import Reporter
from ..base.version import VERSION
from . import commands


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse has put its own words in place of those of a flag's type.
        if isinstance(cause := getattr(sys.exc_info()[1], "__context__", None), H3Error):
            raise cause
        raise H3Error(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> Namespace:
    """Parses a command line. The options keep its `arguments`, with which workers are started."""
    return build_parser().parse_args(arguments, Namespace(arguments=list(arguments)))


def run_command(reporter: Reporter, arguments: Sequence[str]) -> None:
    """Parses and runs an `h3` command line, in a worker process of `--devices N`."""
    options = parse(arguments)
    options.run(options, reporter)


def build_parser() -> ArgumentParser:
    # No abbreviations: a flag added later would change what one means.
    parser = _Parser(prog="h3", description="Video and sound from MiniMax H3.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"H3 Pack {VERSION}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        sub = subparsers.add_parser(
            found.name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_flags(sub)
        sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        sub.set_defaults(run=command.run)
    return parser
