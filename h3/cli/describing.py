"""The commands that describe a file: `h3 check` and `h3 inspect`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from ..base.files import user_path
from ..base.options import options_of
from ..base.reporting import Reporter
from ..distributed.launch import Result
from ..pipeline.model_options import ModelOptions
from .flags import add_flag


def add_check_flags(parser: ArgumentParser) -> None:
    parser.add_argument("video", type=user_path, metavar="VIDEO")


def check(options: Namespace, reporter: Reporter) -> Result:
    """Look for H3's typical faults in a video file, and show the settings that made it."""
    from ..pipeline.deliver.health.video_file import check_file

    header, report, settings = check_file(options.video, reporter.note, reporter.watch("Checking"))
    is_video = header.stream is not None
    shape = f"{header.width}×{header.height}" if header.width else "sound"
    if is_video:
        shape += f", {report.frames} frames"
    reporter.log(f"{options.video}: {shape}.")
    for line in report.lines():
        reporter.log(line)
    if is_video:
        reporter.note(
            "H.264 hides much of a grid, and heavy compression adds its own. "
            "The report made while decoding is the better guide."
        )
    if settings is not None:
        reporter.log(f"Settings: {json.dumps(settings, ensure_ascii=False, indent=2)}")
    return {
        "video": str(options.video),
        "width": header.width,
        "height": header.height,
        **report.to_json(),
        "settings": settings,
    }


def add_inspect_flags(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=user_path, metavar="PATH")
    for name in "tokenizer", "qkv_order":  # what a weight file cannot say for itself
        add_flag(parser, options_of(ModelOptions)[name])


def inspect(options: Namespace, reporter: Reporter) -> Result:
    """Say what a model file or folder is, without loading its weights."""
    from ..weights.inspection import describe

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
            shown = value
            if value is None:
                shown = "unknown" if key in ("partition", "layout") else "none"
            elif isinstance(value, bool):
                shown = "yes" if value else "no"
            yield f"{indent}  {key.replace('_', ' ')}: {shown}"
