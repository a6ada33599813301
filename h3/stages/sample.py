"""From noise to clean latents, with our own DiT."""

from collections.abc import Callable, Sequence

import torch

from ..checkpoints.parts import DiTPart
from ..checkpoints.residency import streamed_layers, weight_budget
from ..devices import release_memory
from ..geometry import ClipShape
from ..latents import Condition, Latents
from ..models.adaln_tables import AdaLNTables
from ..models.dit import DiT, Text
from ..models.runtime import Hold, Runtime, hold_resident
from ..packing import condition_rows
from ..sampling import Predict, denoise, draw_noise
from ..schedule import Sigmas, sigma_schedule
from .context import Context

# From the plain way to hold a loaded DiT's layers, to the one to use: where LoRAs come in.
WrapHold = Callable[[Hold, DiT], Hold]


@torch.no_grad()
def sample(
    context: Context,
    part: DiTPart,
    text: Text,
    conditions: Sequence[Condition],
    shape: ClipShape,
    steps: int,
    seed: int,
    wrap_hold: WrapHold | None = None,
) -> Latents:
    schedule = sigma_schedule(steps, part.shifts)
    noised, noise = draw_noise(seed, shape, conditions)
    predict = load_predict(context, part, text, shape, noised, schedule, wrap_hold)
    progress = context.watch("Sampling")
    progress(0, steps)
    clean = denoise(predict, noise.to(context.device), schedule, lambda step: progress(step.done, steps))
    return clean.to("cpu")


@torch.no_grad()
def load_predict(
    context: Context,
    part: DiTPart,
    text: Text,
    shape: ClipShape,
    noised: Sequence[Condition],
    schedule: Sequence[Sigmas],
    wrap_hold: WrapHold | None = None,
) -> Predict:
    """Loads as much of the DiT as fits beside this clip's work. The rest streams from the file."""
    dit = _load_dit(context, part, rows=len(text.tags) + shape.rows + condition_rows(noised))
    runtime = Runtime(hold=hold_resident if wrap_hold is None else wrap_hold(hold_resident, dit))
    refined = Text(dit.refine_text(text.states.to(context.device, context.dtype), runtime), text.tags)
    tables = None if part.config.is_pruned else AdaLNTables(dit, runtime, schedule[:-1], context.device)

    @torch.no_grad()
    def predict(latents: Latents, sigmas: Sigmas) -> Latents:
        return dit(latents, sigmas, refined, noised, runtime if tables is None else tables.runtime(sigmas))

    return predict


def _load_dit(context: Context, part: DiTPart, rows: int) -> DiT:
    release_memory(context.device)
    budget = context.weight_budget
    if budget is None:
        budget = weight_budget(part, rows, context.device, context.dtype)
    streamed = streamed_layers(part, context.dtype, budget)
    if blocks := {name.split(".")[1] for name in streamed if name.startswith("blocks.") and ".mlp." in name}:
        context.note(
            f"The model does not fit in {max(budget, 0) / 1e9:.1f} GB, so {len(blocks)} of its "
            f"{part.config.depth} blocks are read from the file at each step. Only the speed changes."
        )
    return part.load(context.device, context.dtype, context.watch("Loading the model"), streamed)
