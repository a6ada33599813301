"""Opens a video file: its frames as a player shows them, on the file's own clock, and its sound."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from functools import partial
from io import BytesIO
from itertools import chain, groupby
from typing import Any, NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import ColorRange
from PIL import Image

from ..base.reporting import H3Error, Note
from ..diffusion.geometry import FPS
from .colour import FULL, UNTAGGED, Signal
from .container import MediaFile, Stored, picture_stream, stated_end
from .inventory import take_inventory
from .pictures import Picture, check_size, picture_from_image, png_profile
from .pixels import BT709, FFMPEGS_WHITE, filter_graph, to_pixels
from .sound import track_from_file
from .video import Frame, Video

_MOST_SD = 1279, 576  # width and height. Players take larger video that has no tag for BT.709
_NOTABLE_SHORTFALL = Fraction(1, 2)  # seconds
_SIDE_DATA_KINDS = 48  # FFmpeg 8.1 has 32
_TURNING = {
    Image.Transpose.TRANSPOSE: ("transpose", "cclock_flip"),
    Image.Transpose.FLIP_LEFT_RIGHT: ("hflip", ""),
    Image.Transpose.FLIP_TOP_BOTTOM: ("vflip", ""),
}

Crop = tuple[int, int, int, int]  # left, top, width and height, in stored pixels once they are upright


class _Showing(NamedTuple):
    """The colour, shape, rotation and crop settings that turn a decoded frame into what a player shows."""

    signal: Signal
    profile: bytes | None
    pixel_shape: Fraction
    turns: list[Image.Transpose]
    crop: Crop | None


class Timed(NamedTuple):
    start: Fraction
    end: Fraction
    frame: av.VideoFrame
    was_interlaced: bool = False


def video_from_file(file: MediaFile, crop: Crop | None = None, keeps_alpha: bool = False) -> Video | None:
    name = file.name
    with file.open() as container:
        stream = picture_stream(container)
        if stream is None:
            return None
        if stream.codec_context is None:
            raise H3Error(f"{name}: the video in {file} is in a codec that cannot be read. Export it as H.264.")
        tags = stream.codec_context
        check_size(name, tags.width * tags.height)
        is_avi = container.format.name == "avi"
        signal, stated_matrix = Signal(tags.color_primaries, tags.color_trc), tags.colorspace
        index, tick, has_sound = stream.index, stream.time_base or 0, bool(container.streams.audio)
        rate = _fraction(stream.guessed_rate or stream.average_rate or FPS)
        pixel_shape = _fraction(stream.sample_aspect_ratio or 1)
        ends_at = stated_end(stream)
        stated_seconds = 0 if ends_at is None else float(ends_at - (stream.start_time or 0) * tick)

    def refuse() -> None:
        raise file.damaged("some of its frames cannot be decoded")

    with closing(file.decode(index, None, refuse)) as decoded:
        begins, first = next(decoded, (None, None))
    if first is None:
        raise file.damaged("none of its frames can be decoded")
    origin = begins or Fraction(0)
    turns, profile = _turns_and_profile(file, index, first)
    profile = None if signal.change else profile
    is_hd = first.width > _MOST_SD[0] or first.height > _MOST_SD[1]
    guesses_hd = is_hd and stated_matrix == first.colorspace == UNTAGGED and _is_yuv(first)
    matrix = BT709 if guesses_hd else stated_matrix
    showing = _Showing(signal, profile, pixel_shape, turns, crop)
    load = partial(_picture, name, showing, keeps_alpha)
    is_recoloured = bool(signal.change or profile)
    is_as_stored = pixel_shape == 1 and not turns and crop is None and not profile

    def timed(decoded: Iterable[tuple[Fraction | None, av.VideoFrame]]) -> Iterator[Timed]:
        end = Fraction(0)
        for time, frame in decoded:
            start = end if time is None else time - origin
            end = start + (frame.duration * tick or 1 / rate)
            if frame.colorspace == UNTAGGED:
                frame.colorspace = matrix
            yield Timed(start, end, frame)

    def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
        end, has_told = Fraction(0), False
        with closing(file.decode(index, origin + moment, refuse)) as decoded:
            for start, end, frame, was_interlaced in deinterlaced(timed(decoded)):
                if was_interlaced and not has_told:
                    note("deinterlaced")
                    has_told = True
                shaped = None if profile else partial(_shaped, showing, frame)
                is_copy = is_as_stored and not was_interlaced
                yield Frame(start, end, partial(load, frame), shaped, is_recoloured, is_copy)
        if end < stated_seconds - _NOTABLE_SHORTFALL:
            note(f"the file is cut short: it ends at {float(end):.2f} s, not at {stated_seconds:.2f} s")

    # In an AVI both streams start together, and a late first frame is only the decoder's delay.
    track = track_from_file(file, f"{name}, its sound", Fraction(0) if is_avi else origin)
    notes = []
    if has_sound and track is None:
        notes.append(f"{name}: its sound cannot be decoded, so only the picture is used.")
    if guesses_hd:
        notes.append(f"{name}: it has no colour tag, and is read as BT.709, as players read HD.")
    stored = Stored(file, index, origin) if crop is None else None
    heard = track.stored.stream if track and track.stored else None
    inventory = take_inventory(file, index, origin, first.format.name, heard)
    return Video(
        name,
        rate,
        frames,
        track,
        notes=tuple(notes),
        stored=stored,
        is_recoloured=is_recoloured,
        inventory=inventory,
    )


def _fraction(ratio: Any) -> Fraction:
    """Gives one of PyAV's ratios as a `Fraction`. From PyAV 19 on, they are a class of its own."""
    return Fraction(ratio.numerator, ratio.denominator)


def _is_yuv(frame: av.VideoFrame) -> bool:
    return not frame.format.is_rgb and len(frame.format.components) >= 3


def _picture(name: str, showing: _Showing, keeps_alpha: bool, frame: av.VideoFrame) -> Picture:
    signal, profile, pixel_shape, turns, crop = showing
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    if signal.change:
        is_limited = _is_yuv(frame) and frame.color_range != ColorRange.JPEG
        codes = to_pixels(frame, "gbrap16le" if has_alpha else "gbrp16le")
        pixels = signal.to_standard(codes, FFMPEGS_WHITE if is_limited else FULL)
    else:
        pixels = to_pixels(frame, "rgba" if has_alpha else "rgb24")
    image = Image.fromarray(pixels)
    if profile:
        image.info["icc_profile"] = profile
    picture = Picture(name, image) if keeps_alpha else picture_from_image(image, name)
    if signal.change:
        picture = picture.changed(picture.image, signal.change)
    width = max(round(frame.width * pixel_shape), 1)
    if width != frame.width:
        check_size(name, width * frame.height)
        square = picture.image.resize((width, frame.height), Image.Resampling.LANCZOS)
        picture = picture.changed(square, "its pixels were made square")
    image = picture.image
    for turn in turns:
        image = image.transpose(turn)
    if turns:
        picture = picture.changed(image, "turned upright by its rotation tag")
    stored = (frame.height, frame.width) if Image.Transpose.TRANSPOSE in turns else (frame.width, frame.height)
    return picture if crop is None else cropped(picture, crop, stored)


def _shaped(showing: _Showing, frame: av.VideoFrame) -> av.VideoFrame:
    """Makes a decoded frame's pixels square, and turns and crops it, keeping its colours and depth."""
    stored, size = (frame.width, frame.height), (max(round(frame.width * showing.pixel_shape), 1), frame.height)
    filters = [] if size == stored else [("scale", f"{size[0]}:{size[1]}:flags=lanczos")]
    filters += [_TURNING[turn] for turn in showing.turns]
    if Image.Transpose.TRANSPOSE in showing.turns:
        stored, size = stored[::-1], size[::-1]
    if showing.crop is not None:
        left, top, right, bottom = _box(showing.crop, size, stored)
        filters.append(("crop", f"{right - left}:{bottom - top}:{left}:{top}:exact=1"))
    if not filters:
        return frame
    graph = filter_graph(_form(frame), *filters, ("copy", ""))  # a flip alone leaves its rows in reverse
    graph.vpush(frame)
    return graph.vpull()


def cropped(picture: Picture, crop: Crop, stored_size: tuple[int, int]) -> Picture:
    """Crops a picture by a box measured on `stored_size`, which differs if the pixels were made square."""
    image = picture.image.crop(_box(crop, picture.image.size, stored_size))
    return picture.changed(image, f"cropped to {image.width}×{image.height}")


def _box(crop: Crop, size: tuple[int, int], stored_size: tuple[int, int]) -> tuple[int, int, int, int]:
    left, top, width, height = crop
    across, down = size[0] / stored_size[0], size[1] / stored_size[1]
    right, bottom = round((left + width) * across), round((top + height) * down)
    left, top = round(left * across), round(top * down)
    return left, top, max(right, left + 1), max(bottom, top + 1)


def deinterlaced(frames: Iterable[Timed]) -> Iterator[Timed]:
    """Yields a video's frames, deinterlacing those tagged as interlaced. A broadcast may mix both kinds."""
    for form, run in groupby(frames, lambda timed: _interlaced_form(timed.frame)):
        yield from _filtered(form, run)


def _interlaced_form(frame: av.VideoFrame) -> str | None:
    return _form(frame) if frame.interlaced_frame else None


def _form(frame: av.VideoFrame) -> str:
    return (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1:"
        f"colorspace={frame.colorspace}:range={frame.color_range}"
    )


def _filtered(form: str | None, frames: Iterable[Timed]) -> Iterator[Timed]:
    if form is None:
        yield from frames
        return
    graph = filter_graph(form, ("bwdif", "mode=send_frame"))
    waiting: deque[Timed] = deque()  # the filter needs the next frame to finish this one
    for timed in chain(frames, [None]):
        if timed is not None:
            waiting.append(timed)
        graph.vpush(None if timed is None else timed.frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while waiting:
                frame = graph.vpull()
                yield waiting.popleft()._replace(frame=frame, was_interlaced=True)


def _turns_and_profile(
    file: MediaFile, index: int, frame: av.VideoFrame
) -> tuple[list[Image.Transpose], bytes | None]:
    """Reads how a video is turned upright, and its ICC profile, given its first frame."""
    with file.open() as container:
        stream = container.streams[index]
        assert stream.codec_context is not None
        codec = stream.codec_context.name
        if codec not in ("png", "apng"):
            tags = _side_data(frame, Type.DISPLAYMATRIX, Type.ICC_PROFILE)
            return _turns(tags.get(Type.DISPLAYMATRIX)), tags.get(Type.ICC_PROFILE)
        packet = BytesIO(bytes(next(container.demux(stream))))
    with file.read() as whole:
        profile = png_profile(whole if codec == "apng" else packet)
    return _turns(_side_data(frame, Type.DISPLAYMATRIX).get(Type.DISPLAYMATRIX)), profile


def _side_data(frame: av.VideoFrame, *kinds: Type) -> dict[Type, bytes]:
    """Returns a frame's side data of the given kinds.

    FFmpeg first removes all other kinds: PyAV raises on those that it has no name for, such as EXIF, and a
    PNG's profile crashes the process.
    """
    others = set(range(_SIDE_DATA_KINDS)) - {kind.value for kind in kinds}
    form = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
    graph = filter_graph(form, *(("sidedata", f"delete:type={other}") for other in others))
    graph.vpush(frame)
    found = graph.vpull().side_data
    return {kind: bytes(found[kind.name]) for kind in kinds if found.get(kind.name) is not None}


def _turns(matrix: bytes | None) -> list[Image.Transpose]:
    """Returns the transposes that a display matrix asks for: quarter turns, and a front camera's mirroring."""
    if matrix is None:
        return []
    xx, xy, _, yx, yy = np.frombuffer(matrix, np.int32)[:5].tolist()
    is_sideways = abs(xy) > abs(xx)
    asked = {
        Image.Transpose.TRANSPOSE: is_sideways,
        Image.Transpose.FLIP_LEFT_RIGHT: (yx if is_sideways else xx) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (xy if is_sideways else yy) < 0,
    }
    return [turn for turn, is_asked in asked.items() if is_asked]
