"""From noise to clean latents, with our own DiT."""

from dataclasses import dataclass, field

import torch

from ..checkpoints.parts import DiTPart
from ..checkpoints.residency import streamed_layers, weight_budget
from ..devices import release_memory
from ..job import Job, Loop, is_out_of_memory, run_job
from ..keeping.identity import digest, part_identity, path_identity
from ..latents import Latents
from ..lora.stack import LoraStack
from ..models.adaln_tables import AdaLNTables
from ..models.dit import DiT, Text
from ..models.runtime import Runtime, hold_resident
from ..sampling import Step
from ..schedule import Sigmas
from .context import Context


def sample(context: Context, part: DiTPart, job: Job, loras: LoraStack | None = None) -> Latents:
    engine = LocalEngine(context, part, loras or LoraStack())
    with context.draining("Sampling"):
        return run_job(job, engine, context.store, context.note, context.low_memory)


@dataclass(frozen=True)
class LocalEngine:
    context: Context
    part: DiTPart
    loras: LoraStack = field(default_factory=LoraStack)

    def identity(self) -> str:
        choices = [lora.choice for lora in self.loras.loras]
        files = [
            path_identity(path) for choice in choices for path in (choice.path, choice.time_embedding) if path
        ]
        return digest(part_identity(self.part), choices, files, self.context.dtype, self.context.device.type)

    @torch.no_grad()
    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        device = self.context.device
        dit = self._load(job.rows, low_memory)
        runtime = Runtime(hold=self.loras.wrap_hold(hold_resident, dit), low_memory=low_memory)
        text = Text(dit.refine_text(job.text.states.to(device, self.context.dtype), runtime), job.text.tags)
        schedule = job.recipe.schedule(job.hold_sound)
        tables = None if dit.config.is_pruned else AdaLNTables(dit, runtime, schedule[:-1], device)
        noised = job.noised_conditions()
        progress = self.context.watch("Sampling")

        def predict(latents: Latents, sigmas: Sigmas) -> Latents:
            return dit(latents, sigmas, text, noised, tables.runtime(sigmas) if tables else runtime).to("cpu")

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
            budget = 0 if low_memory else weight_budget(part, rows, context.device, context.dtype)
        streamed = streamed_layers(part, context.dtype, budget)
        if blocks := {
            name.split(".")[1] for name in streamed if name.startswith("blocks.") and ".mlp." in name
        }:
            context.note(
                f"With {max(budget, 0) / 1e9:.1f} GB for the model, {len(blocks)} of its {part.config.depth} "
                "blocks are read from the file at each step. That is slower, and the result is the same."
            )
        return part.load(context.device, context.dtype, context.watch("Loading the model"), streamed)
