"""Any H3 MODEL as the `predict` of our denoise loop.

The host's guider loads the model and applies its patches. Our loop keeps the latents, in float32,
and a wrapper swaps them in just before the network and takes its answer straight back.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.samplers
import latent_preview
import torch
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor

from ...h3.base.errors import H3Error
from ...h3.base.identity import Unidentifiable, digest
from ...h3.base.memory import is_out_of_memory, release_memory
from ...h3.base.progress import Note
from ...h3.diffusion.latents import Latents
from ...h3.diffusion.sampling import Step
from ...h3.diffusion.schedule import Sigmas
from ...h3.models import kitchen
from ...h3.pipeline.denoiser import Engine, Job, Loop
from ...h3.pipeline.fast_paths import FastPaths, speed_line
from .attention import ChosenAttention
from .data import ROWS_COUNTED, SHOT, Conditioning, extras_of, with_conditions, with_extras
from .identity import patcher_identity
from .model import VALUES_PER_ROW
from .model_facts import check_is_h3, residency_of, setup_of
from .network import LOW_MEMORY, MERGE_LORAS
from .protocol import remove_host_noise, write_sigmas

_NEEDS_STOCK_SAMPLER = "which H3 Sampler cannot follow. Remove it, or sample with ComfyUI's KSampler."
_GUIDANCE_OPTIONS = ("sampler_cfg_function", "sampler_pre_cfg_function", "sampler_post_cfg_function")


def check_model(model: Any) -> None:
    check_is_h3(model)
    if any(model.model_options.get(name) for name in _GUIDANCE_OPTIONS):
        raise H3Error(f"The model carries a guidance (CFG) patch, {_NEEDS_STOCK_SAMPLER}")


@dataclass
class HostEngine(Engine):
    model: Any
    positive: Conditioning
    note: Note
    paths: FastPaths  # after a run, those that it took
    _uses: list[bool] = field(default_factory=list, init=False)

    def identity(self) -> str | None:
        # Other packs' nodes can put anything beside the prompt, and their patches can read it.
        extras = {key: value for key, value in extras_of(self.positive).items() if key != SHOT}
        try:
            return digest(patcher_identity(self.model, self.note), extras, self.paths, kitchen.version())
        except Unidentifiable:
            self.note("The conditioning carries another pack's data, so this render cannot be resumed.")
            return None

    def run(self, job: Job, loop: Loop, low_memory: bool) -> Latents:
        results = []

        def sample_function(
            denoiser: Any, x: Tensor, _: Tensor, extra_args: Any, callback: Any, disable: bool
        ) -> Tensor:
            def show(step: Step) -> None:
                callback({"i": step.done - 1, "denoised": _flat(step.estimate), "x": _flat(step.latents)})

            predict = _Predictor(denoiser, extra_args, x.device, self.paths, job.rows)
            self._uses = predict.uses
            results.append(loop(predict, show))
            return x

        sampler, empty = job.sampler, NestedTensor(tuple(Latents.empty(job.given.clip_shape())))
        handed_over = [remove_host_noise(condition, sampler.seed) for condition in job.start.conditions]
        guider = comfy.samplers.CFGGuider(self.model)
        guider.model_options = _options_for(self.model, job.rows, low_memory)
        guider.model_options["transformer_options"][MERGE_LORAS] = self.paths.merges_loras
        positive = with_extras(with_conditions(self.positive, handed_over), {ROWS_COUNTED: True})
        guider.inner_set_conds({"positive": positive})
        guider.sample(
            empty,
            empty,
            comfy.samplers.KSAMPLER(sample_function),
            torch.tensor([sigmas.video for sigmas in job.start.schedule]),
            callback=latent_preview.prepare_callback(self.model, sampler.steps),
            seed=sampler.seed,
        )
        return results[-1]

    def report(self, job: Job, seconds: float) -> None:
        if self._uses and not any(self._uses):
            self.note(
                f"Another node has taken over this model's attention, so {self.paths.attention} attention "
                "was not used. Remove that node, or set attention to exact."
            )
            self.paths = FastPaths(merges_loras=self.paths.merges_loras)
        self.note(speed_line(self.paths, job, setup_of(self.model), residency_of(self.model), seconds))

    def is_out_of_memory(self, error: Exception) -> bool:
        return comfy.model_management.is_oom(error) or is_out_of_memory(error)

    def release(self) -> None:
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy.model_management.unload_all_models()
        release_memory(self.model.load_device)


def _options_for(model: Any, rows: int, low_memory: bool) -> dict[str, Any]:
    """The host sizes working memory by the flat latent, so it is shown one as long as the sequence."""

    def prepare(executor: Any, patcher: Any, _: Any, conds: Any, **options: Any) -> Any:
        offload = {"force_offload": True} if low_memory else {}
        return executor(patcher, (1, 1, rows * VALUES_PER_ROW), conds, **options | offload)

    options = comfy.model_patcher.create_model_options_clone(model.model_options)
    options["transformer_options"][LOW_MEMORY] = low_memory
    add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "h3pack", prepare, options, is_model_options=True)
    return options


def _flat(latents: Latents) -> Tensor:
    return torch.cat([stream.flatten() for stream in latents])[None, None]


class _Predictor:
    def __init__(
        self, denoiser: Any, extra_args: dict[str, Any], device: torch.device, paths: FastPaths, rows: int
    ) -> None:
        self._denoiser, self._extra_args, self._device = denoiser, extra_args, device
        self._paths, self._rows = paths, rows
        self.uses: list[bool] = []  # whether each step that was given an attention used it

    def __call__(self, latents: Latents, sigmas: Sigmas) -> Latents:
        here = latents.to(self._device)
        # Made here, because later hosts recycle whatever is allocated inside a forward.
        velocity, calls = Latents(*map(torch.empty_like, here)), []

        def substitute(
            network: Any, _: Any, __: Any, context: Tensor, options: Any, **extra: Any
        ) -> list[Tensor]:
            timestep, shifts = write_sigmas(sigmas)
            attend = self._paths.attend(sigmas)
            chosen = attend and ChosenAttention(attend, self._rows, options)
            options = {**options, **shifts, **(chosen.options if chosen else {})}
            slopes = network(list(here), timestep.to(self._device), context, options, **extra)
            if chosen:
                self.uses.append(chosen.is_used)
            calls.append([stream.copy_(-slope) for stream, slope in zip(velocity, slopes, strict=True)])
            return list(slopes)

        sigma = torch.tensor([sigmas.video], device=self._device)
        denoised = self._denoiser(_flat(here), sigma, **self._with_wrapper(substitute))
        if len(calls) != 1 or _was_altered(denoised, here.video, sigmas.video * velocity.video):
            raise H3Error(
                f"A patch on the model or the conditioning changes each step's result, {_NEEDS_STOCK_SAMPLER}"
            )
        return velocity.to("cpu")

    def _with_wrapper(self, wrapper: Callable[..., list[Tensor]]) -> dict[str, Any]:
        """Ours goes outermost, so that other packs' wrappers see the true latents."""
        model_options = self._extra_args["model_options"]
        options = model_options["transformer_options"]
        wrappers = options.get("wrappers", {})
        ordered = {"h3pack": [wrapper], **wrappers.get(WrappersMP.DIFFUSION_MODEL, {})}
        options = {**options, "wrappers": {**wrappers, WrappersMP.DIFFUSION_MODEL: ordered}}
        return {**self._extra_args, "model_options": {**model_options, "transformer_options": options}}


def _was_altered(denoised: Tensor, latent: Tensor, change: Tensor) -> bool:
    """By more than rounding the velocity to bfloat16, which later hosts do on its way out."""
    found = denoised.flatten()[: latent.numel()].view(latent.shape) - latent
    return not torch.allclose(found, change, rtol=2**-7, atol=1e-3, equal_nan=True)
