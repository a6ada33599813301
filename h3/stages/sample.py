"""From noise to clean latents, with our own DiT."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch

from ..checkpoints.parts import DiTPart
from ..checkpoints.residency import ram_budget, streamed_blocks, streamed_layers, weight_budget
from ..devices import is_out_of_memory, release_memory
from ..fast_paths import FastPaths, Setup, choose_fast_paths, speed_line
from ..job import Job, Loop, run_job
from ..keeping.identity import digest, part_identity, path_identity
from ..latents import Latents
from ..lora.applying import add_loras, merge_for_good
from ..lora.stack import LoraStack
from ..models import kitchen
from ..models.adaln_tables import step_runtimes
from ..models.dit import DiT, Text
from ..models.dit_block import MATRICES
from ..models.kernels import product_obstacle
from ..models.linears import StreamedLinear
from ..models.prefetch import matrix_layers, prefetch_streamed, with_prefetcher
from ..models.runtime import Runtime
from ..parallel.agreement import first_state
from ..parallel.ulysses import shared_forward
from ..progress import unwatched
from ..sampling import Step
from ..schedule import Sigmas
from ..speed import Speed
from .context import Context


def plan(context: Context, part: DiTPart, job: Job, loras: LoraStack, speed: Speed) -> FastPaths:
    """What all the ranks can run."""

    def agree(own: str | None) -> str | None:
        return next(filter(None, context.ranks.gather(own)), None)

    return choose_fast_paths(speed, job, _setup(context, part, loras), context.note, agree)


def sample(
    context: Context, part: DiTPart, job: Job, loras: LoraStack | None = None, paths: FastPaths | None = None
) -> Latents:
    engine = LocalEngine(context, part, loras or LoraStack(), paths or FastPaths())
    with context.draining("Sampling"):
        agree = partial(first_state, context.ranks)
        return run_job(job, engine, context.store, context.note, context.low_memory, agree)


def _setup(context: Context, part: DiTPart, loras: LoraStack) -> Setup:
    device, dtype, format = context.device, context.dtype, part.weights.format("blocks.0.mlp.fc1.weight")
    obstacle = None if format is None else product_obstacle(format, device, dtype)
    has_loras = any(lora.applied for lora in loras.loras)
    return Setup(device, dtype, part.config.block.head_dim, format, obstacle, has_loras)


@dataclass
class LocalEngine:
    context: Context
    part: DiTPart
    loras: LoraStack
    paths: FastPaths
    _residency: str = field(default="", init=False)

    def identity(self) -> str:
        choices = [lora.choice for lora in self.loras.loras]
        files = [
            path_identity(path) for choice in choices for path in (choice.path, choice.time_embedding) if path
        ]
        arithmetic = self.context.dtype, self.context.device.type, self.paths, kitchen.version()
        return digest(part_identity(self.part), choices, files, arithmetic)

    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        with self.context.ranks.together():  # if one runs out of memory, all retry
            return self._run(job, loop, low_memory)

    @torch.no_grad()
    def _run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        device, ranks = self.context.device, self.context.ranks
        dit = self._load(job, low_memory)
        forward = dit if ranks.count == 1 else partial(shared_forward, dit, ranks)
        runtime = self._runtime(dit, low_memory)
        text = Text(dit.refine_text(job.text.states.to(device, self.context.dtype), runtime), job.text.tags)
        runtime_at = step_runtimes(dit, runtime, job.start.schedule, device)
        progress = self.context.watch("Sampling")

        def predict(latents: Latents, sigmas: Sigmas) -> Latents:
            step_runtime = replace(runtime_at(sigmas), attend=self.paths.attend(sigmas) or runtime.attend)
            return forward(latents, sigmas, text, job.start.conditions, step_runtime).to("cpu")

        def show(step: Step) -> None:
            progress(step.done, job.recipe.steps)

        progress(0, job.recipe.steps)
        return loop(predict, show)

    def report(self, job: Job, seconds: float) -> None:
        setup = _setup(self.context, self.part, self.loras)
        self.context.log(speed_line(self.paths, job, setup, self._residency, seconds))

    def is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def release(self) -> None:
        release_memory(self.context.device)

    def _runtime(self, dit: DiT, low_memory: bool) -> Runtime:
        device, adapters = self.context.device, self.loras.load()
        if self.paths.merges_loras:
            adapters = merge_for_good(dit, adapters, torch.empty(0, device=device, dtype=self.context.dtype))
        weights = prefetch_streamed(matrix_layers(dit), device, len(MATRICES))
        runtime = with_prefetcher(Runtime(low_memory=low_memory), weights)
        return add_loras(runtime, dit, adapters, device, self.paths.merges_loras)

    def _load(self, job: Job, low_memory: bool) -> DiT:
        """As much of the DiT as fits beside this clip's work. The rest streams from RAM, or else its file."""
        context, part, depth = self.context, self.part, self.part.config.depth
        budget, ram = context.weight_budget, context.ram_budget
        if budget is None:
            rows = -(-job.rows // context.ranks.count)
            free = weight_budget(part, rows, context.device, context.dtype, len(job.text.tags))
            budget = 0 if low_memory else max(0, context.own_share(free))
        ram = (ram_budget(context.device) if ram is None else ram) // context.ranks.place.local_ranks
        streamed, on_disk = (streamed_layers(part, context.dtype, room) for room in (budget, budget + ram))
        absent, read = streamed_blocks(streamed), streamed_blocks(on_disk)
        places = [(absent - read, "in RAM"), (read, "read from the file")]
        self._residency = ", ".join(
            [f"{depth - absent} of {depth} blocks resident", *(f"{n} {place}" for n, place in places if n)]
        )
        if read:
            context.note(
                f"With {(budget + ram) / 1e9:.1f} GB for the model, {read} of its {depth} "
                "blocks are read from the file at each step. That is slower, and the result is the same."
            )
        dit = part.load(context.device, context.dtype, context.watch("Loading the model"), streamed)
        kept = sorted(streamed - on_disk)
        progress = context.watch("Loading the rest into RAM") if kept else unwatched
        for done, layer in enumerate(map(dit.get_submodule, kept), start=1):
            assert isinstance(layer, StreamedLinear)
            layer.kept = layer.read()
            progress(done, len(kept))
        return dit
