"""Runs a render on several ranks. The first runs the pipeline, and the others help it denoise and decode."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from ..base.progress import Reporter
from ..diffusion.latents import Condition, Latents, Masks
from ..diffusion.sampler_settings import SamplerSettings
from ..distributed.agreement import check_alike
from ..distributed.joining import use_device
from ..distributed.ranks import Ranks
from ..models.dit.network import Text
from .components import Components
from .parallel_decoding import help_decode
from .sample.denoiser import Job
from .sample.local_engine import plan, sample
from .speed import Speed
from .vaes import frame_decoder

_CONDITION_FIELDS = "video", "audio", "frame"


def join(components: Components, ranks: Ranks, has_references: bool, settings: Mapping[str, object]) -> None:
    """Shares the components' work among the ranks, if all have the same files and `settings`."""
    dit, loras = components.dit(has_references), components.lora_choices
    values = {
        **settings,
        "precision": components.context.dtype,
        "LoRA settings": [(choice.strength, choice.skip_adaln) for choice in loras],
        "--qkv-order": dit.weights.layout.value,
    }
    files = {
        "diffusion model": dit.weights.files.paths,
        "video VAE": components.video_vae().weights.files.paths,
        "LoRAs": [path for choice in loras for path in choice.files],
    }
    check_alike(ranks, values, files)
    use_device(ranks, components.context.device)
    components.context = replace(components.context, ranks=ranks)


def assist(
    components: Components,
    reporter: Reporter,
    has_references: bool,
    speed: Speed,
    low_memory: bool,
    decodes: bool,
) -> None:
    """Helps the first rank to denoise one render, and to decode it if `decodes`. The other ranks run this."""
    with components.working(reporter, low_memory) as context:
        loras = components.loras(dit := components.dit(has_references))
        is_last = False
        while not is_last:
            job, is_last = _receive_job(context.ranks)
            sample(context, dit, job, loras, plan(context, dit, job, loras, speed))
        if decodes:
            help_decode(context.ranks, partial(frame_decoder, context, components.video_vae()))


def send_job(ranks: Ranks, job: Job, is_last: bool) -> None:
    if ranks.count == 1:
        return
    tensors = {**job.text._asdict(), **job.given._asdict()}
    tensors |= {f"mask.{name}": mask for name, mask in job.masks._asdict().items() if mask is not None}
    for index, condition in enumerate(job.conditions):
        for name in _CONDITION_FIELDS:
            if (value := getattr(condition, name)) is not None:
                tensors[f"{index}.{name}"] = torch.as_tensor(value)
    ranks.gather([job.sampler.to_json(), len(job.conditions), is_last])
    ranks.from_first(tensors)


def _receive_job(ranks: Ranks) -> tuple[Job, bool]:
    (sampler, count, is_last), sent = ranks.gather(None)[0], ranks.from_first({})
    conditions = []
    for index in range(count):
        video, audio, frame = (sent.get(f"{index}.{name}") for name in _CONDITION_FIELDS)
        conditions.append(Condition(video, audio, None if frame is None else int(frame)))
    text, given = Text(sent["states"], sent["tags"]), Latents(sent["video"], sent["audio"])
    masks = Masks(*(sent.get(f"mask.{name}") for name in Masks._fields))
    return Job(SamplerSettings.from_json(sampler), text, conditions, given, masks), is_last
