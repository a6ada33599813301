"""A DiT checkpoint as a MODEL that the host places, offloads and patches like its own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.model_base
import comfy.model_detection
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import torch
from torch import Tensor, nn

from ...h3.diffusion.geometry import PATCH, VIDEO_CHANNELS
from ...h3.diffusion.packing import condition_rows
from ...h3.models.working_memory import sampling_bytes
from ...h3.weights.configs import ROPE_TENSOR
from ...h3.weights.formats import MARKER, SCALES
from ...h3.weights.parts import DiTPart
from .data import ROWS_COUNTED, to_conditions
from .identity import remember_weights
from .network import Hosted

VALUES_PER_ROW = VIDEO_CHANNELS * PATCH**2

_EXTRA_ROWS = "h3pack_rows"  # those beside the latent's, and how many of them are text
_DTYPES = [torch.bfloat16, torch.float32]  # float16 overflows


class Model(comfy.model_base.MiniMaxH3):
    def __init__(self, config: Any, part: DiTPart) -> None:
        def network(dtype: torch.dtype, operations: Any, **_: object) -> Hosted:
            return Hosted(part.config, _Layers(operations, dtype), dtype, part.shifts)

        comfy.model_base.BaseModel.__init__(
            self, config, comfy.model_base.ModelType.FLOW_AV, unet_model=network
        )
        self.part = part

    def extra_conds_shapes(self, **cond: Any) -> dict[str, list[int]]:
        if cond.get(ROWS_COUNTED):
            return {_EXTRA_ROWS: [0, cond["cross_attn"].shape[1]]}
        conditions = to_conditions(cond.get("minimax_keyframes"), cond.get("minimax_refs"))
        text_rows = cond["cross_attn"].shape[1]
        return {_EXTRA_ROWS: [text_rows + condition_rows(conditions), text_rows]}

    def memory_required(
        self, input_shape: Sequence[int], cond_shapes: Mapping[str, Any] | None = None
    ) -> float:
        """The working memory of a forward. `input_shape` is [batch, 1, values of both streams]."""
        if _EXTRA_ROWS not in (cond_shapes or {}) and input_shape[0] > 1:
            return math.inf  # the host asks whether it may batch prompts, and H3 takes one at a time
        extra_rows, text_rows = max((cond_shapes or {}).get(_EXTRA_ROWS, [[0, 0]]))
        rows = math.prod(input_shape[1:]) // VALUES_PER_ROW + extra_rows
        return sampling_bytes(self.part.config, rows, self.get_dtype_inference().itemsize, text_rows)


class _Layers:
    """The host's layers, except that its quantised set would narrow our float32 ones to the compute dtype."""

    def __init__(self, operations: Any, dtype: torch.dtype) -> None:
        self._operations, self._dtype = operations, dtype
        self.RMSNorm = operations.RMSNorm

    def Linear(self, *args: Any, dtype: torch.dtype, **kwargs: Any) -> nn.Module:
        operations = self._operations if dtype == self._dtype else comfy.ops.manual_cast
        return operations.Linear(*args, dtype=dtype, **kwargs)


def load_model(part: DiTPart, disable_dynamic: bool = False) -> Any:
    identity, weights = part.weights.identity, _mapped_weights(part)
    config = comfy.model_detection.model_config_from_unet(weights, "")
    del weights[ROPE_TENSOR]  # the host recognises H3 by it, but we compute it
    config.sampling_settings = {
        **config.sampling_settings,
        "shift": part.shifts.video,
        "audio_shift": part.shifts.audio,
    }
    device = comfy.model_management.get_torch_device()
    config.set_inference_dtype(*_dtypes(weights, config.quant_config is not None, device))

    patcher_class = (
        comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    )
    offload_device = comfy.model_management.unet_offload_device()
    patcher = patcher_class(Model(config, part), load_device=device, offload_device=offload_device)
    patcher.model.load_model_weights(weights, "", assign=patcher.is_dynamic())
    patcher.cached_patcher_init = (load_model, (part,))
    remember_weights(patcher, identity)
    return patcher


def _mapped_weights(part: DiTPart) -> dict[str, Tensor]:
    """Mapped by the host, whose memory manager can then page them from the file."""
    mapped = {path: comfy.utils.load_torch_file(str(path)) for path in part.weights.files.paths}
    weights = part.state_dict(lambda stored: mapped[stored.path][stored.name])
    for name, like in part.build(torch.bfloat16).state_dict().items():
        if like.dtype == torch.float32 and part.weights.format(name):  # `_Layers` makes these plain layers
            for extra in (MARKER, *SCALES):
                weights.pop(name.removesuffix("weight") + extra, None)
            weights[name] = part.weights.plain(name)
    return weights


def _dtypes(weights: Mapping[str, Tensor], is_quantised: bool, device: torch.device) -> tuple[torch.dtype, Any]:
    """How weights are stored, and what they are cast to at use, if anything."""
    stored = comfy.model_management.unet_dtype(
        model_params=comfy.utils.calculate_parameters(weights),
        supported_dtypes=_DTYPES,
        weight_dtype=None if is_quantised else comfy.utils.weight_dtype(weights),
    )
    if stored not in _DTYPES:  # the host was started with --fp16-unet or the like
        stored = torch.bfloat16
    return stored, comfy.model_management.unet_manual_cast(None if is_quantised else stored, device, _DTYPES)
