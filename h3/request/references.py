"""References: pictures, videos and sounds that the prompt can name, within the official limits."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from ..base.errors import H3Error
from ..diffusion.geometry import (
    FPS,
    MAX_TRAINED_FRAMES,
    SAMPLE_RATE,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    check_ratio,
    nearest_side,
)
from ..media.files import Media
from ..media.pictures import Fit, Picture
from ..media.sound import Track
from ..media.video import Video, survey
from .conformed import Conformed, MediaKind, conform_picture, conform_video, with_sound

PICTURE_SHORT_EDGE = 2048
MAX_REFERENCES = 12
MAX_OF_KIND = {MediaKind.PICTURE: 9, MediaKind.VIDEO: 3, MediaKind.AUDIO: 3}
MIN_TRAINED_SECONDS = 2
_PLURALS = {MediaKind.PICTURE: "pictures", MediaKind.VIDEO: "videos", MediaKind.AUDIO: "sounds"}


class ReferenceSize(Enum):
    MATCH = "match"  # no larger than the clip's own canvas, by area
    MAX = "max"  # as the reference model, but pictures are never enlarged
    OFFICIAL = "official"  # exactly as the reference model


@dataclass(frozen=True, eq=False)
class Reference:
    media: Media
    size: ReferenceSize = ReferenceSize.MATCH
    # Every later shot of a chain holds this same reference, and must not decode it again.
    _conformed: dict[ClipShape, Conformed] = field(default_factory=dict, init=False, repr=False)

    def conform(self, shape: ClipShape) -> Conformed:
        if shape not in self._conformed:
            self._conformed[shape] = self._conform(shape.canvas, min(shape.frames, MAX_TRAINED_FRAMES))
        return self._conformed[shape]

    def _conform(self, clip: Canvas, most_frames: int) -> Conformed:
        media, most_samples = self.media, most_frames * SAMPLE_RATE // FPS
        if isinstance(media, Picture):
            check_ratio(media.name, *media.image.size)
            return conform_picture(media, picture_canvas(*media.image.size, self.size, clip), Fit.STRETCH)
        if isinstance(media, Track):
            item = with_sound(Conformed(media.name), media, most_samples)
        else:
            item = self._conform_video(media, clip, most_frames, most_samples)
        if 0 < item.seconds < min(MIN_TRAINED_SECONDS, most_frames // FPS):
            return item.noting(f"it lasts {item.seconds:.2f} s, and H3 expects {MIN_TRAINED_SECONDS} s or more")
        return item

    def _conform_video(self, video: Video, clip: Canvas, most_frames: int, most_samples: int) -> Conformed:
        first, frames = survey(video, most_frames)
        check_ratio(video.name, *first.image.size)
        is_picture = frames < STILL_FRAMES
        canvas = (picture_canvas if is_picture else video_canvas)(*first.image.size, self.size, clip)
        item = conform_video(video, first, frames, canvas, Fit.STRETCH)
        if video.track is None:
            return item
        if is_picture:
            return item.noting("as a picture, it has no sound")
        return with_sound(item, video.track, most_samples, is_optional=True)


def picture_canvas(width: int, height: int, size: ReferenceSize, clip: Canvas) -> Canvas:
    scale = PICTURE_SHORT_EDGE / min(width, height)
    if size is not ReferenceSize.OFFICIAL:
        scale = min(scale, 1)
    if size is ReferenceSize.MATCH:
        scale = min(scale, math.sqrt(_area(clip) / (width * height)))
    return Canvas(nearest_side(width * scale), nearest_side(height * scale))


def video_canvas(width: int, height: int, size: ReferenceSize, clip: Canvas) -> Canvas:
    official = Canvas.for_ratio(width / height)
    if size is not ReferenceSize.MATCH or _area(official) <= _area(clip):
        return official
    return min(official, Canvas.for_ratio(width / height, _area(clip) / 1e6), key=_area)


def check_total(count: int) -> None:
    if count > MAX_REFERENCES:
        raise H3Error(f"There are {count} references, and H3 takes {MAX_REFERENCES} at most. Leave some out.")


def check_counts(kinds: Sequence[MediaKind]) -> None:
    """Refuses too many references, given one kind for each. A video's own sound does not count."""
    for kind, count in Counter(kinds).items():
        if count > MAX_OF_KIND[kind]:
            raise H3Error(
                f"There are {count} reference {_PLURALS[kind]}, and H3 takes {MAX_OF_KIND[kind]} at most. "
                "Leave some out."
            )
    check_total(len(kinds))


def check_least_counts(references: Sequence[Reference]) -> None:
    """Refuses too many references, as far as is known before decoding videos, which may prove pictures."""
    certain = [reference.media for reference in references if not isinstance(reference.media, Video)]
    check_counts([MediaKind.PICTURE if isinstance(media, Picture) else MediaKind.AUDIO for media in certain])
    check_total(len(references))


def length_notes(references: Sequence[Conformed]) -> list[str]:
    notes = []
    for kind in MediaKind.VIDEO, MediaKind.AUDIO:
        seconds = sum(item.seconds for item in references if item.kinds[-1] is kind)
        if seconds > MAX_TRAINED_FRAMES / FPS:
            notes.append(
                f"The reference {_PLURALS[kind]} last {seconds:.1f} s together; H3 was trained on "
                f"{MAX_TRAINED_FRAMES // FPS} s at most."
            )
    return notes


def _area(canvas: Canvas) -> int:
    return canvas.width * canvas.height
