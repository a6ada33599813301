"""Look for H3's typical faults in a video file, and show the settings that made it."""

import json
from argparse import ArgumentParser, Namespace

from ...files import user_path
from ..console import Console
from ..parser import Result


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("video", type=user_path, metavar="VIDEO")


def run(options: Namespace, console: Console) -> Result:
    from ...health.video_file import check_file

    width, height, report, settings = check_file(options.video, console.note, console.watch("Checking"))
    console.say(f"{options.video}: {width}×{height}, {report.frames} frames.")
    for line in report.lines():
        console.say(line)
    console.note(
        "H.264 hides much of a grid, and heavy compression adds its own. "
        "The report made while decoding is the better guide."
    )
    if settings is not None:
        console.say(f"Settings: {json.dumps(settings, ensure_ascii=False, indent=2)}")
    return {
        "video": str(options.video),
        "width": width,
        "height": height,
        **report.to_json(),
        "settings": settings,
    }
