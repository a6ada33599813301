"""Counts the memory of each stage of the open 2K recipe, to 2560×1440 at 124 frames, on a simulated 16 GB card.

The pipeline's own functions load sparse files of full size, so the figures include the weights.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from comfyui_h3.h3.base.memory import SPARE_BYTES
from comfyui_h3.h3.diffusion.latents import Latents, Masks
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import EXACT, MERGED, SamplerSettings
from comfyui_h3.h3.models.dit.block import MATRICES
from comfyui_h3.h3.models.dit.network import DiT, Text
from comfyui_h3.h3.models.linears import without_weights
from comfyui_h3.h3.models.quant.quantised import INT8, WeightFormat
from comfyui_h3.h3.models.upscaler import Upscaler, UpscalerConfig
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.pipeline.encode.upscaling import upscale
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import sample_job
from comfyui_h3.h3.pipeline.vaes import frame_decoder, frame_encoder
from comfyui_h3.h3.weights.formats import marker
from comfyui_h3.h3.weights.lora.files import LoraFile
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, open_stack
from comfyui_h3.h3.weights.opening import open_dit, open_video_vae
from comfyui_h3.h3.weights.stored import Weights
from comfyui_h3.h3.weights.tensor_files import DTYPES
from comfyui_h3.h3.weights.upscaler import open_upscaler

from . import production
from .simulated_cuda import CUDA, simulated_card
from .sparse_files import Manifest, write_sparse
from .traffic import Count

CARD_GB = 16
MOST_CARD_GB = CARD_GB - SPARE_BYTES / 2e9  # a real card also holds workspaces, and the allocator's gaps
RAM_FOR_WEIGHTS = 16 * 10**9  # `ram_budget` where 25 of 32 GB are available
MOST_RAM_GB = 20  # that is 80% of those
LORA_RANK = 576
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_DIFFUSERS = dict(zip(MATRICES, ("attn.to_", "attn.to_out.0", "ff.net.0.proj", "ff.net.2"), strict=True))


class Peak(NamedTuple):
    card_gb: float
    ram_gb: float  # of the DiT's and the LoRA's weights


def _manifest(build: Callable[[], nn.Module]) -> Manifest:
    with without_weights():
        return {name: (_NAMES[like.dtype], list(like.shape)) for name, like in build().state_dict().items()}


def write_dit(path: Path) -> Path:
    """Writes the pruned int8 DiT."""
    manifest = _manifest(lambda: DiT(production.PRUNED_DIT, dtype=torch.bfloat16))
    description = marker(WeightFormat(INT8, 256)).numpy().tobytes()
    for layer in (f"blocks.{block}.{name}" for block in range(production.DIT.depth) for name in MATRICES):
        shape = manifest[f"{layer}.weight"][1]
        manifest[f"{layer}.weight"] = "I8", shape
        manifest[f"{layer}.weight_scale"] = "F32", [shape[0], 1]
        manifest[f"{layer}.comfy_quant"] = "U8", [len(description)]
    write_sparse(manifest, path, description)
    return path


def write_lora(path: Path, base: Base) -> Path:
    """Writes the recipe's LoRA as it is published: in float32, under diffusers' names."""
    manifest = {}
    for layer, (outputs, inputs) in base.shapes.items():
        for matrix in filter(layer.endswith, MATRICES):
            block = layer.removesuffix(matrix).replace(".blocks.", ".refiner_blocks.")
            stem = f"transformer_{block}" if block.startswith("blocks.") else block
            letters = "qkv" if matrix == MATRICES[0] else [""]
            for module in (f"transformer.{stem}{_DIFFUSERS[matrix]}{letter}" for letter in letters):
                manifest[f"{module}.lora_A.weight"] = "F32", [LORA_RANK, inputs]
                manifest[f"{module}.lora_B.weight"] = "F32", [outputs // len(letters), LORA_RANK]
    write_sparse(manifest, path)
    return path


def write_upscaler(path: Path) -> Path:
    write_sparse(_manifest(lambda: Upscaler(UpscalerConfig()).bfloat16()), path)
    return path


def write_vae(path: Path, depth: int) -> Path:
    """Writes the float16 video VAE, which takes more memory than the int8 one."""
    config = replace(production.VIDEO_VAE, decoder=replace(production.VIDEO_VAE.decoder, depth=depth))
    write_sparse(_manifest(lambda: VideoVae(config, torch.float16)), path)
    return path


def _peak(work: Callable[[Context], object]) -> Peak:
    with simulated_card(CARD_GB) as card, _tensors_in_ram() as ram:
        work(Context(CUDA, torch.bfloat16, ram_budget=RAM_FOR_WEIGHTS))
        return Peak(card.tally.peak_bytes / 1e9, max(ram) / 1e9)


def encoding_peak(folder: Path, frames: int) -> Peak:
    vae, canvas = open_video_vae(write_vae(folder / "vae.safetensors", depth=1)), production.CANVAS
    video = torch.empty(frames, canvas.height, canvas.width, 3, dtype=torch.uint8)
    return _peak(lambda context: frame_encoder(context, vae)(video))


def upscaling_peak(folder: Path) -> Peak:
    part = open_upscaler(write_upscaler(folder / "upscaler.safetensors"))
    draft = torch.zeros(production.CLIP.video_latent)
    return _peak(lambda context: upscale(part, draft, production.CLIP_2K.canvas, CUDA, context.dtype))


def sampling_peak(folder: Path, lora_mode: str, attention: str = EXACT) -> Peak:
    """Counts one step, since every step is alike. A retry in low-memory mode would be an error."""
    part = open_dit(write_dit(folder / "dit.safetensors"))
    base = Base.of(part.build(torch.bfloat16))
    loras = open_stack([LoraChoice(write_lora(folder / "lora.safetensors", base))], base)
    rows, latents = production.TEXT_ROWS, Latents.empty(production.CLIP_2K)
    text = Text(torch.zeros(rows, part.config.text_dim), torch.full((rows,), Tag.TEXT))
    sampler = SamplerSettings(1, denoise=0.5, lora_mode=lora_mode, attention=attention)
    job = Job(sampler, text, [], latents, Masks.holding_sound(latents))

    def sample(context: Context) -> None:
        notes: list[str] = []
        settings = sample_job(replace(context, note=notes.append), part, loras, job).settings
        if (settings["lora_mode"], settings["attention"]) != (lora_mode, attention) or "memory" in str(notes):
            raise RuntimeError(f"The step ran in another way than it was asked to: {notes}")

    return _peak(sample)


def decoding_peak(folder: Path, latent_frames: int) -> Peak:
    """Decodes with one layer, whose work is any layer's, and adds the weights of the others."""
    whole, vae = (
        open_video_vae(write_vae(folder / f"vae{depth}.safetensors", depth))
        for depth in (production.VIDEO_VAE.decoder.depth, 1)
    )
    latent = torch.zeros(production.CLIP_2K.video_latent)[:, :, :latent_frames]
    peak = _peak(lambda context: sum(1 for _ in decode_frames(frame_decoder(context, vae), latent)))
    others = whole.size(CUDA, without="encoder") - vae.size(CUDA, without="encoder")
    return peak._replace(card_gb=peak.card_gb + others / 1e9)


def two_k_counts() -> list[Count]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sampling = {mode: sampling_peak(folder, mode) for mode in (EXACT, MERGED)}
        stages = {
            "encoding the draft": encoding_peak(folder, production.CLIP.frames),
            "the upscaler": upscaling_peak(folder),
            **{f"a step, LoRA {mode}": peak for mode, peak in sampling.items()},
            "decoding": decoding_peak(folder, production.CLIP_2K.video_latent[2]),
        }
    counts = [
        Count(f"2K, GB on the card: {name}", peak.card_gb, None, MOST_CARD_GB) for name, peak in stages.items()
    ]
    most_ram = max(peak.ram_gb for peak in sampling.values())
    return [*counts, Count("2K, GB of weights in RAM during a step", most_ram, None, MOST_RAM_GB)]


@contextmanager
def _tensors_in_ram() -> Iterator[list[int]]:
    """Yields a list of the bytes in RAM after each weight is read, pinned or brought back from the card."""
    totals, sizes = [0], {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if tensor.is_cpu and id(storage) not in sizes:
            sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, sizes.pop, id(storage))
            totals.append(sum(list(sizes.values())))
        return tensor

    matrix, read, cpu, pin = Weights.matrix, LoraFile.read, Tensor.cpu, Tensor.pin_memory
    with (
        patch.object(Weights, "matrix", lambda *given: matrix(*given).mapped(keep)),
        patch.object(LoraFile, "read", lambda *given: read(*given).mapped(keep)),
        patch.object(Tensor, "cpu", lambda tensor: keep(cpu(tensor))),
        patch.object(Tensor, "pin_memory", lambda tensor: keep(pin(tensor))),
    ):
        yield totals
