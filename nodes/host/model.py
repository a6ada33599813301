"""Loading a DiT checkpoint as a MODEL that ComfyUI places, offloads and patches like its own."""

import inspect
import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import comfy.model_base
import comfy.model_detection
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ...h3.base.reporting import H3Error
from ...h3.diffusion.geometry import PATCH, VIDEO_CHANNELS
from ...h3.diffusion.packing import condition_rows
from ...h3.models.working_memory import lora_bytes, sampling_bytes
from ...h3.weights.lora.adapter import widest_rank
from ...h3.weights.parts import DiTPart, read_hints
from .data import ROWS_COUNTED, to_conditions
from .identity import OWN_WRAPPER, adapters_of, remember_weights
from .network import Hosted
from .tuning import HostTuning
from .weights import PatchingAtUse, RowPieces, as_host_tensor, own_weight, read_weights

VALUES_PER_ROW = VIDEO_CHANNELS * PATCH**2

_EXTRA_ROWS = "h3pack_rows"  # those beside the latent's, and how many of them are text
_DTYPES = [torch.bfloat16, torch.float32]  # float16 overflows
_STOCK_BLOCK_RATIO = 3  # a patch may run blocks as the stock network does, in this many times our memory


class Model(comfy.model_base.MiniMaxH3):
    def __init__(self, config: Any, part: DiTPart) -> None:
        def network(dtype: torch.dtype, operations: Any, **_: object) -> Hosted:
            return Hosted(part.config, _HostOperations(operations, dtype), dtype, part.shifts)

        comfy.model_base.BaseModel.__init__(
            self, config, comfy.model_base.ModelType.FLOW_AV, unet_model=network
        )
        self.part, self.has_block_patches, self.lora_rank = part, False, 0
        self.diffusion_model.hints = read_hints(part)
        self.diffusion_model.tuning = HostTuning(part)

    def extra_conds_shapes(self, **cond: Any) -> dict[str, list[int]]:
        text_rows = cond["cross_attn"].shape[1]
        if cond.get(ROWS_COUNTED):
            return {_EXTRA_ROWS: [0, text_rows]}
        return {_EXTRA_ROWS: [text_rows + condition_rows(to_conditions(cond)), text_rows]}

    def memory_required(
        self, input_shape: Sequence[int], cond_shapes: Mapping[str, Any] | None = None
    ) -> float:
        """Estimates a forward's working memory in bytes. `input_shape` is [batch, 1, both streams' values]."""
        if _EXTRA_ROWS not in (cond_shapes or {}) and input_shape[0] > 1:
            return math.inf  # the host asks whether it may batch prompts, and H3 takes one at a time
        extra_rows, text_rows = max((cond_shapes or {}).get(_EXTRA_ROWS, [[0, 0]]))
        rows = math.prod(input_shape[1:]) // VALUES_PER_ROW + extra_rows
        dtype = self.get_dtype_inference()
        own = sampling_bytes(self.part.config, rows, dtype.itemsize, text_rows)
        loras = lora_bytes(self.part.config, rows, dtype.itemsize, self.lora_rank)
        if self.has_block_patches:
            return own * _STOCK_BLOCK_RATIO + loras
        return max(own, self.diffusion_model.tuning.wanted_bytes(rows, dtype)) + loras

    def state_dict_for_saving(self, unet_state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        """Returns the weights for ComfyUI's Model Save node, which has just loaded the MODEL that it saves."""
        if any(map(own_weight, self.parameters())):
            raise H3Error(
                f"This ComfyUI cannot save a model in the format of {self.part.weights.path.name}. "
                "Load an int8_convrot, fp8_scaled or bf16 file for that."
            )
        if self.diffusion_model.adapters():
            raise H3Error(
                "H3 LoRA leaves the weights as they are, so the saved file would lack it. To merge a LoRA "
                "into a file, load the model with Load Diffusion Model."
            )
        for name, tensor in unet_state_dict.items():
            if isinstance(tensor, RowPieces):  # the host patches any other as it writes it
                (patcher, *_) = (each for each in comfy.model_management.loaded_models() if each.model is self)
                key, device = f"diffusion_model.{name}", patcher.load_device
                patched = patcher.patch_weight_to_device(key, device_to=device, return_weight=True)
                unet_state_dict[name] = patched.detach().to("cpu", copy=True)
        return super().state_dict_for_saving(unet_state_dict | self.part.rope_tensors, *args, **kwargs)


class _HostOperations:
    """A factory of ComfyUI's layers that keeps our float32 ones, which its quantised set would narrow."""

    def __init__(self, operations: Any, dtype: torch.dtype) -> None:
        self._operations, self._dtype = operations, dtype
        self.RMSNorm = operations.RMSNorm

    def Linear(self, *args: Any, dtype: torch.dtype, **kwargs: Any) -> nn.Module:
        operations = self._operations if dtype == self._dtype else comfy.ops.manual_cast
        return operations.Linear(*args, dtype=dtype, **kwargs)


def _preparing(executor: Any, patcher: Any, *given: Any, **named: Any) -> Any:
    """Wraps ComfyUI's loading, to tell our `Model` of its patches and LoRAs, and then of the room left."""
    replaced = [name for name in patcher.object_patches if name.startswith("diffusion_model.blocks.")]
    patches = patcher.model_options["transformer_options"].get("patches_replace", {}).get("dit")
    patcher.model.has_block_patches = bool(replaced or patches)
    patcher.model.lora_rank = widest_rank(adapters_of(patcher))
    tuning = patcher.model.diffusion_model.tuning
    tuning.before_loading(patcher)
    prepared = executor(patcher, *given, **named)
    tuning.after_loading(patcher)
    return prepared


def load_model(part: DiTPart, disable_dynamic: bool = False) -> Any:
    identity = part.weights.identity
    tensors, own, mapped = read_weights(part)
    config = comfy.model_detection.model_config_from_unet(tensors | part.rope_tensors, "")
    shifts = {"shift": part.shifts.video, "audio_shift": part.shifts.audio}
    config.sampling_settings = config.sampling_settings | shifts
    if own or part.weights.files.is_gguf:  # the host's quantised layers take a tensor without copying it
        config.quant_config = {"mixed_ops": True}
    device = comfy.model_management.get_torch_device()
    stored, cast = _dtypes(tensors, config.quant_config is not None, device)
    config.set_inference_dtype(stored, cast)
    tensors |= {name: as_host_tensor(weight, cast or stored) for name, weight in own.items()}

    # Dynamic VRAM pages from the host's own maps, and writes a patched weight back in its format.
    patcher_class = comfy.model_patcher.CoreModelPatcher
    if own:
        patcher_class = PatchingAtUse
    elif disable_dynamic or not mapped:
        patcher_class = comfy.model_patcher.ModelPatcher
    options = {"load_device": device, "offload_device": comfy.model_management.unet_offload_device()}
    # Later hosts decide for each model whether to page its weights from disk, by --fast-disk or its speed.
    if "fast_disk" in inspect.signature(comfy.model_patcher.ModelPatcher).parameters:
        options["fast_disk"] = import_module("comfy.storage").state_dict_fast_disk(mapped)
    patcher = patcher_class(Model(config, part), **options)
    patcher.model.load_model_weights(tensors, "", assign=patcher.is_dynamic())
    for name, weight in own.items():
        layer = patcher.model.diffusion_model.get_submodule(name.removesuffix(".weight"))
        layer.quant_format, layer._full_precision_mm = weight.format.name, weight.format.full_precision
    patcher.cached_patcher_init = (load_model, (part,))
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, OWN_WRAPPER, _preparing)
    remember_weights(patcher, identity)
    return patcher


def _dtypes(weights: Mapping[str, Tensor], is_quantised: bool, device: torch.device) -> tuple[torch.dtype, Any]:
    """Returns the dtype that the DiT's weights are stored in, and the one they are cast to at use, if any."""
    stored = comfy.model_management.unet_dtype(
        model_params=comfy.utils.calculate_parameters(weights),
        supported_dtypes=_DTYPES,
        weight_dtype=None if is_quantised else comfy.utils.weight_dtype(weights),
    )
    if stored not in _DTYPES:  # the host was started with --fp16-unet or the like
        stored = torch.bfloat16
    return stored, comfy.model_management.unet_manual_cast(None if is_quantised else stored, device, _DTYPES)
