"""The MP4 writer: H.264 in tagged BT.709 and AAC, fed a frame at a time."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace
from numpy.typing import NDArray

from ..base.errors import H3Error
from ..diffusion.geometry import FPS, GROUP_FRAMES, SAMPLE_RATE, Canvas, samples_in

SETTINGS_KEY = "h3pack"  # in the metadata: what made the clip, as JSON
_VERSION_KEY, _VERSION = "h3pack_format_version", "1"
DEFAULT_CRF = 18
MIN_CRF, MAX_CRF = 1, 51  # 0 needs a lossless profile that browsers do not play
SOUND_BIT_RATE = 192_000
# AAC smears a sound that starts or stops at once, which clicks in a loop. So the encoder also hears this many
# samples from across the join, before the start and after the end, and the file does not play them.
LOOP_MARGIN = 8 * 1024
BT709 = 1  # its code for primaries, transfer and matrix alike
# Durations in the file's own clock; this one counts both frames and samples without rounding.
_MOVIE_TIMESCALE = 96_000
# The VAE gives this many frames at a time, and starts on the next ones while these are encoded.
_WAITING_FRAMES = GROUP_FRAMES
_LOOKAHEAD_FRAMES = 20  # half of x264's own choice, since each one is memory


def check_crf(crf: int) -> None:
    if not MIN_CRF <= crf <= MAX_CRF:
        raise H3Error(
            f"A crf of {crf} is out of range: use {MIN_CRF} (best) to {MAX_CRF}; {DEFAULT_CRF} is usual."
        )


def write_mp4(
    file: BinaryIO,
    canvas: Canvas,
    frames: Iterable[NDArray[np.uint8]],
    sound: NDArray[np.float32],
    crf: int = DEFAULT_CRF,
    settings: Mapping[str, Any] | None = None,
    loops: bool = False,
) -> None:
    """Encodes [height, width, 3] RGB frames at 24 fps, and as much [2, samples] sound at 32 kHz.

    The frames are drawn on the caller's thread, and encoded on another meanwhile.
    """
    with open_mp4(file, settings) as container:
        video = add_h264(container, (canvas.width, canvas.height), Fraction(FPS), crf)
        audio = container.add_stream("aac", rate=SAMPLE_RATE, layout="stereo")
        audio.bit_rate = SOUND_BIT_RATE

        def encode(index: int, picture: av.VideoFrame) -> None:
            picture.pts, picture.time_base = index, Fraction(1, FPS)
            container.mux(video.encode(picture))

            start = samples_in(index)
            container.mux(encode_sound(audio, sound[:, start : samples_in(index + 1)], start, total))

        total = sound.shape[1]
        if loops:
            container.mux(encode_sound(audio, sound[:, -LOOP_MARGIN:], -LOOP_MARGIN, total))
        _overlapped(encode, map(_to_picture, frames))
        container.mux(video.encode(None))
        if loops:
            container.mux(encode_sound(audio, sound[:, :LOOP_MARGIN], total, total))
        container.mux(encode_sound(audio, None, total, total))


def encode_sound(
    stream: av.AudioStream, samples: NDArray[np.float32] | None, start: int, total: int
) -> "list[av.Packet[Any]]":
    """Encodes [channels, samples] from sample `start` on, or with None the rest. Nothing outlasts `total`."""
    piece = None
    if samples is not None:
        piece = av.AudioFrame.from_ndarray(
            np.ascontiguousarray(samples), format="fltp", layout=stream.layout.name
        )
        piece.sample_rate, piece.pts, piece.time_base = stream.rate, start, Fraction(1, stream.rate)
    packets = [packet for packet in stream.encode(piece) if (packet.pts or 0) < total]
    for packet in packets:
        packet.duration = min(packet.duration or 0, total - (packet.pts or 0))
    return packets


def add_h264(container: OutputContainer, size: tuple[int, int], rate: Fraction, crf: int) -> av.VideoStream:
    options = {"crf": str(crf), "rc-lookahead": str(_LOOKAHEAD_FRAMES)}
    video = container.add_stream("libx264", rate=rate, options=options)
    video.width, video.height, video.pix_fmt = *size, "yuv420p"
    tags = video.codec_context
    tags.colorspace = tags.color_primaries = tags.color_trc = BT709
    tags.color_range = ColorRange.MPEG
    return video


def _to_picture(pixels: NDArray[np.uint8]) -> av.VideoFrame:
    """A copy, of half the size."""
    return av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
        format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
    )


def _overlapped(encode: Callable[[int, av.VideoFrame], None], pictures: Iterable[av.VideoFrame]) -> None:
    """Encodes each in turn on a thread that ends with this call. An error on either side stops both."""
    waiting: deque[Future[None]] = deque()

    def in_turn(previous: Future[None] | None, index: int, picture: av.VideoFrame) -> None:
        if previous is not None:
            previous.result()  # an encoder that has failed must not be fed again
        encode(index, picture)

    worker = ThreadPoolExecutor(1, thread_name_prefix="h3-mp4")
    try:
        for index, picture in enumerate(pictures):
            waiting.append(worker.submit(in_turn, waiting[-1] if waiting else None, index, picture))
            while waiting and (waiting[0].done() or len(waiting) > _WAITING_FRAMES):
                waiting.popleft().result()
        for last in waiting:
            last.result()
    finally:
        worker.shutdown(cancel_futures=True)


@contextmanager
def open_mp4(file: BinaryIO, settings: Mapping[str, Any] | None) -> Iterator[OutputContainer]:
    options = {"movie_timescale": str(_MOVIE_TIMESCALE), "movflags": "use_metadata_tags"}
    container = av.open(file, "w", format="mp4", options=options)
    try:
        if settings:
            container.metadata.update({SETTINGS_KEY: json.dumps(settings), _VERSION_KEY: _VERSION})
        yield container
    except BaseException:
        # After a failed write, closing fails too, and its error would hide the cause.
        with suppress(av.FFmpegError, OSError):
            container.close()
        raise
    container.close()
