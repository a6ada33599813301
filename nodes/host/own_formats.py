"""Weight formats that ComfyUI lacks, such as GGUF's, as quantised tensors that it can place and offload."""

from dataclasses import dataclass
from typing import Any, NoReturn

import comfy.model_patcher
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedLayout, QuantizedTensor, register_layout_class
from comfy_kitchen.tensor.base import BaseLayoutParams
from torch import Tensor

from ...h3.base.errors import H3Error
from ...h3.models.quant.quantised import Quantised, WeightFormat

_LAYOUT = "H3PackLayout"
_OPTIONAL = "block_scale", "codebook", "pre_quant_scale", "input_scale"


def host_lacks(format: WeightFormat) -> bool:
    return format.name not in QUANT_ALGOS


def as_host_tensor(weight: Quantised, dtype: torch.dtype) -> Tensor:
    register_layout_class(_LAYOUT, _Layout)
    others = {name: getattr(weight, name) for name in _OPTIONAL}
    params: Any = _Layout.Params
    settings = params(weight.weight_scale, dtype, weight.shape, weight.format, **others)
    return QuantizedTensor(weight.weight, _LAYOUT, settings)


def own_weight(tensor: Any) -> Quantised | None:
    """Returns our quantised weight from a tensor that `as_host_tensor` made, and None for any other."""
    is_ours = isinstance(tensor, QuantizedTensor) and tensor._layout_cls == _LAYOUT
    return _quantised(tensor._qdata, tensor._params) if is_ours else None


def _quantised(codes: Tensor, params: Any) -> Quantised:
    return Quantised(params.format, codes, params.scale, **{name: getattr(params, name) for name in _OPTIONAL})


class _Layout(QuantizedLayout):
    @dataclass(frozen=True)
    class Params(BaseLayoutParams):
        scale: Tensor
        orig_dtype: torch.dtype
        orig_shape: tuple[int, ...]
        format: WeightFormat
        block_scale: Tensor | None
        codebook: Tensor | None
        pre_quant_scale: Tensor | None
        input_scale: Tensor | None

        def _tensor_fields(self) -> list[str]:
            return [name for name, value in vars(self).items() if isinstance(value, Tensor)]

    @classmethod
    def quantize(cls, tensor: Tensor, **_: object) -> NoReturn:
        raise H3Error(
            "A node wants to rewrite this model's quantised weights, which ComfyUI cannot do in their format. "
            "Use H3 LoRA or Load LoRA in its place, or an int8_convrot file."
        )

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        return _quantised(qdata, params).dequantise(params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor, ...]:
        return tuple(_quantised(qtensor._qdata, qtensor._params).tensors.values())

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        """Returns a quantised weight's stored tensors, from which ComfyUI learns the layer's size."""
        return {"": qdata} | {f"_{name}": getattr(params, name) for name in params._tensor_fields()}


class PatchingAtUse(comfy.model_patcher.ModelPatcher):
    """A model patcher that adds a patch each time a weight in one of our own formats is dequantised.

    ComfyUI's own would merge the patch and quantise again.
    """

    def add_patches(self, *args: Any, **kwargs: Any) -> list[Any]:
        accepted = super().add_patches(*args, **kwargs)
        for key in list(self.patches):
            if own_weight(comfy.model_patcher.get_key_weight(self.model, key)[0]):
                self.add_weight_wrapper(key, PatchAtUse(key, {key: self.patches.pop(key)}))
        return accepted

    def clone_has_same_weights(self, clone: Any, *args: Any, **kwargs: Any) -> bool:
        same_wrappers = self.weight_wrapper_patches == clone.weight_wrapper_patches
        return same_wrappers and bool(super().clone_has_same_weights(clone, *args, **kwargs))


class PatchAtUse(comfy.model_patcher.LowVramPatch):
    """A weight wrapper that applies its `patches` at each use. It holds no other pack's code."""
