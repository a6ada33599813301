"""diffusers' H3 pipeline, the reference for our results."""

from functools import cache
from typing import NamedTuple

import torch


class Reference(NamedTuple):
    latents: tuple  # video [1, 24, T, h, w] and audio [1, 32, 2, A], normalised
    frames: torch.Tensor  # [frames, height, width, 3] in 0 to 1
    sound: torch.Tensor  # [2, samples]


@cache
def pipeline(folder):
    from diffusers import ModularPipeline

    loaded = ModularPipeline.from_pretrained(str(folder))
    loaded.load_components(dtype=torch.float32)
    loaded.set_progress_bar_config(disable=True)
    return loaded


def run_reference(folder, *, steps, seed, **request):
    """`steps` counts forwards, as ours does. diffusers makes 124 to 345 frames only."""
    result = pipeline(folder)(
        **request,
        num_inference_steps=steps + 1,
        generator=torch.Generator("cpu").manual_seed(seed),
        output_type="pt",
        output=["latents", "audio_latents", "videos", "audio"],
    )
    latents = result["latents"], result["audio_latents"].transpose(0, 1)[None]
    return Reference(latents, result["videos"][0].movedim(1, -1), result["audio"][0])
