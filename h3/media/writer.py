"""Writes frames and sound to a file of any format, a frame at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from types import MappingProxyType
from typing import BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from ..diffusion.geometry import FPS, GROUP_FRAMES, SAMPLE_RATE, Canvas
from .encoders import SoundEncoder, add_picture, open_container, picture_encoder, sound_rate
from .formats import DEFAULT_CRF, H264, Format
from .pixels import Pixels, to_frame
from .sound import stream_sound, track_from_array

# The VAE gives this many frames at a time, and starts on the next ones while these are encoded.
_WAITING_FRAMES = GROUP_FRAMES


def write_frames(
    file: BinaryIO,
    canvas: Canvas,
    frames: Iterable[Pixels],
    sound: NDArray[np.float32],
    crf: int = DEFAULT_CRF,
    tags: Mapping[str, str] = MappingProxyType({}),
    loops: bool = False,
    format: Format = H264,
    is_trimmed: bool = False,
) -> None:
    """Writes a video file: frames of the format's depth at 24 fps, and as much [2, samples] sound at 32 kHz.

    The frames are drawn on the caller's thread, and encoded on another meanwhile.
    """
    if (rate := sound_rate(format, SAMPLE_RATE)) != SAMPLE_RATE:
        track, length = track_from_array(sound, SAMPLE_RATE, "The sound"), sound.shape[1] * rate / SAMPLE_RATE
        sound = np.concatenate([*stream_sound(track, Fraction(0), round(length), rate, "stereo")], axis=1)
    total = sound.shape[1]
    with open_container(file, format, tags) as container:
        video = add_picture(container, format, (canvas.width, canvas.height), Fraction(FPS), crf)
        encode_picture = picture_encoder(video)
        audio = SoundEncoder(container, format, rate, "stereo", total, loops=loops, is_trimmed=is_trimmed)

        def encode(index: int, picture: av.VideoFrame) -> None:
            picture.pts, picture.time_base = index, Fraction(1, FPS)
            container.mux(encode_picture(picture))
            container.mux(audio.encode(sound[:, round(index * rate / FPS) : round((index + 1) * rate / FPS)]))

        container.mux(audio.encode(sound[:, total - audio.margin :]))
        _overlapped(encode, (to_frame(pixels, video) for pixels in frames))
        container.mux(encode_picture(None))
        container.mux([*audio.encode(sound[:, : audio.margin]), *audio.finish()])


def write_sound(file: BinaryIO, sound: NDArray[np.float32], tags: Mapping[str, str], format: Format) -> None:
    """Writes [2, samples] of sound at 32 kHz to a file with no picture."""
    with open_container(file, format, tags) as container:
        audio = SoundEncoder(container, format, SAMPLE_RATE, "stereo", sound.shape[1])
        for first in range(0, sound.shape[1], SAMPLE_RATE):
            container.mux(audio.encode(sound[:, first : first + SAMPLE_RATE]))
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
