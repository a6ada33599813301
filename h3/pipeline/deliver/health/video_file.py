"""Measures the health of a video file a frame at a time, or of a frame or a sound that we wrote."""

import json
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ....base.reporting import H3Error, Note, Progress
from ....media.container import MediaFile, picture_stream, stated_end
from ....media.formats import settings_text
from ....media.pictures import check_size, is_picture, picture_tags, read_picture
from ....media.sound import track_from_file

if TYPE_CHECKING:
    from .meter import HealthReport

_NAME = "The video"
_END_SLACK = 2  # frames by which a whole file may miss its stated end


class Header(NamedTuple):
    """The facts in a media file's header, which are known before any frame is decoded."""

    stream: int | None  # None for a picture or a sound
    width: int
    height: int
    frames: int  # 0 where the file does not say
    end: Fraction | None
    settings: str | None


def check_file(
    path: Path, note: Note, progress: Progress
) -> tuple[Header, "HealthReport", dict[str, Any] | None]:
    """Returns a file's header, its health, and the settings that made it if it has any."""
    file = MediaFile(path, _NAME)
    is_still = is_picture(path, _NAME)
    header = _picture_header(path) if is_still else _read_header(file)
    from .meter import HealthMeter  # which imports torch, so a bad file is refused first

    def refuse(_: str) -> NoReturn:
        raise file.damaged("a part of its sound cannot be decoded")

    meter = HealthMeter()
    frames = [np.asarray(read_picture(path, _NAME).image)] if is_still else _frames(file, header)
    for done, frame in enumerate(frames, start=1):
        meter.add_frame(frame)
        if done <= header.frames:
            progress(done, header.frames)
    if not is_still and (track := track_from_file(file, _NAME)):
        with closing(track.blocks(Fraction(0), refuse)) as blocks:
            for block in blocks:
                meter.add_sound(block.samples.T)
    return header, meter.report(), parse_settings(header.settings, note)


def stored_settings(path: Path, note: Note) -> tuple[dict[str, Any], Header]:
    """Returns the settings in a video, a picture or a sound, which may be none, and the file's header."""
    if is_picture(path, _NAME):
        size, tags = picture_tags(path, _NAME)
        header = Header(None, *size, 1, None, settings_text(tags))
    else:
        file = MediaFile(path, _NAME)
        with file.open() as container:
            has_settings = settings_text(container.metadata) is not None
        header = _read_header(file) if has_settings else Header(None, 0, 0, 0, None, None)
    return parse_settings(header.settings, note) or {}, header


def _picture_header(path: Path) -> Header:
    size, tags = picture_tags(path, _NAME)
    settings = settings_text(tags)
    if settings is None:
        raise H3Error(f"{path} is a picture. Name a video, such as an MP4.")
    return Header(None, *size, 1, None, settings)


def _read_header(file: MediaFile) -> Header:
    with file.open() as container:
        stream, settings = picture_stream(container), settings_text(container.metadata)
        if stream is None and settings is not None:
            return Header(None, 0, 0, 0, None, settings)
        if stream is None or stream.codec_context is None:
            raise H3Error(f"{file} has no video track that can be decoded. Name a video, such as an MP4.")
        width, height = stream.codec_context.width, stream.codec_context.height
        if not width or not height:
            raise file.damaged("its frames have no size")
        check_size(str(file), width * height)
        return Header(stream.index, width, height, stream.frames, stated_end(stream), settings)


def _frames(file: MediaFile, header: Header) -> Iterator[NDArray[np.uint8]]:
    """Yields a video's frames as stored, ignoring any rotation tag, so that the VAE's tiles stay in place."""

    def refuse() -> NoReturn:
        raise file.damaged(f"it cannot be decoded after frame {count}")

    if header.stream is None:
        return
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


def parse_settings(text: str | None, note: Note) -> dict[str, Any] | None:
    """Reads the settings from a file's tag, or None if it has none that can be read."""
    if text is None:
        return None
    try:
        settings = json.loads(text, parse_constant=str)  # NaN would make our own output invalid
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        note("The settings stored in the file are damaged, and are left out.")
        return None
    return settings
