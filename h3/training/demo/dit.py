"""Trains the demo's DiT from nothing, with fine-tuning's loss and timesteps."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ...base.progress import Note
from ...diffusion.latents import Condition, Latents
from ...diffusion.masks import Masks
from ...diffusion.schedule import Shifts, Sigmas
from ...models.dit import DiT, DiTConfig, Text
from ...models.dit_block import MATRICES, BlockConfig
from ...models.runtime import Runtime
from ..flow_matching import Draw, flow_losses
from .curriculum import Lesson, Prompts
from .muon import Muon
from .vocabulary import TEXT_WIDTH

CONFIG = DiTConfig(
    BlockConfig(width=192, heads=4, head_dim=32, mlp_width=256),
    depth=4,
    refiner_depth=1,
    text_dim=TEXT_WIDTH,
    time_input_dim=32,
    time_hidden_dim=64,
    time_dim=24,
    rope_frequencies=4,
)
STEPS = 4900
_BATCH = 4
_SAVE_EVERY = 100
# The learning rates' fraction, which runs straight between these steps.
_PACES = {
    0: 0,
    50: 1,
    2001: 1,
    2800: 0.742258,
    2850: 0.35,
    3600: 0.233385,
    4300: 0.151741,
    4550: 0.104381,
    STEPS + 1: 0,
}


class _Phase(NamedTuple):
    last_step: int
    lengths: dict[int, float]  # how likely each is
    text_weight: float  # of clips made from their prompt alone, where the other tasks' add up to 14.5


# A long clip costs five times as much as a short one, and it is there that motion is learned.
_PHASES = (
    _Phase(2000, {5: 0.15, 22: 0.55, 39: 0.3}, 6),
    _Phase(3600, {5: 0.05, 22: 0.3, 39: 0.3, 56: 0.14, 73: 0.06, 90: 0.02, 107: 0.1, 124: 0.03}, 6),
    _Phase(STEPS, {5: 0.04, 22: 0.18, 39: 0.22, 56: 0.16, 73: 0.13, 90: 0.07, 107: 0.17, 124: 0.03}, 18),
)


def train_dit(prompts: Prompts, checkpoint: Path, note: Note, steps: int = STEPS) -> dict[str, Tensor]:
    """The trained weights. It goes on from `checkpoint`, where it saves as it goes."""
    dit, runtime, done = _untrained(), Runtime(fuse=False), 0
    optimiser = Muon(dit, tuple(f"{matrix}.weight" for matrix in MATRICES), rate=0.008, adam_rate=0.004)
    if checkpoint.exists():
        saved = load_file(checkpoint)
        dit.load_state_dict({name: saved[name] for name in dit.state_dict()})
        optimiser.restore(saved)
        done = int(saved["done"])

    def velocity(
        latents: Latents, sigmas: Sigmas, text: Text, conditions: Sequence[Condition], masks: Masks
    ) -> Latents:
        refined = Text(dit.refine_text(text.states, runtime), text.tags)
        return dit(latents, sigmas, refined, conditions, runtime, masks)

    recent = []
    for step in range(done + 1, steps + 1):
        generator = np.random.default_rng(step)
        _, lengths, text_weight = next(phase for phase in _PHASES if step <= phase.last_step)
        for index in range(_BATCH):
            frames = int(generator.choice(list(lengths), p=list(lengths.values())))
            example = Lesson(prompts, frames, generator).example(text_weight)
            losses = flow_losses(velocity, example, Draw.of(generator, index, _BATCH), Shifts())
            ((losses.video + losses.audio) / _BATCH).backward()
            recent.append([loss.item() for loss in losses])
        optimiser.step(pace=float(np.interp(step, list(_PACES), list(_PACES.values()))))
        if step % _SAVE_EVERY == 0 or step == steps:
            draft = checkpoint.with_suffix(".draft")
            save_file(dit.state_dict() | optimiser.state() | {"done": torch.tensor(step)}, draft)
            draft.replace(checkpoint)
            picture, sound = np.mean(recent, axis=0)
            note(f"DiT step {step} of {steps}: the loss is {picture:.4f} for picture, {sound:.4f} for sound.")
            recent.clear()
    return dit.state_dict()


def _untrained() -> DiT:
    """Each block starts as the identity, with its gates open."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        dit = DiT(CONFIG)
        for name, weight in dit.named_parameters():
            if name.endswith(("out_proj.weight", "fc2.weight", "adaln_proj.linear.weight", "_out.weight")):
                if not name.startswith("time_embedder"):
                    nn.init.zeros_(weight)
            elif name.endswith(("q_norm.weight", "k_norm.weight")):
                nn.init.constant_(weight, 1.3)
            elif name.startswith("time_embedder") and name.endswith("weight"):
                weight.mul_(4)  # t runs only from 0 to 1, so its waves differ little
            elif name.startswith("blocks") and name.endswith("adaln_proj.linear.bias"):
                tables = weight.view(-1, 3, CONFIG.block.width)  # each a shift, a scale and a gate
                tables[:, 0].normal_(0, 0.4)  # a constant in queries and keys lets them attend by position
                tables[:, 1], tables[:, 2] = 0, 1
    return dit
