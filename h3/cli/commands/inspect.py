"""Say what a model file or folder is, without loading its weights."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result
from ..model import add_reading_flags


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=user_path, metavar="PATH")
    add_reading_flags(parser)


def run(options: Namespace, reporter: Reporter) -> Result:
    from ...weights.inspection import describe

    report = describe(options.path, options.qkv_order, options.tokenizer)
    if not options.json:
        print_lines([*_lines(report), *(f"problem: {problem}" for problem in report["problems"])])
    return report


def print_lines(lines: list[str]) -> None:
    # Redirected output on Windows has a code page that lacks most characters of a path or a prompt.
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def _lines(report: Result, indent: str = "") -> Iterator[str]:
    yield indent + report["path"]
    for key, value in report.items():
        if key == "parts":
            for part in value:
                yield from _lines(part, indent + "  ")
        elif key.endswith("bytes"):
            size = f"{value / 1e9:.1f} GB" if value >= 1e9 else f"{value / 1e6:.1f} MB"
            yield f"{indent}  {key.replace('bytes', 'size').replace('_', ' ')}: {size}"
        elif key not in ("path", "problems"):
            absent = "unknown" if key in ("partition", "layout") else "none"
            shown = absent if value is None else "yes" if value is True else "no" if value is False else value
            yield f"{indent}  {key.replace('_', ' ')}: {shown}"
