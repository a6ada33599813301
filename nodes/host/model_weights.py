"""Reading a DiT's weights for ComfyUI's layers, with as little as possible copied into RAM."""

from typing import NamedTuple

import comfy.utils
import torch
from torch import Tensor

from ...h3.models.quantised import Quantised
from ...h3.weights.formats import MARKER, assemble, marker
from ...h3.weights.parts import DiTPart
from ...h3.weights.tensor_files import StoredTensor
from .own_formats import host_lacks
from .row_pieces import joined_lazily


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
