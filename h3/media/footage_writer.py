"""Writes an edited or extended video to a file, at its own size and rates. An MP4 copies unchanged streams."""

import heapq
import math
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import chain, pairwise
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from ..base.reporting import Note, Progress, no_notes
from .colour import UNTAGGED
from .container import Stored, is_transparent
from .footage import Composite, Footage, FramesFrom
from .formats import H264, FileFormat
from .pixels import BT709, MATRICES, bits_of, blended, to_frame
from .sound import Track
from .time_range import WHOLE
from .video import Video
from .writer import SoundEncoder, add_picture, open_container, picture_encoder, sound_rate, tag_for_apple

Packets = Generator["av.Packet[Any]", None, None]

_COPIED_FORMATS = "mov", "matroska"  # in the others, packets lack the times or the form that an MP4 needs
_LAYOUTS = {1: "mono", 6: "5.1", 8: "7.1"}  # by channels. The rest become stereo
_LEAST_TICKS = 10_000  # in a second, for video whose frame rate varies


def write_footage(
    file: BinaryIO,
    footage: Footage,
    frames_from: FramesFrom,
    film_frames: int,
    film_sound: NDArray[np.float32],
    *,
    crf: int,
    tags: Mapping[str, str],
    progress: Progress,
    note: Note,
    format: FileFormat = H264,
) -> None:
    """Writes the user's video to a file, with the film's picture and sound laid over it.

    `frames_from` gives pixels of the format's depth, and is not called for a format of sound alone.
    """
    video, end = footage.video, footage.end(film_frames)
    copies = () if footage.trimmed_to else format.copies
    with open_container(file, format, tags) as container, ExitStack() as readers:
        streams = []
        stored = _copyable(video, copies) if footage.keeps_picture else None
        if stored:
            streams.append(_copied(container, stored))
        elif format.picture is not None:
            if footage.keeps_picture:
                note(f"{video.name}: its picture cannot be copied into this file, so it was encoded again.")
            layers = readers.enter_context(closing(footage.layers(frames_from, film_frames)))
            stream = _picture_stream(container, format, footage, crf, note)
            streams.append(_encoded_picture(stream, format.bits, layers, end, bool(footage.trimmed_to)))
        stored = _copyable(video.track, copies) if video.track and not footage.sounds else None
        if stored:
            streams.append(_copied(container, stored))
        elif footage.has_sound:
            streams.append(_encoded_sound(container, format, footage, film_sound, end))
        # In the order of their times, or the muxer would hold one stream while it waits for the other.
        total, done = math.ceil(end), -1
        for packet in heapq.merge(*(readers.enter_context(closing(each)) for each in streams), key=_time):
            second = min(max(0, int(_time(packet))), total - 1)
            if second > done:
                done = second
                progress(done, total)
            container.mux(packet)
        progress(total, total)


def _time(packet: "av.Packet[Any]") -> Fraction:
    return (packet.dts or 0) * (packet.time_base or Fraction(0))


def _copyable(media: Video | Track, codecs: tuple[str, ...]) -> Stored | None:
    if media.stored is None or media.time_range != WHOLE:
        return None
    with media.stored.file.open() as source:
        stream = source.streams[media.stored.stream]
        assert stream.codec_context is not None
        fits = stream.codec_context.codec.canonical_name in codecs and not is_transparent(stream)
        fits = fits and source.format.name.startswith(_COPIED_FORMATS)
        # Matroska lets a capture device stamp two packets alike, and an MP4 does not.
        times = (packet.dts for packet in source.demux(stream) if packet.size and packet.dts is not None)
        fits = fits and all(earlier < later for earlier, later in pairwise(times))
    return media.stored if fits else None


def _copied(container: OutputContainer, stored: Stored) -> Packets:
    with stored.file.open() as source:
        template = source.streams[stored.stream]
        stream = container.add_stream_from_template(template, opaque=True)
        tag_for_apple(stream)

    def packets() -> Packets:
        with stored.file.open() as source:
            for packet in source.demux(source.streams[stored.stream]):
                if packet.size and packet.pts is not None:
                    shift = round(stored.origin / packet.time_base)
                    packet.pts -= shift
                    if packet.dts is not None:
                        packet.dts -= shift
                    packet.stream = stream
                    yield packet

    return packets()


def _picture_stream(
    container: OutputContainer, format: FileFormat, footage: Footage, crf: int, note: Note
) -> av.VideoStream:
    video = footage.video
    with closing(video.frames(Fraction(0), no_notes)) as frames:
        first = next(frames).decoded
    rate = video.rate.limit_denominator(1001)
    stream = add_picture(container, format, footage.size, rate, crf)
    tags = stream.codec_context
    tags.time_base = Fraction(1, rate.numerator * math.ceil(_LEAST_TICKS / rate.numerator))
    if footage.trimmed_to or not footage.has_steady_ends():
        tags.max_b_frames = 0  # an MP4 states its length in decoding order, which differs if the rate varies
    if format.picture is not None and tags.pix_fmt != format.picture.pixels:
        note(f"{video.name}: with a side of odd length it is written as 4:4:4, which few browsers play.")
    # H.264 keeps the video's own colours, so that its pixels need no conversion.
    if format is H264 and first and first.format.name == tags.pix_fmt and first.colorspace in MATRICES:
        tags.colorspace, tags.color_range = first.colorspace, first.color_range
    if video.is_recoloured:
        note(f"{video.name}: all of it is written as SDR in BT.709, so that the new part matches the rest.")
    if video.stored is not None:
        with video.stored.file.open() as source:
            own: Any = source.streams[video.stored.stream].codec_context
            is_tagged = own.color_trc != UNTAGGED or (format is H264 and tags.colorspace != BT709)
            if is_tagged and not video.is_recoloured:
                tags.color_primaries, tags.color_trc = own.color_primaries, own.color_trc
            had = max(part.bits for part in own.format.components)
        kept = 8 if first is None else format.bits  # turning and cropping are done in 8 bits
        if had > kept:
            note(f"{video.name}: it is written with {kept} bits to a colour, fewer than it had.")
    return stream


def _encoded_picture(
    stream: av.VideoStream, bits: int, layers: Iterable[Composite], end: Fraction, is_trimmed: bool
) -> Packets:
    tick, rate = stream.codec_context.time_base, stream.codec_context.framerate
    usual = round(1 / (rate * tick))
    lengths: dict[int | None, int] = {}

    def lasting(packets: Iterable["av.Packet[Any]"]) -> Packets:
        for packet in packets:
            packet.duration = lengths.get(packet.pts, usual)  # or the last frame has none
            yield packet

    encode, last = picture_encoder(stream), -1
    for frame, following in pairwise(chain(layers, [None])):
        assert frame is not None
        picture = _picture(frame, stream, bits)
        picture.pts = last = max(last + 1, round(frame.start / tick))
        picture.time_base, picture.pict_type = tick, PictureType.NONE
        if following is None:  # a screen recording may end on a frame that stands for seconds
            left = round(end / tick) - last
            lengths[last] = max(1, left) if is_trimmed or left > 2 * usual else usual
        yield from lasting(encode(picture))
    yield from lasting(encode(None))


def _picture(layers: Composite, stream: av.VideoStream, bits: int) -> av.VideoFrame:
    """Composites a frame for the encoder. Where they can, the video's own pixels never pass through RGB."""
    tags = stream.codec_context
    own = None if layers.own is None else layers.own.decoded
    form = tags.width, tags.height, tags.colorspace, tags.color_range or ColorRange.MPEG
    if (
        own is None
        or not own.format.name.startswith(("yuv4", "yuvj4"))
        or (own.width, own.height, own.colorspace, own.color_range or ColorRange.MPEG) != form
    ):
        return to_frame(layers.pixels(bits), stream)
    own = own.reformat(format=tags.pix_fmt)
    if layers.made is None:
        return own
    picture = to_frame(layers.made, stream)
    if layers.alpha is not None:
        for over, under in zip(_planes(picture), _planes(own), strict=True):
            over[:] = blended(over, under, layers.alpha)
    return picture


def _planes(frame: av.VideoFrame) -> list[NDArray[Any]]:
    kind = np.uint16 if bits_of(frame) > 8 else np.uint8
    planes: Any = frame.planes
    return [np.frombuffer(plane, kind).reshape(plane.height, -1)[:, : plane.width] for plane in planes]


def _sound_form(track: Track | None, otherwise: int) -> tuple[int, str]:
    """Returns the sample rate and channel layout to write: the track's own, or stereo for a rare layout."""
    if track is not None:
        with closing(track.blocks(Fraction(0), no_notes)) as blocks:
            for block in blocks:
                return block.rate, _LAYOUTS.get(block.samples.shape[1], "stereo")
    return otherwise, "stereo"


def _encoded_sound(
    container: OutputContainer,
    format: FileFormat,
    footage: Footage,
    film_sound: NDArray[np.float32],
    end: Fraction,
) -> Packets:
    own_rate, layout = _sound_form(footage.video.track, footage.film_sample_rate)
    rate = sound_rate(format, own_rate)
    total = round(end * rate)
    is_trimmed = footage.trimmed_to is not None
    loops = footage.loops and not is_trimmed
    audio = SoundEncoder(container, format, rate, layout, total, loops=loops, is_trimmed=is_trimmed)

    def packets() -> Packets:
        for part in filter(None, (range(total - audio.margin, total), range(total), range(audio.margin))):
            with closing(footage.mix(film_sound, part, rate, layout)) as pieces:
                for samples in pieces:
                    yield from audio.encode(samples)
        yield from audio.finish()

    return packets()
