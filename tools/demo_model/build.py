"""Makes the demo model's parts, and writes them as an ordinary checkpoint in diffusers' layout."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from comfyui_h3.h3.base.reporting import Note
from comfyui_h3.h3.weights import keymaps
from comfyui_h3.h3.weights.demo import DEMO_MODEL, DEMO_UPSCALER
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.tiny import Tensors, diffusers_files, write_files

from . import audio_vae, dit, upscaler, video_vae
from .curriculum import Prompts
from .text_encoder import qwen_settings, qwen_weights
from .vocabulary import PICTURE_SETTINGS, Vocabulary

_NOTICE = """\
H3 Pack's demo model. It is a toy and not MiniMax H3: it has H3's architecture, and none of its weights.
It has learned one small world, which `h3 demo --help` describes. `make demo-model` trains it again.
Apache-2.0, as the rest of the pack.
"""


class Steps(NamedTuple):
    """How long each network is trained."""

    small: int = dit.SMALL_STEPS  # the DiT, on the small canvas
    large: int = dit.STEPS - dit.SMALL_STEPS  # and then on both
    decoder: int = video_vae.STEPS
    upscaler: int = upscaler.STEPS


def build(folder: Path, work: Path, note: Note, steps: Steps) -> None:
    """Builds the whole demo model from nothing. The DiT resumes from its checkpoints in `work`."""
    _build_small(work / "small", work, note, steps)
    add_large_canvas(work / "small", folder, work, note, steps)


def add_large_canvas(small: Path, folder: Path, work: Path, note: Note, steps: Steps) -> None:
    """Copies the model in `small` to `folder`, with its DiT trained on both canvases, and an upscaler."""
    work.mkdir(parents=True, exist_ok=True)
    start = CheckpointFolder(small).dit().load(torch.device("cpu"), torch.float32).state_dict()
    prompts, last_step = Prompts(Vocabulary(), small / "tokenizer"), dit.SMALL_STEPS + steps.large
    transformer: dict[str, torch.Tensor] = {}
    for name, weight in dit.train_dit(prompts, work / "dit-large.safetensors", note, last_step, start).items():
        source = keymaps.diffusers_dit(name)
        transformer |= dict(zip(source.names, source.split(weight.half()), strict=True))
    enlarger = {name: weight.half() for name, weight in upscaler.train_upscaler(note, steps.upscaler).items()}
    files = {
        "transformer/diffusion_pytorch_model.safetensors": Tensors(transformer),
        DEMO_UPSCALER.relative_to(DEMO_MODEL).as_posix(): Tensors(enlarger),
    }
    if small.resolve() != folder.resolve():
        shutil.copytree(small, folder, dirs_exist_ok=True)
    write_files(folder, files)
    note(f"Wrote {folder}.")


def _build_small(folder: Path, work: Path, note: Note, steps: Steps) -> None:
    vocabulary = Vocabulary()
    write_files(work / "tokenizer", vocabulary.files())
    prompts = Prompts(vocabulary, work / "tokenizer")
    weights = {
        "transformer": dit.train_dit(prompts, work / "dit.safetensors", note, steps.small),
        "vae": video_vae.video_vae(note, steps.decoder),
        "audio_vae": audio_vae.audio_vae(),
        "text_encoder": qwen_weights(vocabulary),
    }
    sizes = dit.CONFIG, video_vae.CONFIG, audio_vae.CONFIG
    files = diffusers_files(weights, sizes, qwen_settings(vocabulary), vocabulary.files())
    for part in "transformer", "vae", "audio_vae":
        tensors = files[f"{part}/diffusion_pytorch_model.safetensors"].tensors
        for name, tensor in tensors.items():
            if name.endswith(".weight_v"):
                tensor.nan_to_num_(1)  # a row of zeros has no direction, and any will do
            if not name.startswith("encoder."):  # whose large constants need their digits
                tensors[name] = tensor.half()
    files["processor/preprocessor_config.json"] |= PICTURE_SETTINGS
    write_files(folder, files | {"README.txt": _NOTICE})
