"""An edited or extended video as an MP4, at its own size and rates. A stream that did not change is copied."""

import heapq
import math
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from fractions import Fraction
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace
from numpy.typing import NDArray
from PIL import Image

from ..base.progress import Note, Progress, no_notes
from ..diffusion.geometry import SAMPLE_RATE
from .container import Stored
from .footage import Footage, FramesFrom, Layers
from .mp4 import BT709, LOOP_MARGIN, SOUND_BIT_RATE, add_h264, encode_sound, open_mp4
from .sound import Track
from .video import Video
from .window import WHOLE

Packets = Generator["av.Packet[Any]", None, None]

# Not Opus, whose start is trimmed in another way in each kind of file.
_COPIED_CODECS = "h264", "hevc", "av1", "vp9", "mpeg4", "aac", "mp3", "ac3", "eac3", "flac", "alac"
_COPIED_FORMATS = "mov", "matroska"  # in the others, packets lack the times or the form that an MP4 needs
_AAC_RATES = 8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 64_000, 88_200, 96_000
_USUAL_RATE = 48_000
_AAC_LAYOUTS = {1: "mono", 6: "5.1", 8: "7.1"}  # by channels. The rest become stereo
_UNTAGGED = 2
# By a frame's tag. Untagged video is read as BT.601, so what is laid over it must be written so.
_MATRICES = {BT709: Colorspace.ITU709, **dict.fromkeys((_UNTAGGED, 5, 6), Colorspace.ITU601)}
_LEAST_TICKS = 10_000  # in a second, for video whose frame rate varies


def write_footage(
    file: BinaryIO,
    footage: Footage,
    frames_from: FramesFrom,
    film_frames: int,
    film_sound: NDArray[np.float32],
    *,
    crf: int,
    settings: Mapping[str, Any],
    progress: Progress,
    note: Note,
) -> None:
    video, end = footage.video, footage.end(film_frames)
    with open_mp4(file, settings) as container, ExitStack() as readers:
        streams = []
        if footage.keeps_picture and (stored := _copyable(video)):
            streams.append(_copied(container, stored))
        else:
            if footage.keeps_picture:
                note(
                    f"{video.name}: its picture cannot be copied into an MP4 as it is, so it was encoded again."
                )
            layers = readers.enter_context(closing(footage.layers(frames_from, film_frames)))
            streams.append(_encoded_picture(container, footage, layers, crf, note))
        if not footage.sounds and video.track and (stored := _copyable(video.track)):
            streams.append(_copied(container, stored))
        elif footage.has_sound:
            streams.append(_encoded_sound(container, footage, film_sound, end))
        # In the order of their times, or the muxer would hold one stream while it waits for the other.
        total, done = math.ceil(end), -1
        for packet in heapq.merge(*(readers.enter_context(closing(each)) for each in streams), key=_time):
            if (second := min(max(0, int(_time(packet))), total - 1)) > done:
                progress(done := second, total)
            container.mux(packet)
        progress(total, total)


def _time(packet: "av.Packet[Any]") -> Fraction:
    return (packet.dts or 0) * (packet.time_base or Fraction(0))


def _copyable(media: Video | Track) -> Stored | None:
    if media.stored is None or media.window != WHOLE:
        return None
    with media.stored.file.open() as source:
        codec = source.streams[media.stored.stream].codec_context.codec.canonical_name
        fits = codec in _COPIED_CODECS and source.format.name.startswith(_COPIED_FORMATS)
    return media.stored if fits else None


def _copied(container: OutputContainer, stored: Stored) -> Packets:
    with stored.file.open() as source:
        template = source.streams[stored.stream]
        stream = container.add_stream_from_template(template, opaque=True)
        if template.codec_context.codec.canonical_name == "hevc":
            stream.codec_context.codec_tag = "hvc1"  # Apple's players open no other

    def packets() -> Packets:
        with stored.file.open() as source:
            for packet in source.demux(source.streams[stored.stream]):
                if packet.size and packet.pts is not None:
                    shift = round(stored.origin / packet.time_base)
                    packet.pts, packet.dts = (
                        packet.pts - shift,
                        None if packet.dts is None else packet.dts - shift,
                    )
                    packet.stream = stream
                    yield packet

    return packets()


def _encoded_picture(
    container: OutputContainer, footage: Footage, layers: Iterable[Layers], crf: int, note: Note
) -> Packets:
    with closing(footage.own_frames()) as frames:
        first = next(frames)[1].decoded
    rate = footage.video.rate.limit_denominator(1001)
    tick = Fraction(1, rate.numerator * math.ceil(_LEAST_TICKS / rate.numerator))
    stream = add_h264(container, footage.size, rate, crf)
    tags = stream.codec_context
    tags.time_base = tick
    if any(side % 2 for side in footage.size):
        stream.pix_fmt = "yuv444p"
        note(
            f"{footage.video.name}: with a side of odd length it is written as 4:4:4, which few browsers play."
        )
    if first is not None and max(part.bits for part in first.format.components) > 8:
        note(f"{footage.video.name}: it is written with 8 bits to a colour, fewer than it had.")
    if first is not None and first.format.name == stream.pix_fmt and first.colorspace in _MATRICES:
        tags.colorspace, tags.color_range = first.colorspace, first.color_range
    if footage.video.stored is not None:
        with footage.video.stored.file.open() as source:
            own: Any = source.streams[footage.video.stored.stream].codec_context
            if own.color_trc != _UNTAGGED or tags.colorspace != BT709:
                tags.color_primaries, tags.color_trc = own.color_primaries, own.color_trc

    def packets() -> Packets:
        last = -1
        for frame in layers:
            picture = _picture(frame, stream)
            picture.pts = last = max(last + 1, round(frame.start / tick))
            picture.time_base, picture.pict_type = tick, PictureType.NONE
            yield from lasting(stream.encode(picture))
        yield from lasting(stream.encode(None))

    def lasting(packets: Iterable["av.Packet[Any]"]) -> Packets:
        for packet in packets:
            packet.duration = round(1 / (rate * tick))  # or the last frame would have no length
            yield packet

    return packets()


def _picture(layers: Layers, stream: av.VideoStream) -> av.VideoFrame:
    """Where it can, the video's own pixels reach the encoder as they were decoded, never through RGB."""
    tags, own = stream.codec_context, None if layers.own is None else layers.own.decoded
    form = tags.pix_fmt, tags.width, tags.height, tags.colorspace, tags.color_range
    if own is None or (own.format.name, own.width, own.height, own.colorspace, own.color_range) != form:
        return _converted(layers.image(), stream)
    if layers.made is None:
        return own
    picture = _converted(layers.made, stream)
    if layers.alpha is not None:
        for over, under in zip(picture.planes, own.planes, strict=True):
            alpha = np.asarray(layers.alpha.resize((over.width, over.height), Image.Resampling.BILINEAR)) / 255
            _levels(over)[:] = np.rint(alpha * _levels(over) + (1 - alpha) * _levels(under))
    return picture


def _converted(image: Image.Image, stream: av.VideoStream) -> av.VideoFrame:
    tags = stream.codec_context
    return av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24").reformat(
        tags.width,
        tags.height,
        tags.pix_fmt,
        dst_colorspace=_MATRICES[tags.colorspace],
        dst_color_range=tags.color_range or ColorRange.MPEG,
    )


def _levels(plane: Any) -> NDArray[np.uint8]:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)[:, : plane.width]


def _sound_form(track: Track | None) -> tuple[int, str]:
    """The track's own rate and layout, as far as AAC has them."""
    if track is not None:
        with closing(track.blocks(Fraction(0), no_notes)) as blocks:
            for block in blocks:
                rate = block.rate if block.rate in _AAC_RATES else _USUAL_RATE
                return rate, _AAC_LAYOUTS.get(block.samples.shape[1], "stereo")
    return SAMPLE_RATE, "stereo"


def _encoded_sound(
    container: OutputContainer, footage: Footage, film_sound: NDArray[np.float32], seconds: Fraction
) -> Packets:
    rate, layout = _sound_form(footage.video.track)
    stream = container.add_stream("aac", rate=rate, layout=layout)
    stream.bit_rate = SOUND_BIT_RATE * max(2, stream.layout.nb_channels) // 2
    total = round(seconds * rate)
    margin = LOOP_MARGIN if footage.loops else 0

    def packets() -> Packets:
        done = -margin
        for part in filter(None, (range(total - margin, total), range(total), range(margin))):
            with closing(footage.mix(film_sound, part, rate, layout)) as pieces:
                for samples in pieces:
                    yield from encode_sound(stream, samples, done, total)
                    done += samples.shape[1]
        yield from encode_sound(stream, None, done, total)

    return packets()
