"""A shot's media, fitted to its canvas and length: keyframes, references and guides."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from fractions import Fraction

from ..base.reporting import H3Error
from ..diffusion.geometry import (
    CANVAS_STEP,
    FPS,
    MAX_TRAINED_FRAMES,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    check_ratio,
    grid_floor,
    nearest_side,
)
from ..media.files import Media
from ..media.pacing import paced_clip, paced_track
from ..media.pictures import Fit, Picture, fit_to_canvas
from ..media.sound import Sound, Track, read_sound, track_end
from ..media.video import Excerpt, Video, survey
from .labels import PICTURE_PIXELS, VIDEO_PIXELS, MediaKind, Shown, ShownSound, ShownVideo
from .picture import MAX_PICTURE_REFERENCES, reference_views

SHOWN_FRAME_STEP = FPS // 2  # Qwen sees two frames of each second
PICTURE_SHORT_EDGE = 2048
MAX_REFERENCES = 12
MIN_TRAINED_SECONDS = 2
_LATENTS_PER_FRAME = Fraction(SAMPLE_RATE, SAMPLES_PER_LATENT * FPS)
MAX_OF_KIND = {MediaKind.PICTURE: 9, MediaKind.VIDEO: 3, MediaKind.AUDIO: 3}
_PLURALS = {MediaKind.PICTURE: "pictures", MediaKind.VIDEO: "videos", MediaKind.AUDIO: "sounds"}


@dataclass(frozen=True, eq=False)
class Conformed:
    name: str
    visual: Picture | Excerpt | None = None
    sound: Sound | None = None
    frame: int | None = None  # the clip's frame that it is anchored to; a reference has none
    notes: tuple[str, ...] = ()
    for_qwen: Picture | None = None  # where it sees a picture at another size than the VAE does

    def noting(self, what: str) -> "Conformed":
        return replace(self, notes=(*self.notes, f"{self.name}: {what}."))

    @property
    def kinds(self) -> list[MediaKind]:
        """The kinds of prompt label, such as Picture or Audio, that this media gets.

        A video's sound is first.
        """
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
            return rows + math.prod(side // CANVAS_STEP for side in self.visual.image.size)
        if isinstance(self.visual, Excerpt):
            shape = ClipShape(self.visual.canvas, grid_floor(self.visual.frames))
            return rows + shape.rows - math.prod(shape.audio_latent[2:])
        return rows

    @property
    def shown_rows(self) -> int:
        """Estimates how many tokens this media adds to the prompt when the text encoder sees it."""
        if isinstance(self.visual, Picture):
            least, most = PICTURE_PIXELS
            return min(max(math.prod((self.for_qwen or self.visual).image.size), least), most) // CANVAS_STEP**2
        if isinstance(self.visual, Excerpt):
            pairs, canvas = math.ceil(self.visual.frames / (2 * SHOWN_FRAME_STEP)), self.visual.canvas
            return min(pairs * canvas.width * canvas.height, VIDEO_PIXELS[1] // 2) // CANVAS_STEP**2
        return 0

    def shown(self) -> list[Shown]:
        """Returns what Qwen sees of this keyframe or reference, one item for each of `kinds`."""
        shown: list[Shown] = [] if self.sound is None else [ShownSound()]
        if isinstance(self.visual, Picture):
            shown.append((self.for_qwen or self.visual).image)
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
        if shape.is_picture and shape not in self._conformed:
            self._conformed[shape] = self._conform_for_picture()
        if shape not in self._conformed:
            self._conformed[shape] = self._conform(shape.canvas, min(shape.frames, MAX_TRAINED_FRAMES))
        return self._conformed[shape]

    def _conform_for_picture(self) -> Conformed:
        if not isinstance(self.media, Picture):
            raise H3Error(f"{self.media.name} is a video or a sound, and H3-Image takes only pictures.")
        encoded, for_qwen = reference_views(self.media)
        item = Conformed(encoded.name, encoded, notes=encoded.notes, for_qwen=for_qwen)
        if self.size is not ReferenceSize.MATCH:
            return item.noting(f"the size {self.size.value} is not used, since H3-Image has its own")
        return item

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


def check_total(count: int, is_picture: bool = False) -> None:
    model, most = ("H3-Image", MAX_PICTURE_REFERENCES) if is_picture else ("H3", MAX_REFERENCES)
    if count > most:
        raise H3Error(f"There are {count} references, and {model} takes {most} at most. Leave some out.")


def check_counts(kinds: Iterable[MediaKind]) -> None:
    """Refuses too many references of a kind, given the kind of each. A video's own sound does not count."""
    for kind, count in Counter(kinds).items():
        if count > MAX_OF_KIND[kind]:
            raise H3Error(
                f"There are {count} reference {_PLURALS[kind]}, and H3 takes {MAX_OF_KIND[kind]} at most. "
                "Leave some out."
            )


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


@dataclass(frozen=True, eq=False)
class Guide:
    media: Media
    frame: int  # below 0, it counts from the end: -1 is the last
    track: Track | None = None  # sound for a picture, or in place of a video's own
    _conformed: dict[tuple[ClipShape, Fit], Conformed] = field(default_factory=dict, init=False, repr=False)

    def conform(self, shape: ClipShape, fit: Fit) -> Conformed:
        if (shape, fit) not in self._conformed:
            self._conformed[shape, fit] = self._conform(shape, fit)
        return self._conformed[shape, fit]

    def paced(self, pace: Fraction) -> "Guide":
        """Retimes a guide's video and sound to keep their speed in a clip played at `pace` frames a second."""
        media = self.media
        if pace == FPS:
            return self
        if isinstance(media, Video):
            media = paced_clip(media, pace)
        elif isinstance(media, Track):
            media = paced_track(media, pace)
        return Guide(media, self.frame, self.track and paced_track(self.track, pace))

    def frame_in(self, whole: str, frames: int) -> int:
        """Returns the guide's frame counted from the start of a clip or a film, and refuses one outside it."""
        if not -frames <= self.frame < frames:
            raise H3Error(
                f"{self.media.name} is set at frame {self.frame}, but the {whole} has {frames} frames. "
                f"Use 0 to {frames - 1}, or -1 for the last."
            )
        return self.frame % frames

    def _conform(self, shape: ClipShape, fit: Fit) -> Conformed:
        media, frame = self.media, self.frame_in("clip", shape.frames)
        most_samples = math.floor(shape.audio_latent[-1] - frame * _LATENTS_PER_FRAME) * SAMPLES_PER_LATENT
        if isinstance(media, Track):
            return with_sound(Conformed(media.name, frame=frame), media, most_samples)
        first, frames = survey(media, shape.frames - frame) if isinstance(media, Video) else (media, 1)
        check_ratio(media.name, *first.image.size)
        if isinstance(media, Picture):
            item, own_track = conform_picture(media, shape.canvas, fit), None
        else:
            item, own_track = conform_video(media, first, frames, shape.canvas, fit), media.track
        item = replace(item, frame=frame)
        if self.track is None:
            return item if own_track is None else with_sound(item, own_track, most_samples, is_optional=True)
        if own_track is not None:
            item = item.noting("the sound given replaces its own")
        return with_sound(item, self.track, most_samples)
