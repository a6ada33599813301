"""Writes frames and sound to a video or sound file of any format, a frame at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fractions import Fraction
from types import MappingProxyType
from typing import Any, BinaryIO, cast

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from ..diffusion.geometry import FPS, GROUP_FRAMES, SAMPLE_RATE, Canvas
from .formats import DEFAULT_CRF, H264, FileFormat, as_comment
from .pixels import BT709, RGB, Pixels, Size, filter_graph, to_frame
from .sound import resampled, sound_frame

_AAC_PACKET = 1024  # samples
# AAC smears a sound that starts or stops at once, which clicks in a loop. So the encoder also hears this many
# samples from across the join, before the start and after the end, and the file does not play them.
_LOOP_MARGIN = 8 * _AAC_PACKET
_USUAL_RATE = 48_000
# Durations are in the file's own clock; this one counts both frames and samples without rounding.
_QUICKTIME = {"movie_timescale": "96000", "movflags": "use_metadata_tags"}
_OPTIONS = {"mp4": _QUICKTIME, "mov": _QUICKTIME, "wav": {"rf64": "auto"}}

# The VAE gives this many frames at a time, and starts on the next ones while these are encoded.
_WAITING_FRAMES = GROUP_FRAMES


@contextmanager
def open_container(file: BinaryIO, format: FileFormat, tags: Mapping[str, str]) -> Iterator[OutputContainer]:
    container = av.open(file, "w", format=format.container, options=dict(_OPTIONS.get(format.container, {})))
    try:
        container.metadata.update(as_comment(tags) if format.container == "wav" else tags)
        yield container
    except BaseException:
        # After a failed write, closing fails too, and its error would hide the cause.
        with suppress(av.FFmpegError, OSError):
            container.close()
        raise
    container.close()


def add_picture(
    container: OutputContainer, format: FileFormat, size: tuple[int, int], rate: Fraction, crf: int
) -> av.VideoStream:
    """Adds a video stream in the format's codec to an output file, tagged as BT.709."""
    codec = format.picture
    assert codec is not None
    options = {"crf": str(crf), **codec.options} if codec.has_crf else dict(codec.options)
    video = cast(av.VideoStream, container.add_stream(codec.encoder, rate=rate, options=options))
    tags = video.codec_context
    tags.width, tags.height = size
    is_odd = any(side % 2 for side in size)
    tags.pix_fmt = codec.pixels_if_odd if is_odd and codec.pixels_if_odd else codec.pixels
    tags.time_base = 1 / rate
    tags.color_primaries = tags.color_trc = BT709
    is_rgb = av.VideoFormat(codec.pixels).is_rgb
    tags.colorspace, tags.color_range = (RGB, ColorRange.JPEG) if is_rgb else (BT709, ColorRange.MPEG)
    tag_for_apple(video)
    return video


def picture_encoder(stream: av.VideoStream) -> "Callable[[av.VideoFrame | None], list[av.Packet[Any]]]":
    """Returns the function that encodes frames for a video stream. The stream's colour tags must be final."""
    tags = stream.codec_context
    if tags.codec.canonical_name != "prores":
        return stream.encode
    # ProRes takes its tags from each frame, and PyAV 16 can set them there only through a filter.
    form = f"video_size={tags.width}x{tags.height}:pix_fmt={tags.pix_fmt}:colorspace={tags.colorspace}"
    tagging = "setparams", f"color_primaries={tags.color_primaries}:color_trc={tags.color_trc}"
    graph = filter_graph(f"{form}:range={tags.color_range}:time_base={tags.time_base}", tagging)

    def encode(frame: av.VideoFrame | None) -> "list[av.Packet[Any]]":
        if frame is None:
            return stream.encode(None)
        graph.vpush(frame)
        return stream.encode(graph.vpull())

    return encode


def tag_for_apple(stream: Any) -> None:
    if stream.codec_context.codec.canonical_name == "hevc":
        stream.codec_context.codec_tag = "hvc1"  # its players open no other


def sound_rate(format: FileFormat, wanted: int) -> int:
    """Returns the sample rate to write: the wanted rate if the format's codec has it, else 48 kHz."""
    assert format.sound is not None
    return wanted if not format.sound.rates or wanted in format.sound.rates else _USUAL_RATE


class SoundEncoder:
    """An audio encoder that writes exactly `total` samples, given in order after any `margin`."""

    def __init__(
        self,
        container: OutputContainer,
        format: FileFormat,
        rate: int,
        layout: str,
        total: int,
        *,
        loops: bool = False,
        is_trimmed: bool = False,
    ) -> None:
        codec = format.sound
        assert codec is not None
        self._stream = cast(av.AudioStream, container.add_stream(codec.encoder, rate=rate, layout=layout))
        encoder = self._stream.codec_context
        codec.configure(encoder, rate)
        is_aac = codec.encoder == "aac"
        self.margin = min(_LOOP_MARGIN, total) if loops and is_aac else 0
        # Some decoders play the padding of AAC's last packet. With this silence before the start, which the
        # file skips, that packet has none.
        self._lead = -total % _AAC_PACKET if is_trimmed and is_aac and not loops else 0
        self._rate, self._layout = rate, layout
        self._total, self._done = total, -self.margin - self._lead

    def encode(self, samples: NDArray[np.float32]) -> "list[av.Packet[Any]]":
        """Encodes the next [channels, samples] of the sound, and returns the packets that are ready."""
        if not samples.size:
            return []
        samples = np.pad(samples, ((0, 0), (self._lead, 0)))
        self._lead = 0
        piece = sound_frame(samples, self._rate, self._layout)
        piece.pts, piece.time_base = self._done, Fraction(1, self._rate)
        self._done += samples.shape[1]
        return self._within(self._stream.encode(piece))

    def finish(self) -> "list[av.Packet[Any]]":
        return self._within(self._stream.encode(None))

    def _within(self, packets: Iterable["av.Packet[Any]"]) -> "list[av.Packet[Any]]":
        # FLAC ends with an empty packet, which carries the length for its header.
        kept = [packet for packet in packets if (packet.pts or 0) < self._total or not packet.size]
        for packet in kept:
            packet.duration = min(packet.duration or 0, self._total - (packet.pts or 0))
        return kept


def write_frames(
    file: BinaryIO,
    canvas: Canvas | Size,
    frames: Iterable[Pixels],
    sound: NDArray[np.float32],
    crf: int = DEFAULT_CRF,
    tags: Mapping[str, str] = MappingProxyType({}),
    loops: bool = False,
    format: FileFormat = H264,
    is_trimmed: bool = False,
    sample_rate: int = SAMPLE_RATE,
    fps: Fraction = Fraction(FPS),
) -> None:
    """Writes a video file: frames of the format's depth, and as much [2, samples] sound.

    The frames are drawn on the caller's thread, and encoded on another meanwhile.
    """
    rate = sound_rate(format, sample_rate)
    sound = resampled(sound, sample_rate, rate)
    total = sound.shape[1]
    with open_container(file, format, tags) as container:
        video = add_picture(container, format, (canvas.width, canvas.height), fps, crf)
        encode_picture = picture_encoder(video)
        audio = SoundEncoder(container, format, rate, "stereo", total, loops=loops, is_trimmed=is_trimmed)
        done = 0  # samples

        def encode(index: int, picture: av.VideoFrame) -> None:
            nonlocal done
            picture.pts, picture.time_base = index, 1 / fps
            container.mux(encode_picture(picture))
            start, done = done, round((index + 1) * rate / fps)
            container.mux(audio.encode(sound[:, start:done]))

        container.mux(audio.encode(sound[:, total - audio.margin :]))
        _overlapped(encode, (to_frame(pixels, video) for pixels in frames))
        container.mux(encode_picture(None))
        container.mux(audio.encode(sound[:, done:]))  # a loop's may end between two frames
        container.mux([*audio.encode(sound[:, : audio.margin]), *audio.finish()])


def write_sound(
    file: BinaryIO, sound: NDArray[np.float32], tags: Mapping[str, str], format: FileFormat, rate: int
) -> None:
    """Writes [2, samples] of sound to a file with no picture."""
    with open_container(file, format, tags) as container:
        audio = SoundEncoder(container, format, rate, "stereo", sound.shape[1])
        for first in range(0, sound.shape[1], rate):
            container.mux(audio.encode(sound[:, first : first + rate]))
        container.mux(audio.finish())


def _overlapped(encode: Callable[[int, av.VideoFrame], None], pictures: Iterable[av.VideoFrame]) -> None:
    """Encodes frames in order on a thread that ends with this call. An error on either side stops both."""
    waiting: deque[Future[None]] = deque()

    def in_turn(previous: Future[None] | None, index: int, picture: av.VideoFrame) -> None:
        if previous is not None:
            previous.result()  # an encoder that has failed must not be fed again
        encode(index, picture)

    worker = ThreadPoolExecutor(1, thread_name_prefix="h3-writer")
    try:
        for index, picture in enumerate(pictures):
            waiting.append(worker.submit(in_turn, waiting[-1] if waiting else None, index, picture))
            while waiting and (waiting[0].done() or len(waiting) > _WAITING_FRAMES):
                waiting.popleft().result()
        for last in waiting:
            last.result()
    finally:
        worker.shutdown(cancel_futures=True)
