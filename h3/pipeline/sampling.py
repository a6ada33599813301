"""Samples one job with a pipeline's files, in this process: for a render, a batch's row, or on a rank."""

from functools import partial

from .components import Components
from .context import Context
from .encode.resizing import LatentResizer
from .sample.denoiser import Job, Sampled
from .sample.local_engine import sample_job
from .sample.low_res import sample_low_first
from .vaes import own_vaes


def sample_here(components: Components, context: Context, job: Job) -> Sampled:
    """Samples a job on the model for its kind of media, with any first steps at low resolution."""
    dit = components.dit(job.has_references, job.is_picture)
    sample = partial(sample_job, context, dit, components.loras(dit))
    if not job.sampler.low_res_steps:
        return sample(job)
    vaes = own_vaes(context, components.video_vae(), components.audio_vae())
    resizer = LatentResizer(vaes, components.upscaler(job.sampler.upscaler))
    return sample_low_first(job, sample, resizer, context.note)
