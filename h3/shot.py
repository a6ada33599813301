"""The shot: what the user asked for, with the original media."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from .conformed import Conformed, conform_picture
from .errors import H3Error
from .geometry import DEFAULT_FRAMES, Canvas, ClipShape, check_frames, check_ratio, choose_canvas, parse_ratio
from .guides import Guide
from .labels import Kind, Shown, number
from .media.pictures import Fit, Picture
from .references import Reference, check_counts, check_least_counts, length_notes


@dataclass(frozen=True, eq=False)
class Shot:
    shape: ClipShape
    first_frame: Picture | None = None
    last_frame: Picture | None = None
    references: tuple[Reference, ...] = ()
    guides: tuple[Guide, ...] = ()
    fit: Fit = Fit.AUTO

    def with_references(self, *references: Reference) -> "Shot":
        return replace(self, references=self.references + references)._settled()

    def with_guides(self, *guides: Guide) -> "Shot":
        return replace(self, guides=self.guides + guides)._settled()

    def with_canvas(self, canvas: Canvas) -> "Shot":
        """The same request at another size, conformed afresh from the originals."""
        return replace(self, shape=ClipShape(canvas, self.shape.frames))._settled()

    @cached_property
    def conformed_keyframes(self) -> list[Conformed]:
        keyframes: list[Conformed] = []
        for frame, picture in (0, self.first_frame), (self.shape.frames - 1, self.last_frame):
            if picture is not None:
                own = Fit.CROP if keyframes else Fit.STRETCH  # what the model does with its second and first
                item = conform_picture(picture, self.shape.canvas, own if self.fit is Fit.AUTO else self.fit)
                keyframes.append(replace(item, frame=frame))
        return keyframes

    @property
    def conformed_guides(self) -> list[Conformed]:
        fit = Fit.CROP if self.fit is Fit.AUTO else self.fit
        return [guide.conform(self.shape, fit) for guide in self.guides]

    @property
    def conformed_references(self) -> list[Conformed]:
        return [reference.conform(self.shape) for reference in self.references]

    @property
    def media(self) -> list[Conformed]:
        """All that the VAEs encode, in the order that it is packed."""
        return self.conformed_keyframes + self.conformed_guides + self.conformed_references

    @property
    def labels(self) -> dict[Conformed, list[str]]:
        """How the prompt names each keyframe and reference. A video with sound has two labels."""
        named = self.conformed_keyframes + self.conformed_references
        labels = iter(number(kind for item in named for kind in item.kinds))
        return {item: list(islice(labels, len(item.kinds))) for item in named}

    def shown(self) -> list[Shown]:
        """What Qwen sees before the prompt. This reads the videos."""
        return [shown for item in self.labels for shown in item.shown()]

    def report(self, since: "Shot | None" = None) -> list[str]:
        """What each guide and reference is called and costs, then the notes; less the lines of `since`."""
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
        return notes + length_notes(self.conformed_references)

    def check_complete(self) -> None:
        """What can be judged only once the last reference is added."""
        if {item.kinds[-1] for item in self.conformed_references} == {Kind.AUDIO}:
            raise H3Error(
                f"{self.references[0].media.name} is a sound, and H3 takes no sound as a reference without a "
                "reference picture or video. Add one, or anchor the sound as a guide."
            )

    def _settled(self) -> "Shot":
        """Conforms everything now, so that whatever is wrong is refused where it was added."""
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
) -> Shot:
    """Check a request and settle its canvas. A side of 0 follows the first keyframe, else `aspect_ratio`."""
    check_frames(frames, allow_untrained_length)
    ratio = parse_ratio(aspect_ratio)
    for picture in (last_frame, first_frame):
        if picture is not None:
            check_ratio(picture.name, *picture.image.size)
            ratio = picture.image.width / picture.image.height
    shape = ClipShape(choose_canvas(width, height, ratio, megapixels), frames)
    return Shot(shape, first_frame, last_frame, fit=fit)
