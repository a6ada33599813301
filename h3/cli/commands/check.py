"""Look for H3's typical faults in a video file, and show the settings that made it."""

import json
from argparse import ArgumentParser, Namespace

from ...base.files import user_path
from ...base.progress import Reporter
from ...distributed.launch import Result


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("video", type=user_path, metavar="VIDEO")


def run(options: Namespace, reporter: Reporter) -> Result:
    from ...pipeline.deliver.health.video_file import check_file

    checked = check_file(options.video, reporter.note, reporter.watch("Checking"))
    width, height, report, settings, is_video = checked
    shape = (
        f"{width}×{height}, {report.frames} frames" if is_video else f"{width}×{height}" if width else "sound"
    )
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
        "width": width,
        "height": height,
        **report.to_json(),
        "settings": settings,
    }
