"""Encodes the picture of an edited or extended video in its own colours, and copies the frames that it can."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from fractions import Fraction
from itertools import chain, pairwise
from typing import Any

import av
import numpy as np
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from ..base.reporting import Note, no_notes
from .colour import UNTAGGED, Signal
from .conversion import Conversion
from .footage import Composite, Footage, at_steady_rate
from .footage_formats import keeps_colours
from .footage_tracks import Packets
from .formats import H264, FileFormat
from .inventory import TIMECODE
from .pixels import BT709, LUMAS, RGB, bits_of, blended, pasted, to_frame, widened
from .video import Frame, Video
from .writer import add_picture, picture_encoder

_LEAST_TICKS = 10_000  # in a second, for video whose frame rate varies
_INTRA = "prores", "dnxhd", "ffv1"  # codecs whose frames each stand alone, so that old and new can be mixed


def encoded_picture(
    container: OutputContainer,
    format: FileFormat,
    footage: Footage,
    layers: Iterable[Composite],
    end: Fraction,
    crf: int,
    note: Note,
    conversion: Conversion | None = None,
) -> Packets:
    """Adds a stream for the footage's picture to a file, and returns its packets."""
    video = footage.video
    with closing(video.frames(Fraction(0), no_notes)) as frames:
        first = next(frames)
    converts = conversion if conversion is not None and conversion.changes_picture else None
    size, rate = (converts.size, converts.rate) if converts else (footage.size, video.rate)
    rate = rate.limit_denominator(1001)
    stream = add_picture(container, format, size, rate, crf)
    tags = stream.codec_context
    tags.time_base = Fraction(1, rate.numerator * math.ceil(_LEAST_TICKS / rate.numerator))
    if "x264-params" in tags.options and video.inventory and TIMECODE in video.inventory.tags:
        # x264 would state its clock as the frame rate, and Save Video then fails on the timecode.
        tags.options["x264-params"] = f"{tags.options['x264-params']}:force-cfr=1"
    if footage.trimmed_to or not footage.has_steady_ends():
        tags.max_b_frames = 0  # an MP4 states its length in decoding order, which differs if the rate varies
    if format.picture is not None and tags.pix_fmt != format.picture.pixels:
        note(f"{video.name}: with a side of odd length it is written as 4:4:4, which few browsers play.")
    signal = _take_colours(stream, format, video, first, note)
    if converts:
        if str(tags.pix_fmt).startswith("yuva"):
            note(f"Warning: {video.name}: at another size or frame rate, it loses any transparency.")
        layers = _converted(layers, converts, format.bits, signal)
        return _packets(stream, format.bits, None, layers, iter(()), end, bool(footage.trimmed_to))
    copies = _takes_own_packets(stream, format, video, first)
    if footage.keeps_picture and not copies:
        note(f"{video.name}: its picture cannot be copied into this file, so it was encoded again.")

    def packets() -> Packets:
        with closing(footage.own_packets()) if copies else nullcontext(()) as own:
            yield from _packets(stream, format.bits, signal, layers, iter(own), end, bool(footage.trimmed_to))

    return packets()


def _converted(
    layers: Iterable[Composite], conversion: Conversion, bits: int, signal: Signal | None
) -> Iterator[Composite]:
    """Yields whole frames in the video's own colours, at the size and the rate to deliver."""
    if not conversion.changes_rate:  # and so each keeps its own time
        return (Composite(each.start, None, conversion.sized(each.pixels(bits, signal))) for each in layers)
    played = (each.pixels(bits, signal) for each in at_steady_rate(layers, conversion.old_rate))
    return (
        Composite(number / conversion.rate, None, pixels)
        for number, pixels in enumerate(conversion.frames(played))
    )


def _take_colours(
    stream: av.VideoStream, format: FileFormat, video: Video, first: Frame, note: Note
) -> Signal | None:
    """Tags a stream with the video's own colours. Returns their signal, if the film must be converted to it."""
    tags, own, decoded = stream.codec_context, video.inventory, first.decoded
    if own is None:
        return None
    if video.is_recoloured and not (own.signal.change and keeps_colours(own, format)):
        note(f"{video.name}: all of it is written as SDR in BT.709, so that the new part matches the rest.")
        return None
    is_own_codec = own.picture.codec in _INTRA and own.picture.codec in format.copies
    is_alike = decoded is not None and decoded.format.name == tags.pix_fmt
    matrices = LUMAS.keys() - {UNTAGGED}
    if is_own_codec or (is_alike and format.name in (H264.name, "ffv1")):
        matrices.add(UNTAGGED)
    # With the video's own matrix, its pixels need no conversion.
    if decoded is not None and tags.colorspace != RGB and decoded.colorspace in matrices:
        tags.colorspace = decoded.colorspace
        if is_alike and format.name != "prores":  # which has no full range
            tags.color_range = decoded.color_range
    if own.signal.change or own.signal.transfer != UNTAGGED or tags.colorspace not in (RGB, BT709):
        tags.color_primaries, tags.color_trc = own.signal
    if decoded is None and own.bits > 8:
        note(f"{video.name}: its own frames are converted in 8 bits to a colour, fewer than they had.")
    if own.signal.is_hdr:
        note(f"{video.name}: the new part is converted back to its HDR. Metadata such as Dolby Vision is lost.")
    return own.signal if own.signal.change else None


def _takes_own_packets(stream: av.VideoStream, format: FileFormat, video: Video, first: Frame) -> bool:
    """Says whether a video's unchanged frames can be copied into the output without encoding them again."""
    tags = stream.codec_context
    codec = tags.codec.canonical_name
    if video.stored is None or not first.is_as_stored or codec not in _INTRA or codec not in format.copies:
        return False
    with video.stored.file.open() as source:
        own: Any = source.streams[video.stored.stream].codec_context
        if (own.codec.canonical_name, own.width, own.height) != (codec, tags.width, tags.height):
            return False
        tags.thread_type = "SLICE"  # which holds no frame back
        if codec != "ffv1":
            return True
        tags.open()  # FFV1's settings are in its header, so both must have the same
        return bool(own.extradata == tags.extradata)


def _packets(
    stream: av.VideoStream,
    bits: int,
    signal: Signal | None,
    layers: Iterable[Composite],
    own_packets: Iterator["av.Packet[Any]"],
    end: Fraction,
    is_trimmed: bool,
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
        last = max(last + 1, round(frame.start / tick))
        if following is None:  # a screen recording may end on a frame that stands for seconds
            left = round(end / tick) - last
            lengths[last] = max(1, left) if is_trimmed or left > 2 * usual else usual
        packet = _packet_of(frame, own_packets)
        if packet is not None:
            packet.stream, packet.time_base, packet.pts, packet.dts = stream, tick, last, last
            yield from lasting([packet])
            continue
        picture = _picture(frame, stream, bits, signal)
        picture.pts, picture.time_base, picture.pict_type = last, tick, PictureType.NONE
        yield from lasting(encode(picture))
    yield from lasting(encode(None))


def _packet_of(layers: Composite, packets: Iterator["av.Packet[Any]"]) -> "av.Packet[Any] | None":
    """Finds an unchanged frame's stored packet, to copy it. Returns None for a frame that was edited."""
    if layers.made is not None or layers.own is None or not layers.own.is_as_stored:
        return None
    for packet in packets:
        time = (packet.pts or 0) * packet.time_base
        if time >= layers.own.start:
            return packet if time == layers.own.start and packet.is_keyframe else None
    return None


def _picture(layers: Composite, stream: av.VideoStream, bits: int, signal: Signal | None) -> av.VideoFrame:
    """Composites a frame for the encoder. Where they can, the video's own pixels never pass through RGB."""
    own = None
    if layers.own is not None and layers.own.is_recoloured == (signal is not None):
        own = layers.own.decoded
    if own is None or not _needs_no_conversion(own, stream, layers.corner or (0, 0)):
        return to_frame(layers.pixels(bits, signal), stream)
    own = own.reformat(format=stream.codec_context.pix_fmt)
    if layers.made is None:
        return own
    picture = to_frame(layers.made if signal is None else signal.from_standard(widened(layers.made)), stream)
    if layers.alpha is not None:
        for over, under in zip(_planes(picture), _planes(own), strict=True):
            over[:] = blended(over, under, layers.alpha)
    if layers.corner is not None:
        for large, small in zip(_planes(picture), _planes(own), strict=True):
            pasted(small, large, ((large.shape[1] - small.shape[1]) // 2, (len(large) - len(small)) // 2))
    return picture


def _needs_no_conversion(frame: av.VideoFrame, stream: av.VideoStream, margins: tuple[int, int]) -> bool:
    """Says whether a frame can be blended as it is decoded, with no conversion of its colours or size."""
    tags, name = stream.codec_context, frame.format.name
    if (frame.width + 2 * margins[0], frame.height + 2 * margins[1]) != (tags.width, tags.height):
        return False
    if name.startswith("gbrp"):
        return name == tags.pix_fmt
    kinds = ("yuva4",) if str(tags.pix_fmt).startswith("yuva") else ("yuv4", "yuvj4")
    colours = tags.colorspace, tags.color_range or ColorRange.MPEG
    return name.startswith(kinds) and (frame.colorspace, frame.color_range or ColorRange.MPEG) == colours


def _planes(frame: av.VideoFrame) -> list[NDArray[Any]]:
    kind = np.uint16 if bits_of(frame) > 8 else np.uint8
    planes: Any = frame.planes
    return [np.frombuffer(plane, kind).reshape(plane.height, -1)[:, : plane.width] for plane in planes]
