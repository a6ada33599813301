"""Finding and opening the latent upscaler's file, in which the network's sizes are read from its shapes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..base.reporting import H3Error
from ..models.linears import without_weights
from ..models.upscaler import Upscaler, UpscalerConfig
from . import keymaps
from .configs import upscaler_config
from .detection import UPSCALER_PREFIX, check_kind, kind_of, may_be
from .kinds import WEIGHT_SUFFIXES, Kind, files_below
from .stored import Weights
from .tensor_files import open_file

PICKLE_SUFFIXES = (".pth", ".pt", ".ckpt")
WHERE_TO_GET = (
    "Put its 3D .safetensors file, from huggingface.co/LBH-123-AI/Minimax_h3_latent_Upscaler, into "
    "latent_upscale_models."
)


@dataclass(frozen=True)
class UpscalerPart:
    """The latent upscaler, checked from its header, with no weight read until `load`."""

    weights: Weights
    config: UpscalerConfig

    def build(self) -> Upscaler:
        with without_weights():
            return Upscaler(self.config)

    def size(self, dtype: torch.dtype) -> int:
        return sum(weight.numel() for weight in self.build().parameters()) * dtype.itemsize

    def load(self, device: torch.device, dtype: torch.dtype) -> Upscaler:
        network = self.build()
        tensors = {name: self.weights.plain(name).to(device, dtype) for name in network.state_dict()}
        network.load_state_dict(tensors, assign=True)
        return network.requires_grad_(False).eval()


def open_upscaler(path: Path) -> UpscalerPart:
    """Opens and checks a latent upscaler. Of a merged file, only the tensors under `upscaler.` count."""
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise H3Error(
            f"{path} is a pickle, which is never opened. Download the upscaler's bf16 or fp16 .safetensors "
            "from huggingface.co/LBH-123-AI/Minimax_h3_latent_Upscaler."
        )
    if path.is_dir():
        raise H3Error(f"{path} is a folder. Name the {Kind.UPSCALER}'s .safetensors file.")
    files = open_file(path)
    own = {name: tensor for name, tensor in files.tensors.items() if name.startswith(UPSCALER_PREFIX)}
    if own:
        files = replace(files, tensors=own).without_prefix(UPSCALER_PREFIX)
    check_kind(files, Kind.UPSCALER)
    weights = Weights(files, keymaps.unchanged)
    return UpscalerPart(weights, upscaler_config(weights))


def upscalers_in(folders: Iterable[Path]) -> dict[str, Path]:
    """Finds H3's latent upscalers below these folders, by their headers, under the names that ComfyUI shows."""
    files = files_below(folders, WEIGHT_SUFFIXES)
    likely = {name: path for name, path in files.items() if may_be(path, Kind.UPSCALER)}
    return {name: path for name, path in likely.items() if kind_of(path) is Kind.UPSCALER}
