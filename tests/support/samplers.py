"""Running sampler settings as a job, on any model and with nothing kept."""

from types import SimpleNamespace

from comfyui_h3.h3.diffusion.latents import NO_MASKS, Masks
from comfyui_h3.h3.pipeline.sample.denoiser import Denoiser, Job


def run_sampler(
    sampler,
    given,
    conditions,
    make_predict,
    hold_sound=False,
    masks=NO_MASKS,
    resume=None,
    on_step=lambda _: None,
):
    """`make_predict` gets the noised conditions and the schedule. `resume` is a `State` to go on from."""

    def run(job, loop, low_memory):
        return loop(make_predict(job.start.conditions, job.start.schedule), on_step)

    engine = SimpleNamespace(report=lambda *_: None, run=run, is_out_of_memory=lambda error: False)
    job = Job(sampler, None, conditions, given, Masks.holding_sound(given) if hold_sound else masks)
    return Denoiser(engine).run(job, resume)
