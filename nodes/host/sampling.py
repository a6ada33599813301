"""Running any H3 MODEL as an engine of our denoiser. ComfyUI's guider loads it and applies its patches.

The host rounds a latent to bfloat16 on its way to the network, and the velocity on its way back. So a
wrapper swaps our float32 latents in and takes the velocity straight out. Where a patch changed the
step's result, as a cache or context windows do, that result counts instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comfy.conds
import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.samplers
import torch
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor

from ...h3.base.identity import Unidentifiable, digest
from ...h3.base.memory import is_out_of_memory, release_memory
from ...h3.base.reporting import Note
from ...h3.diffusion.latents import Latents
from ...h3.diffusion.sampling import Step
from ...h3.diffusion.schedule import Sigmas
from ...h3.models import kitchen
from ...h3.pipeline.sample.denoiser import Engine, Job, Loop
from ...h3.pipeline.sample.fast_paths import FastPaths, speed_line
from .attention import ATTENTION_NAME, OVERRIDE, ChosenAttention, ChosenVsa, unhinted
from .data import PLAN, ROWS_COUNTED, Conditioning, extras_of, with_conditions, with_extras
from .following import Follower
from .identity import patcher_identity
from .model import VALUES_PER_ROW
from .model_facts import chunking_of, residency_of, setup_of, shifts_of, takes_masks
from .network import LOW_MEMORY, MERGE_LORAS
from .protocol import MASK_ARGUMENTS, SHIFT_OPTIONS, Carried, holding_sound, remove_host_noise, set_shifts


def flat(latents: Latents) -> Tensor:
    return torch.cat([stream.flatten() for stream in latents])[None, None]


class Predictor:
    def __init__(
        self, denoiser: Any, extra_args: dict[str, Any], device: torch.device, paths: FastPaths, job: Job
    ) -> None:
        self._denoiser, self._extra_args, self._device = denoiser, extra_args, device
        self._paths, self._job, self._model = paths, job, denoiser.inner_model.inner_model
        self._masks = [1 if mask is None else mask.to(device) for mask in job.masks]
        self.uses: list[bool] = []  # whether each step that was given an attention used it

    def __call__(self, latents: Latents, sigmas: Sigmas) -> Latents:
        here, carried = latents.to(self._device), Carried(self._model.audio_scale(), sigmas)
        # Made here, because later hosts recycle whatever is allocated inside a forward.
        exact, calls = Latents(*map(torch.empty_like, here)), []

        def outermost(
            network: Any, x: Any, timestep: Tensor, context: Tensor, options: Any, **extra: Any
        ) -> Any:
            options = {**options, ATTENTION_NAME: self._paths.attention_at(sigmas)}
            if self._paths.ignores_hints:
                options.setdefault(OVERRIDE, unhinted)
            is_window = any(theirs.shape != ours.shape for theirs, ours in zip(x, here, strict=True))
            pairs = zip(x, here, strict=True)
            if not is_window and all(self._is_rounding(theirs - ours, ours.abs()) for theirs, ours in pairs):
                x = [stream.clone() for stream in here]  # a cache writes to them
            chosen: ChosenAttention | ChosenVsa | None = ChosenVsa() if self._paths.uses_vsa(sigmas) else None
            if attend := self._paths.attend(sigmas):
                if is_window:  # a context window has other rows than the attention was made for
                    self.uses.append(False)
                else:
                    chosen = ChosenAttention(attend, self._job.rows, options)
            slopes = network(x, timestep, context, options | chosen.options if chosen else options, **extra)
            if chosen:
                self.uses.append(chosen.is_used)
            if not is_window:
                calls.append([stream.copy_(slope) for stream, slope in zip(exact, slopes, strict=True)])
            return list(slopes)

        x = flat(here._replace(audio=here.audio * carried.factor))
        sigma = torch.tensor([sigmas.video], device=self._device)
        denoised = self._denoiser(x.clone(), sigma, **self._with_wrapper(outermost))
        parts = ((x - denoised) / sigmas.video).flatten().split([stream.numel() for stream in here])
        video, audio = (part.view(stream.shape) for part, stream in zip(parts, here, strict=True))
        found = video, carried.own_slope(here.audio, audio)
        # The carried sound's slope is a difference of two terms, and rounds with the larger.
        sizes = exact.video.abs(), exact.audio.abs() + 2 * abs(1 - carried.scale) * here.audio.abs()
        velocity = []
        for slope, own, mask, size in zip(found, exact, self._masks, sizes, strict=True):
            is_unchanged = len(calls) == 1 and self._is_rounding((slope - own * mask) * mask, size)
            velocity.append(-(own if is_unchanged else slope / mask))
        return Latents(*velocity).to("cpu")

    def _is_rounding(self, difference: Tensor, size: Tensor) -> bool:
        """Says whether a difference is only rounding in the model's dtype. NaN is too: the loop reports it."""
        eps = torch.finfo(self._model.get_dtype_inference()).eps
        return not bool((difference.abs() > 2 * eps * size + 1e-3).any())

    def _with_wrapper(self, outermost: Callable[..., list[Tensor]]) -> dict[str, Any]:
        """Returns the step's arguments with our wrapper outermost, so other packs' see the true latents."""
        model_options = self._extra_args["model_options"]
        options = model_options["transformer_options"]
        wrappers = options.get("wrappers", {})
        ordered = {"h3pack": [outermost], **wrappers.get(WrappersMP.DIFFUSION_MODEL, {})}
        if self._job.masks.holds_only_sound and not takes_masks(self._model):
            ordered["h3pack.held_sound"] = [holding_sound]
        options = {**options, "wrappers": {**wrappers, WrappersMP.DIFFUSION_MODEL: ordered}}
        return {**self._extra_args, "model_options": {**model_options, "transformer_options": options}}


@dataclass
class HostEngine(Engine):
    model: Any
    positive: Conditioning
    note: Note
    paths: FastPaths  # after a run, those that it took
    follower: Follower
    _uses: list[bool] = field(default_factory=list, init=False)

    def identity(self) -> str | None:
        # Other packs' nodes can put anything beside the prompt, and their patches can read it.
        extras = {key: value for key, value in extras_of(self.positive).items() if key != PLAN}
        try:
            return digest(patcher_identity(self.model, self.note), extras, self.paths, kitchen.version())
        except Unidentifiable:
            self.note("The conditioning carries another pack's data, so this render cannot be resumed.")
            return None

    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        results, follower = [], self.follower
        follower.loading()

        def sample_function(
            denoiser: Any, x: Tensor, _: Tensor, extra_args: Any, callback: Any, disable: bool
        ) -> Tensor:
            def show(step: Step) -> None:
                end_step(step)
                callback({"i": step.done - 1, "denoised": flat(step.estimate), "x": flat(step.latents)})

            def predict(latents: Latents, sigmas: Sigmas) -> Latents:
                follower.begin_step(job.start.schedule.index(sigmas))
                return predictor(latents, sigmas)

            predictor = Predictor(denoiser, extra_args, x.device, self.paths, job)
            self._uses = predictor.uses
            with follower.following_steps(job) as end_step:
                results.append(loop(predict, show))
            return x

        sampler, empty = job.sampler, NestedTensor(tuple(Latents.empty(job.given.clip_shape())))
        handed_over = [remove_host_noise(condition, sampler.seed) for condition in job.start.conditions]
        model = self.model
        if sampler.shifts != shifts_of(model):  # by which the host scales the sound
            model = model.clone()
            set_shifts(model, sampler.shifts)
        guider = comfy.samplers.CFGGuider(model)
        guider.model_options = _options_for(self.model, job.rows, low_memory)
        shifts = dict(zip(SHIFT_OPTIONS, sampler.shifts, strict=True))
        guider.model_options["transformer_options"] |= {MERGE_LORAS: self.paths.merges_loras, **shifts}
        # As conditions of the model, which the host cuts to each context window.
        masks = {
            name: comfy.conds.CONDRegular(mask)
            for name, mask in zip(MASK_ARGUMENTS, job.masks, strict=True)
            if mask is not None and takes_masks(self.model.model)
        }
        extras = {ROWS_COUNTED: True, "model_conds": masks}
        positive = with_extras(with_conditions(self.positive, handed_over), extras)
        guider.inner_set_conds({"positive": positive})
        guider.sample(
            empty,
            empty,
            comfy.samplers.KSAMPLER(sample_function),
            torch.tensor([sigmas.video for sigmas in job.start.schedule]),
            callback=follower.callback(sampler.steps),
            seed=sampler.seed,
        )
        return results[-1]

    def report(self, job: Job, seconds: float) -> None:
        if self._uses and not any(self._uses):
            plain = FastPaths(merges_loras=self.paths.merges_loras, is_fast_h3=self.paths.is_fast_h3)
            self.note(
                f"Another node has taken over this model's attention, so {self.paths.attention} attention "
                f"was not used. Remove that node, or set attention to {plain.attention}."
            )
            self.paths = plain
        setup, residency = setup_of(self.model), residency_of(self.model)
        self.note(speed_line(self.paths, job, setup, residency, seconds, chunking_of(self.model)))

    def is_out_of_memory(self, error: Exception) -> bool:
        return comfy.model_management.is_oom(error) or is_out_of_memory(error)

    def release(self) -> None:
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy.model_management.unload_all_models()
        release_memory(self.model.load_device)


def _options_for(model: Any, rows: int, low_memory: bool) -> dict[str, Any]:
    """Builds the model options for one sampling run, with the memory that it needs.

    ComfyUI sizes working memory by the flat latent, so it is shown one as long as the whole sequence.
    """

    def prepare(executor: Any, patcher: Any, _: Any, conds: Any, **options: Any) -> Any:
        offload = {"force_offload": True} if low_memory else {}
        return executor(patcher, (1, 1, rows * VALUES_PER_ROW), conds, **options | offload)

    options = comfy.model_patcher.create_model_options_clone(model.model_options)
    options["transformer_options"][LOW_MEMORY] = low_memory
    add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "h3pack", prepare, options, is_model_options=True)
    return options
