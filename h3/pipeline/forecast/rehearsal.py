"""Goes through a render's own steps with blank latents, to find its jobs without running any network."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...base.reporting import Note, no_notes
from ...diffusion.geometry import CELL, Canvas, ClipShape
from ...diffusion.latents import Latents
from ...diffusion.schedule import SamplerSettings
from ...media.film import Film
from ..placements.edit import Edit
from ..placements.new import Task
from ..sample.denoiser import Job, Sampled
from ..sample.low_res import Resizer, sample_low_first
from ..sample.passes import Plan, run_passes


def blank(*shape: int) -> torch.Tensor:
    """Returns zeros of any shape that take no memory."""
    return torch.zeros(()).expand(shape)


def blank_latents(shape: ClipShape) -> Latents:
    return Latents(blank(*shape.video_latent), blank(*shape.audio_latent))


class BlankResizer:
    """Changes a clip's size for a rehearsal in which that work is not counted."""

    @property
    def settings(self) -> dict[str, str]:
        return {}

    def enlarge(self, video: torch.Tensor, canvas: Canvas) -> torch.Tensor:
        return blank(*video.shape[:3], canvas.height // CELL, canvas.width // CELL)

    shrink = enlarge


def rehearse(plan: Plan, sampler: SamplerSettings, resizer: Resizer, count: Callable[[Job], None]) -> Film:
    """Calls `count` with each job that sampling a plan would run, and returns a film of the result's shape."""
    takes = []
    for take in plan.takes:
        takes.append(take._replace(task=_Windows(edit=take.task)) if isinstance(take.task, Edit) else take)
    return run_passes(
        plan._replace(takes=takes), sampler, lambda number, job: rehearse_job(job, resizer, count), no_notes
    )


def rehearse_job(job: Job, resizer: Resizer, count: Callable[[Job], None]) -> Sampled:
    """Calls `count` with a job, or with its two parts if it starts at low resolution."""

    def sample(part: Job) -> Sampled:
        count(part)
        return Sampled(part.given, {})

    return sample_low_first(job, sample, resizer, no_notes)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Windows(Task):
    """An edit's jobs without its latents, which take gigabytes for a long video."""

    edit: Edit

    def passes(self, job: Job, film: Film, index: int, sample: Callable[[Job], Sampled], log: Note) -> Film:
        for number in self.edit.sampled:
            sample(self.edit.window_job(job, number, blank_latents(self.edit.shape)))
        return film
