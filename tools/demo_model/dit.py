"""Trains the demo's DiT with fine-tuning's loss: to draw, then its path, its shape, and the large canvas."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from comfyui_h3.h3.base.reporting import Note
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.schedule import Shifts
from comfyui_h3.h3.models.dit.block import MATRICES, BlockConfig
from comfyui_h3.h3.models.dit.network import DiT, DiTConfig
from comfyui_h3.h3.training.finetune.flow_matching import Draw, flow_losses
from comfyui_h3.h3.weights.demo import LARGE_SCALE

from .curriculum import Lesson, Prompts
from .muon import Muon
from .outlines import minding
from .probes import Probes
from .thinning import Thinned
from .vocabulary import TEXT_WIDTH
from .wandering import misled, wandering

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
# The steps after which it draws, keeps to a path, knows the small canvas and the large, and is done.
_DRAWING, _STEADY, SMALL_STEPS, _LARGE, STEPS = 4900, 9600, 14_000, 19_000, 19_400
_SAVE_EVERY = 100
# The learning rates' fraction, which runs straight between these steps.
_PACES = (
    {0: 0, 50: 1, 2000: 1, 2800: 0.74, 2850: 0.35, 4550: 0.1, _DRAWING + 1: 0}
    | {5000: 0.5, 7000: 0.5, _STEADY + 1: 0}
    | {9700: 0.35, 11_000: 0.35, SMALL_STEPS + 1: 0}
    | {14_100: 0.45, 15_300: 0.45, 15_800: 0.3, _LARGE + 1: 0}
    | {19_020: 0.06, STEPS + 1: 0}
)
_FULL_WEIGHT = 0.5  # the σ below which a loss counts less: it grows as 1/σ², and would drown the others
_SEEN_LATENTS = 7, 7, 7, 12, 12, 37  # of the picture, in a thinned forward. Each is as likely
_SEEN_LARGE_LATENTS = 3, 3, 3, 3, 5, 5, 5, 5, 7, 7, 12  # each has four times the rows
_PROBE_WEIGHT = 0.5
_MISLED = 0.6  # of the examples
_FINISHING = 0.28  # the level below which a large clip may be an enlarged draft, whose path is to be kept
_FINISHED = 0.5  # of those examples


class _Phase(NamedTuple):
    last_step: int
    lengths: dict[int, float]  # how likely each is
    text_weight: float  # of clips made from their prompt alone, where the other tasks' add up to 14.5
    batch: int = 4
    large: float = 0  # the share of clips on the large canvas
    large_skew: float = 1  # the power of their noise levels: above 1, more of them teach the last steps


# A long clip costs five times as much as a short one, and it is there that motion is learned.
_MOSTLY_LONG = {5: 0.03, 22: 0.08, 39: 0.14, 56: 0.1, 73: 0.1, 90: 0.1, 107: 0.35, 124: 0.1}
_PHASES = (
    _Phase(2000, {5: 0.15, 22: 0.55, 39: 0.3}, 6),
    _Phase(3600, {5: 0.05, 22: 0.3, 39: 0.3, 56: 0.14, 73: 0.06, 90: 0.02, 107: 0.1, 124: 0.03}, 6),
    _Phase(_DRAWING, {5: 0.04, 22: 0.18, 39: 0.22, 56: 0.16, 73: 0.13, 90: 0.07, 107: 0.17, 124: 0.03}, 18),
    _Phase(SMALL_STEPS, _MOSTLY_LONG, 14),
    _Phase(15_300, _MOSTLY_LONG, 14, batch=6, large=0.6),
    _Phase(_LARGE, _MOSTLY_LONG, 14, batch=6, large=0.5, large_skew=1.6),
    _Phase(STEPS, _MOSTLY_LONG, 4, batch=6, large=0.25, large_skew=1.6),  # joins had grown less exact
)


def train_dit(
    prompts: Prompts, checkpoint: Path, note: Note, steps: int, small: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Trains the demo's DiT up to step `steps`, and returns its weights. It resumes from `checkpoint`.

    It starts from nothing, or at `SMALL_STEPS` from the weights of a DiT that knows the `small` canvas.
    """
    dit, probes, done = _untrained(), Probes(CONFIG.block.width), 0
    if small is not None:
        dit.load_state_dict(small)
        done = SMALL_STEPS
    trained = nn.ModuleDict({"dit": dit, "probes": probes})
    optimiser = Muon(trained, tuple(f"{matrix}.weight" for matrix in MATRICES), rate=0.008, adam_rate=0.004)
    if checkpoint.exists():
        saved = load_file(checkpoint)
        trained.load_state_dict({name: saved[name] for name in trained.state_dict()})
        optimiser.restore(saved)
        done = int(saved["done"])

    recent = []
    for step in range(done + 1, steps + 1):
        generator = np.random.default_rng(step)
        phase = next(phase for phase in _PHASES if step <= phase.last_step)
        for index in range(phase.batch):
            frames = int(generator.choice(list(phase.lengths), p=list(phase.lengths.values())))
            lesson = Lesson(prompts, frames, generator, LARGE_SCALE if generator.random() < phase.large else 1)
            draw = Draw.of(generator, index, phase.batch)
            if lesson.scale > 1:
                draw = draw._replace(level=draw.level**phase.large_skew)
            losses = _losses(dit, probes, lesson, phase.text_weight, draw, generator, step)
            losses.sum().div(phase.batch).backward()
            recent.append(losses.tolist())
        optimiser.step(pace=float(np.interp(step, list(_PACES), list(_PACES.values()))))
        if step % _SAVE_EVERY == 0 or step == steps:
            draft = checkpoint.with_suffix(".draft")
            save_file(trained.state_dict() | optimiser.state() | {"done": torch.tensor(step)}, draft)
            draft.replace(checkpoint)
            means = "{:.4f} for picture, {:.4f} for sound, {:.3f} for probes".format(*np.mean(recent, axis=0))
            note(f"DiT step {step} of {steps}: the loss is {means}.")
            recent.clear()
    return dit.state_dict()


def _losses(
    dit: DiT,
    probes: Probes,
    lesson: Lesson,
    text_weight: float,
    draw: Draw,
    generator: np.random.Generator,
    step: int,
) -> Tensor:
    """Returns an example's picture, sound and probe losses. The aids to paths wait until the DiT can draw."""
    can_draw = step > _DRAWING
    is_large = lesson.scale > 1
    keeps_path = is_large and draw.level < _FINISHING
    example = lesson.finish() if keeps_path and generator.random() < _FINISHED else lesson.example(text_weight)
    choices = _SEEN_LARGE_LATENTS if is_large else _SEEN_LATENTS
    seen = int(generator.choice(choices)) if can_draw else max(choices)
    clean, mistake = example.latents, Latents(torch.zeros(()), torch.zeros(()))
    if can_draw and not keeps_path and generator.random() < _MISLED:
        mistake = lesson.mistake(wandering(lesson.path, draw.level, generator))
    run = Thinned(dit, clean, generator, seen)
    velocity = misled(run, mistake)
    if step > _STEADY:
        velocity = minding(velocity, clean.video, lesson.outline(), draw.level)
    flow = flow_losses(velocity, example, draw, Shifts())
    weights = (min(1, sigma / _FULL_WEIGHT) ** 2 if can_draw else 1 for sigma in draw.sigmas(Shifts()))
    losses = [loss * weight / share for loss, weight, share in zip(flow, weights, run.shares, strict=True)]
    probed = probes.loss(run.streams, run.positions, lesson.scene, lesson.path, lesson.scale)
    return torch.stack([*losses, (_PROBE_WEIGHT if can_draw else 0) * probed])


def _untrained() -> DiT:
    """Initialises the demo's DiT, so that each block starts as the identity, with its gates open."""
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
