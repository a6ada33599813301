"""Look for H3's typical faults in a video file, and show the settings that made it."""

import json
from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("video", type=user_path, metavar="VIDEO")


def run(options: Namespace, reporter: Reporter) -> Result:
    from ...pipeline.health.video_file import check_file

    width, height, report, settings = check_file(options.video, reporter.note, reporter.watch("Checking"))
    reporter.log(f"{options.video}: {width}×{height}, {report.frames} frames.")
    for line in report.lines():
        reporter.log(line)
    reporter.note(
        "H.264 hides much of a grid, and heavy compression adds its own. "
        "The report made while decoding is the better guide."
    )
    if settings is not None:
        reporter.log(f"Settings: {json.dumps(settings, ensure_ascii=False, indent=2)}")
    return {
        "video": str(options.video),
        "width": width,
        "height": height,
        **report.to_json(),
        "settings": settings,
    }
