"""diffusers' H3 pipeline, the reference for our results."""

from functools import cache
from typing import NamedTuple

import torch

from comfyui_h3.h3.diffusion.packing import audio_from_rows, pack, timesteps, video_from_rows

from . import loras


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


@torch.no_grad()
def peft_velocity(model, *choices):
    """Of diffusers' DiT with these LoRAs, on `loras.inputs`."""
    from diffusers.loaders import MiniMaxH3LoraLoaderMixin as Loader

    names = [f"lora{index}" for index in range(len(choices))]
    for name, (path, *_) in zip(names, choices, strict=True):
        tensors, metadata = Loader.lora_state_dict(str(path), return_lora_metadata=True)
        Loader.load_lora_into_transformer(tensors, model, name, metadata=metadata)
    model.set_adapters(names, [choice.strength for choice in choices])

    latents, text = loras.inputs(model.config.text_dim)
    packed = pack(text.tags, [], latents)
    (video,), (audio,), index = packed.video, packed.audio, torch.arange(len(packed.roles))
    rows = model(
        hidden_states=video.values[None],
        audio_hidden_states=audio.values[None],
        encoder_hidden_states=text.states[None],
        timestep=torch.tensor(timesteps(loras.SIGMAS)),
        timestep_indices=packed.roles // 3,
        token_tags=packed.roles % 3,
        position_ids=packed.positions,
        video_indices=index[video.rows],
        audio_indices=index[audio.rows],
        text_indices=index[: len(text.tags)],
        return_dict=False,
    )
    return video_from_rows(rows[0][0], latents.video.shape), audio_from_rows(rows[1][0])
