"""A checkpoint's four networks, or parts: checked from their headers, with no weight read until `load`."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from ..base.reporting import H3Error, Progress, no_progress
from ..diffusion.schedule import Shifts
from ..models.attention.approximate import Hints, parse_hints
from ..models.dit.network import DiT, DiTConfig
from ..models.functional import frequency_ladder
from ..models.linears import QuantisedLinear, StreamedLinear, without_weights
from ..models.quant.quantised import Quantised
from ..models.text_encoder.encoder import TextEncoder
from ..models.vae.audio import AudioVae, AudioVaeConfig
from ..models.vae.video import VideoVae, VideoVaeConfig
from ..request.qwen_inputs import QwenProcessor
from .configs import ROPE_TENSOR
from .fast_h3 import FastH3
from .formats import read_description
from .partition import PartitionSigns
from .stored import Weights

Half = Literal["encoder", "decoder"]
Network = TypeVar("Network", bound=nn.Module)


def _filled(
    network: Network,
    weights: Weights,
    device: torch.device,
    progress: Progress = no_progress,
    streamed: Collection[str] = (),
) -> Network:
    """Loads the weights into a network on the meta device, a layer at a time, each tensor in its own dtype."""
    layers = list(network.named_modules())
    for done, (name, layer) in enumerate(layers, start=1):
        prefix = f"{name}." if name else ""
        if name in streamed:
            network.set_submodule(name, StreamedLinear(layer.weight.shape, partial(weights.matrix, name)))
        elif isinstance(layer, nn.Linear) and weights.format(f"{prefix}weight"):
            weight, bias = weights.matrix(name)
            assert isinstance(weight, Quantised)
            bias = None if bias is None else bias.to(layer.bias.dtype)
            network.set_submodule(name, QuantisedLinear(weight, bias).to(device))
        else:
            for leaf, like in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
                tensor = weights.plain(prefix + leaf).to(device, like.dtype)
                setattr(layer, leaf, nn.Parameter(tensor) if isinstance(like, nn.Parameter) else tensor)
        progress(done, len(layers))
    return network.requires_grad_(False).eval()


def _without(vae: Network, half: Half | None) -> Network:
    if half is not None:
        delattr(vae, half)
    return vae


def layer_bytes(network: nn.Module, weights: Weights) -> dict[str, int]:
    """Returns the bytes that each layer of a network will take once its weights are loaded."""
    sizes: dict[str, int] = {}
    for name, like in network.state_dict().items():
        layer = name.rpartition(".")[0]
        sizes[layer] = sizes.get(layer, 0) + weights.loaded_bytes(name, like)
    return sizes


def network_bytes(network: nn.Module, weights: Weights) -> int:
    return sum(layer_bytes(network, weights).values())


@dataclass(frozen=True)
class DiTPart:
    weights: Weights
    config: DiTConfig
    shifts: Shifts = field(default_factory=Shifts)
    partition: PartitionSigns = field(default_factory=lambda: PartitionSigns("This model"))
    fast_h3: FastH3 | None = None

    def build(self, dtype: torch.dtype) -> DiT:
        """Builds the DiT on the meta device, with no weights."""
        with without_weights():
            return DiT(self.config, dtype=dtype)

    def load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress = no_progress,
        streamed: Collection[str] = (),
    ) -> DiT:
        """Loads the DiT. The linear layers in `streamed` stay in the file, and are read at each use."""
        return _filled(self.build(dtype), self.weights, device, progress, streamed)

    @property
    def rope_tensors(self) -> dict[str, Tensor]:
        """The RoPE frequencies that ComfyUI's single file has beside the weights. We compute them."""
        return {ROPE_TENSOR: frequency_ladder(self.config.rope_frequencies, self.config.rope_theta)}


@dataclass(frozen=True)
class VideoVaePart:
    weights: Weights
    config: VideoVaeConfig

    @property
    def has_int8_decoder(self) -> bool:
        format = self.weights.format("decoder.transformer_blocks.0.attn.to_qkv.weight")
        return format is not None and format.encoding.is_integer

    def decoder_dtype(self, device: torch.device) -> torch.dtype:
        if device.type in ("cuda", "cpu"):
            is_half = device.type == "cuda"
        else:
            is_half = self.weights.dtype("decoder.proj_out.weight") == torch.float16
        return torch.float16 if is_half else torch.float32

    def build(self, device: torch.device) -> VideoVae:
        """Builds the video VAE with no weights, in the precision that suits `device`."""
        with without_weights():
            return VideoVae(self.config, self.decoder_dtype(device))

    def load(
        self, device: torch.device, place_on: torch.device | None = None, without: Half | None = None
    ) -> VideoVae:
        """Loads the VAE to run on `device`. With `place_on` it waits there, until the caller moves it."""
        return _filled(_without(self.build(device), without), self.weights, place_on or device)

    def size(self, device: torch.device, without: Half) -> int:
        return network_bytes(_without(self.build(device), without), self.weights)


@dataclass(frozen=True)
class AudioVaePart:
    weights: Weights
    config: AudioVaeConfig

    def build(self) -> AudioVae:
        with without_weights():
            return AudioVae(self.config)

    def load(self, device: torch.device, without: Half | None = None) -> AudioVae:
        return _filled(_without(self.build(), without), self.weights, device)

    def size(self, device: torch.device, without: Half) -> int:
        return network_bytes(_without(self.build(), without), self.weights)


@dataclass(frozen=True)
class TextEncoderPart:
    """The opened text encoder and its processor. It reads its weights as it runs, so has nothing to load."""

    weights: Weights
    processor: QwenProcessor
    encoder: TextEncoder


def check_fit(dit: DiTPart, text_encoder: TextEncoderPart) -> None:
    if dit.config.text_dim != text_encoder.encoder.width:
        raise H3Error(
            f"The text encoder {text_encoder.weights.path} is {text_encoder.encoder.width} wide, but the "
            f"model {dit.weights.path} needs {dit.config.text_dim}. Take both from the same checkpoint."
        )


def read_hints(part: DiTPart) -> Hints:
    """Reads each block's attention hints from a DiT's file. Returns () if the file has none."""
    hints = []
    for block in range(part.config.depth):
        name = f"blocks.{block}.attn.comfy_attention.config"
        stored = part.weights.files.tensors.get(name)
        try:
            hints.append(parse_hints(read_description(stored)) if stored else ())
        except (ValueError, TypeError, AttributeError, OverflowError):
            raise H3Error(
                f"In {part.weights.path}, {name} does not name an attention. Download the file again."
            ) from None
    return tuple(hints) if any(hints) else ()
