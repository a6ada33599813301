"""Samples from noise to clean latents with our own DiT."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from ...base.identity import digest
from ...base.memory import release_memory
from ...base.reporting import Event
from ...diffusion.latents import Latents
from ...diffusion.packing import Clocks
from ...diffusion.sampling import State, Step
from ...diffusion.schedule import Sigmas
from ...diffusion.step_heads import Stride
from ...distributed.ulysses import parallel_forward
from ...models import kitchen
from ...models.attention.approximate import with_hints
from ...models.attention.vsa import with_vsa
from ...models.dit.network import Text, step_runtimes
from ...models.prefetch import matrix_layers, prefetch_streamed, with_prefetcher
from ...models.quant.kernels import product_obstacle
from ...models.runtime import Runtime
from ...weights.fast_h3 import FROM_LORA
from ...weights.lora.applying import add_loras
from ...weights.lora.stack import LoraStack
from ...weights.parts import DiTPart, read_hints
from ...weights.residency import working_room
from ..context import Context
from ..forecast.work import Steps
from . import spills
from .denoiser import Denoiser, Engine, Job, Loop, Sampled
from .dit_loading import LoadedDiT, is_tuned, load_dit
from .fast_paths import FastPaths, Setup, choose_fast_paths, distillation_notes, speed_line, step_heads
from .preview import preview
from .tuning import Tuner, block_work


def sample_job(context: Context, part: DiTPart, loras: LoraStack, job: Job) -> Sampled:
    """Samples a job with the requested speed-ups, and records which weights and kernels ran."""
    paths = plan(context, part, job, loras)
    names = [[lora.choice.name, lora.choice.strength] for lora in loras.loras]
    settings = {"model": part.weights.path.name, "loras": names} | paths.settings
    return Sampled(sample(context, part, job, loras, paths), settings)


def plan(context: Context, part: DiTPart, job: Job, loras: LoraStack) -> FastPaths:
    """Chooses the speed-ups for a sampling job, from those that all the GPUs can run."""

    def agree(own: str | None) -> str | None:
        return next(filter(None, context.ranks.gather(own)), None)

    for line in distillation_notes(part.fast_h3, step_heads(part, loras), job):
        context.note(line)
    return choose_fast_paths(job, setup_of(context, part, loras), context.note, agree)


def sample(
    context: Context, part: DiTPart, job: Job, loras: LoraStack | None = None, paths: FastPaths | None = None
) -> Latents:
    engine, ranks = LocalEngine(context, part, loras or LoraStack(), paths or FastPaths()), context.ranks

    def agree(state: State) -> State:  # all go on from the first rank's step
        return state if ranks.count == 1 else State.from_tensors(ranks.from_first(state.to_tensors()))

    with context.releasing_memory("Sampling"):
        return Denoiser(engine, context.store, context.note, agree).run(job)


def setup_of(context: Context, part: DiTPart, loras: LoraStack) -> Setup:
    device, dtype, format = context.device, context.dtype, part.weights.format("blocks.0.mlp.fc1.weight")
    obstacle = None if format is None else product_obstacle(format, device, dtype)
    has_loras = any(lora.applied for lora in loras.loras)
    head_dim, hints = part.config.block.head_dim, read_hints(part)
    fast_h3 = FROM_LORA if loras.brings_gates else part.fast_h3
    return Setup(device, dtype, head_dim, format, obstacle, has_loras, fast_h3=fast_h3, hints=hints)


@dataclass
class LocalEngine(Engine):
    context: Context
    part: DiTPart
    loras: LoraStack
    paths: FastPaths
    _residency: str = field(default="", init=False)
    _tuner: Tuner | None = field(default=None, init=False)
    _room: int = field(default=0, init=False)  # the working memory that it may use

    def identity(self) -> str:
        arithmetic = self.context.dtype, self.context.device.type, self.paths, kitchen.version()
        return digest(self.part.weights.identity, [lora.identity for lora in self.loras.loras], arithmetic)

    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        with self.context.ranks.together():  # if one runs out of memory, all retry
            return self._run(job, loop, low_memory)

    @torch.no_grad()
    def _run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        """Loads the DiT and samples. If GPU memory overflows into RAM, it frees some and resumes."""
        context = self.context
        loaded = load_dit(context, self.part, self.loras, self.paths.merges_loras, job, low_memory)
        if loaded.blocks_on_disk:
            context.note(
                f"With {loaded.room / 1e9:.1f} GB for the model, {loaded.blocks_on_disk} of its "
                f"{self.part.config.depth} blocks are read from the file at each step. That is slower, and the "
                "result is the same."
            )
        self._tuner = None
        if is_tuned(context, low_memory):
            self._tuner = Tuner(self.part.config, context.store)
            self._room = working_room(self.part, context.device, context.dtype)
        is_watched = any(context.ranks.gather(spills.can_spill(context.device)))
        has_given_up = False
        while True:
            can_yield = spills.can_spill(context.device) and not has_given_up
            runtime = self._runtime(loaded, low_memory)
            if is_watched:
                runtime = spills.watching_spills(runtime, context.device, context.ranks, can_yield)
            try:
                return self._sample(job, loop, loaded, runtime)
            except spills.Spill as spill:
                excess = spill.excess
            del runtime  # its LoRAs hold the layers that are about to leave
            if excess:
                has_given_up = not self._answer_spill(loaded, excess)

    def _answer_spill(self, loaded: LoadedDiT, excess: int) -> bool:
        """Frees GPU memory after it overflowed into RAM, and tells the user. Returns whether any was freed."""
        if self._tuner is not None and self._tuner.narrow():
            self.context.log("The card was full and spilling into RAM, so sampling goes on in smaller chunks.")
            return True
        self._room = 0
        freed = loaded.move_off(self.context, excess)
        release_memory(self.context.device)
        if freed:
            self.context.note(
                f"The card was full and spilling into RAM, which is very slow, so {freed / 1e9:.1f} GB of "
                "weights were moved off it. The result is the same."
            )
        else:
            self.context.note(
                "Warning: the card is full even without the model's blocks, so steps may be very slow. "
                "Close other programs, pass --low-memory, or make a smaller clip."
            )
        return freed > 0

    def _sample(self, job: Job, loop: Loop, loaded: LoadedDiT, runtime: Runtime) -> Latents:
        device, ranks = self.context.device, self.context.ranks
        dit, self._residency = loaded.dit, loaded.residency
        forward = dit if ranks.count == 1 else partial(parallel_forward, dit, ranks)
        text = Text(dit.refine_text(job.text.states.to(device, self.context.dtype), runtime), job.text.tags)
        tuned = self._tuning(loaded, job.last - job.first)
        runtime_at = step_runtimes(dit, runtime, job.start.schedule, device, Clocks.of(job.masks))
        progress, colours = self.context.watch("Sampling"), self.context.preview_colours
        levels = [sigmas.video for sigmas in job.start.schedule]

        def predict(latents: Latents, sigmas: Sigmas) -> Latents:
            step_runtime = replace(
                runtime_at(sigmas),
                attend=self.paths.attend(sigmas) or runtime.attend,
                stride=Stride.at(sigmas.video, levels, job.sampler.shifts),
            )
            step_runtime = with_hints(step_runtime, self.paths.hints)
            if self.paths.uses_vsa(sigmas):
                step_runtime = with_vsa(step_runtime, job.tiles.to(device))
            step_runtime = tuned(step_runtime, self.paths.attention_at(sigmas))
            return forward(latents, sigmas, text, job.start.conditions, step_runtime, job.masks).to("cpu")

        def show(step: Step) -> None:
            lap(step.done - 1)
            if colours is None:
                progress(step.done, job.sampler.steps)
            else:
                frame = preview(colours, step.estimate.video)
                self.context.tell(Event("progress", "Sampling", step.done, job.sampler.steps, preview=frame))

        progress(job.first, job.sampler.steps)
        steps = Steps(dit.config, setup_of(self.context, self.part, self.loras), self.paths, job, ranks.count)
        with self.context.timings.timing_steps(steps.work) as lap:
            return loop(predict, show)

    def _tuning(self, loaded: LoadedDiT, steps: int) -> Callable[[Runtime, str], Runtime]:
        """Returns a function that makes a sampling step use the chunk sizes that were timed as fastest.

        Each named attention has its own.
        """
        if (tuner := self._tuner) is None:
            return lambda runtime, attention: runtime
        part, paths = self.part, self.paths

        def format_of(layer: str) -> object:
            return part.weights.format(f"{layer}.weight")

        work = block_work(part.config, format_of, loaded.adapters, paths.merges_loras, paths.hints)
        return lambda runtime, attention: tuner.tuned(runtime, self._room, work, attention, steps)

    def report(self, job: Job, seconds: float) -> None:
        setup = setup_of(self.context, self.part, self.loras)
        chunking = self._tuner.summary if self._tuner else None
        self.context.log(speed_line(self.paths, job, setup, self._residency, seconds, chunking))

    def release(self) -> None:
        if self.context.networks is not None:
            self.context.networks.clear()
        release_memory(self.context.device)

    def _runtime(self, loaded: LoadedDiT, low_memory: bool) -> Runtime:
        def blocks(each: Iterable[nn.Module]) -> Iterator[nn.Module]:
            for block in each:
                self.context.stop_if_cancelled()  # a step can take minutes
                yield block

        dit, device = loaded.dit, self.context.device
        weights = prefetch_streamed(matrix_layers(dit), device, len(dit.config.block.matrices))
        runtime = with_prefetcher(Runtime(blocks=blocks, low_memory=low_memory), weights)
        return add_loras(runtime, dit, loaded.adapters, device, self.paths.merges_loras)
