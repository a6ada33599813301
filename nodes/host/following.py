"""Follows a run of H3 Sampler for its user: the forecast first, and then each step and the time left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.utils

from ...h3.base.reporting import Note, no_notes
from ...h3.diffusion.sampling import Step
from ...h3.diffusion.schedule import SamplerSettings
from ...h3.models.dit.block import BlockConfig
from ...h3.models.dit.network import DiTConfig
from ...h3.pipeline.forecast import timings
from ...h3.pipeline.forecast.countdown import Countdown
from ...h3.pipeline.forecast.estimate import Tally, forecast_of
from ...h3.pipeline.forecast.memory import ModelMemory
from ...h3.pipeline.forecast.rehearsal import BlankResizer, rehearse
from ...h3.pipeline.forecast.work import Steps
from ...h3.pipeline.sample.denoiser import Job
from ...h3.pipeline.sample.fast_paths import Setup, choose_fast_paths
from ...h3.pipeline.sample.passes import Plan
from ...h3.weights.lora.adapter import widest_rank
from ...h3.weights.lora.stack import Base
from ...h3.weights.residency import passing_bytes
from . import storage
from .identity import adapters_of
from .model import Model
from .previews import Previews
from .watching import show_status


class Follower:
    """What H3 Sampler tells while it runs. It expects the plan's jobs in their order, each after `next_job`."""

    def __init__(
        self, model: Any, setup: Setup, plan: Plan, sampler: SamplerSettings, previews: Previews, note: Note
    ) -> None:
        self._previews = previews
        self._timings = timings.Timings(storage.own_folder() / timings.FOLDER, model.load_device)
        self._steps: list[timings.Work] = []  # of all the jobs
        self._offsets: list[int] = []  # from a step's number in each job to come, to its place among those
        self._offset = 0
        self._still: object = None
        tally, config, memory, patches = (
            Tally(),
            _config_of(model),
            _memory_of(model, setup),
            _patches_of(model),
        )
        lora_weights = _lora_weights(model)

        def count(job: Job) -> None:
            steps = Steps(config, setup, choose_fast_paths(job, setup, no_notes), job, patches=patches)
            self._offsets.append(len(self._steps) - job.first)
            self._steps += map(steps.work, range(job.first, job.last))
            tally.work += steps.all_work(lora_weights)
            memory.add_to(tally, steps)

        rehearse(plan, sampler, BlankResizer(), count)
        for line in forecast_of(tally, self._timings, _free_bytes(model)).lines():
            note(line)
        self._countdown = Countdown(self._steps, self._timings)

    def next_job(self) -> None:
        self._offset = self._offsets.pop(0)

    def loading(self) -> None:
        show_status("Loading the model.")

    def begin_step(self, number: int) -> None:
        show_status(self._countdown.begin(self._offset + number))

    @contextmanager
    def following_steps(self, job: Job) -> Iterator[Callable[[Step], None]]:
        """Gives a function to call as each step of the job ends, which times it and shows its preview."""
        with self._timings.timing_steps(lambda number: self._steps[self._offset + number]) as lap:

            def end_step(step: Step) -> None:
                lap(step.done - 1)
                self._countdown.end(self._offset + step.done - 1)
                self._still = self._previews.show(step.estimate.video, step.done == job.last)

            yield end_step
        show_status(None)

    def callback(self, steps: int) -> Callable[..., None]:
        """Returns the callback for ComfyUI's guider, which moves the progress bar. Other packs may wrap it."""
        bar = comfy.utils.ProgressBar(steps)
        return lambda step, estimate, x, total: bar.update_absolute(step + 1, total, self._still)


def _config_of(model: Any) -> DiTConfig:
    """Returns the sizes that decide a MODEL's work. Another loader's are read from its layers."""
    if isinstance(model.model, Model):
        return model.model.part.config
    network = model.model.diffusion_model
    base = Base.of(network)
    width, inner = base.shapes["blocks.0.attn.out_proj"]
    block = BlockConfig(width, inner // base.head_dim, base.head_dim, base.shapes["blocks.0.mlp.fc2"][1])
    refiner_depth, text_dim = len(network.token_refiner.blocks), base.shapes["condition_proj"][1]
    return DiTConfig(block, len(network.blocks), refiner_depth, text_dim, 0, 0, 0)


def _memory_of(model: Any, setup: Setup) -> ModelMemory:
    passing = passing_bytes(model.model.part, setup.device, setup.dtype) if setup.is_ours else 0
    return ModelMemory(model.model_size(), passing=passing, lora_rank=widest_rank(adapters_of(model)))


def _lora_weights(model: Any) -> int:
    """Counts the weights that H3 LoRA applies to every row, beside the blocks' own."""
    count = 0
    for adapter in adapters_of(model):
        shapes = Base.of(model.model.diffusion_model).shapes
        for layer, change in adapter.items():
            if layer.startswith("blocks.") and "adaln" not in layer:
                count += getattr(change, "rank", 0) * sum(shapes.get(layer, ()))
    return count


def _patches_of(model: Any) -> tuple[str, ...]:
    """Names what other nodes have put on a MODEL, so that its steps are timed apart from a plain one's."""
    options = model.model_options
    names = {*options, *options["transformer_options"]} - {"transformer_options"}
    return tuple(sorted(map(str, names)))


def _free_bytes(model: Any) -> int:
    """Returns the memory that ComfyUI could give a MODEL, by moving its other models off the device."""
    host, device = comfy.model_management, model.load_device
    loaded = filter(None, host.loaded_models())  # one that was just let go is still listed
    held = sum(each.loaded_size() for each in loaded if each.load_device == device)
    return int(host.get_free_memory(device) + held)
