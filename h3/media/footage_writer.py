"""Writes an edited or extended video to a file, at its own size and rates, with all of its tracks."""

import heapq
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from ..base.reporting import Note, Progress
from .container import Stored
from .conversion import Conversion
from .footage import Footage, FramesFrom
from .footage_formats import MOST_CHANNELS, holds_sound, subtitle_codec
from .footage_picture import encoded_picture
from .footage_tracks import (
    COPIES_TIMECODE,
    SOUNDS_HELD,
    Packets,
    copied,
    copyable,
    label,
    label_file,
    subtitles,
)
from .formats import FLOAT_PCM, H264, FileFormat
from .inventory import TIMECODE, Stream
from .loudness import SoundStream, find_level
from .sound import track_from_file
from .writer import SoundEncoder, open_container, sound_rate

# By channels, for the lossy codecs, which have few others. More channels become stereo.
_LAYOUTS = {1: "mono", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
_TAKE_FLOATS = "mov", "matroska", "wav"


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
    conversion: Conversion | None = None,
) -> None:
    """Writes the user's video to a file, with the film's picture and sound laid over it.

    `frames_from` gives pixels of the format's depth, and is not called for a format of sound alone.
    """
    video, end = footage.video, footage.end(film_frames)
    if conversion is not None and format.picture is not None:
        end = conversion.length(end)
    with open_container(file, format, tags) as container, ExitStack() as readers:
        # The muxer would otherwise hold ten seconds of picture while it waits for the next subtitle.
        container.container_options["max_interleave_delta"] = str(av.time_base)
        streams = []
        if format.picture is not None:
            stored = _picture_to_copy(footage, format, note)
            if stored:
                streams.append(copied(container, stored))
            else:
                layers = readers.enter_context(closing(footage.layers(frames_from, film_frames)))
                streams.append(encoded_picture(container, format, footage, layers, end, crf, note, conversion))
            label(container, video.inventory.picture if video.inventory else None)
        streams += _sounds(container, format, footage, film_sound, end, conversion, note)
        if format.picture is not None and video.inventory is not None:
            streams += _subtitles(container, format, footage, end)
            label_file(container, video, video.inventory, end, conversion.rate if conversion else video.rate)
        # In the order of their times, or the muxer would hold one stream while it waits for the other.
        total, done = math.ceil(end), -1
        for packet in heapq.merge(*(readers.enter_context(closing(each)) for each in streams), key=_time):
            second = min(max(0, int(_time(packet))), total - 1)
            if second > done:
                done = second
                progress(done, total)
            container.mux(packet)
        progress(total, total)


def _picture_to_copy(footage: Footage, format: FileFormat, note: Note) -> Stored | None:
    """Returns where the video's picture is stored, if all of it goes into the file as it is."""
    video = footage.video
    if not footage.keeps_picture or footage.trimmed_to:
        return None
    stored = copyable(video, format.copies)
    if stored is None or video.inventory is None or TIMECODE not in video.inventory.tags:
        return stored
    if format.container == "mov":  # whose frames are then copied one by one, into a stream with a rate
        return None
    if format.container == "mp4" and not COPIES_TIMECODE:
        note(
            f"Warning: {video.name}: its timecode is kept only as a tag, which editing programs do not read. "
            "For a timecode track, write a .mov, or update PyAV to 19."
        )
    return stored


def _time(packet: "av.Packet[Any]") -> Fraction:
    return (packet.dts or 0) * (packet.time_base or Fraction(0))


def _sounds(
    container: OutputContainer,
    format: FileFormat,
    footage: Footage,
    film_sound: NDArray[np.float32],
    end: Fraction,
    conversion: Conversion | None,
    note: Note,
) -> Iterator[Packets]:
    """Adds a stream for each of the video's sound tracks, in their order, and yields each one's packets."""
    video, own = footage.video, footage.video.inventory
    others = own.other_sounds if own and format.picture and footage.seconds else []
    main = own.main if own else None
    for sound in sorted([main, *others], key=lambda each: each.number if each else -1):
        part, codecs = footage, format.copies
        if own is not None and sound is not None and sound is not main:
            track = track_from_file(own.file, video.name, own.origin, sound.number)
            if track is None or not holds_sound(footage, sound, format):
                continue
            alone = replace(video, track=replace(track, time_range=video.time_range))
            part = Footage(alone, footage.seconds, footage.size, Fraction(0), trimmed_to=footage.trimmed_to)
            codecs = SOUNDS_HELD[format.container]
        elif sound is not None and sound.channels > MOST_CHANNELS and format.picture:
            codecs = SOUNDS_HELD[format.container]
        stored, loudness = None, conversion.loudness if conversion and part is footage else None
        if loudness is not None and others:
            note(f"{video.name}: only its main sound track gets the loudness. The others stay as they are.")
        if part.video.track and not part.sounds and not part.trimmed_to and loudness is None:
            stored = copyable(part.video.track, codecs)
        if stored:
            packets = copied(container, stored)
        elif part.has_sound:
            packets = _encoded_sound(
                container, _as_deep_as(sound, format), part, film_sound, end, loudness, note
            )
        else:
            continue
        label(container, sound)
        yield packets


def _subtitles(
    container: OutputContainer, format: FileFormat, footage: Footage, end: Fraction
) -> Iterator[Packets]:
    """Adds a stream for each of the video's subtitle tracks that fits, and yields each one's packets."""
    own = footage.video.inventory
    if own is None or not footage.seconds:
        return
    for track in own.subtitles:
        codec = subtitle_codec(track, format)
        if codec is not None:
            stored = Stored(own.file, track.number, own.origin + footage.video.time_range.start)
            packets = subtitles(container, stored, codec, min(end, footage.seconds))
            label(container, track)
            yield packets


def _as_deep_as(sound: Stream | None, format: FileFormat) -> FileFormat:
    """Switches a lossless format to float samples if the source has them, so that no peak is clipped."""
    if sound is not None and sound.codec.startswith("pcm_f") and format.container in _TAKE_FLOATS:
        return replace(format, sound=FLOAT_PCM)
    return format


def _layout_for(own: str, format: FileFormat) -> str:
    """Returns the channel layout to write: a track's own, unless the format's codec may lack that."""
    channels = av.AudioLayout(own).nb_channels
    if channels <= MOST_CHANNELS and format.sound is not None and not format.sound.bit_rate:
        return own
    return _LAYOUTS.get(channels, "stereo")


def _encoded_sound(
    container: OutputContainer,
    format: FileFormat,
    footage: Footage,
    film_sound: NDArray[np.float32],
    end: Fraction,
    loudness: float | None,
    note: Note,
) -> Packets:
    own_rate, own_layout = footage.sound_form()
    rate, layout = sound_rate(format, own_rate), _layout_for(own_layout, format)
    if layout != own_layout.removesuffix("(side)") and layout != own_layout:  # that one is only renamed
        note(f"Warning: {footage.video.name}: its sound is mixed from {own_layout} to {layout}.")
    total = round(end * rate)
    is_trimmed = footage.trimmed_to is not None
    loops = footage.loops and not is_trimmed
    audio = SoundEncoder(container, format, rate, layout, total, loops=loops, is_trimmed=is_trimmed)
    sound = SoundStream(lambda part: footage.mix(film_sound, part, rate, layout), total, rate, layout)
    sound = find_level(sound, loudness, format, note).applied(sound)

    def packets() -> Packets:
        for part in filter(None, (range(total - audio.margin, total), range(total), range(audio.margin))):
            with closing(sound.read(part)) as pieces:
                for samples in pieces:
                    yield from audio.encode(samples)
        yield from audio.finish()

    return packets()
