"""The shot: what the user asked for, with the original media."""

from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import islice

from ..base.errors import H3Error
from ..diffusion.geometry import (
    DEFAULT_FRAMES,
    FPS,
    MAX_FRAMES,
    MAX_TRAINED_FRAMES,
    MIN_TRAINED_FRAMES,
    SAMPLE_RATE,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    check_frames,
    check_ratio,
    choose_canvas,
    grid_ceil,
    nearest_side,
    parse_ratio,
)
from ..media.pictures import Fit, Picture
from ..media.sound import Sound, Track
from ..media.soundtrack import Soundtrack, lay
from .conformed import Conformed, MediaKind, Shown, conform_picture, number, with_sound
from .edit import EditPlan, EditScope
from .edit_plan import plan_edit
from .extension import Previous, within
from .guides import Guide
from .redo import Redo
from .references import Reference, check_counts, check_least_counts, length_notes

MAX_SOUNDTRACK_SECONDS = 1200
_MOST_STRETCH = 1.05


@dataclass(frozen=True, eq=False)
class Shot:
    shape: ClipShape
    first_frame: Picture | None = None
    last_frame: Picture | None = None
    references: tuple[Reference, ...] = ()
    guides: tuple[Guide, ...] = ()
    fit: Fit = Fit.AUTO
    sound: Sound | None = None  # a soundtrack, as given to this shot
    previous: Previous | None = None
    # What the user left open, and a clip to extend may still settle.
    open_megapixels: float | None = None  # the canvas's area, where neither side was given
    open_lengths: tuple[int, int] | None = None  # the fewest and most frames, where the soundtrack decides
    edit: EditPlan | None = None  # with one, `shape` is that of each of its windows
    redo: Redo | None = None

    def editing(self, request: EditScope) -> "Shot":
        self._check_is_unplaced()
        if self.first_frame is not None or self.last_frame is not None:
            raise H3Error("An edit takes no first or last frame. Anchor the picture as a guide instead.")
        source, canvas, notes = request.source, self.shape.canvas, []
        width, height = source.size
        if source.film is not None:
            canvas = source.film.canvas
            if canvas != self.shape.canvas and self.open_megapixels is None:
                notes.append(f"The canvas is {canvas}, as in the source, not {self.shape.canvas}.")
        elif self.open_megapixels is not None:
            canvas = Canvas.for_ratio(width / height, self.open_megapixels)
            if not self.open_megapixels and width * height < canvas.width * canvas.height:
                canvas = Canvas(nearest_side(width), nearest_side(height))  # more pixels would be thrown away
        edit = plan_edit(request, ClipShape(canvas, self.shape.frames), self.sound)
        edit = replace(edit, notes=(*notes, *edit.notes))
        return replace(self, shape=edit.shape, edit=edit, open_lengths=None)._settled()

    def extending(self, previous: Previous) -> "Shot":
        self._check_is_unplaced()
        if self.first_frame is not None and previous.overlap:
            raise H3Error(
                "A clip that continues another starts on that one's end. Remove the first frame, or make it "
                "a cut."
            )
        canvas = self.shape.canvas
        if previous.film is not None:
            canvas = previous.film.canvas
        elif previous.first_picture is not None and self.open_megapixels is not None:
            width, height = previous.first_picture.image.size
            canvas = Canvas.for_ratio(width / height, self.open_megapixels)
        if canvas != self.shape.canvas and self.open_megapixels is None:
            note = f"The canvas is {canvas}, as in the clip before, not {self.shape.canvas}."
            previous = replace(previous, notes=(*previous.notes, note))
        shot = replace(
            self, shape=ClipShape(canvas, self.shape.frames), previous=previous
        )._as_long_as_its_sound()
        if previous.overlap >= shot.shape.frames:
            raise H3Error(
                f"The overlap of {previous.overlap} frames leaves nothing new of {shot.shape.frames}. "
                "Use a shorter overlap or a longer clip."
            )
        return shot._settled()

    def following(self, before: "Shot", overlap: int) -> "Shot":
        """Returns this shot placed after another shot that is still to be sampled."""
        if self.shape.canvas != before.shape.canvas:
            raise H3Error(
                f"It is {self.shape.canvas}, but the shot before is {before.shape.canvas}. Give all the shots "
                "of a film one width and height."
            )
        previous = Previous(overlap, True, before.film_frames, soundtrack=before.soundtrack)
        return self.extending(within(previous, before.shape.frames))

    def redoing(self, redo: Redo, keeps_length: bool) -> "Shot":
        """Returns this shot placed where one of a film's clips is, to make that clip again."""
        self._check_is_unplaced()
        old = redo.segment.latents.clip_shape()
        shape = ClipShape(old.canvas, old.frames if keeps_length else self.shape.frames)
        redo.check(shape.frames, self.first_frame is not None, self.last_frame is not None, self.sound)
        if old.canvas != self.shape.canvas and self.open_megapixels is None:
            redo = replace(
                redo, notes=(f"The canvas is {old.canvas}, as in the film, not {self.shape.canvas}.",)
            )
        return replace(self, shape=shape, redo=redo, open_lengths=None)._settled()

    def with_references(self, *references: Reference) -> "Shot":
        return replace(self, references=self.references + references)._settled()

    def with_guides(self, *guides: Guide) -> "Shot":
        return replace(self, guides=self.guides + guides)._settled()

    def with_canvas(self, canvas: Canvas, frames: int | None = None) -> "Shot":
        """Returns a shot with this one's pictures and references, conformed afresh for another canvas."""
        guides = self.guides if self.edit is None else ()  # an edit's count in its source
        shape = ClipShape(canvas, frames or self.shape.frames)
        return Shot(shape, self.first_frame, self.last_frame, self.references, guides, self.fit)._settled()

    @cached_property
    def conformed_keyframes(self) -> list[Conformed]:
        keyframes: list[Conformed] = []
        for frame, picture in (0, self.first_frame), (self.shape.frames - 1, self.last_frame):
            if picture is not None:
                own = Fit.CROP if keyframes else Fit.STRETCH  # what the model does with its second and first
                item = conform_picture(picture, self.shape.canvas, own if self.fit is Fit.AUTO else self.fit)
                keyframes.append(replace(item, frame=frame))
        return keyframes

    @cached_property
    def conformed_guides(self) -> list[Conformed]:
        if self.edit is not None:
            return [self.edit.conform(guide, self.guide_fit) for guide in self.guides]
        return [guide.conform(self.shape, self.guide_fit) for guide in self.guides]

    @property
    def guide_fit(self) -> Fit:
        return Fit.CROP if self.fit is Fit.AUTO else self.fit

    @property
    def previous_fit(self) -> Fit:
        """How the video being extended is fitted to the canvas.

        A kept video is stretched to a canvas of about its shape, so that new frames map back onto it.
        """
        picture = self.previous.first_picture if self.previous and self.previous.is_kept else None
        if picture is None:
            return self.guide_fit
        stretch = (
            picture.image.width * self.shape.canvas.height / (picture.image.height * self.shape.canvas.width)
        )
        is_alike = self.open_megapixels is not None or max(stretch, 1 / stretch) <= _MOST_STRETCH
        return Fit.STRETCH if is_alike else self.guide_fit

    @property
    def encodes_pictures(self) -> bool:
        sources = self.previous, self.edit and self.edit.source
        return any(item.visual for item in self.media) or any(source and source.video for source in sources)

    @property
    def overlap(self) -> int:
        if self.redo is not None:
            return self.redo.segment.overlap
        return 0 if self.previous is None else self.previous.overlap

    @property
    def new_frames(self) -> int:
        return self.shape.frames - self.overlap

    @property
    def first_new_frame(self) -> int:
        """The frame of the whole film at which this clip's new frames start, after the overlap."""
        if self.redo is not None:
            return self.redo.film.starts[self.redo.index]
        return 0 if self.previous is None else self.previous.kept_frames

    @property
    def film_frames(self) -> int:
        """The number of frames in the film up to this clip's end."""
        return self.first_new_frame + self.new_frames

    @property
    def result_length(self) -> tuple[Fraction, Fraction]:
        """The seconds and the frame rate of the whole film or video, once this shot is made."""
        if self.edit is not None:
            return self.edit.source.seconds, self.edit.source.rate
        if footage := self.previous and self.previous.footage(self.shape.canvas, self.previous_fit):
            return footage.end(self.film_frames), footage.video.rate
        frames = self.film_frames
        if self.redo is not None:
            frames = self.redo.film.frames - self.redo.segment.new_frames + self.new_frames
        return Fraction(frames, FPS), Fraction(FPS)

    @cached_property
    def soundtrack(self) -> Soundtrack | None:
        """The whole film's soundtrack, which may have begun in an earlier clip."""
        if self.redo is not None:
            return self.redo.film.soundtrack_of(self.redo.index)
        previous = self.previous
        if previous is None:
            return lay(None, self.sound, 0)
        laid = lay(previous.soundtrack, self.sound, previous.frames, is_cut=not previous.overlap)
        return laid if laid is None or previous.is_kept else laid.since(previous.frames)

    @property
    def needs_encoding(self) -> bool:
        parts = self.previous, self.edit, self.redo, self.sound
        return bool(self.media) or any(part is not None for part in parts)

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
        if self.previous is not None:
            notes += [*self.previous.notes, *self.previous.fitting_notes(self.shape.canvas, self.previous_fit)]
        if self.edit is not None:
            notes += self.edit.notes
        elif self.redo is not None:
            notes += self.redo.report(self.shape.frames)
        elif self.soundtrack is not None:
            notes += self.sound.notes if self.sound else ()
            notes += self.soundtrack.notes(self.first_new_frame, self.new_frames)
        return notes + length_notes(self.conformed_references)

    def check_complete(self) -> None:
        """Refuses a shot whose references are all sounds, which is known only once the last is added."""
        is_sound_alone = {item.kinds[-1] for item in self.conformed_references} == {MediaKind.AUDIO}
        is_held = self.redo is not None and any(self.redo.held)
        goes_on = self.previous is not None and self.previous.overlap > 0
        if is_sound_alone and not (goes_on or is_held or self.edit):  # each has a video to go with it
            raise H3Error(
                f"{self.references[0].media.name} is a sound, and H3 takes no sound as a reference without a "
                "reference picture or video. Add one, or anchor the sound as a guide."
            )

    def _check_is_unplaced(self) -> None:
        for work, given in {"extends": self.previous, "edits": self.edit, "redoes": self.redo}.items():
            if given is not None:
                raise H3Error(f"This shot {work} a clip already. Give each clip a shot of its own.")

    def _as_long_as_its_sound(self) -> "Shot":
        if self.open_lengths is None or self.soundtrack is None:
            return self
        fewest, most = self.open_lengths
        frames = grid_ceil(self.overlap + max(1, self.soundtrack.frames_left(self.first_new_frame)))
        return replace(self, shape=ClipShape(self.shape.canvas, min(max(frames, fewest), most)))

    def _settled(self) -> "Shot":
        """Conforms all the shot's media now, so that whatever is wrong is refused where it was added."""
        check_least_counts(self.references)
        check_counts([item.kinds[-1] for item in self.media if item.frame is None])
        return self


def plan_shot(
    *,
    width: int = 0,
    height: int = 0,
    frames: int = DEFAULT_FRAMES,
    aspect_ratio: str = "16:9",
    megapixels: float = 0,
    allow_untrained_length: bool = False,
    first_frame: Picture | None = None,
    last_frame: Picture | None = None,
    fit: Fit = Fit.AUTO,
    soundtrack: Track | None = None,
    length_from_soundtrack: bool = False,
) -> Shot:
    """Checks a request and builds its shot. A side of 0 follows the first keyframe, else `aspect_ratio`."""
    check_frames(frames, allow_untrained_length)
    ratio = parse_ratio(aspect_ratio)
    for picture in (last_frame, first_frame):
        if picture is not None:
            check_ratio(picture.name, *picture.image.size)
            ratio = picture.image.width / picture.image.height
    shape = ClipShape(choose_canvas(width, height, ratio, megapixels), frames)
    lengths = (STILL_FRAMES, MAX_FRAMES) if allow_untrained_length else (MIN_TRAINED_FRAMES, MAX_TRAINED_FRAMES)
    return Shot(
        shape,
        first_frame,
        last_frame,
        fit=fit,
        sound=None if soundtrack is None else _read_soundtrack(soundtrack),
        open_megapixels=None if width or height else megapixels,
        open_lengths=lengths if length_from_soundtrack else None,
    )._as_long_as_its_sound()


def _read_soundtrack(track: Track) -> Sound:
    sound = with_sound(Conformed(track.name), track, MAX_SOUNDTRACK_SECONDS * SAMPLE_RATE).sound
    assert sound is not None
    return sound
