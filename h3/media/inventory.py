"""Lists what a video file holds beside its frames, all of which an edit has to keep."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from .colour import Signal
from .container import MediaFile

TIMECODE, REEL = "timecode", "reel_name"
_TIMECODE = re.compile(r"(\d\d):(\d\d):(\d\d)([:;.])(\d+)")
_DAY_MINUTES = 24 * 60


class Stream(NamedTuple):
    """A description of one stream of a media file, with the labels by which a player offers it."""

    number: int
    codec: str
    tags: dict[str, str]  # its language and title
    disposition: int
    channels: int = 0


@dataclass(frozen=True, eq=False)
class Inventory:
    """A description of a video file: its picture's format, its other streams, and its tags."""

    file: MediaFile
    origin: Fraction  # the file's time of the first frame
    picture: Stream
    profile: str | None
    pixels: str
    signal: Signal
    sounds: tuple[Stream, ...]
    main_sound: int | None  # the number of the stream that the model hears
    subtitles: tuple[Stream, ...]
    unknown: int  # streams that FFmpeg cannot read or that no format here takes, such as a camera's sensor data
    tags: dict[str, str]  # the timecode and the reel's name

    @property
    def bits(self) -> int:
        return max(part.bits for part in av.VideoFormat(self.pixels).components)

    @property
    def main(self) -> Stream | None:
        """The video's sound track that is given to the model, of the several that a file may have."""
        return next((sound for sound in self.sounds if sound.number == self.main_sound), None)

    @property
    def other_sounds(self) -> list[Stream]:
        return [sound for sound in self.sounds if sound.number != self.main_sound]


def take_inventory(
    file: MediaFile, index: int, origin: Fraction, pixels: str, main_sound: int | None
) -> Inventory:
    """Reads a video file's header. `index` is its picture's stream, whose frames have the format `pixels`."""
    with file.open() as container:
        picture: Any = container.streams[index]
        sounds = tuple(_described(each) for each in container.streams.audio if each.codec_context)
        subtitles = tuple(_described(each) for each in container.streams.subtitles if each.codec_context)
        # A MOV keeps its timecode in a stream of data, and its chapters in another.
        data = sum(TIMECODE not in each.metadata for each in container.streams.data)
        unknown = max(0, data - bool(container.chapters())) + len(container.streams.video) - 1
        unknown += len(container.streams.audio) + len(container.streams.subtitles) - len(sounds + subtitles)
        signal = Signal(picture.codec_context.color_primaries, picture.codec_context.color_trc)
        return Inventory(
            file,
            origin,
            _described(picture),
            picture.profile,
            pixels,
            signal,
            sounds,
            main_sound,
            subtitles,
            unknown,
            _source_tags(container),
        )


def later_timecode(timecode: str, frames: int, rate: Fraction) -> str:
    """Returns the timecode so many frames after another. One that cannot be read stays as it is."""
    found = _TIMECODE.fullmatch(timecode)
    if found is None or not frames:
        return timecode
    base, skipped = _counting(found[4], rate)
    frames_before = partial(_frames_before, base, skipped)
    count = (timecode_frames(timecode, rate) + frames) % frames_before(_DAY_MINUTES)
    minute = count // (60 * base)
    while frames_before(minute + 1) + skipped * bool((minute + 1) % 10) <= count:
        minute += 1
    seconds, number = divmod(count - frames_before(minute), base)
    return f"{minute // 60:02}:{minute % 60:02}:{seconds:02}{found[4]}{number:02}"


def timecode_frames(timecode: str, rate: Fraction) -> int:
    """Counts the frames from midnight to a timecode, or returns 0 for one that cannot be read."""
    found = _TIMECODE.fullmatch(timecode)
    if found is None:
        return 0
    hours, minutes, seconds, number = (int(found[group]) for group in (1, 2, 3, 5))
    base, skipped = _counting(found[4], rate)
    return _frames_before(base, skipped, 60 * hours + minutes) + base * seconds + number


def converted_timecode(timecode: str, rate: Fraction, new_rate: Fraction) -> str:
    """Returns the same time of day at another frame rate. Only 29.97 and its multiples can drop frames."""
    found = _TIMECODE.fullmatch(timecode)
    if found is None or new_rate == rate:
        return timecode
    drops = (new_rate / Fraction(30_000, 1001)).denominator == 1
    number = int(found[5]) * round(new_rate) // max(1, round(rate))
    return f"{timecode[: found.start(4)]}{found[4] if drops else ':'}{number:02}"


def _counting(separator: str, rate: Fraction) -> tuple[int, int]:
    """Returns a timecode's frames in a second, and how many it skips in each minute but every tenth."""
    base = max(1, round(rate))
    return base, 0 if separator == ":" else 2 * base // 30


def _frames_before(base: int, skipped: int, minute: int) -> int:
    return 60 * base * minute - skipped * (minute - minute // 10)


def _described(stream: Any) -> Stream:
    own = _in_lower_case(stream.metadata)
    tags = {"language": own.get("language", ""), "title": own.get("title") or own.get("name", "")}
    channels = stream.codec_context.layout.nb_channels if stream.type == "audio" else 0
    disposition = getattr(stream.disposition, "value", stream.disposition)  # a plain number from PyAV 19 on
    codec = stream.codec_context.codec.canonical_name
    return Stream(stream.index, codec, {key: text for key, text in tags.items() if text}, disposition, channels)


def _source_tags(container: InputContainer) -> dict[str, str]:
    """Finds the timecode and the reel's name, which each kind of file keeps in another place."""
    found: dict[str, str] = {}
    for tags in container.metadata, *(stream.metadata for stream in container.streams):
        found = _in_lower_case(tags) | found
    return {key: found[key] for key in (TIMECODE, REEL) if found.get(key)}


def _in_lower_case(tags: Mapping[str, str]) -> dict[str, str]:
    return {key.lower(): text for key, text in tags.items()}
