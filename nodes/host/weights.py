"""A DiT's weights as tensors that ComfyUI can place and offload, with as little as possible copied into RAM.

That includes weights whose rows lie apart in their file, and formats that ComfyUI lacks, such as GGUF's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import comfy.model_patcher
import comfy.utils
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedLayout, QuantizedTensor, register_layout_class
from comfy_kitchen.tensor.base import BaseLayoutParams
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...h3.base.reporting import H3Error
from ...h3.models.quant.quantised import Quantised, WeightFormat
from ...h3.weights.formats import MARKER, assemble, marker
from ...h3.weights.parts import DiTPart
from ...h3.weights.tensor_files import StoredTensor

_LAYOUT = "H3PackLayout"
_OPTIONAL = "block_scale", "codebook", "pre_quant_scale", "input_scale"


class HostWeights(NamedTuple):
    tensors: dict[str, Tensor]  # as in ComfyUI's single file. Those of `own` are only shapes
    own: dict[str, Quantised]  # in formats that the host lacks
    mapped: dict[str, Tensor]  # as the host opened them


def read_weights(part: DiTPart) -> HostWeights:
    """Reads a DiT's weights. ComfyUI maps safetensors files itself, so that it can page from them."""
    weights = part.weights
    mapped: dict[str, Tensor] = {}
    if not weights.files.is_gguf:
        for path in weights.files.paths:
            mapped |= comfy.utils.load_torch_file(str(path))

    def fetch(stored: StoredTensor) -> Tensor:
        return mapped[stored.name] if mapped else stored.read()

    tensors, own = {}, {}
    expected = part.build(torch.bfloat16).state_dict()
    is_quantised = any(map(weights.format, expected))
    for name, like in expected.items():
        format, source = weights.format(name), weights.locate(name)
        if format is None and like.ndim == 2 and like.dtype != torch.float32 and not is_quantised:
            tensors[name] = _joined_lazily(source.join, [fetch(weights.files.tensors[n]) for n in source.names])
        elif format is None or like.dtype == torch.float32:  # layers that must not be narrowed are plain ones
            tensors[name] = weights.plain(name, fetch)
        elif format.name not in QUANT_ALGOS:
            tensors[name], own[name] = like, assemble(format, weights.quantised_tensors(name, fetch))
        else:
            parts = weights.quantised_tensors(name, fetch) | {MARKER: marker(format)}
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in parts.items()}
    return HostWeights(tensors, own, mapped)


class RowPieces(Tensor):
    """A read-only tensor that stands for `torch.cat(pieces)`, without making the copy."""

    pieces: Sequence[Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Any], pieces: Sequence[Tensor]) -> "RowPieces":
        shape = sum(map(len, pieces)), *pieces[0].shape[1:]
        whole = Tensor._make_wrapper_subclass(cls, shape, dtype=pieces[0].dtype, device=pieces[0].device)
        whole.pieces = pieces
        return whole

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:  # as a parameter is made
            with torch.inference_mode(args[0].is_inference()):
                return cls(args[0].pieces)
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], cls):
            room, source, *rest = args
            for part, piece in zip(room.split(list(map(len, source.pieces))), source.pieces, strict=True):
                part.copy_(piece, *rest, **kwargs)
            return room
        # In inference mode even a `to` that has nothing to do arrives here.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(args[0], cls) and func._schema.is_mutable:
            raise RuntimeError(f"{func} cannot change a weight that is still in its file. Copy it first.")
        args, kwargs = tree_map_only(cls, lambda whole: torch.cat(list(whole.pieces)), (args, kwargs))
        return func(*args, **kwargs)


def _joined_lazily(join: Callable[..., Tensor], parts: Sequence[Tensor]) -> Tensor:
    """Returns `join(*parts)` as a lazy tensor, without a copy, for a `join` that only moves rows."""
    origins = [
        torch.stack([torch.full((len(part),), index), torch.arange(len(part))], dim=1)
        for index, part in enumerate(parts)
    ]
    order = join(*origins)
    breaks = (order.diff(dim=0) != torch.tensor([0, 1])).any(dim=1).nonzero().flatten() + 1
    pieces = []
    for start, stop in pairwise([0, *breaks.tolist(), len(order)]):
        index, row = order[start].tolist()
        pieces.append(parts[index][row : row + stop - start])
    return parts[0] if len(parts) == len(pieces) == 1 else RowPieces(pieces)


def as_host_tensor(weight: Quantised, dtype: torch.dtype) -> Tensor:
    register_layout_class(_LAYOUT, _OwnFormat)
    others = {name: getattr(weight, name) for name in _OPTIONAL}
    params: Any = _OwnFormat.Params
    settings = params(weight.weight_scale, dtype, weight.shape, weight.format, **others)
    return QuantizedTensor(weight.weight, _LAYOUT, settings)


def own_weight(tensor: Any) -> Quantised | None:
    """Returns our quantised weight from a tensor that `as_host_tensor` made, and None for any other."""
    is_ours = isinstance(tensor, QuantizedTensor) and tensor._layout_cls == _LAYOUT
    return _quantised(tensor._qdata, tensor._params) if is_ours else None


def _quantised(codes: Tensor, params: Any) -> Quantised:
    return Quantised(params.format, codes, params.scale, **{name: getattr(params, name) for name in _OPTIONAL})


class _OwnFormat(QuantizedLayout):
    """The class through which ComfyUI's `QuantizedTensor` reads a weight in one of our own formats."""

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
