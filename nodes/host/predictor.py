"""One step of a ComfyUI MODEL, wrapped as the `predict` function of our denoise loop.

The host rounds a latent to bfloat16 on its way to the network, and the velocity on its way back. So a
wrapper swaps our float32 latents in and takes the velocity straight out. Where a patch changed the
step's result, as a cache or context windows do, that result counts instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...h3.diffusion.latents import Latents
from ...h3.diffusion.schedule import Sigmas
from ...h3.pipeline.sample.denoiser import Job
from ...h3.pipeline.sample.fast_paths import FastPaths
from .attention import ATTENTION_NAME, OVERRIDE, ChosenAttention, ChosenVsa, unhinted
from .model_facts import takes_masks
from .protocol import Carried, holding_sound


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
