"""Video and sound files: opening them safely, and decoding a stream from any moment."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fractions import Fraction
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
from av.container import InputContainer

from ..base.errors import H3Error

Source = Path | BinaryIO

# Only formats that hold their own media: a playlist would make FFmpeg open other files, or URLs.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,nut,ivf,yuv4mpegpipe,gif,apng,"
    "wav,w64,aiff,caf,au,flac,ogg,mp3,aac,ac3,eac3,dts,amr,ape,wv"
)
# Some formats seek past the moment asked for. These are the seconds to go back, try by try.
_SEEK_LEADS = (0, 2, 16, 128)


class MediaFile:
    """A video or sound file, open only while it is read, so that a shot never locks it."""

    def __init__(self, source: Source, name: str) -> None:
        self.name = name
        self._source = source
        self._stamp: tuple[int, int] | None = None

    def __str__(self) -> str:
        return str(self._source) if isinstance(self._source, Path) else "the file"

    @contextmanager
    def open(self) -> Iterator[InputContainer]:
        source = self._source
        try:
            with _opened(source) as file:
                if isinstance(source, Path):
                    self._check_unchanged(os.fstat(file.fileno()))
                with self._demuxer(file) as container:
                    yield container
        except av.FFmpegError as error:
            raise self.damaged(error.strerror or "no reason given") from None
        except OSError as error:
            raise H3Error(f"{self.name}: cannot read {self}: {error.strerror or error}.") from None

    def decode(
        self, index: int, moment: Fraction | None, on_damage: Callable[[], None]
    ) -> Generator[tuple[Fraction | None, Any], None, None]:
        """A stream's frames with their times, from `moment` or shortly before; with None, from the top."""
        for target in [] if moment is None else [moment - lead for lead in _SEEK_LEADS]:
            with self.open() as container:
                stream = container.streams[index]
                assert moment is not None and stream.time_base is not None
                position = int(target / stream.time_base)
                if position <= (stream.start_time or 0):
                    break
                try:
                    container.seek(position, stream=stream)
                except av.FFmpegError:
                    continue
                frames = _frames(container, stream, on_damage)
                first = next(frames, None)
                if first is not None and first[0] is not None and first[0] <= moment:
                    yield first
                    yield from frames
                    return
        with self.open() as container:
            yield from _frames(container, container.streams[index], on_damage)

    def damaged(self, cause: str) -> H3Error:
        return H3Error(f"{self.name}: {self} is damaged or cut short ({cause}). Copy or export it again.")

    def _demuxer(self, file: BinaryIO) -> InputContainer:
        if not file.seek(0, os.SEEK_END):
            raise self.damaged("it is empty")
        file.seek(0)
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        try:
            return av.open(file, "r", container_options=options, metadata_errors="replace")
        except av.FFmpegError:
            raise H3Error(
                f"{self.name}: {self} is not a picture, video or sound that can be read. It may be a "
                "playlist, a web page or an unfinished download. Use a file such as PNG, MP4 or WAV."
            ) from None

    def _check_unchanged(self, status: os.stat_result) -> None:
        stamp = status.st_size, status.st_mtime_ns
        if self._stamp not in (None, stamp):
            raise H3Error(f"{self.name}: {self} has changed since it was loaded. Load it again.")
        self._stamp = stamp


class Stored(NamedTuple):
    """A stream where it lies in its file, so that its packets can be copied."""

    file: MediaFile
    stream: int
    origin: Fraction  # the stream's time at which the media starts


def picture_stream(container: InputContainer) -> av.VideoStream | None:
    """The first video stream that is not a song's cover."""
    cover = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover), None)


def stated_end(stream: av.VideoStream) -> Fraction | None:
    if stream.duration and stream.time_base:
        return ((stream.start_time or 0) + stream.duration) * stream.time_base
    try:  # Matroska keeps it in a tag
        hours, minutes, seconds = map(Fraction, stream.metadata["DURATION"].split(":"))
    except (KeyError, ValueError, ZeroDivisionError):
        return None
    return 3600 * hours + 60 * minutes + seconds


def _opened(source: Source) -> AbstractContextManager[BinaryIO]:
    """With a position of its own, since picture and sound may be read at once. The bytes are not copied."""
    if isinstance(source, Path):
        return source.open("rb")
    return BytesIO(source.getvalue()) if isinstance(source, BytesIO) else nullcontext(source)


def _frames(
    container: InputContainer, stream: Any, on_damage: Callable[[], None]
) -> Iterator[tuple[Fraction | None, Any]]:
    stream.thread_type = "AUTO"
    has_begun = False  # after a seek, or in a cut recording, the first packets may lack what they build on
    # AVI stores no presentation times, and FFmpeg's guesses at them come out of order with B-frames.
    is_avi_video = container.format.name == "avi" and stream.type == "video"
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames = None
        if has_begun and (frames is None or (packet.is_corrupt and stream.type == "video")):
            on_damage()
        for frame in frames or ():
            has_begun = True
            stamp = frame.dts if is_avi_video else frame.pts
            yield None if stamp is None else stamp * stream.time_base, frame
