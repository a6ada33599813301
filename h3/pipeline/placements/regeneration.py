"""Refines a film with the open 2K LoRA, which sees only the prompt and the draft, and hears silence."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...base.reporting import Note
from ...diffusion.geometry import Canvas
from ...diffusion.latents import Condition, Masks
from ...media.film import Film
from ...request.shot import Shot
from ..encode.media import Vaes, clip_sound
from ..sample.denoiser import Job, Sampled
from .finish import Finish
from .refinement import Refinement
from .seams import Seams

NO_MEDIA = "The open 2K stage was trained without keyframes, guides and references, so it is given none."


@dataclass(frozen=True, eq=False)
class Regeneration(Refinement):
    """The task that samples one clip of a draft again at high resolution, with the open 2K LoRA."""

    CHANGES_FILM = True

    def shot_like(self, shot: Shot, canvas: Canvas, index: int) -> Shot:
        return super().shot_like(Shot(shot.shape), canvas, index)

    def check_media(self, index: int, shot: Shot, note: Note) -> None:
        """Skips the check for a clip's missing references, since refining with the 2K LoRA takes no media."""

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        if so_far is not None:
            return so_far, []
        film, segments = super().film(shot, None, vaes)[0], []
        for segment in film.segments:
            silence = clip_sound(np.zeros((2, 0), np.float32), segment.latents.clip_shape(), vaes.encode_sound)
            segments.append(replace(segment, latents=segment.latents._replace(audio=silence.cpu())))
        return replace(film, segments=tuple(segments)), []

    def passes(self, job: Job, film: Film, index: int, sample: Callable[[Job], Sampled], log: Note) -> Film:
        """Samples a clip again at 2K, and puts the draft's sound back.

        The frames that it shares with the clip before are held, in place of a guide.
        """
        given, masks = film.segments[index].latents, job.masks
        ending = next((condition.video for condition in job.conditions if condition.frame == 0), None)
        if ending is not None:
            video = given.video.clone()
            video[:, :, : ending.shape[2]] = ending
            held = Seams(Seams.at(film, index).head).holding_ends(given.clip_shape())
            given, masks = given._replace(video=video), Masks(held.video, masks.audio)
        made, settings = sample(replace(job, conditions=[], given=given, masks=masks))
        made = made._replace(audio=self.draft.segments[index].latents.audio)
        return film.with_clip(index, made, settings | self.kept_settings(job, film, index))


def refinement_of(draft: Film, finish: Finish) -> Refinement:
    """Returns the task that refines a film as asked: in the usual way, or with the 2K LoRA."""
    return Regeneration(draft, finish) if finish.is_2k else Refinement(draft, finish)
