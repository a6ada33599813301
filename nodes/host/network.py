"""Our DiT, adapted to be the `diffusion_model` inside a ComfyUI MODEL."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management
import comfy.model_prefetch
import torch
from comfy.ldm.common_dit import pad_to_patch_size
from comfy.ldm.minimax.model import MiniMaxH3Model
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor, nn

from ...h3.base.reporting import H3Error
from ...h3.diffusion.geometry import AUDIO_CHANNELS, PATCH, VIDEO_CHANNELS
from ...h3.diffusion.latents import Latents, Masks
from ...h3.diffusion.packing import Tiles, audio_from_rows, pack, video_from_rows
from ...h3.diffusion.schedule import Shifts
from ...h3.models.attention.approximate import Hints, usable_hints
from ...h3.models.dit.block import Block
from ...h3.models.dit.network import DiT, DiTConfig
from ...h3.models.prefetch import Prefetcher, matrix_layers, pinning, with_prefetcher
from ...h3.models.runtime import Layers, Prepared, PreparedModule, Runtime
from ...h3.weights.detection import check_family
from ...h3.weights.lora.adapter import Adapter
from ...h3.weights.lora.applying import add_loras
from .attention import BLOCK_INDEX, HINTS, OVERRIDE, VSA, attention_for
from .block_patches import LAYOUT, PatchedBlocks, give_stock_forms, layout_of, patched_blocks
from .data import to_text
from .layers import RawWeights, gives_rows, is_offloaded, needs_preparing, prepare_hosted
from .protocol import MASK_ARGUMENTS, Carried, condition_strengths, noised_conditions, read_sigmas, read_stride
from .tuning import HostTuning
from .watching import may_pin

Options = dict[str, Any]

LOW_MEMORY, MERGE_LORAS = "h3pack_low_memory", "h3pack_merge_loras"  # transformer options

_PACK = __name__.removesuffix("nodes.host.network")
_USE_STOCK = "load the model with ComfyUI's Load Diffusion Model; the other H3 Pack nodes take that too."


class _StockClass(MiniMaxH3Model):
    """An empty base class by which other nodes recognise an H3 network. It builds no layers, and never runs."""

    patch_size, latents_dim, audio_latents_dim = (1, PATCH, PATCH), VIDEO_CHANNELS, AUDIO_CHANNELS

    def __init__(self) -> None:
        nn.Module.__init__(self)


class Hosted(DiT, _StockClass):
    hints: Hints
    tuning: HostTuning

    def __init__(self, config: DiTConfig, layers: Layers, dtype: torch.dtype, shifts: Shifts) -> None:
        super().__init__(config, layers, dtype)
        self.sigma_shift_video, self.sigma_shift_audio = self.shifts = shifts
        self.hidden_size, self.use_adaln_curves = config.block.width, config.is_pruned
        self.adapters: Callable[[], Sequence[Adapter]] = tuple  # the LoRAs of the MODEL that is running
        self.runtime = Runtime()  # its chunk sizes; the host supplies the rest
        give_stock_forms(self.blocks, None if config.is_pruned else self.time_embedder)

    def preprocess_text_embeds(self, states: Tensor) -> Tensor:
        """Runs the text refiner on a prompt. ComfyUI calls this once before sampling, with patches in place."""
        self._refuse_foreign_forwards()
        if states.shape[-1] != self.config.text_dim:
            raise H3Error(
                f"The conditioning is {states.shape[-1]} wide, but this model needs {self.config.text_dim}. "
                "Encode the prompt with H3's own text encoder."
            )
        return self.refine_text(states[0], self._runtime(_HostRun(self, {}, states), states))[None]

    def forward(  # type: ignore[override]
        self,
        x: Sequence[Tensor] | Tensor,
        timestep: Tensor,
        context: Tensor,
        transformer_options: Options,
        minimax_payload: Options,
        denoise_mask: Tensor | None = None,
        audio_denoise_mask: Tensor | None = None,
        **extra: Any,
    ) -> list[Tensor] | Tensor:
        """Runs the DiT for ComfyUI. Wrappers see the sound unscaled, and the velocity before any mask."""
        is_alone = self.config.is_image and (isinstance(x, Tensor) or len(x) == 1)  # a stock sampler's picture
        if is_alone:
            picture = x if isinstance(x, Tensor) else x[0]
            x = [picture, picture.new_zeros(len(picture), AUDIO_CHANNELS, 2, 0)]
        if len(x) != 2:
            raise H3Error("This latent has no sound, which H3 needs. Use an H3 latent, or update ComfyUI.")
        check_family("The model", self.config.is_image, is_picture=x[1].shape[-1] == 0 and x[0].shape[2] == 1)
        sigmas = read_sigmas(timestep, transformer_options, self.shifts)
        carried = Carried(minimax_payload.get("audio_scale", 1), sigmas)
        audio, masks = x[1].float() / carried.factor, (denoise_mask, audio_denoise_mask)
        extra |= {"minimax_payload": minimax_payload, **dict(zip(MASK_ARGUMENTS, masks, strict=True))}
        # Copies, since a cache writes to what it is given.
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        slopes = WrapperExecutor.new_class_executor(self._forward, self, wrappers).execute(
            [x[0].clone(), audio.clone()], timestep, context, transformer_options, **extra
        )
        video_slope, audio_slope = (
            s if mask is None else s * mask for s, mask in zip(slopes, masks, strict=True)
        )
        return video_slope if is_alone else [video_slope, carried.slope(audio, audio_slope)]

    def _forward(
        self,
        x: Sequence[Tensor],
        timestep: Tensor,
        context: Tensor,
        transformer_options: Options,
        minimax_payload: Options,
        **extra: Any,
    ) -> list[Tensor]:
        """Returns the velocity with ComfyUI's sign, towards the noise. As in stock H3, any size is taken."""
        options, payload, shape = transformer_options, minimax_payload, x[0].shape
        if shape[0] != 1:
            raise H3Error(f"The latent is a batch of {shape[0]} clips. H3 makes one at a time: queue each.")
        if extra.get("control") is not None:
            raise H3Error(
                "H3 has no use for this ControlNet. Remove it, or use Apply MiniMax H3 Fun ControlNet."
            )
        latents = Latents(pad_to_patch_size(x[0], self.patch_size), x[1])
        text = to_text(context, payload.get("text_token_tags"))
        sigmas = read_sigmas(timestep, options, self.shifts)
        layout = options[LAYOUT] = layout_of(payload, len(text.tags), latents)
        packed = pack(text.tags, noised_conditions(payload), latents, Masks(*map(extra.get, MASK_ARGUMENTS)))
        # The host's positions, since its nodes can also place a keyframe on a part of the canvas.
        clocks = packed.clocks._replace(conditions=condition_strengths(payload))
        packed = replace(packed, positions=layout.position_ids.float().cpu(), clocks=clocks)

        where = context.device, context.dtype, self.config.block.head_dim, len(packed.roles)
        options[HINTS] = () if OVERRIDE in options else usable_hints(self.hints, *where)
        run = _HostRun(self, options, context)
        runtime = self._runtime(run, context)
        runtime = replace(runtime, stride=read_stride(sigmas, options, self.shifts))
        if VSA in options:
            runtime = options[VSA].added_to(runtime, Tiles.of(packed, latents.video.shape).to(context.device))
        if run.patches:
            run.patched = PatchedBlocks(self, packed, sigmas, context, runtime, options)
        elif not runtime.low_memory:
            merge = bool(options.get(MERGE_LORAS))
            runtime = self.tuning.tuned(self, runtime, len(packed.roles), context, options, merge)
        with pinning(may_pin()):
            video, audio = self.velocity_rows(text.states, packed, sigmas, runtime)
        video = video_from_rows(video, latents.video.shape)[..., : shape[3], : shape[4]]
        return [-video, -audio_from_rows(audio)]

    def _runtime(self, run: "_HostRun", like: Tensor) -> Runtime:
        options = run.options
        # A layer that only runs whole would run again for every group of heads.
        low_memory = bool(options.get(LOW_MEMORY)) and all(
            gives_rows(block.get_submodule("attn.qkv_proj"), like) for block in self.blocks
        )
        runtime = replace(
            self.runtime,
            prepare=run.prepare,
            attend=attention_for(options),
            blocks=run.blocks,
            low_memory=low_memory,
        )
        runtime = with_prefetcher(runtime, run.offloaded)
        return add_loras(runtime, self, self.adapters(), like.device, bool(options.get(MERGE_LORAS)))

    def _refuse_foreign_forwards(self) -> None:
        """Refuses a patch that replaces a forward outside the blocks, where our calls differ from stock's."""
        methods = {
            f"{name}.forward": module.forward
            for name, module in self.named_modules()
            if name and not name.startswith("blocks.") and any(module.children())
        }
        for name, method in (methods | {"_forward": self._forward}).items():
            source = getattr(method, "__module__", None) or type(method).__module__
            if not source.startswith((_PACK, "torch.nn.")):
                raise H3Error(
                    f"A patch ({getattr(method, '__name__', 'a function')}, from {source}) replaces the "
                    f"model's {name}, which H3 Loader's model cannot follow. Remove that node, or {_USE_STOCK}"
                )


class _HostRun:
    """The state of one forward under ComfyUI: it fetches the weights, and runs other packs' block patches."""

    patched: PatchedBlocks

    def __init__(self, dit: Hosted, options: Options, like: Tensor) -> None:
        self.options, self._device, self._adapters = options, like.device, dit.adapters()
        self.patches = patched_blocks(list(dit.blocks), options)
        self._in_blocks = False
        # Only dynamic VRAM fetches ahead by itself. The host's switch for streams still holds.
        layers: list[Any] = matrix_layers(dit) if comfy.model_management.NUM_STREAMS else []
        reads = {
            layer: partial(RawWeights, layer.weight, layer.bias)
            for layer in layers
            if is_offloaded(layer, like.device)
        }
        self.offloaded = Prefetcher(reads, like.device)

    def blocks(self, blocks: Iterable[nn.Module]) -> Iterator[Any]:
        ordered: list[Any] = list(blocks)
        queue = comfy.model_prefetch.make_prefetch_queue(ordered, self._device, self.options)
        self._in_blocks = True
        for index, block in enumerate(ordered):
            comfy.model_prefetch.prefetch_queue_pop(queue, self._device, block)
            self.options[BLOCK_INDEX] = index
            if index in self.patches:
                prefix, names = f"blocks.{index}.", {name for adapter in self._adapters for name in adapter}
                with_loras = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
                yield partial(self.patched.run, block, self.patches[index], with_loras)
            else:
                yield partial(Block.forward, block)
        self._in_blocks = False
        if queue is not None:
            comfy.model_prefetch.prefetch_queue_pop(queue, self._device, None)

    @contextmanager
    def prepare(self, layer: nn.Module, like: Tensor) -> Iterator[Prepared]:
        if layer in self.offloaded:
            yield self.offloaded.take(layer).prepared(layer, like)
        elif self._in_blocks or needs_preparing(layer, like):
            with prepare_hosted(layer, like) as prepared:
                yield prepared
        else:  # small, or used once, and outside the prefetch that makes preparing safe
            yield PreparedModule(layer)
