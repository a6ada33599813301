"""Random LoRAs, written in each dialect as its trainer writes it, and a small DiT run to try them on."""

import zlib
from copy import deepcopy
from dataclasses import replace

import torch
from safetensors.torch import save_file

from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.dit.network import DiT, Text
from comfyui_h3.h3.models.runtime import Runtime, prepare_resident
from comfyui_h3.h3.weights.lora.applying import with_loras
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, open_stack
from comfyui_h3.h3.weights.tiny_model import random_weights

DIALECTS = ("comfy", "bare", "peft", "kohya", "diffsynth")
RANK, ALPHA = 4, 2
SIGMAS = Sigmas(0.7, 0.3684)
_PEFT_NAMES = {
    "token_refiner.blocks": "token_refiner.refiner_blocks",
    "out_proj": "to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
    "time_embedder.proj_in": "time_embedder.linear_1",
    "time_embedder.proj_out": "time_embedder.linear_2",
    "video_patch_proj": "proj_in",
    "audio_patch_proj": "audio_proj_in",
    "condition_proj": "context_embedder",
    "final_layer.adaln_proj": "norm_out",
    "final_layer.video_out": "proj_out",
    "final_layer.audio_out": "audio_proj_out",
}


def noise(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def random_dit(config):
    with torch.device("meta"):
        dit = DiT(config)
    dit.load_state_dict(random_weights(dit.state_dict(), 0, "dit"), assign=True)
    return dit.requires_grad_(False)


def time_grid(full):
    return full.time_embedder(torch.linspace(0, 1, 1025), Runtime())


def pruned_from(full):
    """The same model with its time features reduced to their 8 principal components."""
    grid = time_grid(full).double()
    mean = grid.mean(0)
    basis = torch.linalg.svd(grid - mean, full_matrices=False).Vh[:8].T
    weights = {name: tensor for name, tensor in full.state_dict().items() if "time_embedder" not in name}
    for name in Base.of(full).shapes:
        if "adaln" in name:
            matrix = weights[f"{name}.weight"].double()
            weights[f"{name}.weight"] = matrix @ basis
            weights[f"{name}.bias"] = weights[f"{name}.bias"] + matrix @ mean
    pruned = DiT(replace(full.config, time_dim=8, time_table_rows=len(grid)))
    pruned.load_state_dict(weights | {"adaln_t_table": (grid - mean) @ basis})
    return pruned.requires_grad_(False)


def random_lora(dit, only="", seed=0):
    """For each linear layer with `only` in its name, its pairs of A and B: three for QKV, else one."""
    lora = {}
    for name, (outputs, inputs) in Base.of(dit).shapes.items():
        if only in name:
            count = 3 if name.endswith("qkv_proj") else 1
            lora[name] = [
                (
                    noise(f"{seed}{name}A{part}", RANK, inputs) / inputs**0.5,
                    noise(f"{seed}{name}B{part}", outputs // count, RANK) / 4,
                )
                for part in range(count)
            ]
    return lora


def weight_changes(lora):
    return {
        f"{name}.weight": ALPHA / RANK * torch.cat([b @ a for a, b in pairs]) for name, pairs in lora.items()
    }


def merged(dit, *changes):
    copy = deepcopy(dit)
    for change in changes:
        for name, difference in change.items():
            copy.get_parameter(name).add_(difference)
    return copy


def lora_tensors(lora, dialect="comfy", head_dim=None):
    tensors = {}
    for name, pairs in lora.items():
        down, up = torch.cat([a for a, _ in pairs]), torch.block_diag(*(b for _, b in pairs))
        alpha = torch.tensor(float(ALPHA * len(pairs)))
        if dialect == "comfy":
            stem = f"diffusion_model.{name}"
            tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up, f"{stem}.alpha": alpha}
        elif dialect == "kohya":
            stem = f"lora_unet_{name.replace('.', '_')}"
            tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up, f"{stem}.alpha": alpha}
        elif dialect == "bare":
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up * ALPHA / RANK}
        elif dialect == "diffsynth":
            if len(pairs) == 3:
                up = up.view(3, -1, head_dim, len(down)).transpose(0, 1).reshape(up.shape)
            tensors |= {
                f"{name}.lora_A.default.weight": down,
                f"{name}.lora_B.default.weight": up * ALPHA / RANK,
            }
        else:
            tensors |= _peft_tensors(name, pairs)
    return tensors


def _peft_tensors(name, pairs):
    stem = f"transformer_{name}" if name.startswith("blocks") else name
    for ours, theirs in _PEFT_NAMES.items():
        stem = stem.replace(ours, theirs)
    tensors = {}
    for letter, (a, b) in zip("qkv", pairs, strict=False):
        module = stem.replace("qkv_proj", f"to_{letter}")
        b = b.roll(len(b) // 2, 0) if name.endswith("fc1") else b
        tensors |= {f"{module}.lora_A.default.weight": a, f"{module}.lora_B.default.weight": b}
    return tensors


def write_lora(path, lora, dialect="comfy", head_dim=None):
    save_file(lora_tensors(lora, dialect, head_dim), path, {"alpha": str(ALPHA)} if dialect == "peft" else None)
    return path


def write_unscaled(path, lora, metadata=None):
    """A LoRA as Pika publishes it: PEFT's own dump in float32, with no alpha."""
    path.parent.mkdir(exist_ok=True)
    save_file(lora_tensors(lora, "peft"), path, metadata)
    return path


def write_unpatterned(path, dit, metadata=None):
    """A LoRA of QKV under DiffSynth's keys, whose values show neither order."""
    tensors = {}
    for name, (outputs, inputs) in Base.of(dit).shapes.items():
        if name.endswith("qkv_proj"):
            tensors[f"{name}.lora_A.default.weight"] = noise(f"{name}A", RANK, inputs) / inputs**0.5
            tensors[f"{name}.lora_B.default.weight"] = noise(f"{name}B", outputs, RANK) / 4
    save_file(tensors, path, metadata)
    return path


def steps_and_shifts(recipe):
    return recipe and (recipe.steps, recipe.shifts)


def inputs(text_dim):
    latents = Latents(noise("video", 1, 24, 2, 4, 6), noise("audio", 1, 32, 2, 8))
    return latents, Text(noise("text", 7, text_dim), torch.ones(7, dtype=torch.long))


def run(dit, adapters=(), prepare=prepare_resident, sigmas=SIGMAS):
    """One forward, in several chunks and groups of heads."""
    runtime = Runtime(prepare=with_loras(prepare, dit, adapters), chunk_rows=8, group_heads=1)
    latents, text = inputs(dit.config.text_dim)
    refined = Text(dit.refine_text(text.states.to(dit.dtype), runtime), text.tags)
    return dit(latents, sigmas, refined, [], runtime)


def load(dit, *choices):
    choices = [choice if isinstance(choice, LoraChoice) else LoraChoice(choice) for choice in choices]
    return open_stack(choices, Base.of(dit)).load()


@torch.no_grad()
def velocity(dit, *choices, **options):
    return run(dit, load(dit, *choices), **options)
