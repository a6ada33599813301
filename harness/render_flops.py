"""Counts the FLOPs of whole renders, from prompt to frames, as the pipeline runs them on the simulated card.

To save time, a repeated piece of a network runs once for each shape, and is then charged the same again.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.diffusion.schedule import EXACT
from comfyui_h3.h3.models.dit.block import Block
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.models.vae.video_decoder import DecoderBlock
from comfyui_h3.h3.models.vae.video_encoder import VideoEncoder
from comfyui_h3.h3.pipeline.clip import Clip
from comfyui_h3.h3.pipeline.encode import upscaling
from comfyui_h3.h3.pipeline.sample import tuning
from comfyui_h3.h3.request.qwen_inputs import QwenInputs

from . import production, random_qwen  # noqa: F401 (which imports transformers, before the card is in use)
from .kernel_contracts import ATTENTION
from .pictures import picture
from .simulated_cuda import Card, simulated_card
from .sparse_files import read_manifest, write_default_set, write_sparse
from .traffic import Count
from .two_k import write_upscaler

DIT, DIT_ATTENTION, UPSCALER, VIDEO_VAE = "DiT", "the DiT's attention", "upscaler", "video VAE"
TEXT_ENCODER, AUDIO_VAE = "text encoder", "audio VAE"
CHECKS = "the tuner's checks"  # blocks that run twice, to compare a wider chunking's bits
STEPS, LOW_RES_STEPS, DRAFTS = 8, 6, 8
MOST_LOW_RES_FIRST, MOST_DRAFT_AND_FINISH = 0.42, 0.58
TURBO = "minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16.safetensors"
PROMPT = " ".join(["kite"] * (production.TEXT_ROWS - 1))  # the first word takes two tokens

# Each function's work counts for this network. What is left is the DiT's.
_NETWORKS = [
    (TextEncoder, "encode_group", TEXT_ENCODER),
    (upscaling, "upscale_in_slabs", UPSCALER),
    (VideoVae, "posterior", VIDEO_VAE),
    (VideoVae, "decode_window", VIDEO_VAE),
    (AudioVae, "decode", AUDIO_VAE),
    (tuning, "_try", CHECKS),
]
_REPEATED = [
    (TextEncoder, "encode_group"),
    (Block, "forward"),
    (VideoEncoder, "forward"),
    (DecoderBlock, "forward"),
    (VideoVae, "decode_window"),
    (AudioVae, "decode"),
]


class FlopMeter:
    """Tells the FLOPs of each network in the renders on one simulated card."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._flops: Counter[str] = Counter()
        self._attention = 0  # in the other networks

    def watched(self, render: Callable[..., Clip], *given: object, **options: object) -> tuple[Clip, Counter]:
        """Makes a clip in exact attention and decodes it. The DiT's attention is counted apart from the DiT."""
        tally, self._flops, self._attention = self._card.count(), Counter(), 0
        clip = render(*given, attention=EXACT, callback=lambda event: None, **options)
        for _ in clip.frames():
            pass
        _ = clip.sound
        self._flops[DIT_ATTENTION] = tally.flops[ATTENTION] - self._attention
        self._flops[DIT] = tally.flops.total() - self._flops.total()
        return clip, self._flops

    def charging(self, network: str, function: Callable) -> Callable:
        def charged(*given, **options):
            before = self._card.tally.flops.copy()
            result = function(*given, **options)
            spent = self._card.tally.flops - before
            self._flops[network] += spent.total()
            self._attention += spent[ATTENTION]
            return result

        return charged

    def once_for_each_shape(self, method: Callable) -> Callable:
        known = {}

        def run(*given, **options):
            leaves = tree_leaves(tree_map_only(QwenInputs, vars, (given, options)))
            shapes = tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor))
            flops = self._card.tally.flops
            if shapes in known:
                flops.update(known[shapes][1])
            else:
                before = flops.copy()
                known[shapes] = method(*given, **options), flops - before
            return tree_map_only(Tensor, torch.zeros_like, known[shapes][0])

        return run


@contextmanager
def flop_meter() -> Iterator[FlopMeter]:
    """Puts a card with room for everything in place. One meter serves one set of files."""
    with simulated_card() as card, ExitStack() as stack:
        meter = FlopMeter(card)
        for owner, name in _REPEATED:
            stack.enter_context(patch.object(owner, name, meter.once_for_each_shape(getattr(owner, name))))
        for owner, name, network in _NETWORKS:
            stack.enter_context(patch.object(owner, name, meter.charging(network, getattr(owner, name))))
        yield meter


def write_full_size(shared: Path, models: Path) -> None:
    """Writes ComfyUI's default files, the 8-step turbo LoRA and the upscaler, all sparse."""
    write_default_set(shared, models)
    write_sparse(read_manifest(shared, "lora_lightx2v_comfy"), models / "loras" / TURBO)
    write_upscaler(models / "latent_upscale_models" / "upscaler.safetensors")


def open_full_size(shared: Path, models: Path, **options: object) -> H3Pipeline:
    return H3Pipeline.from_pretrained(
        models, loras=[TURBO], tokenizer=shared / "tokenizer", device="cuda:0", **options
    )


def full_size_flops(shared: Path, models: Path, variants: bool = True) -> dict[str, Counter[str]]:
    """Counts each way to a clip of 1344×768 and 124 frames. `variants` adds those that have no target."""
    full, low = {"steps": STEPS}, {"steps": STEPS, "low_res_steps": LOW_RES_STEPS}
    ways = {"full": full, "low": low}
    if variants:
        keyframe = {"first_frame": picture(production.CANVAS.width, production.CANVAS.height)}
        ways |= {"pixels": low | {"upscaler": "none"}}
        ways |= {"full, keyframe": full | keyframe, "low, keyframe": low | keyframe}
    write_full_size(shared, models)
    with flop_meter() as meter:
        pipe, flops = open_full_size(shared, models, state_dir=models / "state"), {}
        for name, options in ways.items():
            flops[name] = meter.watched(pipe.generate, PROMPT, **options)[1]
            shutil.rmtree(models / "state")  # or the next would be spared its prompt and its tuning
        draft, flops["draft"] = meter.watched(pipe.generate, PROMPT, preset="draft")
        finish, flops["finish"] = meter.watched(pipe.refine, draft)
        pipe.unload()
    if finish.latents.clip_shape() != production.CLIP:
        raise RuntimeError(f"The finished draft is {finish.latents.clip_shape()}, so it cannot be compared.")
    return flops


def less_work_counts(flops: dict[str, Counter[str]]) -> list[Count]:
    total = {name: networks.total() for name, networks in flops.items()}
    full, draft, finish = total["full"], total["draft"], total["finish"]
    counts = [
        Count(f"PFLOP from prompt to frames, in {STEPS} full steps", full / 1e15),
        Count("Low resolution first, over that", total["low"] / full, None, MOST_LOW_RES_FIRST),
        Count("A draft and its finish, over that", (draft + finish) / full, None, MOST_DRAFT_AND_FINISH),
        Count(f"{DRAFTS} drafts and one finish, over {DRAFTS} clips", (draft + finish / DRAFTS) / full),
    ]
    if "pixels" in total:
        with_keyframe = total["low, keyframe"] / total["full, keyframe"]
        counts.append(Count("Low resolution first with a first frame, over full steps with it", with_keyframe))
        counts.append(Count("Low resolution first with no upscaler, through pixels", total["pixels"] / full))
    return counts


def network_table(flops: dict[str, Counter[str]]) -> list[str]:
    networks = DIT, DIT_ATTENTION, VIDEO_VAE, UPSCALER, TEXT_ENCODER, AUDIO_VAE, CHECKS
    lines = [f"| TFLOP | {' | '.join(networks)} | all |", "| --- " * (len(networks) + 2) + "|"]
    for name, own in flops.items():
        cells = [f"{own[each] / 1e12:.5g} ({own[each] / own.total():.2%})" for each in networks]
        lines.append(f"| {name} | {' | '.join(cells)} | {own.total() / 1e12:.5g} |")
    return lines
