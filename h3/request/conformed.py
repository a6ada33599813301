"""A keyframe, guide or reference as one shot uses it: on a canvas, cut to length, ready to encode."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from PIL.Image import Image

from ..base.errors import H3Error
from ..diffusion.geometry import (
    CANVAS_STEP,
    FPS,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    grid_floor,
)
from ..media.pictures import Fit, Picture, fit_to_canvas
from ..media.sound import Sound, Track, read_sound, track_end
from ..media.video import Excerpt, Video

SHOWN_FRAME_STEP = FPS // 2  # Qwen sees two frames of each second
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


@dataclass(frozen=True, eq=False)
class Conformed:
    name: str
    visual: Picture | Excerpt | None = None
    sound: Sound | None = None
    frame: int | None = None  # the clip's frame that it is anchored to; a reference has none
    notes: tuple[str, ...] = ()

    def noting(self, what: str) -> "Conformed":
        return replace(self, notes=(*self.notes, f"{self.name}: {what}."))

    @property
    def kinds(self) -> list[MediaKind]:
        """The kinds of label that this media gets: a video's sound first, and the media's own kind last."""
        kinds = [] if self.sound is None else [MediaKind.AUDIO]
        if self.visual is not None:
            kinds.append(MediaKind.PICTURE if isinstance(self.visual, Picture) else MediaKind.VIDEO)
        return kinds

    @property
    def seconds(self) -> float:
        if isinstance(self.visual, Excerpt):
            return self.visual.frames / FPS
        return 0 if self.sound is None else len(self.sound) / SAMPLE_RATE

    @property
    def rows(self) -> int:
        """The number of rows that this media's latents add to every sampling step."""
        rows = 0 if self.sound is None else 2 * math.ceil(len(self.sound) / SAMPLES_PER_LATENT)
        if isinstance(self.visual, Picture):
            return rows + math.prod(self.visual.image.size) // CANVAS_STEP**2
        if isinstance(self.visual, Excerpt):
            shape = ClipShape(self.visual.canvas, grid_floor(self.visual.frames))
            return rows + shape.rows - math.prod(shape.audio_latent[2:])
        return rows

    @property
    def shown_rows(self) -> int:
        """Roughly how many rows Qwen's view of this media adds, as part of the prompt."""
        if isinstance(self.visual, Picture):
            least, most = PICTURE_PIXELS
            return min(max(math.prod(self.visual.image.size), least), most) // CANVAS_STEP**2
        if isinstance(self.visual, Excerpt):
            pairs, canvas = math.ceil(self.visual.frames / (2 * SHOWN_FRAME_STEP)), self.visual.canvas
            return min(pairs * canvas.width * canvas.height, VIDEO_PIXELS[1] // 2) // CANVAS_STEP**2
        return 0

    def shown(self) -> list[Shown]:
        """Returns what Qwen sees of this keyframe or reference, one item for each of `kinds`."""
        shown: list[Shown] = [] if self.sound is None else [ShownSound()]
        if isinstance(self.visual, Picture):
            shown.append(self.visual.image)
        elif isinstance(self.visual, Excerpt):
            seconds = [frame / FPS for frame in range(0, self.visual.frames, SHOWN_FRAME_STEP)]
            shown.append(ShownVideo(list(self.visual.read(SHOWN_FRAME_STEP)), seconds))
        return shown


def conform_picture(picture: Picture, canvas: Canvas, fit: Fit) -> Conformed:
    fitted = fit_to_canvas(picture, canvas, fit)
    return Conformed(picture.name, fitted, notes=fitted.notes)


def conform_video(video: Video, first: Picture, frames: int, canvas: Canvas, fit: Fit) -> Conformed:
    """Fits a video to the canvas, without sound yet. `first` and `frames` come from `survey`."""
    if frames < STILL_FRAMES:
        how = f"with only {frames} of the {STILL_FRAMES} frames that a video needs, it is used as a picture"
        return conform_picture(first.changed(first.image, how), canvas, fit)
    fitted = fit_to_canvas(first, canvas, fit)
    if frames != grid_floor(frames):
        how = f"the model takes the first {grid_floor(frames)} of its {frames} frames, to fit the 17k+5 grid"
        fitted = fitted.changed(fitted.image, how)
    return Conformed(video.name, Excerpt(video, frames, canvas, fit), notes=fitted.notes)


def with_sound(item: Conformed, track: Track, most_samples: int, is_optional: bool = False) -> Conformed:
    """Returns a guide or reference with a track's sound added.

    A sound too short for a latent is refused, or left out with a note if it is optional.
    """
    sound = read_sound(track, most_samples)
    if len(sound) >= SAMPLES_PER_LATENT:
        return replace(item, sound=sound, notes=item.notes + sound.notes)
    start = track.time_range.start
    least = f"H3 needs {1000 * SAMPLES_PER_LATENT // SAMPLE_RATE} ms at the very least"
    left, remedy = f"{1000 * len(sound) / SAMPLE_RATE:.0f} ms", "Choose an earlier start."
    if not start:
        problem, remedy = f"{track.name} lasts {left}, and {least}.", "Use a longer sound."
    elif (end := track_end(track)) <= start:
        problem = track.time_range.describe_overrun(track.name, end)
    else:
        problem = f"{track.name} lasts {float(end):.2f} s and gives {left} from {float(start):g} s on; {least}."
    if is_optional:
        return replace(item, notes=(*item.notes, f"{problem} It is left out."))
    raise H3Error(f"{problem} {remedy}")
