"""The shot: what the user asked for, with the original media."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.reporting import H3Error, Note
from ..diffusion.geometry import (
    DEFAULT_FRAMES,
    FPS,
    MAX_FRAMES,
    MAX_TRAINED_FRAMES,
    MIN_TRAINED_FRAMES,
    PICTURE_FRAMES,
    SAMPLE_RATE,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    check_frames,
    check_ratio,
    choose_canvas,
    grid_ceil,
    parse_ratio,
)
from ..diffusion.schedule import DRAFT, Recipe, SamplerSettings
from ..media.footage import Footage
from ..media.pictures import Fit, Picture
from ..media.sound import Sound, Track, with_own_samples
from ..media.soundtrack import Soundtrack, lay
from ..media.video import Video
from .labels import MediaKind, Shown, number
from .media import (
    Conformed,
    Guide,
    Reference,
    check_counts,
    check_total,
    conform_picture,
    length_notes,
    with_sound,
)
from .picture import PICTURE_LABEL, PictureSize

MAX_SOUNDTRACK_SECONDS = 1200
NOTHING_TO_PAD = "pad_soundtrack does nothing without a soundtrack."


@dataclass(frozen=True, eq=False, kw_only=True)
class Placement:
    """The base class for how a clip relates to existing footage: new, an extension, an edit and so on.

    It decides the clip's length, overlap, sound and notes.

    This base class is for a shot that stands alone.

    `pipeline/placements` has a subclass for each kind of task.
    """

    VERB: ClassVar[str] = ""  # what such a shot does to a clip, for messages
    NEEDS_ENCODING: ClassVar[bool] = False  # it cannot be sampled from an empty latent, even with no media
    REFINES: ClassVar[bool] = False  # it starts from a whole picture, so by default only the last steps run
    overlap: int = 0  # the shot's first frames, which repeat the end of the clip before
    start: int = 0  # the frame of the whole film at which its new frames begin
    notes: tuple[str, ...] = ()
    pace: Fraction = Fraction(FPS)  # the shot's frames in a second of the result
    unshared: int = 0  # the last frames of the clip before, which lie past those that the shot repeats
    late: float = 0  # the part of a frame by which `start` is later than the exact lengths before it add up to

    @property
    def has_picture(self) -> bool:
        """Whether this task supplies a picture of its own, so that its references may all be sounds."""
        return False

    @property
    def makes_whole_picture(self) -> bool:
        """Whether every frame of the shot is sampled from noise, with none kept."""
        return not self.REFINES

    def encodes_pictures(self, shot: "Shot") -> bool:
        """Says whether this task needs the video encoder, as it does to work on a user's video."""
        return False

    def fit(self, shot: "Shot") -> "Shot":
        """Returns the shot set up for this task, with the size and the length that the task demands."""
        return replace(shot, placement=self)

    def soundtrack(self, shot: "Shot") -> Soundtrack | None:
        return lay(None, shot.sound, 0, pads=shot.pads_sound)

    def conform(self, guide: Guide, shot: "Shot") -> Conformed:
        if shot.spare:  # -1 is the last frame that is shown
            guide = replace(guide, frame=guide.frame_in("clip", shot.end))
        return guide.conform(shot.shape, shot.guide_fit)

    def result_length(self, shot: "Shot") -> tuple[Fraction, Fraction]:
        """Returns the seconds and the frame rate of the whole film or video, once the shot is made."""
        return Fraction(shot.film_frames, FPS), Fraction(FPS)

    def result_footage(self, shot: "Shot") -> Footage | None:
        """Returns the user's video that the generated clip is composited into, if there is one."""
        return None

    def report(self, shot: "Shot") -> list[str]:
        """Returns the lines that tell the user what this task will do to their film or video."""
        lines = list(self.notes)
        if shot.exact_seconds is not None:
            shown = f"{shot.new_frames} of the {shot.shape.frames} frames that are made"
            lines.append(f"The shot lasts {float(shot.new_frames / self.pace):.3f} s: {shown}.")
        if shot.soundtrack is None:
            return [*lines, NOTHING_TO_PAD] if shot.pads_sound else lines
        of_sound = shot.sound.notes if shot.sound else ()
        return [*lines, *of_sound, *shot.soundtrack.notes(self.start, shot.new_frames)]

    def check_complete(self, shot: "Shot") -> None:
        """Refuses a shot that lacks media which it needs in this place, once the last of them is added."""

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuses a model whose sampling settings do not suit this kind of task."""

    def review(self, shot: "Shot", prompt: str | None, sampler: SamplerSettings, note: Note) -> None:
        """Refuses or notes what is wrong with sampling the shot with this prompt and these settings."""


_ALONE = Placement()


@dataclass(frozen=True, eq=False)
class Shot:
    """One clip to make, without its prompt: its canvas, length, media and place."""

    shape: ClipShape
    first_frame: Picture | None = None
    last_frame: Picture | None = None
    references: tuple[Reference, ...] = ()
    guides: tuple[Guide, ...] = ()
    fit: Fit = Fit.AUTO
    sound: Sound | None = None  # a soundtrack, as given to this shot
    placement: Placement = _ALONE
    # What the user left open, and a clip to extend may still settle.
    open_megapixels: float | None = None  # the canvas's area, where neither side was given
    open_lengths: tuple[int, int] | None = None  # the fewest and most frames, where the soundtrack decides
    preset: str | None = None  # which has settled the canvas, and is still to settle the sampling
    pads_sound: bool = False  # silence follows the soundtrack, and not the model's sound
    exact_seconds: float | None = None  # that it is to last in its film
    exact_limits: tuple[int, int] = (STILL_FRAMES, MAX_FRAMES)  # the fewest and most frames to make for that
    spare: int = 0  # its last frames, which are past that length and are not shown
    picture: PictureSize | None = None  # of a shot of 1 frame, which is H3-Image's
    sound_origin: Track | None = field(default=None, compare=False)  # that `sound` was read from

    def placed(self, placement: Placement) -> "Shot":
        """Returns this shot as an extension, an edit, a redone clip or a refinement."""
        if self.picture is not None:
            raise H3Error(
                "H3-Image makes one picture, and cannot extend, edit, bridge or refine a clip. To change a "
                "picture, give it as a reference."
            )
        if self.placement.VERB:
            raise H3Error(f"This shot {self.placement.VERB} a clip already. Give each clip a shot of its own.")
        return placement.fit(self)._settled()

    def with_references(self, *references: Reference) -> "Shot":
        shot = replace(self, references=self.references + references)
        first = shot.references[0].media if shot.references else None
        if self.picture is not None and self.picture.follows_reference and isinstance(first, Picture):
            check_ratio(first.name, *first.image.size)
            size = replace(self.picture, ratio=first.image.width / first.image.height)
            shot = replace(shot, shape=ClipShape(size.sampled, PICTURE_FRAMES), picture=size)
        return shot._settled()

    def with_guides(self, *guides: Guide) -> "Shot":
        if guides and self.picture is not None:
            raise _not_for_pictures("A guide")
        return replace(self, guides=self.guides + guides)._settled()

    @cached_property
    def conformed_keyframes(self) -> list[Conformed]:
        keyframes: list[Conformed] = []
        for frame, picture in (0, self.first_frame), (self.end - 1, self.last_frame):
            if picture is not None:
                own = Fit.CROP if keyframes else Fit.STRETCH  # what the model does with its second and first
                item = conform_picture(picture, self.shape.canvas, own if self.fit is Fit.AUTO else self.fit)
                keyframes.append(replace(item, frame=frame))
        return keyframes

    @cached_property
    def conformed_guides(self) -> list[Conformed]:
        return [self.placement.conform(guide, self) for guide in self.guides]

    @property
    def guide_fit(self) -> Fit:
        return Fit.CROP if self.fit is Fit.AUTO else self.fit

    @property
    def encodes_pictures(self) -> bool:
        return any(item.visual for item in self.media) or self.placement.encodes_pictures(self)

    @property
    def end(self) -> int:
        """The index after the clip's last shown frame, counted in the clip itself."""
        return self.shape.frames - self.spare

    @property
    def new_frames(self) -> int:
        return self.end - self.placement.overlap

    @property
    def late(self) -> float:
        """The rounding error, as a part of a frame, between the shot's end and the exact time asked for."""
        if self.exact_seconds is None:
            return self.placement.late
        asked = self.exact_seconds * self.placement.pace
        return min(round(self.placement.late + self.new_frames - asked, 6), 1.0)

    @property
    def film_frames(self) -> int:
        """The number of frames in the film up to this clip's end."""
        return self.placement.start + self.new_frames

    @cached_property
    def soundtrack(self) -> Soundtrack | None:
        """The whole film's soundtrack, which may have begun in an earlier clip."""
        return self.placement.soundtrack(self)

    @property
    def held_sound(self) -> NDArray[np.float32] | None:
        """The samples of the soundtrack that lie under this clip, its overlap included."""
        if self.soundtrack is None:
            return None
        return self.soundtrack.during(self.placement.start - self.placement.overlap, self.shape.frames)

    @property
    def needs_encoding(self) -> bool:
        return bool(self.media) or self.sound is not None or self.placement.NEEDS_ENCODING

    @property
    def conformed_references(self) -> list[Conformed]:
        return [reference.conform(self.shape) for reference in self.references]

    @property
    def media(self) -> list[Conformed]:
        """The conformed keyframes, guides and references that the VAEs encode, in packing order."""
        return self.conformed_keyframes + self.conformed_guides + self.conformed_references

    @property
    def labels(self) -> dict[Conformed, list[str]]:
        """The labels by which the prompt names each keyframe and reference. A video with sound has two."""
        named = self.conformed_keyframes + self.conformed_references
        labels = iter(number(kind for item in named for kind in item.kinds))
        return {item: list(islice(labels, len(item.kinds))) for item in named}

    def shown(self) -> list[Shown]:
        """Returns the keyframes and references as Qwen sees them before the prompt, decoding any videos."""
        return [shown for item in self.labels for shown in item.shown()]

    def shown_labels(self) -> list[str]:
        """Returns the label that precedes each reference in H3-Image's prompt, or none for a video clip."""
        count = 0 if self.picture is None else len(self.references)
        return [PICTURE_LABEL % (index + 1) for index in range(count)]

    def report(self, since: "Shot | None" = None) -> list[str]:
        """Returns lines on each guide's and reference's name and cost, and the notes, less those of `since`."""
        lines = [
            f"{item.name} starts at frame {item.frame}, and adds {item.rows:,} rows to every step."
            for item in self.conformed_guides
        ]
        for item in self.conformed_references:
            more = f", and about {item.shown_rows:,} more with the prompt" if item.visual else ""
            labels = " with ".join(reversed(self.labels[item]))
            lines.append(f"{item.name} is {labels}. It adds {item.rows:,} rows to every step{more}.")
        known = set() if since is None else set(since.report())
        return [line for line in lines + self.notes if line not in known]

    @property
    def notes(self) -> list[str]:
        """A line for each thing done to the user's media."""
        notes = [note for item in self.media for note in item.notes]
        anchors = Counter(item.frame for item in self.media if item.frame is not None and item.visual)
        notes += [
            f"{count} pictures are anchored at frame {frame}, where they will compete."
            for frame, count in anchors.items()
            if count > 1
        ]
        if self.picture is not None:
            notes += self.picture.notes()
        return notes + self.placement.report(self) + length_notes(self.conformed_references)

    def check_complete(self) -> None:
        """Refuses a shot that lacks media, or has only sounds as references, once the last is added."""
        self.placement.check_complete(self)
        is_sound_alone = {item.kinds[-1] for item in self.conformed_references} == {MediaKind.AUDIO}
        if is_sound_alone and not self.placement.has_picture:
            raise H3Error(
                f"{self.references[0].media.name} is a sound, and H3 takes no sound as a reference without a "
                "reference picture or video. Add one, or anchor the sound as a guide."
            )

    def canvas_notes(self, canvas: Canvas, origin: str) -> tuple[str, ...]:
        """Returns a note if a clip must have the picture size of `origin`, and not the one asked for."""
        if canvas == self.shape.canvas or self.open_megapixels is not None:
            return ()
        return (f"The canvas is {canvas}, as in {origin}, not {self.shape.canvas}.",)

    def lasting(self, seconds: float) -> "Shot":
        """Returns the shot set to last an exact number of seconds, with as many frames as that takes."""
        check_exact_seconds(seconds)
        return replace(self, exact_seconds=seconds, open_lengths=None).with_length()

    def with_length(self) -> "Shot":
        """Returns the shot with its frame count worked out from its exact length or from its soundtrack."""
        if self.exact_seconds is not None:
            # The cut falls on the frame nearest to the sum of the lengths, so that roundings do not add up.
            overlap, pace, (fewest, most) = (
                self.placement.overlap,
                float(self.placement.pace),
                self.exact_limits,
            )
            end = overlap + max(1, math.floor(self.exact_seconds * pace - self.placement.late + 0.5))
            if end > most:
                after = f" after an overlap of {overlap} frames" if overlap else ""
                remedy = "" if most == MAX_FRAMES else ", or set allow_untrained_length"
                raise H3Error(
                    f"A shot of exactly {self.exact_seconds:g} s is too long: a clip has up to {most} frames, "
                    f"which gives {(most - overlap) / pace:.2f} s{after}. Split it into two shots{remedy}."
                )
            frames = max(grid_ceil(end), fewest)
            return replace(self, shape=ClipShape(self.shape.canvas, frames), spare=frames - end)
        if self.open_lengths is None or self.soundtrack is None:
            return self
        fewest, most = self.open_lengths
        frames = grid_ceil(self.placement.overlap + max(1, self.soundtrack.frames_left(self.placement.start)))
        return replace(self, shape=ClipShape(self.shape.canvas, min(max(frames, fewest), most)))

    def _settled(self) -> "Shot":
        """Conforms all the shot's media now, so that whatever is wrong is refused where it was added."""
        if self.picture is not None:
            check_total(len(self.references), is_picture=True)
            for reference in self.references:
                reference.conform(self.shape)
            return self
        # First what is known without decoding the videos, which may prove to be pictures.
        certain = [each.media for each in self.references if not isinstance(each.media, Video)]
        check_counts(MediaKind.PICTURE if isinstance(each, Picture) else MediaKind.AUDIO for each in certain)
        check_total(len(self.references))
        check_counts(item.kinds[-1] for item in self.media if item.frame is None)
        return self


class Prompted(NamedTuple):
    """A shot with its prompt."""

    prompt: str
    shot: Shot


def plan_shot(
    *,
    width: int = 0,
    height: int = 0,
    frames: int | None = None,
    aspect_ratio: str = "16:9",
    megapixels: float = 0,
    allow_untrained_length: bool = False,
    first_frame: Picture | None = None,
    last_frame: Picture | None = None,
    fit: Fit = Fit.AUTO,
    soundtrack: Track | None = None,
    length_from_soundtrack: bool = False,
    preset: str | None = None,
    soundtrack_start: float = 0,
    pad_soundtrack: bool = False,
    exact_seconds: float | None = None,
) -> Shot:
    """Checks a request and builds its shot. A side of 0 follows the first keyframe, else `aspect_ratio`."""
    check_frames(DEFAULT_FRAMES if frames is None else frames, allow_untrained_length)
    if soundtrack_start and soundtrack is None:
        raise H3Error("soundtrack_start is set, but this shot is given no soundtrack. Give one, or unset it.")
    if length_from_soundtrack and exact_seconds is not None:
        raise H3Error("length_from_soundtrack and exact_seconds both set the length. Unset one.")
    ratio = parse_ratio(aspect_ratio)
    for picture in (last_frame, first_frame):
        if picture is not None:
            check_ratio(picture.name, *picture.image.size)
            ratio = picture.image.width / picture.image.height
    canvas = choose_canvas(width, height, ratio, megapixels)
    if preset == DRAFT and not (width or height or megapixels):
        canvas = canvas.halved()
        megapixels = canvas.width * canvas.height / 1e6
    shape = ClipShape(canvas, frames or DEFAULT_FRAMES)
    lengths = (STILL_FRAMES, MAX_FRAMES) if allow_untrained_length else (MIN_TRAINED_FRAMES, MAX_TRAINED_FRAMES)
    if soundtrack is not None and soundtrack_start:
        soundtrack = soundtrack.trimmed(soundtrack_start)
    shot = Shot(
        shape,
        first_frame,
        last_frame,
        fit=fit,
        sound=None if soundtrack is None else _read_soundtrack(soundtrack),
        sound_origin=soundtrack,
        open_megapixels=None if width or height else megapixels,
        open_lengths=lengths if length_from_soundtrack else None,
        preset=preset,
        pads_sound=pad_soundtrack,
        exact_limits=(max(frames or 0, lengths[0]), lengths[1]),
    )
    return shot.with_length() if exact_seconds is None else shot.lasting(exact_seconds)


def plan_picture(asked: Mapping[str, Any], has_ratio: bool, preset: str | None) -> Shot:
    """Builds a picture's shot from a request's options. Without `has_ratio`, a reference gives its shape."""
    for name in "first_frame", "last_frame", "soundtrack", "exact_seconds":
        if asked.get(name) is not None:
            raise _not_for_pictures(name)
    for name in "soundtrack_start", "pad_soundtrack", "length_from_soundtrack":
        if asked.get(name):
            raise _not_for_pictures(name)
    ratio = parse_ratio(str(asked["aspect_ratio"]))
    size = PictureSize(
        asked["width"], asked["height"], asked["megapixels"], ratio, not has_ratio, preset == DRAFT
    )
    return Shot(ClipShape(size.sampled, PICTURE_FRAMES), preset=preset, picture=size)


def _not_for_pictures(name: str) -> H3Error:
    return H3Error(
        f"{name} is for a clip, and H3-Image makes one picture with no sound. Remove it. Give the pictures to "
        "edit as references."
    )


def check_exact_seconds(seconds: float) -> None:
    if not 0.5 <= seconds * FPS <= MAX_FRAMES:
        raise H3Error(
            f"An exact length of {seconds:g} s is out of range: use {1 / FPS:.2f} (one frame) to "
            f"{MAX_FRAMES // FPS} s."
        )


def _read_soundtrack(track: Track) -> Sound:
    sound = with_sound(Conformed(track.name), track, MAX_SOUNDTRACK_SECONDS * SAMPLE_RATE).sound
    assert sound is not None
    return with_own_samples(sound, track)
