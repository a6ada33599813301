"""Running any H3 MODEL as an engine of our denoiser. ComfyUI's guider loads it and applies its patches."""

from dataclasses import dataclass, field
from typing import Any

import comfy.conds
import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.samplers
import latent_preview
import torch
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from server import PromptServer
from torch import Tensor

from ...h3.base.errors import H3Error
from ...h3.base.identity import Unidentifiable, digest
from ...h3.base.memory import is_out_of_memory, release_memory
from ...h3.base.progress import Note
from ...h3.diffusion.latents import Latents, Masks
from ...h3.diffusion.sampling import Step
from ...h3.models import kitchen
from ...h3.pipeline.sample.denoiser import Engine, Job, Loop
from ...h3.pipeline.sample.fast_paths import FastPaths, speed_line
from .data import ROWS_COUNTED, SHOT, Conditioning, extras_of, with_conditions, with_extras
from .identity import patcher_identity
from .model import VALUES_PER_ROW
from .model_facts import check_heads, check_is_h3, chunking_of, residency_of, setup_of, sparse_node, takes_masks
from .network import LOW_MEMORY, MERGE_LORAS
from .predictor import Predictor, flat
from .protocol import MASK_ARGUMENTS, SHIFT_OPTIONS, remove_host_noise

_NEEDS_STOCK_SAMPLER = "which H3 Sampler cannot follow. Remove it, or sample with ComfyUI's KSampler."
_GUIDANCE_OPTIONS = ("sampler_cfg_function", "sampler_pre_cfg_function", "sampler_post_cfg_function")


def check_model(model: Any) -> None:
    check_is_h3(model)
    check_heads(model)
    if any(model.model_options.get(name) for name in _GUIDANCE_OPTIONS):
        raise H3Error(f"The model carries a guidance (CFG) patch, {_NEEDS_STOCK_SAMPLER}")
    if model.model_options.get("context_handler") and not hasattr(
        model.model, "map_context_window_to_modalities"
    ):
        raise H3Error("This ComfyUI cannot cut H3's sound into context windows. Update it, or use H3 Extend.")


def check_masks(model: Any, masks: Masks) -> None:
    if any(mask is not None for mask in masks) and not (masks.holds_only_sound or takes_masks(model.model)):
        raise H3Error(
            "The latent has a noise mask, which this ComfyUI's own H3 model cannot follow. Load the model with "
            "H3 Loader, or update ComfyUI."
        )


def show_on_node(node_id: str, line: str) -> None:
    """Shows a line of text on a node while the node is still running."""
    PromptServer.instance.send_progress_text(line, node_id)


def approximations(model: Any, note: Note) -> dict[str, str]:
    """Notes the MODEL's patches that make steps approximate, and returns them for the clip's settings."""
    found = {}
    if cache := model.model_options["transformer_options"].get("easycache"):
        found["cache"] = cache.name
        note(
            f"{cache.name} skips steps by reusing earlier ones, which is approximate. The picture "
            "decides which, so the sound can suffer first. A render that resumes starts with an empty cache, "
            "so it can differ from an unbroken one."
        )
    if method := sparse_node(model):
        found["sparse_attention_node"] = method
    if windows := model.model_options.get("context_handler"):
        found["context_windows"] = f"{windows.context_length} latents, overlapping by {windows.context_overlap}"
        if getattr(windows, "freenoise", False):
            note("H3 Sampler draws its own noise, so the context windows' freenoise is not used.")
    if any("spectrum" in str(key).lower() for keys in model.wrappers.values() for key in keys):
        note("Spectrum forecasts steps only in ComfyUI's own samplers, so here every step runs in full.")
    return found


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
                callback({"i": step.done - 1, "denoised": flat(step.estimate), "x": flat(step.latents)})

            predict = Predictor(denoiser, extra_args, x.device, self.paths, job)
            self._uses = predict.uses
            results.append(loop(predict, show))
            return x

        sampler, empty = job.sampler, NestedTensor(tuple(Latents.empty(job.given.clip_shape())))
        handed_over = [remove_host_noise(condition, sampler.seed) for condition in job.start.conditions]
        guider = comfy.samplers.CFGGuider(self.model)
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
            callback=latent_preview.prepare_callback(self.model, sampler.steps),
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
