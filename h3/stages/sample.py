"""From noise to clean latents, with our own DiT."""

from dataclasses import dataclass
from functools import partial

import torch

from ..checkpoints.parts import DiTPart
from ..checkpoints.residency import streamed_blocks, streamed_layers, weight_budget
from ..devices import is_out_of_memory, release_memory
from ..job import Job, Loop, run_job
from ..keeping.identity import digest, part_identity, path_identity
from ..latents import Latents
from ..lora.stack import LoraStack
from ..models.adaln_tables import step_runtimes
from ..models.dit import DiT, Text
from ..models.runtime import Runtime, hold_resident
from ..parallel.agreement import first_state
from ..parallel.ulysses import shared_forward
from ..sampling import Step
from ..schedule import Sigmas
from .context import Context


def sample(context: Context, part: DiTPart, job: Job, loras: LoraStack | None = None) -> Latents:
    engine = LocalEngine(context, part, loras or LoraStack())
    with context.draining("Sampling"):
        agree = partial(first_state, context.ranks)
        return run_job(job, engine, context.store, context.note, context.low_memory, agree)


@dataclass(frozen=True)
class LocalEngine:
    context: Context
    part: DiTPart
    loras: LoraStack

    def identity(self) -> str:
        choices = [lora.choice for lora in self.loras.loras]
        files = [
            path_identity(path) for choice in choices for path in (choice.path, choice.time_embedding) if path
        ]
        return digest(part_identity(self.part), choices, files, self.context.dtype, self.context.device.type)

    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        with self.context.ranks.together():  # if one runs out of memory, all retry
            return self._run(job, loop, low_memory)

    @torch.no_grad()
    def _run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        device, ranks = self.context.device, self.context.ranks
        dit = self._load(-(-job.rows // ranks.count), low_memory)
        forward = dit if ranks.count == 1 else partial(shared_forward, dit, ranks)
        runtime = Runtime(hold=self.loras.wrap_hold(hold_resident, dit), low_memory=low_memory)
        text = Text(dit.refine_text(job.text.states.to(device, self.context.dtype), runtime), job.text.tags)
        runtime_at = step_runtimes(dit, runtime, job.start.schedule, device)
        progress = self.context.watch("Sampling")

        def predict(latents: Latents, sigmas: Sigmas) -> Latents:
            return forward(latents, sigmas, text, job.start.conditions, runtime_at(sigmas)).to("cpu")

        def show(step: Step) -> None:
            progress(step.done, job.recipe.steps)

        progress(0, job.recipe.steps)
        return loop(predict, show)

    def is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def release(self) -> None:
        release_memory(self.context.device)

    def _load(self, rows: int, low_memory: bool) -> DiT:
        """As much of the DiT as fits beside this clip's work. The rest streams from the file."""
        context, part = self.context, self.part
        budget = context.weight_budget
        if budget is None:
            free = 0 if low_memory else weight_budget(part, rows, context.device, context.dtype)
            budget = context.own_share(free)
        streamed = streamed_layers(part, context.dtype, budget)
        if blocks := streamed_blocks(streamed):
            context.note(
                f"With {max(budget, 0) / 1e9:.1f} GB for the model, {blocks} of its {part.config.depth} "
                "blocks are read from the file at each step. That is slower, and the result is the same."
            )
        return part.load(context.device, context.dtype, context.watch("Loading the model"), streamed)
