"""Opens video and sound files safely, decodes a stream from any moment, and says what a bad file is."""

import math
import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from io import BufferedReader, BytesIO, FileIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
from av.container import InputContainer
from packaging.version import Version

from ..base.files import why_unreadable
from ..base.reporting import H3Error

Source = Path | BinaryIO

# Only formats that hold their own media: a playlist would make FFmpeg open other files, or URLs.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,nut,ivf,yuv4mpegpipe,gif,apng,dv,rm,wtv,"
    "wav,w64,aiff,caf,au,flac,ogg,mp3,aac,ac3,eac3,dts,amr,ape,wv,tta"
)
_PHOTO_BRANDS = ("heic", "heix", "mif1", "avif", "crx ")  # FFmpeg would show one tile, or a preview
# Some formats seek past the moment asked for. These are the seconds to go back, try by try.
_SEEK_LEADS = (0, 2, 16, 128)
# FFmpeg's own decoders leave out the alpha that WebM stores beside each frame.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Tags in an old code page are common. Before 19, PyAV refuses the file unless it is told this.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if Version(av.__version__).major < 19 else {}

_HEAD_BYTES = 1024
_PICTURE = "which cannot be read. Export it as PNG or JPEG"
_NO_MEDIA = "not a picture, video or sound"
_DAMAGED = "damaged or cut short ({} that cannot be opened). Copy or export it again"
# The first that matches counts. Each completes "The file is …".
_KINDS = {
    rb"....ftyp(hei[cxms]|mif1)": f"a HEIF photo, {_PICTURE}",
    rb"....ftypavi[fs]": "an AVIF that is damaged, or that this Pillow cannot read. Export it as PNG or JPEG",
    rb"....ftypcrx |FUJIFILMCCD|II(RO|U\0)|II\*\0....CR": f"a camera's raw photo, {_PICTURE}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL picture, {_PICTURE}",
    rb"v/1\x01": f"an OpenEXR picture, {_PICTURE}",
    rb"#\?(RADIANCE|RGBE)": f"a Radiance HDR picture, {_PICTURE}",
    rb"SDPX|XPDS": f"a DPX picture, {_PICTURE}",
    rb"8BPS": "a Photoshop file that cannot be read, such as one of 16 bits. Export it as PNG or JPEG",
    rb"gimp xcf": f"a GIMP file, {_PICTURE}",
    rb"II[*+]\0|MM\0[*+]": (
        "a TIFF that cannot be read: one of floats, a camera's raw photo, or one that is cut short. "
        "Export it as PNG or JPEG"
    ),
    rb"%PDF": f"a PDF, {_PICTURE}",
    rb"%!PS|\xc5\xd0\xd3\xc6": f"a PostScript drawing, {_PICTURE}",
    rb"MThd": "a MIDI file, which holds notes and no sound. Export it as WAV",
    rb"....(ftyp|mdat|wide)": (
        "an MP4 or MOV that is cut short or damaged, as an unfinished download or recording is. "
        "Copy or export it again"
    ),
    rb"\x89PNG": _DAMAGED.format("a PNG"),
    rb"\xff\xd8\xff": _DAMAGED.format("a JPEG"),
    rb"RIFF....WEBP": _DAMAGED.format("a WebP"),
    rb"RIFF....WAVE": _DAMAGED.format("a WAV"),
    rb"\x1aE\xdf\xa3": _DAMAGED.format("an MKV or WebM"),
    rb"\0{256}": "damaged: it begins with zeros, as an unfinished download does. Download it again",
    rb"\0\0\0?\x01[\x09\x40\x46\x67\xb3]": "a bare video stream, which has no clock. Save it as MP4",
    rb"PK\x03\x04|Rar!|7z\xbc\xaf|\x1f\x8b": f"{_NO_MEDIA} but an archive. Unpack it first",
    rb"L\0\0\0\x01\x14\x02\0|book\0\0\0\0mark": f"{_NO_MEDIA} but a shortcut. Name the file that it leads to",
    rb"\0\x05\x16\x07": f"{_NO_MEDIA} but macOS's record of one. Name the file without the ._",
    rb'....\0\0\0\0\{"|GGUF': f"{_NO_MEDIA} but a file of weights or latents. Name a PNG, MP4 or WAV",
    rb"version https://git-lfs": f"{_NO_MEDIA} but Git LFS's pointer to one. Run `git lfs pull`",
    rb"(?i)#EXTM3U|ffconcat|\[playlist\]": f"{_NO_MEDIA} but a playlist. Name the file that it plays",
    rb"(?i)\s*<(!doctype html|html|head)": f"{_NO_MEDIA} but a web page. Download the file itself",
    rb"(?=\s*<).*<svg": f"an SVG drawing, {_PICTURE}",
    rb"[^\0-\x08\x0e-\x1f]+\Z": f"{_NO_MEDIA} but text. Name a file such as PNG, MP4 or WAV",
}
_UNKNOWN = f"{_NO_MEDIA} in a format that can be read. Use a file such as PNG, MP4 or WAV"


class MediaFile:
    """A video or sound file, open only while it is read, so that a shot never locks it."""

    def __init__(self, source: Source, name: str) -> None:
        self.name = name
        self.path = source.absolute() if isinstance(source, Path) else None
        self._source = source
        self._stamp: tuple[int, int] | None = None

    def __str__(self) -> str:
        return str(self._source) if isinstance(self._source, Path) else "the file"

    @contextmanager
    def read(self) -> Iterator[BinaryIO]:
        """Opens the file's bytes for reading, without copying them.

        Each reader has a position of its own, since picture and sound may be read at once.
        """
        source = self._source
        try:
            if self.path is None:
                assert not isinstance(source, Path)
                yield BytesIO(source.getvalue()) if isinstance(source, BytesIO) else source
                return
            if self.path.exists() and not self.path.is_file() and not self.path.is_dir():
                raise H3Error(f"{self.name}: {self} is a pipe or a device. Save it as a file first.")
            raw = FileIO(self.path)
            with BufferedReader(raw) as file:
                self._check_unchanged(os.fstat(file.fileno()))
                # FFmpeg takes a hint from the suffix, but would take 100%d.png for a numbered series.
                raw.name = "media" + self.path.suffix.replace("%", "")
                yield file
        except av.FFmpegError as error:
            raise self.damaged(error.strerror or "no reason given") from None
        except OSError as error:
            cause = why_unreadable(source, error) if isinstance(source, Path) else error
            raise H3Error(f"{self.name}: cannot read {self}: {cause}.") from None

    @contextmanager
    def open(self) -> Iterator[InputContainer]:
        with self.read() as file, self._demuxer(file) as container:
            if container.metadata.get("major_brand") in _PHOTO_BRANDS:
                raise self.unreadable()
            yield container

    def decode(
        self, index: int, moment: Fraction | None, on_damage: Callable[[], None]
    ) -> Generator[tuple[Fraction | None, Any], None, None]:
        """Yields a stream's timed frames from `moment` or shortly before, or from its start if that is None."""
        for lead in _SEEK_LEADS:
            if moment is None:
                break
            with self.open() as container:
                stream = container.streams[index]
                assert stream.time_base
                position = int((moment - lead) / stream.time_base)
                if position <= (stream.start_time or 0):
                    break
                try:
                    container.seek(position, stream=stream)
                except av.FFmpegError:
                    continue
                with _decoder(stream) as decoder:
                    frames = _frames(container, stream, decoder, on_damage)
                    first = next(frames, None)
                    if first is not None and first[0] is not None and first[0] <= moment:
                        yield first
                        yield from frames
                        return
        with self.open() as container, _decoder(container.streams[index]) as decoder:
            yield from _frames(container, container.streams[index], decoder, on_damage)

    def damaged(self, cause: str) -> H3Error:
        return H3Error(f"{self.name}: {self} is damaged or cut short ({cause}). Copy or export it again.")

    def unreadable(self) -> H3Error:
        """Returns the error for a file that cannot be opened as media, which says what the file is instead."""
        with self.read() as file:
            file.seek(0)
            head = file.read(_HEAD_BYTES)
        if not head:
            return self.damaged("it is empty")
        head = head.removeprefix(b"\xef\xbb\xbf")
        kinds = (kind for start, kind in _KINDS.items() if re.match(start, head, re.DOTALL))
        return H3Error(f"{self.name}: {self} is {next(kinds, _UNKNOWN)}.")

    def _demuxer(self, file: BinaryIO) -> InputContainer:
        if not file.seek(0, os.SEEK_END):
            raise self.unreadable()
        file.seek(0)
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        try:
            return av.open(file, "r", container_options=options, **_ANY_TAGS)
        except av.FFmpegError:
            raise self.unreadable() from None

    def _check_unchanged(self, status: os.stat_result) -> None:
        stamp = status.st_size, status.st_mtime_ns
        if self._stamp not in (None, stamp):
            raise H3Error(f"{self.name}: {self} has changed since it was loaded. Load it again.")
        self._stamp = stamp


class Stored(NamedTuple):
    """The place of a video or sound stream in its file, from which the packets can be copied."""

    file: MediaFile
    stream: int
    origin: Fraction  # the stream's time at which the media starts


def picture_stream(container: InputContainer) -> av.VideoStream | None:
    """Returns a file's first video stream that is not a song's cover, or None."""
    cover = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover), None)


def is_transparent(stream: av.stream.Stream) -> bool:
    """Says whether a stream has WebM's alpha, which lies beside the packets and not in them."""
    return {key.lower(): text for key, text in stream.metadata.items()}.get("alpha_mode") == "1"


def stated_end(stream: av.VideoStream) -> Fraction | None:
    if stream.duration and stream.time_base:
        return ((stream.start_time or 0) + stream.duration) * stream.time_base
    try:  # Matroska keeps it in a tag
        hours, minutes, seconds = map(Fraction, stream.metadata["DURATION"].split(":"))
    except (KeyError, ValueError, ZeroDivisionError):
        return None
    return 3600 * hours + 60 * minutes + seconds


def _frames(
    container: InputContainer, stream: Any, decoder: Any, on_damage: Callable[[], None]
) -> Iterator[tuple[Fraction | None, Any]]:
    has_begun = False  # after a seek, or in a cut recording, the first packets may lack what they build on
    # AVI stores no presentation times, and FFmpeg's guesses at them come out of order with B-frames.
    is_avi_video = container.format.name == "avi" and stream.type == "video"
    repeats: deque[int] = deque()  # the times of empty packets, by which Theora shows a frame again
    last: Any = None

    def repeated(before: float) -> Iterator[tuple[Fraction | None, Any]]:
        while repeats and repeats[0] < before:
            time = repeats.popleft() * stream.time_base
            if last is not None:
                yield time, last

    for packet in container.demux(stream):
        if not packet.size and packet.buffer_ptr:  # the one without a buffer ends the stream
            if stream.type == "video" and packet.pts is not None:
                repeats.append(packet.pts)
            continue
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            frames = None
        if has_begun and (frames is None or (packet.is_corrupt and stream.type == "video")):
            on_damage()
        for frame in frames or ():
            has_begun = True
            stamp = frame.dts if is_avi_video else frame.pts
            yield from repeated(-math.inf if stamp is None else stamp)
            last = frame
            yield None if stamp is None else stamp * stream.time_base, frame
    yield from repeated(math.inf)


@contextmanager
def _decoder(stream: Any) -> Iterator[Any]:
    """Gives the stream's decoder, and waits for its threads afterwards."""
    decoder = stream.codec_context
    if is_transparent(stream) and decoder.codec.canonical_name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.codec.canonical_name], "r")
    decoder.thread_type = "AUTO"
    try:
        yield decoder
    finally:
        # Freeing it waits for them with the GIL held, which they need once any library turns FFmpeg's log on.
        decoder.flush_buffers()
