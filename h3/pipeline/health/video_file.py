"""The health of a video file, read a frame at a time."""

import json
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ...base.errors import H3Error
from ...base.progress import Note, Progress, no_progress
from ...media.container import MediaFile, picture_stream, stated_end
from ...media.mp4 import SETTINGS_KEY
from ...media.pictures import check_size, is_picture
from ...media.sound import track_from_file
from .report import HealthReport

_NAME = "The video"
_END_SLACK = 2  # frames by which a whole file may miss its stated end


class CheckedFile(NamedTuple):
    width: int
    height: int
    report: HealthReport
    settings: dict[str, Any] | None  # what made it, if the file says


class _Header(NamedTuple):
    stream: int
    width: int
    height: int
    frames: int  # 0 where the file does not say
    end: Fraction | None
    settings: str | None


def check_file(path: Path, note: Note, progress: Progress = no_progress) -> CheckedFile:
    if is_picture(path, _NAME):
        raise H3Error(f"{path} is a picture. Name a video, such as an MP4.")
    file = MediaFile(path, _NAME)
    header = _read_header(file)
    from .meter import HealthMeter  # and with it torch, which a refusal need not wait for

    def refuse(_: str) -> NoReturn:
        raise file.damaged("a part of its sound cannot be decoded")

    meter = HealthMeter()
    for done, frame in enumerate(_frames(file, header), start=1):
        meter.add_frame(frame)
        if done <= header.frames:
            progress(done, header.frames)
    if track := track_from_file(file, _NAME):
        with closing(track.blocks(Fraction(0), refuse)) as blocks:
            for block in blocks:
                meter.add_sound(block.samples.T)
    return CheckedFile(header.width, header.height, meter.report(), _parse_settings(header.settings, note))


def _read_header(file: MediaFile) -> _Header:
    with file.open() as container:
        stream = picture_stream(container)
        if stream is None or stream.codec_context is None:
            raise H3Error(f"{file} has no video track that can be decoded. Name a video, such as an MP4.")
        if not stream.width or not stream.height:
            raise file.damaged("its frames have no size")
        check_size(str(file), stream.width * stream.height)
        settings = {key.lower(): text for key, text in container.metadata.items()}.get(SETTINGS_KEY)
        return _Header(stream.index, stream.width, stream.height, stream.frames, stated_end(stream), settings)


def _frames(file: MediaFile, header: _Header) -> Iterator[NDArray[np.uint8]]:
    """As they are stored: the tiles lie where they did before any rotation tag."""

    def refuse() -> NoReturn:
        raise file.damaged(f"it cannot be decoded after frame {count}")

    count, end = 0, None
    with closing(file.decode(header.stream, None, refuse)) as frames:
        for time, frame in frames:
            count += 1
            length = (frame.duration or 0) * (frame.time_base or 0)
            end = time + length if time is not None and length else None
            yield frame.to_ndarray(format="rgb24", width=header.width, height=header.height)
    if not count:
        raise file.damaged("it has no frames")
    if count != header.frames and end and header.end and end + _END_SLACK * length < header.end:
        raise file.damaged(f"it ends at {float(end):.2f} of {float(header.end):.2f} s")


def _parse_settings(text: str | None, note: Note) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        settings = json.loads(text, parse_constant=str)  # NaN would make our own output invalid
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        note("The settings stored in the file are damaged, and are not shown.")
        return None
    return settings
