"""Writes frames and sound a frame at a time: to a file of any format, or as numbered PNGs."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from types import MappingProxyType
from typing import BinaryIO

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..base.errors import H3Error
from ..base.files import whole_file
from ..base.progress import Note
from ..diffusion.geometry import FPS, GROUP_FRAMES, SAMPLE_RATE, Canvas
from .encoders import SoundEncoder, add_picture, open_container, picture_encoder, sound_rate
from .formats import DEFAULT_CRF, H264, NUMBERED, FileFormat
from .pixels import BT709, RGB, Pixels, to_frame
from .sound import stream_sound, track_from_array

# The VAE gives this many frames at a time, and starts on the next ones while these are encoded.
_WAITING_FRAMES = GROUP_FRAMES
# Narrower than ffmpeg's, so that `50%done.png` and `my%20dog.png` stay the names of stills.
_NUMBER = re.compile(r"%(0[1-9])d|%d(?![^\W\d_])")
_COLOUR_TAGS = bytes([BT709, BT709, RGB, 1])  # primaries, transfer, matrix, and the full range
_QUICK = 3  # zlib's level. Its usual 6 takes several times as long over a film, for a little less


def write_frames(
    file: BinaryIO,
    canvas: Canvas,
    frames: Iterable[Pixels],
    sound: NDArray[np.float32],
    crf: int = DEFAULT_CRF,
    tags: Mapping[str, str] = MappingProxyType({}),
    loops: bool = False,
    format: FileFormat = H264,
    is_trimmed: bool = False,
) -> None:
    """Writes a video file: frames of the format's depth at 24 fps, and as much [2, samples] sound at 32 kHz.

    The frames are drawn on the caller's thread, and encoded on another meanwhile.
    """
    rate = sound_rate(format, SAMPLE_RATE)
    if rate != SAMPLE_RATE:
        track = track_from_array(sound, SAMPLE_RATE, "The sound")
        length = sound.shape[1] * rate / SAMPLE_RATE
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


def write_sound(
    file: BinaryIO, sound: NDArray[np.float32], tags: Mapping[str, str], format: FileFormat
) -> None:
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


def is_numbered(path: Path) -> bool:
    return path.suffix.lower() == NUMBERED.suffix and bool(_NUMBER.search(path.name))


def frame_path(pattern: Path, number: int) -> Path:
    before, digits, after = _parts(pattern)
    return pattern.with_name(f"{before}{number:0{digits}}{after}")


def existing_frames(pattern: Path) -> dict[int, Path]:
    """Finds the existing files that match a numbered pattern in any letter case, keyed by frame number."""
    before, _, after = _parts(pattern)
    name = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}", re.IGNORECASE)
    matches = (name.fullmatch(path.name) for path in pattern.parent.glob("*"))
    numbers = sorted({int(match[1]) for match in matches if match} - {0})
    return {number: frame_path(pattern, number) for number in numbers if frame_path(pattern, number).exists()}


def write_numbered(pattern: Path, frames: Iterable[Pixels], tags: Mapping[str, str], note: Note) -> None:
    info = PngInfo()
    info.add(b"cICP", _COLOUR_TAGS)
    for key, text in tags.items():
        info.add_text(key, text)
    # No older frame is replaced until all are made. The system removes this file, even after a kill.
    try:
        with TemporaryFile(dir=pattern.parent) as draft:
            ends = [0]
            for pixels in frames:
                Image.fromarray(pixels).save(draft, "PNG", pnginfo=info, compress_level=_QUICK)
                ends.append(draft.tell())
            draft.seek(0)
            for number, (start, end) in enumerate(pairwise(ends), start=1):
                with whole_file(frame_path(pattern, number)) as file:
                    file.write(draft.read(end - start))
    except OSError as error:
        raise H3Error(f"Cannot write {pattern}: {error.strerror or error}.") from None
    if older := [path for number, path in existing_frames(pattern).items() if number >= len(ends)]:
        note(
            f"Warning: {len(older)} older frames, from {older[0].name} on, follow the {len(ends) - 1} that "
            "were written. Remove them, or an editor will take them for more of this film."
        )


def _parts(pattern: Path) -> tuple[str, int, str]:
    before, digits, *after = _NUMBER.split(pattern.name)
    if len(after) > 1:
        raise H3Error(f"{pattern} has more than one place for a frame's number. Use a name like f_%05d.png.")
    return before, int(digits or 1), after[0]
