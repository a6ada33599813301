"""Low resolution first: a clip's first steps run at half the sides, and only the last at its own size.

The last small step's estimate of the clean picture is enlarged, and noised afresh to the next level. The sound
simply goes on. This is SelfLift (arXiv 2609.02036).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ...base.reporting import Note
from ...diffusion.geometry import Canvas, ClipShape
from ...diffusion.latents import Condition
from .denoiser import Job, Sampled

_OTHER_NOISE = 1 << 63  # flips a bit of the seed that no later clip of a film reaches


class Resizer(Protocol):
    """What takes a video latent to another canvas, between the two sizes of a clip's steps."""

    @property
    def settings(self) -> dict[str, str]:
        """What the clip's settings record of how it was enlarged."""

    def shrink(self, video: Tensor, canvas: Canvas) -> Tensor: ...

    def enlarge(self, video: Tensor, canvas: Canvas) -> Tensor: ...


def sample_low_first(job: Job, sample: Callable[[Job], Sampled], resizer: Resizer, note: Note) -> Sampled:
    """Samples a job in two parts if its settings have `low_res_steps`, and else as it is.

    Each part is a job of its own to `sample`, so each resumes and has its own fast paths.
    """
    sampler, shape = job.sampler, job.given.clip_shape()
    if not sampler.low_res_steps:
        return sample(job)
    if job.masks.video is not None:
        note("Every step runs at full size, since part of the picture is kept.")
        made = sample(job)
        return made._replace(settings=made.settings | {"low_res_steps": 0})
    small = ClipShape(shape.canvas.halved(), shape.frames)
    start = replace(
        job,
        conditions=[_small(condition, small.canvas, resizer) for condition in job.conditions],
        given=job.given._replace(video=torch.zeros(small.video_latent)),
        stop=sampler.low_res_steps,
        later_rows=job.rows,
    )
    estimate = sample(start).latents
    video = resizer.enlarge(estimate.video, shape.canvas)
    # The small steps have the user's seed, so they are those of a draft with that seed.
    fresh = replace(sampler, seed=sampler.seed ^ _OTHER_NOISE)
    made = sample(replace(job, sampler=fresh, given=estimate._replace(video=video), first=start.last))
    return made._replace(settings=made.settings | resizer.settings)


def _small(condition: Condition, canvas: Canvas, resizer: Resizer) -> Condition:
    """Returns a keyframe, guide or reference for the steps at low resolution.

    One that is anchored to a frame must have that very size.
    """
    if condition.small is not None:
        return replace(condition, video=condition.small, small=None)
    if condition.video is None or condition.frame is None:
        return condition
    return replace(condition, video=resizer.shrink(condition.video, canvas))
