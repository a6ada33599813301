"""The pictures, videos and sounds that the text encoder sees before the prompt, and their labels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from PIL.Image import Image

# Its processors scale what they are shown into these ranges: a picture, and all of a video's frames together.
PICTURE_PIXELS = 65_536, 16_777_216
VIDEO_PIXELS = 4_096, 25_165_824


class MediaKind(Enum):
    PICTURE = "Picture"
    VIDEO = "Video"
    AUDIO = "Audio"


@dataclass(frozen=True, eq=False)
class ShownVideo:
    frames: Sequence[Image]
    seconds: Sequence[float]  # the time of each


class ShownSound:
    """A sound among the media shown to Qwen, which hears nothing and gets only the sound's label."""


Shown = Image | ShownVideo | ShownSound


def kind_of(shown: Shown) -> MediaKind:
    if isinstance(shown, Image):
        return MediaKind.PICTURE
    return MediaKind.VIDEO if isinstance(shown, ShownVideo) else MediaKind.AUDIO


def number(kinds: Iterable[MediaKind]) -> list[str]:
    """Numbers media with prompt labels such as `<Picture 2>`. Each kind counts from 1."""
    counts: Counter[MediaKind] = Counter()
    labels = []
    for kind in kinds:
        counts[kind] += 1
        labels.append(f"<{kind.value} {counts[kind]}>")
    return labels
