"""The video in a file: its frames as a player shows them, on its own clock, and its sound."""

from collections.abc import Generator
from contextlib import closing
from fractions import Fraction
from functools import partial

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from ..base.errors import H3Error
from ..base.progress import Note
from ..diffusion.geometry import FPS
from .container import MediaFile, Stored, picture_stream, stated_end
from .pictures import Picture, check_size, picture_from_image
from .sound import track_from_file
from .video import Frame, Video

_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_HEIF_BRANDS = ("heic", "heix", "mif1", "avif")  # FFmpeg would show one tile of these photos
_NOTABLE_SHORTFALL = Fraction(1, 2)  # seconds

Crop = tuple[int, int, int, int]  # left, top, width and height, in stored pixels once they are upright


def video_from_file(file: MediaFile, crop: Crop | None = None) -> Video | None:
    name = file.name
    with file.open() as container:
        if container.metadata.get("major_brand") in _HEIF_BRANDS:
            raise H3Error(f"{name}: {file} is a HEIF photo, which cannot be read. Export it as JPEG or PNG.")
        stream = picture_stream(container)
        if stream is None:
            return None
        if stream.codec_context is None:
            raise H3Error(f"{name}: the video in {file} is in a codec that cannot be read. Export it as H.264.")
        check_size(name, stream.width * stream.height)
        is_avi = container.format.name == "avi"
        is_hdr = stream.codec_context.color_trc in _HDR_TRANSFERS
        index, tick, has_sound = stream.index, stream.time_base or 0, bool(container.streams.audio)
        rate = Fraction(stream.guessed_rate or stream.average_rate or FPS)
        pixel_shape, stated_seconds = Fraction(stream.sample_aspect_ratio or 1), _stated_seconds(stream)

    def refuse() -> None:
        raise file.damaged("some of its frames cannot be decoded")

    with closing(file.decode(index, None, refuse)) as decoded:
        begins, first = next(decoded, (None, None))
    if first is None:
        raise file.damaged("none of its frames can be decoded")
    origin = begins or Fraction(0)
    load = partial(_picture, name=name, pixel_shape=pixel_shape, turns=_turns(first), crop=crop)
    is_as_decoded = pixel_shape == 1 and not _turns(first) and crop is None

    def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
        end = Fraction(0)
        with closing(file.decode(index, origin + moment, refuse)) as decoded:
            for time, frame in decoded:
                start = end if time is None else time - origin
                end = start + (frame.duration * tick or 1 / rate)
                yield Frame(start, end, partial(load, frame), frame if is_as_decoded else None)
        if end < stated_seconds - _NOTABLE_SHORTFALL:
            note(f"the file is cut short: it ends at {float(end):.2f} s, not at {stated_seconds:.2f} s")

    # In an AVI both streams start together, and a late first frame is only the decoder's delay.
    track = track_from_file(file, f"{name}, its sound", Fraction(0) if is_avi else origin)
    notes = []
    if has_sound and track is None:
        notes.append(f"{name}: its sound cannot be decoded, so only the picture is used.")
    if is_hdr:
        notes.append(f"{name}: it is HDR, which H3 will see with flat colours. An SDR export looks better.")
    stored = Stored(file, index, origin) if crop is None else None
    return Video(name, rate, frames, track, notes=tuple(notes), stored=stored)


def _stated_seconds(stream: av.VideoStream) -> float:
    """0 where the file does not say."""
    end = stated_end(stream)
    return 0 if end is None else float(end - (stream.start_time or 0) * (stream.time_base or 0))


def _turns(frame: av.VideoFrame) -> list[Image.Transpose]:
    """What the display matrix asks for: quarter turns, and mirroring from a phone's front camera."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    xx, xy, _, yx, yy = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_sideways = abs(xy) > abs(xx)
    asked = {
        Image.Transpose.TRANSPOSE: is_sideways,
        Image.Transpose.FLIP_LEFT_RIGHT: (yx if is_sideways else xx) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (xy if is_sideways else yy) < 0,
    }
    return [turn for turn, is_asked in asked.items() if is_asked]


def _picture(
    frame: av.VideoFrame, name: str, pixel_shape: Fraction, turns: list[Image.Transpose], crop: Crop | None
) -> Picture:
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    pixels = frame.to_ndarray(
        format="rgba" if has_alpha else "rgb24",
        # PyAV 16 heeds the frame's colour tags only if they differ from those asked for.
        dst_colorspace=Colorspace.FCC,
        src_color_range=frame.color_range,
        dst_color_range=ColorRange.JPEG,
    )
    picture = picture_from_image(Image.fromarray(pixels), name)
    if (width := max(round(frame.width * pixel_shape), 1)) != frame.width:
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


def cropped(picture: Picture, crop: Crop, stored_size: tuple[int, int]) -> Picture:
    """The crop was measured on `stored_size`, from which a picture differs if its pixels were made square."""
    left, top, width, height = crop
    scales = [side / stored for side, stored in zip(picture.image.size, stored_size, strict=True)] * 2
    left, top, right, bottom = (
        round(edge * scale) for edge, scale in zip((left, top, left + width, top + height), scales, strict=True)
    )
    image = picture.image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    return picture.changed(image, f"cropped to {image.width}×{image.height}")
