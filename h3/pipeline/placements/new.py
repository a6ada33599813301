"""A new clip, which is the simplest task and the base of the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from ...base.reporting import Note
from ...diffusion.latents import Condition, Latents, Masks
from ...media.film import REFINE, Film, Segment
from ...request.shot import Placement, Shot
from ..encode.media import Vaes, unsampled
from ..sample.denoiser import Job, Sampled
from .seams import Seams


def segment_of(shot: Shot, latents: Latents) -> Segment:
    """Wraps a shot's latents as one clip of a film, with its overlap, spare frames and size."""
    size = None
    if shot.picture is not None and shot.picture.shown != shot.shape.canvas:
        size = shot.picture.shown
    return Segment(latents, shot.placement.overlap, spare=shot.spare, size=size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Task(Placement):
    """The base class of the kinds of generation: it builds the film to start from, and samples a shot into it.

    Used as it is, it makes a new clip.
    """

    CHANGES_FILM: ClassVar[bool] = False  # it works inside a finished film, so no other sampler can run it

    @staticmethod
    def of(shot: Shot) -> "Task":
        """Returns the task that makes a shot. One that was never placed is a new clip."""
        return shot.placement if isinstance(shot.placement, Task) else Task()

    def film(self, shot: Shot, so_far: Film | None, vaes: Vaes) -> tuple[Film, list[Condition]]:
        """Builds the film that sampling starts from, with room for the new clip, and any guides that it gives.

        `so_far` is the film that the earlier shots of the same render gave.
        """
        segment = segment_of(shot, unsampled(shot, vaes.encode_sound))
        return Film((segment,), shot.soundtrack, late=shot.late), []

    def segment(self, usual: int) -> int:
        """Returns the index, among the film's clips, of the clip that this task generates."""
        return usual

    def masks(self, film: Film, index: int) -> Masks:
        """Returns the masks that keep what the shot must not change."""
        return Seams.at(film, index).holding_soundtrack(film.segments[index].latents.clip_shape())

    def passes(self, job: Job, film: Film, index: int, sample: Callable[[Job], Sampled], log: Note) -> Film:
        """Samples this task's clip, in as many passes as it takes, and returns the film with the result."""
        latents, settings = sample(job)
        return film.with_clip(index, latents, settings | self.kept_settings(job, film, index))

    def kept_settings(self, job: Job, film: Film, index: int) -> dict[str, Any]:
        """Returns the settings of the clip being replaced, as history, if something of its picture stays."""
        if job.sampler.denoise == 1 and job.masks.video is None:
            return {}
        return film.as_source(index, REFINE)
