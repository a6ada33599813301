"""Chooses the fast paths that a render takes on this device, and words the line that tells the user."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from ...base.reporting import Note, no_notes
from ...diffusion.packing import clip_starts
from ...diffusion.schedule import (
    DENSE,
    EXACT,
    HINTED,
    INT8,
    MERGED,
    PICTURE_RECIPE,
    SPARSE,
    VSA,
    Recipe,
    Shifts,
    Sigmas,
    shifted,
)
from ...diffusion.step_heads import head_notes, steps_for_heads
from ...models import kitchen
from ...models.attention.approximate import (
    INT8_HINT,
    Hint,
    Hints,
    Protected,
    int8_attention,
    int8_obstacle,
    sparse_attention,
    sparse_obstacle,
    usable_hints,
)
from ...models.attention.vsa import KEPT_FRACTION, vsa_obstacle
from ...models.fusing import fuses_modulation
from ...models.kitchen import Obstacle
from ...models.quant import quantised
from ...models.quant.kernels import fuses, multiplied_as
from ...models.quant.quantised import WeightFormat
from ...models.runtime import Attend
from ...weights.fast_h3 import FROM_LORA, FastH3
from ...weights.lora.applying import merge_obstacle
from ...weights.lora.stack import LoraStack
from ...weights.parts import DiTPart
from .denoiser import Job

FEWEST_SPARSE_ROWS = 12_288  # below this, choosing the blocks costs more than it saves
DENSE_FRACTION = 0.2  # of the schedule: the first steps lay out the whole scene
_NOTHING = Protected(0, 0)


class Setup(NamedTuple):
    """The facts about the device and the model on which the choice of fast paths depends."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    format: WeightFormat | None  # of the blocks' matrices
    product_obstacle: Obstacle  # to running that format on its kernel
    has_loras: bool  # that are ours to apply
    is_ours: bool = True  # else another loader's network, which fuses what it will
    fast_h3: FastH3 | None = None
    sparse_node: str | None = None  # the method of the host's own sparse attention node, if one is applied
    hints: Hints = ()  # the attention that the model's file names for each block


@dataclass(frozen=True)
class FastPaths:
    """The speed-ups that a render uses, such as sparse attention, which change its result.

    The default is exact.
    """

    dense: str = EXACT  # the attention of the steps that are not sparse
    sparse_levels: tuple[Sigmas, ...] = ()
    protected: Protected = _NOTHING
    merges_loras: bool = False
    is_fast_h3: bool = False  # whose sparse steps are its own VSA, and never plain sparse attention
    hints: tuple[Hint | None, ...] = ()  # that the blocks follow, in the steps that are not sparse
    ignores_hints: bool = False  # although the file has some

    @property
    def attention(self) -> str:
        if self.sparse_levels:
            return VSA if self.is_fast_h3 else SPARSE
        if self.hints:
            return HINTED
        has_own_attention = self.is_fast_h3 or self.ignores_hints
        return DENSE if has_own_attention and self.dense == EXACT else self.dense

    @property
    def settings(self) -> dict[str, Any]:
        """The attention and LoRA mode that ran, for the clip's files. They may be less than was asked for."""
        return {"attention": self.attention, "lora_mode": MERGED if self.merges_loras else EXACT}

    def attend(self, sigmas: Sigmas) -> Attend | None:
        """Returns the attention function for the step at `sigmas`, or None to keep the model's own."""
        if sigmas in self.sparse_levels:
            return None if self.is_fast_h3 else partial(sparse_attention, self.protected)
        return int8_attention if self.dense == INT8 else None

    def attention_at(self, sigmas: Sigmas) -> str:
        """Returns the name of the attention that runs in the step at `sigmas`."""
        if sigmas in self.sparse_levels:
            return self.attention
        return HINTED if self.hints else self.dense

    def uses_vsa(self, sigmas: Sigmas) -> bool:
        return self.is_fast_h3 and sigmas in self.sparse_levels


def choose_fast_paths(
    job: Job, setup: Setup, note: Note, agree: Callable[[Obstacle], Obstacle] = lambda own: own
) -> FastPaths:
    """Chooses which of the requested speed-ups can run on this device. `agree` gives any rank's obstacle."""
    speed = job.sampler
    if job.stop is not None:  # the steps at full size follow, and say it all
        note = no_notes
    no_int8, dense = None, EXACT
    if speed.is_approximate:
        no_int8 = agree(int8_obstacle(setup.device, setup.dtype, setup.head_dim))
        dense = EXACT if no_int8 else INT8
    levels: tuple[Sigmas, ...] = ()
    if setup.fast_h3 is not None:
        levels = _choose_vsa(job, setup, dense, note, agree)
    elif speed.attention == SPARSE:
        if no_sparse := agree(_sparse_obstacle(job, setup)):
            note(
                f"Sparse attention is off: {no_sparse}.{'' if no_int8 else ' int8 attention takes its place.'}"
            )
        else:
            levels = _sparse_levels(job, setup)
    if no_int8 and not levels:
        note(f"int8 attention is off: {no_int8}. Exact attention takes its place.")

    merges = False
    if speed.wants_merging and setup.has_loras:
        no_merging = agree(_merge_obstacle(setup))
        merges = not no_merging
        if no_merging and speed.lora_mode == MERGED:
            note(f"The LoRAs are applied exactly, not merged: {no_merging}.")
    protected = Protected(*clip_starts(job.rows, job.given)) if levels else _NOTHING
    hints = _choose_hints(job, setup, note, agree) if setup.hints and speed.attention == EXACT else ()
    ignores_hints = bool(setup.hints) and not hints
    return FastPaths(dense, levels, protected, merges, setup.fast_h3 is not None, hints, ignores_hints)


def _choose_hints(
    job: Job, setup: Setup, note: Note, agree: Callable[[Obstacle], Obstacle]
) -> tuple[Hint | None, ...]:
    """Returns the attention that the model's file names for each block, as far as it can run here."""
    given = setup.device, setup.dtype, setup.head_dim, job.rows
    hints = usable_hints(setup.hints, *given)
    wanted = [of_block[0] for of_block in setup.hints if of_block]
    if obstacle := agree(None if hints else wanted[0].obstacle(*given)):
        note(f"The model's file names its own attention, which is off: {obstacle}. Exact attention runs.")
        return ()
    methods = [hint.method for hint in hints if hint is not None]
    counts = {INT8: methods.count(INT8_HINT), SPARSE: len(methods) - methods.count(INT8_HINT)}
    named = " and ".join(f"{name} attention in {count}" for name, count in counts.items() if count)
    note(
        f"The model's file names {named} of its {len(hints)} blocks, which is approximate. That is followed, "
        "as in ComfyUI. Set attention (--attention) to dense to turn it off."
    )
    return hints


def _choose_vsa(
    job: Job, setup: Setup, dense: str, note: Note, agree: Callable[[Obstacle], Obstacle]
) -> tuple[Sigmas, ...]:
    """Returns the noise levels of the steps in which FastH3 runs VSA, the attention it was trained for."""
    if setup.sparse_node == VSA:
        note("Model Sparse Attention decides where FastH3's attention is sparse.")
    elif setup.sparse_node is not None:
        note(
            f"Model Sparse Attention is set to {setup.sparse_node}, which FastH3 was not trained for. Pick vsa."
        )
    elif job.sampler.attention in (DENSE, INT8):
        note(
            f"FastH3 was trained for its own sparse attention. Dense {dense} attention runs instead, as asked."
        )
    elif obstacle := agree(_sparse_obstacle(job, setup)):
        note(f"FastH3's own sparse attention is off: {obstacle}. Dense {dense} attention takes its place.")
    else:
        note(
            f"FastH3 runs the sparse attention that it was trained for (VSA), keeping {KEPT_FRACTION:.0%} of "
            "the picture as ComfyUI's templates do. Set attention (--attention) to dense to turn that off."
        )
        return _sparse_levels(job, setup)
    return ()


@kitchen.without_new_trials()
def speed_line(
    paths: FastPaths, job: Job, setup: Setup, residency: str, seconds: float, chunking: str | None = None
) -> str:
    """Returns the line that tells the user which fast paths are in use, and what would be faster."""
    attention = "the file's own attention" if paths.hints else f"{paths.dense} attention"
    steps = job.last - job.first
    if paths.sparse_levels:
        name = "VSA" if paths.is_fast_h3 else "sparse attention"
        attention = f"{name} in {len(paths.sparse_levels)} of {steps} steps"
        if len(paths.sparse_levels) < steps:
            attention = f"{name} in {len(paths.sparse_levels)} of {steps} steps ({paths.dense} before)"
    elif setup.sparse_node is not None:
        attention = f"{attention} where Model Sparse Attention leaves it"
    loras = [f"LoRAs {paths.settings['lora_mode']}"] if setup.has_loras else []
    parts = [_linears(setup), attention, *loras, residency, chunking, f"{seconds:.2f} s a step"]
    if job.stop is not None:
        return f"In use at {job.given.clip_shape().canvas}: {', '.join(filter(None, parts))}."
    return " ".join([f"In use: {', '.join(filter(None, parts))}.", *_hints(paths, job, setup)])


def _dense_fraction(setup: Setup) -> float:
    return DENSE_FRACTION if setup.fast_h3 is None else setup.fast_h3.dense_fraction


def _sparse_levels(job: Job, setup: Setup) -> tuple[Sigmas, ...]:
    """Returns the noise levels whose steps use sparse attention.

    They go by level, so that a pass which starts from a finished clip is sparse throughout.
    """
    highest = shifted(1 - _dense_fraction(setup), job.sampler.shifts.video) + 1e-6  # a step there is sparse
    return tuple(sigmas for sigmas in job.sampler.schedule()[job.first : job.last] if sigmas.video <= highest)


def _sparse_obstacle(job: Job, setup: Setup) -> Obstacle:
    if setup.fast_h3 is not None and not setup.is_ours:
        return "it needs H3 Loader's model, or a recent ComfyUI's Model Sparse Attention node set to vsa"
    if job.rows < FEWEST_SPARSE_ROWS:
        return f"it pays from {FEWEST_SPARSE_ROWS:,} rows on, and this clip has {job.rows:,}"
    if not _sparse_levels(job, setup):
        return f"the first {_dense_fraction(setup):.0%} of the schedule stays dense, and no step starts later"
    if setup.fast_h3 is not None:
        return vsa_obstacle(setup.device, setup.dtype, setup.head_dim, job.tiles)
    return sparse_obstacle(setup.device, setup.dtype, setup.head_dim, job.rows)


def runs_int8(setup: Setup) -> bool:
    return _is_int8(setup.format) and not setup.product_obstacle


def _is_int8(format: WeightFormat | None) -> bool:
    return format is not None and multiplied_as(format).name == quantised.INT8


def _merge_obstacle(setup: Setup) -> Obstacle:
    return merge_obstacle(setup.device) if runs_int8(setup) else "merging gains only where linears run in int8"


def _fusing_obstacle(setup: Setup) -> Obstacle:
    assert setup.format is not None
    if obstacle := kitchen.obstacle(setup.device, "rms_adaln"):
        return obstacle
    products = all(
        fuses(part, multiplied_as(setup.format), setup.device, setup.dtype) for part in ("swiglu", "residual")
    )
    if products and fuses_modulation(setup.device, setup.dtype):
        return None
    return next(iter(kitchen.failed_trials()), kitchen.outdated())


def _linears(setup: Setup) -> str:
    dtype = str(setup.dtype).removeprefix("torch.")
    if setup.format is None:
        return f"{dtype} linears"
    if setup.product_obstacle:
        return f"{dtype} linears from {setup.format} weights"
    if runs_int8(setup):
        return "fused int8 linears" if setup.is_ours and not _fusing_obstacle(setup) else "int8 linears"
    return f"{setup.format} linears"


def _hints(paths: FastPaths, job: Job, setup: Setup) -> Iterator[str]:
    if setup.device.type != "cuda":
        yield "The faster kernels need an NVIDIA or AMD card."
        return
    if not _is_int8(setup.format):
        yield "An int8 model file is faster."
    elif setup.product_obstacle:
        yield f"int8 linears are off: {setup.product_obstacle}."
    elif setup.is_ours and (obstacle := _fusing_obstacle(setup)):
        yield f"Some fusing is off: {obstacle}."
    is_long = job.rows >= FEWEST_SPARSE_ROWS
    has_exact_steps = paths.dense == EXACT and len(paths.sparse_levels) < job.last - job.first
    int8_would_help = has_exact_steps and not int8_obstacle(setup.device, setup.dtype, setup.head_dim)
    no_sparse = None if paths.sparse_levels else _sparse_obstacle(job, setup)
    if not no_sparse and (int8_would_help or not paths.sparse_levels):
        yield "Set attention (--attention) to sparse for the most speed."
    elif int8_would_help:
        yield "Set attention (--attention) to int8 for more speed."
    if no_sparse and is_long and not paths.is_fast_h3:  # which has a note of its own
        yield f"Sparse attention is faster, but {no_sparse}."
    if is_long and setup.has_loras and not paths.merges_loras and not _merge_obstacle(setup):
        yield "Set lora_mode (--lora-mode) to merged, and the LoRAs cost almost nothing."


def recipe_of(part: DiTPart, loras: LoraStack) -> Recipe:
    """Returns the sampling that a model with its LoRAs was made for: a few-step LoRA's, or else its own."""
    if part.config.is_image:
        return PICTURE_RECIPE
    own = model_recipe(part.fast_h3, part.config.step_heads, part.shifts)
    if any(lora.turbo for lora in loras.loras):
        return loras.recipe(own)
    return model_recipe(part.fast_h3, step_heads(part, loras), part.shifts)


def model_recipe(fast_h3: FastH3 | None, heads: int, shifts: Shifts) -> Recipe:
    """Returns a model's default sampling settings, given how many output layers it has for separate steps."""
    if heads > 1:
        return Recipe("per-step heads", steps_for_heads(heads), shifts=shifts)
    if fast_h3 is not None:
        return Recipe(fast_h3.name, fast_h3.steps, shifts=shifts)
    return Recipe(shifts=shifts)


def step_heads(part: DiTPart, loras: LoraStack) -> int:
    return reduce(lambda count, lora: lora.heads_after(count), loras.loras, part.config.step_heads)


def distillation_notes(fast_h3: FastH3 | None, heads: int, job: Job) -> Iterator[str]:
    """Yields notes on what a distilled model was made for, and where this job departs from that."""
    if fast_h3 is not None and fast_h3 is not FROM_LORA:  # which has the LoRA's notes
        line, shifts = f"The model is {fast_h3}.", job.sampler.shifts
        if shifts != fast_h3.shifts:
            line += (
                f" This render has shifts {shifts}, from your own setting, a turbo LoRA, "
                "a node that sets them, or a loader other than H3 Loader."
            )
        yield line
    if not job.is_picture:  # whose steps are always its heads' own
        yield from head_notes(heads, job.sampler, job.masks)
