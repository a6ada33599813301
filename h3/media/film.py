"""The film: a finished render in latent form, with all that decoding needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

from ..base.reporting import H3Error
from ..diffusion.geometry import GROUP_FRAMES, SAMPLE_RATE, Canvas, grid_ceil
from ..diffusion.latents import Latents
from .footage import Footage
from .pacing import OWN_PACE
from .soundtrack import Soundtrack

_EARLIER = "earlier"  # among the settings: those of each segment before the last
EDIT, SOURCE = "edit", "source"  # also there: an edit's request, and in it the settings of what it changed
SKIPPED = "skipped_windows"  # in an edit's request: how many of its segments only stand in for the video
REFINE, REDO = (
    "refine",
    "redo",
)  # each has the old clip's settings as its source, as an edit does
CHANGED = "changed"  # the same, for a clip that another pack's node changed
MEDIA = "media"  # the keyframes, guides and references that a clip was made with
REPLACED = "replaced"  # the settings of a clip that a redo made anew
SPLICED = "spliced"  # set for a clip that has lost the one which it went on from
LATENTS_DIGEST = "latents_digest"  # of what a pass sampled
EDITS = "edits"  # the settings of each edit of a film that the clip was in


@dataclass(frozen=True, eq=False)
class Segment:
    """One clip of a film: its latents, and which of their frames the film shows."""

    latents: Latents
    overlap: int = 0  # its first frames that repeat the end of the segment before, and are not shown
    is_cut: bool = False  # those frames repeat a clip that is no longer before it
    spare: int = 0  # its last frames, which are past its exact length and are not shown
    is_led: bool = False  # the segment before is a bridge, whose last frames repeat this one's first
    size: Canvas | None = None  # of a picture that was sampled larger, and is scaled when it is decoded

    @property
    def continues(self) -> bool:
        """Whether this clip of a film continues the clip before. Otherwise a cut lies between the two."""
        return (self.overlap > 0 or self.is_led) and not self.is_cut

    @property
    def new_frames(self) -> int:
        return self.latents.clip_shape().frames - self.overlap - self.spare

    @property
    def reach(self) -> int:
        """The shortest valid clip length that covers the shown frames.

        A continuation repeats the end of that.
        """
        return grid_ceil(self.overlap + self.new_frames)

    @property
    def unshared(self) -> int:
        """How many of a clip's last frames the next clip does not overlap: whole VAE groups past `reach`."""
        return self.spare - self.spare % GROUP_FRAMES


@dataclass(frozen=True, eq=False)
class Film:
    segments: tuple[Segment, ...]  # in playing order; the last is the one just sampled
    soundtrack: Soundtrack | None = None  # in place of the model's sound
    settings: dict[str, Any] = field(default_factory=dict)  # what made it, as JSON values
    footage: Footage | None = None  # the video that it edits or extends. A latents file leaves this out
    loops: bool = False  # its last frames repeat its first segment's hidden ones, so it plays round
    late: float = 0  # the part of a frame by which exact lengths were rounded up, for the next to make good

    def __post_init__(self) -> None:
        for number, segment in enumerate(self.segments, start=1):
            shape = segment.latents.clip_shape()
            if shape.canvas != self.canvas:
                raise H3Error(f"Segment {number} is {shape.canvas}, but the film's last is {self.canvas}.")
            if (shape.is_picture and len(self.segments) > 1) or (segment.size and not shape.is_picture):
                raise H3Error(f"Segment {number} is a picture or has a size as one, which no film's clip can.")
            if not 0 <= segment.overlap < shape.frames:
                raise H3Error(
                    f"Segment {number} has {shape.frames} frames and cannot overlap by {segment.overlap}."
                )
            if segment.spare < 0 or segment.new_frames < 1:
                raise H3Error(f"Segment {number} has {shape.frames} frames and cannot spare {segment.spare}.")
        if self.loops and (self.frames % GROUP_FRAMES or not self.segments[0].overlap):
            raise H3Error(f"The film has {self.frames} frames, and a loop has a multiple of {GROUP_FRAMES}.")
        if self.soundtrack is not None:
            for samples in self.soundtrack.samples, self.soundtrack.recording.samples:
                if samples.ndim != 2 or len(samples) != 2:
                    raise H3Error(f"The soundtrack has shape {list(samples.shape)}; it must be [2, samples].")
            if self.soundtrack.start not in self.starts:
                raise H3Error(f"The soundtrack starts at frame {self.soundtrack.start}, where no segment does.")

    def with_latents(self, latents: Latents) -> "Film":
        """Returns a copy of the film with new latents for its last clip, as another node made them."""
        last = len(self.segments) - 1
        segment = replace(self.segments[last], latents=latents)
        if latents.video.shape != self.latents.video.shape:
            segment = replace(segment, size=None)
        return self.with_segment(last, segment, self.as_source(last, CHANGED))

    def as_source(self, index: int, work: str) -> dict[str, Any]:
        """Returns a clip's settings as a history entry, for the record of later `work` on that clip."""
        settings = self.clip_settings[index]
        return {work: {SOURCE: settings}} if settings else {}

    def with_clip(self, index: int, latents: Latents, settings: dict[str, Any]) -> "Film":
        """Returns the film with new latents and settings for one segment. A soundtrack plays on unbroken."""
        return self.with_segment(index, replace(self.segments[index], latents=latents), settings)

    def with_segment(self, index: int, segment: Segment, settings: dict[str, Any]) -> "Film":
        """Returns the film with another segment, which may have another length, in the place of one."""
        segments, records, soundtrack = list(self.segments), self.clip_settings, self.soundtrack
        segments[index], records[index] = segment, settings
        if soundtrack is not None and soundtrack.start > self.starts[index]:
            longer = segments[index].new_frames - self.segments[index].new_frames
            soundtrack = replace(soundtrack, start=soundtrack.start + longer)
        is_plain = index == len(segments) - 1 and EDIT not in self.settings  # the others' are apart already
        kept = settings | self._earlier if is_plain else settings_of_clips(records)
        return replace(self, segments=tuple(segments), soundtrack=soundtrack, settings=kept)

    def prompt_of(self, index: int) -> str:
        prompt = self.clip_settings[index].get("prompt")
        if not isinstance(prompt, str):
            raise H3Error(f"The film does not record the prompt of clip {index + 1}. Give a prompt.")
        return prompt

    def soundtrack_of(self, index: int) -> Soundtrack | None:
        """Returns the film's soundtrack if it has begun by the segment at `index`, else None."""
        has_begun = self.soundtrack is not None and self.soundtrack.start <= self.starts[index]
        return self.soundtrack if has_begun else None

    def is_bridge(self, index: int) -> bool:
        """Says whether the segment at `index` was made to lead into the one that follows it."""
        return any(segment.is_led and segment.continues for segment in self.segments[index + 1 : index + 2])

    def check_is_whole(self, work: str) -> None:
        """Refuses a film that is only the sampled part of an edited or extended video, or is a picture."""
        self._check_is_clip()
        if self.footage is not None:
            raise H3Error(
                f"These latents are only the sampled part of a video. Save the video, and {work} that: "
                "on the canvas, connect H3 Decode's video."
            )

    def check_is_sampled(self, work: str) -> None:
        """Refuses a film whose last clip is still an empty latent, or is a picture."""
        self._check_is_clip()
        if not self.latents.video.any():
            raise H3Error(
                f"The latent to {work} is empty. Take it from a sampler, or from a saved latents file."
            )

    def _check_is_clip(self) -> None:
        if self.is_picture:
            raise H3Error(
                "These latents are a picture of H3-Image's, and this works only on clips. To change the "
                "picture or to start a clip from it, give it as a reference or a first frame."
            )

    def settings_as_earlier(self) -> dict[str, Any]:
        """Returns this film's settings as the history that a continuation of it stores."""
        last = dict(self.settings)
        before = last.pop(_EARLIER, [])
        return {_EARLIER: [*before, last] if isinstance(before, list) else [last]}

    @property
    def clip_settings(self) -> list[dict[str, Any]]:
        """The settings that made each segment: empty if it was not sampled, or was saved without them."""
        records = of_each_clip(self.settings)[-len(self.segments) :]
        return [{} for _ in range(len(self.segments) - len(records))] + records

    @property
    def scenes(self) -> list[range]:
        """The film's scenes: the ranges of segments from each cut to the next."""
        cuts = [index for index, segment in enumerate(self.segments) if index == 0 or not segment.continues]
        return [range(*ends) for ends in pairwise([*cuts, len(self.segments)])]

    @property
    def starts(self) -> list[int]:
        """The frame of the film at which each segment's new frames begin."""
        return [0, *accumulate(segment.new_frames for segment in self.segments[:-1])]

    @property
    def latents(self) -> Latents:
        return self.segments[-1].latents

    @property
    def canvas(self) -> Canvas:
        return self.latents.clip_shape().canvas

    @property
    def size(self) -> Canvas:
        """The size of the decoded frames."""
        return self.segments[-1].size or self.canvas

    @property
    def is_picture(self) -> bool:
        return self.latents.clip_shape().is_picture

    @property
    def frames(self) -> int:
        return sum(segment.new_frames for segment in self.segments)

    @property
    def sample_rate(self) -> int:
        """The rate of the film's sound, which is its soundtrack's own if it has one."""
        return SAMPLE_RATE if self.soundtrack is None else self.soundtrack.rate

    @property
    def pace(self) -> Fraction:
        """How many generated frames make a second of the result.

        Over a user's video, it follows that one's rate.
        """
        return OWN_PACE if self.footage is None else self.footage.pace

    @property
    def _earlier(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key == _EARLIER}


def settings_of_clips(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Combines the settings of each segment into the settings of the whole film."""
    *earlier, last = records
    return last | {_EARLIER: earlier} if earlier and any(records) else dict(last)


def history(settings: object) -> Iterator[dict[str, Any]]:
    """Yields a clip's settings, and then those of each earlier pass that it came from."""
    while isinstance(settings, dict):
        yield settings
        works = [settings.get(work) for work in (REFINE, REDO, EDIT, CHANGED)]
        settings = next((work.get(SOURCE) for work in works if isinstance(work, dict)), None)


def of_each_clip(settings: object) -> list[dict[str, Any]]:
    """Splits a film's settings into those of each clip.

    A file's settings may hold anything. An edit of several clips has their settings as its source,
    and each of them gets the edit's own, which would otherwise be lost when the film is put together again.
    """
    own = dict(settings) if isinstance(settings, dict) else {}
    earlier, edit = own.pop(_EARLIER, None), own.get(EDIT)
    before = [record for each in earlier for record in of_each_clip(each)] if isinstance(earlier, list) else []
    edited = of_each_clip(edit.get(SOURCE)) if isinstance(edit, dict) else []
    if len(edited) <= 1:
        return [*before, own]
    own[EDIT] = {key: value for key, value in own[EDIT].items() if key != SOURCE}
    for record in edited:
        edits = record.get(EDITS)
        record[EDITS] = [*edits, own] if isinstance(edits, list) else [own]
    return before + edited
