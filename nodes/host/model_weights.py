"""Reading a DiT's weights for ComfyUI's layers, with as little as possible copied into RAM."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import comfy.utils
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...h3.models.quant.quantised import Quantised
from ...h3.weights.formats import MARKER, assemble, marker
from ...h3.weights.parts import DiTPart
from ...h3.weights.tensor_files import StoredTensor
from .own_formats import host_lacks


class HostWeights(NamedTuple):
    tensors: dict[str, Tensor]  # as in ComfyUI's single file. Those of `own` are only shapes
    own: dict[str, Quantised]  # in formats that the host lacks
    mapped: dict[str, Tensor]  # as the host opened them


def read_weights(part: DiTPart) -> HostWeights:
    """Reads a DiT's weights. ComfyUI maps safetensors files itself, so that it can page from them."""
    weights = part.weights
    mapped: dict[str, Tensor] = {}
    for path in [] if weights.files.is_gguf else weights.files.paths:
        mapped |= comfy.utils.load_torch_file(str(path))

    def fetch(stored: StoredTensor) -> Tensor:
        return mapped[stored.name] if mapped else stored.read()

    tensors, own = {}, {}
    expected = part.build(torch.bfloat16).state_dict()
    is_quantised = any(map(weights.format, expected))
    for name, like in expected.items():
        format, source = weights.format(name), weights.locate(name)
        if format is None and like.ndim == 2 and like.dtype != torch.float32 and not is_quantised:
            tensors[name] = joined_lazily(source.join, [fetch(weights.files.tensors[n]) for n in source.names])
        elif format is None or like.dtype == torch.float32:  # layers that must not be narrowed are plain ones
            tensors[name] = weights.plain(name, fetch)
        elif host_lacks(format):
            tensors[name], own[name] = like, assemble(format, weights.quantised_tensors(name, fetch))
        else:
            parts = weights.quantised_tensors(name, fetch) | {MARKER: marker(format)}
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in parts.items()}
    return HostWeights(tensors, own, mapped)


aten = torch.ops.aten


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
        if func is aten.detach.default:  # as a parameter is made
            with torch.inference_mode(args[0].is_inference()):
                return cls(args[0].pieces)
        if func is aten.copy_.default and not isinstance(args[0], cls):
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


def joined_lazily(join: Callable[..., Tensor], parts: Sequence[Tensor]) -> Tensor:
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
