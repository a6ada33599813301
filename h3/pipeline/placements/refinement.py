"""A refinement: the shots that sample a film's clips again on a larger canvas, with their sound held."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from torch import Tensor

from ...base.reporting import H3Error, Note
from ...diffusion.geometry import FPS, Canvas, ClipShape
from ...diffusion.latents import Condition, Masks
from ...diffusion.schedule import Recipe
from ...media.film import EDIT, SKIPPED, Film
from ...request.prompt_structure import review_request
from ...request.shot import Prompted, Shot
from ..encode.media import Vaes
from ..encode.resizing import UPSCALER, enlarge, enlarged_film, upscaler_name
from ..sample.denoiser import Job
from .edit import Edit
from .finish import Finish
from .media_record import REFERENCE, fewer_notes, listed, missing_media, not_given
from .new import Task


@dataclass(frozen=True, eq=False)
class Refinement(Task):
    """The task that samples one clip of an enlarged draft again, to add detail."""

    VERB = "refines"
    REFINES = True
    draft: Film
    finish: Finish
    upscaled: Tensor | None = None  # in place of the video latent of a draft of one clip

    def __post_init__(self) -> None:
        self.draft.check_is_whole("refine")
        edit = self.draft.settings.get(EDIT)  # a latents file does not hold the video, but its record tells
        if isinstance(edit, dict) and edit.keys() & {"widen", SKIPPED}:
            raise H3Error(
                "These latents hold an edited video only as the model saw it, without its own pixels, length "
                "and sound. Refine the saved video instead."
            )
        if self.draft.loops:
            raise H3Error(
                "A loop cannot be refined, since its ends would part. Refine first, and loop the result."
            )
        self.draft.check_is_sampled("refine")

    @property
    def draft_settings(self) -> dict[str, Any]:
        """The settings that made the draft's last clip."""
        return self.draft.clip_settings[-1]

    def encodes_pictures(self, shot: Shot) -> bool:
        return self.finish.upscaler is None and shot.shape.canvas != self.draft.canvas

    def check_recipe(self, recipe: Recipe) -> None:
        self.finish.check_recipe(recipe)

    def result_length(self, shot: Shot) -> tuple[Fraction, Fraction]:
        return Fraction(self.draft.frames, FPS), Fraction(FPS)

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        if so_far is not None:  # the first clip's shot has enlarged them all
            return so_far, []
        draft, canvas = self.draft, shot.shape.canvas
        if self.upscaled is None:
            return enlarged_film(draft, canvas, vaes, self.finish.upscaler), []
        video = enlarge(self.upscaled, canvas, vaes, None, vaes.watch("Enlarging"))
        segment = replace(draft.segments[0], latents=draft.latents._replace(video=video).to("cpu"))
        return replace(draft, segments=(segment,)), []

    def kept_settings(self, job: Job, film: Film, index: int) -> dict[str, Any]:
        kept = super().kept_settings(job, film, index)
        if self.upscaled is not None or film.canvas == self.draft.canvas:
            return kept
        return kept | {UPSCALER: upscaler_name(self.finish.upscaler)}

    def masks(self, film: Film, index: int) -> Masks:
        return Masks.holding_sound(film.segments[index].latents)

    def shot_like(self, shot: Shot, canvas: Canvas, index: int) -> Shot:
        """Builds the shot that refines a clip, with another shot's keyframes and references at the new size."""
        shape = ClipShape(canvas, self.draft.segments[index].latents.clip_shape().frames)
        guides = () if isinstance(shot.placement, Edit) else shot.guides  # an edit's count in its source
        media = shot.first_frame, shot.last_frame, shot.references, guides, shot.fit
        return Shot(shape, *media, spare=self.draft.segments[index].spare).placed(self)

    def check_media(self, index: int, shot: Shot, note: Note) -> None:
        """Refuses to refine a clip without the references that made it, since those take another model.

        Its keyframes are drawn already, so they may be missing.
        """
        settings = self.draft.clip_settings[index]
        missing = missing_media(settings, shot)
        if REFERENCE in missing and not self.finish.drops_media:
            raise not_given(index, {REFERENCE: missing[REFERENCE]}, "refine")
        if missing:
            note(f"Clip {index + 1} is refined without what it was made with: {listed(missing)}.")
        for line in fewer_notes(index, settings, shot):
            note(line)

    def plan(self, whole: Shot, canvas: Canvas, prompt: str | None, note: Note) -> list[Prompted]:
        """Plans each clip's second pass, with its part of the whole film's media, and `prompt` or its own."""
        film, clips = self.draft, []
        for index in range(len(film.segments)):
            shot = self.shot_like(_part_of(whole, film, index), canvas, index)
            self.check_media(index, shot, note)
            if prompt is None:
                clips.append(self._with_saved_prompt(index, shot, note))
                doubts = []
            else:
                clips.append(Prompted(prompt, shot))
                doubts = review_request(prompt, shot)
            for line in shot.report() + doubts:
                note(line)
        return clips

    def match(self, given: Sequence[Prompted], canvas: Canvas, note: Note) -> list[Prompted]:
        """Pairs each clip to refine with the given prompt and shot that made it.

        A clip that has no match takes its saved prompt, and the last shot's references.
        """
        film, clips, unused, last = self.draft, [], list(given), given[-1]
        for index, (segment, settings) in enumerate(zip(film.segments, film.clip_settings, strict=True)):
            frames, saved = segment.latents.clip_shape().frames, settings.get("prompt")
            alike = [each for each in unused if each.shot.shape.frames == frames and each.prompt == saved]
            if saved is None and len(given) == len(film.segments) and given[index].shot.shape.frames == frames:
                alike = [given[index]]  # as after another sampler, which records no prompt
            if alike:
                unused = [each for each in unused if each is not alike[0]]
                clips.append(Prompted(alike[0].prompt, self.shot_like(alike[0].shot, canvas, index)))
                continue
            shot = self.shot_like(Shot(last.shot.shape, references=last.shot.references), canvas, index)
            absent = f"Clip {index + 1} is not in the conditioning, so its prompt is"
            if saved is None:
                note(f"{absent} the last one of the conditioning.")
                clips.append(Prompted(last.prompt, shot))
            else:
                note(f"{absent} the one saved with the film.")
                clips.append(self._with_saved_prompt(index, shot, note))
        for index, clip in enumerate(clips):
            self.check_media(index, clip.shot, note)
        return clips

    def _with_saved_prompt(self, index: int, shot: Shot, note: Note) -> Prompted:
        """Pairs a clip to refine with its saved prompt. A label without its media only gives a note."""
        prompt = self.draft.prompt_of(index)
        try:
            review_request(prompt, shot)
        except H3Error as error:
            if not missing_media(self.draft.clip_settings[index], shot):  # which has a note of its own
                note(f"Clip {index + 1} is refined without all the media that made it. {error}")
        return Prompted(prompt, shot)


def _part_of(whole: Shot, film: Film, index: int) -> Shot:
    """Returns the media of a whole film that belong to one clip, with its guides' frames counted in that."""
    segment, guides = film.segments[index], []
    for guide in whole.guides:
        frame = guide.frame_in("film", film.frames) - film.starts[index]
        if 0 <= frame < segment.new_frames:
            guides.append(replace(guide, frame=segment.overlap + frame))
    first_frame = whole.first_frame if index == 0 else None
    last_frame = whole.last_frame if index == len(film.segments) - 1 else None
    return replace(whole, first_frame=first_frame, last_frame=last_frame, guides=tuple(guides))
