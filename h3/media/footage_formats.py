"""Chooses the format in which an edited video keeps all that it had, and says what another would lose."""

from dataclasses import replace

import av

from ..base.reporting import H3Error
from .footage import Footage
from .footage_tracks import CONVERTS_SUBTITLES, SOUNDS_HELD, SUBTITLES_HELD, TEXT_SUBTITLES, copyable
from .formats import FORMATS, H264, PRORES, TIMELINE, FileFormat, PictureCodec
from .inventory import Inventory, Stream
from .time_range import WHOLE

_NAMED = {format.name: format for format in FORMATS}
_FILMS = [format for format in FORMATS if format.picture and format.sound]
_PRORES_PROFILES = {
    "Proxy": "proxy",
    "LT": "lt",
    "Standard": "standard",
    "HQ": "hq",
    "4444": "4444",
    "XQ": "4444xq",
}
_LEAST_DNXHR = 256, 120
_LOSSLESS = "ffv1", "huffyuv", "ffvhuff", "utvideo", "magicyuv", "v210", "rawvideo"
MOST_CHANNELS = 8  # that can be encoded again
_HDR_BITS = 10


def format_for(footage: Footage | None, format: FileFormat, is_named: bool, may_drop: bool) -> FileFormat:
    """Returns the format to write footage in: the one asked for, with the codec that suits the source.

    A codec that the user has named stays, and so does H.264 if what it cannot hold may be dropped.
    """
    own = None if footage is None else footage.video.inventory
    if footage is None or own is None:
        return format
    if format is H264 and not is_named and not may_drop and _picture_loss(footage, own, format):
        return _NAMED["hevc"]
    if format.name == "prores" and own.picture.codec == "prores" and own.profile in _PRORES_PROFILES:
        return _as_prores(own, format, _PRORES_PROFILES[own.profile])
    if format.name == "prores" and not is_named and (own.profile or "").startswith("DNXHR"):
        return _as_dnxhr(footage, own, format)
    if format.name == "ffv1" and own.picture.codec in _LOSSLESS:
        return _as_ffv1(own, format)
    return format


def losses(footage: Footage | None, format: FileFormat) -> list[str]:
    """Lists what a file format would lose of the user's video, such as HDR or a sound track.

    One for sound or pictures alone is asked for no more.
    """
    own = None if footage is None else footage.video.inventory
    if footage is None or own is None or format.picture is None:
        return []
    if format is TIMELINE:
        format = format_for(footage, PRORES, is_named=False, may_drop=False)
    lost = _picture_loss(footage, own, format)
    if format.sound is None or not footage.seconds:
        return lost
    track = footage.video.track  # which a soundtrack replaces, and new sound makes impossible to copy
    is_main_kept = track is not None and track.stored is not None and not footage.sounds
    for sound in own.sounds if is_main_kept else own.other_sounds:
        if not holds_sound(footage, sound, format):
            lost.append(f"sound track of {sound.channels} channels")
    for subtitles in own.subtitles:
        if subtitle_codec(subtitles, format) is None:
            lost.append(f"{subtitles.codec} subtitles")
    return list(dict.fromkeys(lost))


def better_format(footage: Footage | None, format: FileFormat) -> FileFormat | None:
    """Finds the file format that loses least of the user's video, if that is less than this one does."""
    if not losses(footage, format):
        return None
    others = (format_for(footage, each, is_named=False, may_drop=False) for each in _FILMS)
    best = min(others, key=lambda other: len(losses(footage, other)))
    return best if len(losses(footage, best)) < len(losses(footage, format)) else None


def describe_losses(footage: Footage, format: FileFormat) -> str:
    """Returns the sentence that tells the user what a file format would lose of their video."""
    lost = " or ".join(losses(footage, format))
    return f"{footage.video.name}: a {format.suffix} ({format.label}) cannot hold its {lost}."


def check_holds(footage: Footage | None, format: FileFormat) -> None:
    """Refuses an output format that would lose something of the user's video which another can hold."""
    better = better_format(footage, format)
    if footage is not None and better is not None:
        raise H3Error(
            f"{describe_losses(footage, format)} Write a {better.suffix} ({better.label}), or to go without, "
            "set drop_unsupported (--drop-unsupported on the command line)."
        )


def check_has_sound(footage: Footage | None, format: FileFormat) -> None:
    """Refuses an audio-only output format if the edited video has no sound."""
    if format.picture is None and footage is not None and not footage.has_sound:
        raise H3Error(f"{footage.video.name} is silent, so there is no sound to write. Name a video file.")


def format_notes(footage: Footage | None, format: FileFormat) -> list[str]:
    """Returns a line on each way in which a file of this format differs from the footage's own."""
    own = None if footage is None else footage.video.inventory
    if footage is None or own is None:
        return []
    notes, name = [], footage.video.name
    if losses(footage, format):
        better = better_format(footage, format)
        remedy = "" if better is None else f" A {better.suffix} ({better.label}) can."
        notes.append(f"Warning: {describe_losses(footage, format)}{remedy}")
    if format.picture is None:
        return [f"{name}: only its main sound track is written."] if own.other_sounds else []
    is_chosen = format not in FORMATS or (format.name == "hevc" and _picture_loss(footage, own, H264))
    if is_chosen and not _picture_loss(footage, own, format):
        notes.append(f"{name}: it is written as {format.label}, which keeps its {_depth(own)}.")
    if format.sound is None or not footage.seconds:
        return notes
    if any(subtitle_codec(track, format) not in (None, track.codec) for track in own.subtitles):
        notes.append(f"{name}: its subtitles are converted for a {format.suffix}, as text without styles.")
    if own.unknown:
        notes.append(f"{name}: of its streams, {own.unknown} cannot be carried over, such as data or a cover.")
    return notes


def holds_sound(footage: Footage, sound: Stream, format: FileFormat) -> bool:
    """Says whether a format can have one of the footage's sound tracks, copied or encoded again."""
    is_whole = footage.trimmed_to is None and footage.video.time_range == WHOLE
    return sound.channels <= MOST_CHANNELS or (is_whole and sound.codec in SOUNDS_HELD[format.container])


def subtitle_codec(track: Stream, format: FileFormat) -> str | None:
    """Returns the codec in which a format holds a track of subtitles, or None if it cannot."""
    held = SUBTITLES_HELD[format.container]
    if track.codec in held:
        return track.codec
    return held[0] if CONVERTS_SUBTITLES and track.codec in TEXT_SUBTITLES else None


def keeps_colours(own: Inventory, format: FileFormat) -> bool:
    """Says whether a format has the depth for a source's HDR or wide gamut."""
    return format.bits >= min(own.bits, _HDR_BITS)


def _depth(own: Inventory) -> str:
    return f"{own.bits}-bit {'HDR' if own.signal.is_hdr else 'colour'}"


def _picture_loss(footage: Footage, own: Inventory, format: FileFormat) -> list[str]:
    if format.sound is None and own.signal.is_hdr:
        return [_depth(own)]
    if own.bits <= format.bits or (own.picture.codec == "prores" and "prores" in format.copies):
        return []
    if footage.keeps_picture and not footage.trimmed_to and copyable(footage.video, format.copies):
        return []
    return [_depth(own)]


def _as_prores(own: Inventory, format: FileFormat, profile: str) -> FileFormat:
    assert format.picture is not None
    pixels = own.pixels.replace("12", "10")  # FFmpeg decodes 4444 to 12 bits, and encodes it from 10
    picture = replace(format.picture, pixels=pixels, options={**format.picture.options, "profile": profile})
    if pixels == "yuva422p10le":
        return format
    return replace(format, label=f"ProRes {own.profile}", picture=picture, copies=("prores",))


def _as_dnxhr(footage: Footage, own: Inventory, format: FileFormat) -> FileFormat:
    size = footage.converted_to or footage.size
    is_large = all(side >= least for side, least in zip(size, _LEAST_DNXHR, strict=True))
    if not is_large or not _encodes("dnxhd", own.pixels):
        return format
    level = str(own.profile).split()[-1]
    picture = PictureCodec("dnxhd", own.pixels, own.bits, {"profile": f"dnxhr_{level.lower()}"})
    return replace(format, label=f"DNxHR {level}", picture=picture, copies=("dnxhd",))


def _as_ffv1(own: Inventory, format: FileFormat) -> FileFormat:
    assert format.picture is not None
    if not own.pixels.startswith(("yuv", "gbrp", "bgr0")) or not _encodes("ffv1", own.pixels):
        return format
    return replace(format, picture=replace(format.picture, pixels=own.pixels, bits=own.bits), copies=("ffv1",))


def _encodes(encoder: str, pixels: str) -> bool:
    return any(each.name == pixels for each in av.Codec(encoder, "w").video_formats or ())
