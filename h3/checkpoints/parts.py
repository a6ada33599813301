"""The four parts of a checkpoint: checked from their headers, with no weight read until `load`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from ..errors import H3Error
from ..models.audio_vae import AudioVae, AudioVaeConfig
from ..models.dit import DiT, DiTConfig
from ..models.runtime import Layers
from ..models.text_encoder import TextEncoder
from ..models.video_vae import VideoVae, VideoVaeConfig
from ..presentation import Presenter
from ..progress import Progress, unwatched
from ..schedule import Shifts
from .weights import Weights

Network = TypeVar("Network", bound=nn.Module)


def _filled(network: Network, weights: Weights, device: torch.device, progress: Progress) -> Network:
    """`network` is on the meta device. Its tensors arrive one at a time, each in its own dtype."""
    empty = network.state_dict()
    loaded = {}
    for name, like in empty.items():
        loaded[name] = weights.read(name).to(device, like.dtype)
        progress(len(loaded), len(empty))
    network.load_state_dict(loaded, assign=True)
    return network.requires_grad_(False).eval()


@dataclass(frozen=True)
class DiTPart:
    weights: Weights
    config: DiTConfig
    shifts: Shifts = field(default_factory=Shifts)

    def load(self, device: torch.device, dtype: torch.dtype, progress: Progress = unwatched) -> DiT:
        with torch.device("meta"):
            network = DiT(self.config, dtype=dtype)
        return _filled(network, self.weights, device, progress)


@dataclass(frozen=True)
class VideoVaePart:
    weights: Weights
    config: VideoVaeConfig

    def build(self, device: torch.device, layers: Layers = nn) -> VideoVae:
        """The empty network, in the precision that suits `device`."""
        if device.type == "cuda":
            dtype = torch.float16
        elif device.type == "cpu":
            dtype = torch.float32
        else:
            dtype = self.weights.dtype("decoder.proj_out.weight")
        with torch.device("meta"):
            return VideoVae(self.config, layers, dtype)

    def load(self, device: torch.device) -> VideoVae:
        return _filled(self.build(device), self.weights, device, unwatched)


@dataclass(frozen=True)
class AudioVaePart:
    weights: Weights
    config: AudioVaeConfig

    def build(self, device: torch.device, layers: Layers = nn) -> AudioVae:
        with torch.device("meta"):
            return AudioVae(self.config, layers)

    def load(self, device: torch.device) -> AudioVae:
        return _filled(self.build(device), self.weights, device, unwatched)


@dataclass(frozen=True)
class TextEncoderPart:
    """The encoder reads its weights as it runs, so there is nothing to load."""

    path: Path
    presenter: Presenter
    encoder: TextEncoder


def check_fit(dit: DiTPart, text_encoder: TextEncoderPart) -> None:
    if dit.config.text_dim != text_encoder.encoder.width:
        raise H3Error(
            f"The text encoder {text_encoder.path} is {text_encoder.encoder.width} wide, but the model "
            f"{dit.weights.path} needs {dit.config.text_dim}. Take both from the same checkpoint."
        )
