"""Our DiT as the host's `diffusion_model`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.model_prefetch
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor, nn

from ...h3.base.errors import H3Error
from ...h3.diffusion.latents import Latents
from ...h3.diffusion.packing import CONDITION_TIMESTEP
from ...h3.diffusion.schedule import Shifts
from ...h3.models.dit import DiT, DiTConfig
from ...h3.models.prefetch import Prefetcher, matrix_layers, with_prefetcher
from ...h3.models.runtime import Layers, Prepared, PreparedModule, Runtime
from ...h3.weights.lora.adapter import Adapter
from ...h3.weights.lora.applying import add_loras
from .attention import ATTEND
from .data import to_conditions, to_text
from .layers import RawWeights, gives_rows, is_offloaded, needs_preparing, prepare_hosted
from .protocol import add_host_noise, read_sigmas
from .watching import stop_if_cancelled

Options = Mapping[str, Any]

LOW_MEMORY, MERGE_LORAS = "h3pack_low_memory", "h3pack_merge_loras"  # transformer options

_USE_STOCK = (
    "Load the model with ComfyUI's Load Diffusion Model instead; the other H3 Pack nodes take that too."
)


class Hosted(DiT):
    def __init__(self, config: DiTConfig, layers: Layers, dtype: torch.dtype, shifts: Shifts) -> None:
        super().__init__(config, layers, dtype)
        self.shifts = shifts
        self.adapters: Callable[[], Sequence[Adapter]] = tuple  # the LoRAs of the MODEL that is running
        self.runtime = Runtime()  # its chunk sizes; the host supplies the rest

    def preprocess_text_embeds(self, states: Tensor) -> Tensor:
        if states.shape[-1] != self.config.text_dim:
            raise H3Error(
                f"The conditioning is {states.shape[-1]} wide, but this model needs {self.config.text_dim}. "
                "Encode the prompt with H3's own text encoder."
            )
        return self.refine_text(states[0], self._runtime({}, states))[None]

    def forward(  # type: ignore[override]
        self,
        x: Sequence[Tensor],
        timestep: Tensor,
        context: Tensor,
        transformer_options: Options,
        minimax_payload: Options,
        **extra: Any,
    ) -> list[Tensor]:
        """The host's forward. Its samplers step the sound on the video's schedule, scaled by σv / σa."""
        scale = minimax_payload.get("audio_scale", 1)
        sigmas = read_sigmas(timestep, transformer_options, self.shifts)
        video, audio = x[0], x[1].float() / (scale - (scale - 1) * sigmas.video)
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        video_slope, audio_slope = WrapperExecutor.new_class_executor(self._slopes, self, wrappers).execute(
            [video, audio], timestep, context, transformer_options, minimax_payload=minimax_payload, **extra
        )
        return [video_slope, (1 - scale) * audio + (1 + (scale - 1) * sigmas.audio) * audio_slope]

    def _slopes(
        self,
        x: Sequence[Tensor],
        timestep: Tensor,
        context: Tensor,
        transformer_options: Options,
        minimax_payload: Options,
        **extra: Any,
    ) -> list[Tensor]:
        """The host's velocity points towards the noise."""
        payload = minimax_payload
        _refuse_unimplemented(transformer_options, payload, extra)
        latents = Latents(*x)
        latents.clip_shape()
        conditions = to_conditions(payload.get("keyframes"), payload.get("refs"))
        velocity = super().forward(
            latents,
            read_sigmas(timestep, transformer_options, self.shifts),
            to_text(context, payload.get("text_token_tags")),
            [add_host_noise(condition, payload.get("seed") or 0) for condition in conditions],
            self._runtime(transformer_options, context),
        )
        return [-stream for stream in velocity]

    def _runtime(self, options: Options, like: Tensor) -> Runtime:
        run = _HostRun(options, like.device, matrix_layers(self))
        # A layer that only runs whole would run again for every group of heads.
        low_memory = bool(options.get(LOW_MEMORY)) and all(
            gives_rows(block.get_submodule("attn.qkv_proj"), like) for block in self.blocks
        )
        attend = options.get(ATTEND, run.attend)
        runtime = replace(
            self.runtime, prepare=run.prepare, attend=attend, blocks=run.blocks, low_memory=low_memory
        )
        runtime = with_prefetcher(runtime, run.offloaded)
        return add_loras(runtime, self, self.adapters(), like.device, bool(options.get(MERGE_LORAS)))


class _HostRun:
    """One forward's use of the host's weights and chosen attention."""

    def __init__(self, options: Options, device: torch.device, matrices: Iterable[Any]) -> None:
        self._options, self._device = options, device
        self._in_blocks = False
        # Only dynamic VRAM fetches ahead by itself. The host's switches for streams and pinning still hold.
        layers = [
            layer for layer in matrices if comfy.model_management.NUM_STREAMS and is_offloaded(layer, device)
        ]
        reads = {layer: partial(RawWeights, layer.weight, layer.bias) for layer in layers}
        self.offloaded = Prefetcher(reads, device, pin=comfy.model_management.MAX_PINNED_MEMORY > 0)

    def blocks(self, blocks: Iterable[nn.Module]) -> Iterator[nn.Module]:
        ordered = list(blocks)
        queue = comfy.model_prefetch.make_prefetch_queue(ordered, self._device, self._options)
        self._in_blocks = True
        for block in ordered:
            comfy.model_prefetch.prefetch_queue_pop(queue, self._device, block)
            yield block
        self._in_blocks = False
        if queue is not None:
            comfy.model_prefetch.prefetch_queue_pop(queue, self._device, None)

    @contextmanager
    def prepare(self, layer: nn.Module, like: Tensor) -> Iterator[Prepared]:
        if layer in self.offloaded:
            yield self.offloaded.take(layer).prepared(layer, like)
        elif self._in_blocks or needs_preparing(layer, like):
            with prepare_hosted(layer, like, bool(self._options.get("prefetch_dynamic_vbars"))) as prepared:
                yield prepared
        else:  # small, or used once, and outside the prefetch that makes preparing safe
            yield PreparedModule(layer)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stop_if_cancelled()
        attended = comfy.ldm.modules.attention.optimized_attention(
            query, key, value, query.shape[1], skip_reshape=True, transformer_options=self._options
        )
        return attended.unflatten(-1, (query.shape[1], -1))


def _refuse_unimplemented(options: Options, payload: Options, extra: Options) -> None:
    """Our network would ignore these without a word."""
    unimplemented = {
        "block patches": any(options.get("patches_replace", {}).values())
        or any(options.get("patches", {}).values()),
        "a ControlNet": extra.get("control") is not None,
        "a noise mask": any(extra.get(name) is not None for name in ("denoise_mask", "audio_denoise_mask")),
        "condition noise of another strength": payload.get("visual_cond_noise_aug", CONDITION_TIMESTEP)
        != CONDITION_TIMESTEP
        or payload.get("audio_cond_noise_aug", 1) != 1,
    }
    for name, is_used in unimplemented.items():
        if is_used:
            raise H3Error(f"The workflow uses {name}, which H3 Loader's model does not implement. {_USE_STOCK}")
