"""A row of a dataset: a prompt to train on, with its media."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import H3Error
from ...media.files import Media, read_media, read_track, starting_at
from ...media.pictures import read_picture
from ...request.references import Reference
from ...request.shot import Shot, plan_shot

KEYFRAME_KEYS = ("first_frame", "last_frame")
MEDIA_KEYS = ("images", "videos", "audios")
# What other trainers call the clip or still to learn from. The first that a row has counts.
CLIP_KEYS = ("video", "video_path", "file_name", "file", "path", "media_path", "image_path", "image")
START_KEY = "start_time_seconds"

# `plan_shot`'s arguments for the canvas and the length.
Size = dict[str, Any]


class RowMedia(NamedTuple):
    kind: str  # the field that named it
    path: Path
    start: float = 0.0


@dataclass(frozen=True)
class Row:
    location: str  # its file and line, for messages
    prompt: str
    media: tuple[RowMedia, ...] = ()  # once its task is settled, keyframes are under their own kinds
    fields: dict[str, Any] = field(default_factory=dict)  # the others, which only rewards read

    @property
    def task(self) -> str:
        if any(source.kind in MEDIA_KEYS for source in self.media):
            return "references"
        return "keyframes" if self.media else "text"

    def shot(self, size: Size) -> Shot:
        """Opens a dataset row's media, and returns the row as a shot of the given size."""
        keyframes: dict[str, Any] = {
            kind: read_picture(path, path.name) for kind, path, _ in self.media if kind in KEYFRAME_KEYS
        }
        references = (Reference(_read(source)) for source in self.media if source.kind in MEDIA_KEYS)
        return plan_shot(**size, **keyframes).with_references(*references)


@contextmanager
def blaming(location: str) -> Iterator[None]:
    try:
        yield
    except H3Error as error:
        raise H3Error(f"{location}: {error}") from None


def _read(source: RowMedia) -> Media:
    media = (read_track if source.kind == "audios" else read_media)(source.path, source.path.name)
    return starting_at(media, source.start, START_KEY)
