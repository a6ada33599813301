"""Carries a video's own streams and labels into the file of its edit: copied if they fit, or else converted."""

import html
import re
from collections.abc import Generator
from fractions import Fraction
from itertools import pairwise
from typing import Any

import av
from av.container import OutputContainer
from av.subtitles.codeccontext import SubtitleCodecContext
from packaging.version import Version

from .container import Stored, is_transparent
from .inventory import TIMECODE, Inventory, Stream, converted_timecode, later_timecode
from .sound import Track
from .time_range import WHOLE
from .video import Video
from .writer import tag_for_apple

Packets = Generator["av.Packet[Any]", None, None]

_COPIED_FORMATS = "mov", "matroska"  # in the others, packets lack the times or the form that an MP4 needs
_PCM = tuple(f"pcm_{kind}{order}" for kind in ("s16", "s24", "s32", "f32") for order in ("le", "be"))
_COMPRESSED = "aac", "mp3", "ac3", "eac3", "alac"
# By container: the codecs that it takes as they are. The first for subtitles is the one that text becomes.
SOUNDS_HELD = {
    "mp4": (*_COMPRESSED, "flac"),
    "mov": (*_COMPRESSED, *_PCM),
    "matroska": (*_COMPRESSED, *_PCM[:-1], "flac", "dts", "truehd", "vorbis"),
    "webm": ("vorbis",),
}
SUBTITLES_HELD = {
    "mp4": ("mov_text",),
    "mov": ("mov_text", "eia_608"),
    "matroska": ("subrip", "ass", "webvtt", "dvd_subtitle", "dvb_subtitle", "hdmv_pgs_subtitle"),
    "webm": ("webvtt",),
}
TEXT_SUBTITLES = "mov_text", "subrip", "ass", "webvtt", "text"
CONVERTS_SUBTITLES = hasattr(SubtitleCodecContext, "subtitle_header")  # which PyAV 16.0 lacks
# Before that, a copied stream states no frame rate, without which FFmpeg writes no timecode track.
COPIES_TIMECODE = Version(av.__version__).major >= 19
# Some languages have two codes, and FFmpeg writes only one of them into a MOV.
_TWO_CODES = (
    "deu:ger fre:fra nld:dut swe:sve ell:gre isl:ice zho:chi fas:per sqi:alb rum:ron cze:ces slo:slk mkd:mac "
    "hye:arm kat:geo bod:tib mya:bur msa:may cym:wel eus:baq gle:iri"
)
_MOV_LANGUAGES = dict(pair.split(":") for pair in _TWO_CODES.split())
_MOST_TIMECODE_RATE = 255  # a MOV has one byte for it
_CUE_TICK = Fraction(1, 1000)
_ASS_HEADER = b"[Script Info]\nScriptType: v4.00+\n"  # without one, no encoder of subtitles opens
_ASS_FIELDS = 8  # before the text of a decoded subtitle
_ASS_STYLE = re.compile(r"(?<!\\)\{[^}]*\}")


def copyable(media: Video | Track, codecs: tuple[str, ...]) -> Stored | None:
    """Returns where a whole stream is stored, if a file that takes these codecs can have its packets."""
    if media.stored is None or media.time_range != WHOLE:
        return None
    with media.stored.file.open() as source:
        stream = source.streams[media.stored.stream]
        assert stream.codec_context is not None
        codec = stream.codec_context.codec.canonical_name
        fits = codec in codecs and not is_transparent(stream)
        fits = fits and (codec in _PCM or source.format.name.startswith(_COPIED_FORMATS))
        # Matroska lets a capture device stamp two packets alike, and an MP4 does not.
        times = (packet.dts for packet in source.demux(stream) if packet.size and packet.dts is not None)
        fits = fits and all(earlier < later for earlier, later in pairwise(times))
    return media.stored if fits else None


def copied(container: OutputContainer, stored: Stored) -> Packets:
    """Adds a stream like the stored one to a file, and returns its packets."""
    with stored.file.open() as source:
        stream = container.add_stream_from_template(source.streams[stored.stream], opaque=True)
        tag_for_apple(stream)
    return _into(stream, stored_packets(stored))


def stored_packets(stored: Stored) -> Packets:
    """Yields a stored stream's packets, with their times counted from the media's start."""
    with stored.file.open() as source:
        for packet in source.demux(source.streams[stored.stream]):
            if packet.size and packet.pts is not None:
                shift = round(stored.origin / packet.time_base)
                packet.pts -= shift
                if packet.dts is not None:
                    packet.dts -= shift
                yield packet


def subtitles(container: OutputContainer, stored: Stored, codec: str, end: Fraction) -> Packets:
    """Adds a subtitle stream in this codec to a file, and returns the packets that show before `end`."""
    with stored.file.open() as source:
        template: Any = source.streams[stored.stream]
        is_copied = template.codec_context.codec.canonical_name == codec
        stream: Any
        if is_copied:
            stream = container.add_stream_from_template(template, opaque=True)
        else:
            stream = container.add_stream(codec)
            stream.codec_context.subtitle_header = _ASS_HEADER

    def packets() -> Packets:
        last = -1
        for packet in stored_packets(stored):
            assert packet.pts is not None
            start = packet.pts * packet.time_base
            stop = min(start + (packet.duration or 0) * packet.time_base, end)
            if start >= end or (start < 0 and stop <= 0):
                continue
            cue = packet if is_copied else _converted(packet, codec)
            if cue is not None:
                last = max(round(start / _CUE_TICK), last + 1)  # an MP4 takes no two that start together
                cue.time_base, cue.pts, cue.dts = _CUE_TICK, last, last
                cue.duration = max(0, round(stop / _CUE_TICK) - last)
                yield cue

    return _into(stream, packets())


def label(container: OutputContainer, own: Stream | None) -> None:
    """Gives the stream that was last added to a file the language, title and role of the source's."""
    if own is not None:
        stream: Any = container.streams[len(container.streams) - 1]
        stream.metadata.update(own.tags)
        if container.format.name == "mov" and own.tags.get("language") in _MOV_LANGUAGES:
            stream.metadata["language"] = _MOV_LANGUAGES[own.tags["language"]]
        stream.disposition = own.disposition


def label_file(container: OutputContainer, video: Video, own: Inventory, end: Fraction, rate: Fraction) -> None:
    """Gives a file, whose first stream is its picture, the source's timecode, reel name, chapters and fonts."""
    start, tags = video.time_range.start, dict(own.tags)
    if TIMECODE in tags:
        timecode = later_timecode(tags[TIMECODE], round(start * video.rate), video.rate)
        tags[TIMECODE] = converted_timecode(timecode, video.rate, rate)
    picture: Any = container.streams[0]
    stated = picture.codec_context.framerate
    if COPIES_TIMECODE and stated and stated.numerator > _MOST_TIMECODE_RATE * stated.denominator:
        # A copied stream may state its clock as its rate. Save Video would fail on the file's own timecode.
        container.metadata.update({key: text for key, text in tags.items() if key != TIMECODE})
        picture.codec_context.framerate = min(video.rate, Fraction(_MOST_TIMECODE_RATE))
    else:
        container.metadata.update(tags)
    picture.metadata.update(tags)  # from which a MOV makes its timecode track
    with own.file.open() as source:
        chapters: list[Any] = []
        chapter: Any
        for chapter in source.chapters():
            tick = Fraction(chapter["time_base"].numerator, chapter["time_base"].denominator)
            begins: Fraction = chapter["start"] * tick - own.origin - start
            ends: Fraction = chapter["end"] * tick - own.origin - start
            if ends > 0 and begins < end:
                times = {"start": max(0, round(begins / _CUE_TICK)), "end": round(min(ends, end) / _CUE_TICK)}
                chapters.append({**chapter, **times, "time_base": _CUE_TICK})
        container.set_chapters(chapters)
        if container.format.name == "matroska":
            for attachment in source.streams.attachments:
                container.add_stream_from_template(attachment)


def _into(stream: Any, packets: Packets) -> Packets:
    try:
        for packet in packets:
            packet.stream = stream
            yield packet
    finally:
        packets.close()


def _converted(packet: "av.Packet[Any]", codec: str) -> "av.Packet[Any] | None":
    """Returns a subtitle as plain text in another codec, or None if it has no words."""
    parts: Any = packet.decode()
    lines = (part.ass.decode(errors="replace").split(",", _ASS_FIELDS)[-1] for part in parts)
    text = _ASS_STYLE.sub("", "\n".join(lines)).replace("\\h", " ")
    text = re.sub(r"(\\[Nn])+", "\n", text).replace("\\{", "{").replace("\\}", "}").strip()
    if not text:
        return None
    data = (html.escape(text, quote=False) if codec == "webvtt" else text).encode()
    return av.Packet(len(data).to_bytes(2, "big") + data if codec == "mov_text" else data)
