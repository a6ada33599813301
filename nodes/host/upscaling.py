"""Finding the latent upscaler in ComfyUI's folders, and running it beside the models that ComfyUI holds."""

from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from torch import Tensor

from ...h3.base.devices import compute_dtype, current_device
from ...h3.base.memory import SPARE_BYTES
from ...h3.base.reporting import H3Error, Progress
from ...h3.diffusion.geometry import Canvas
from ...h3.diffusion.schedule import AUTO, NO_UPSCALER
from ...h3.pipeline.encode.upscaling import upscale, upscaling_bytes
from ...h3.weights.demo import DEMO_MODEL
from ...h3.weights.detection import COMFY_FOLDERS
from ...h3.weights.kinds import Kind
from ...h3.weights.upscaler import UpscalerPart, open_upscaler, upscalers_in

_FOLDER = COMFY_FOLDERS[Kind.UPSCALER][0]


def upscaler_choices() -> list[str]:
    return [AUTO, NO_UPSCALER, *_listed()]


def find_upscaler(name: str, vae: Any) -> UpscalerPart | None:
    """Opens the upscaler that an input names. The demo model's VAE has latents of its own, and an upscaler."""
    if name == NO_UPSCALER:
        return None
    if name == AUTO:
        found = upscalers_in([DEMO_MODEL / _FOLDER]) if getattr(vae, "is_demo", False) else _listed()
        return next(map(open_upscaler, found.values()), None)
    path = _listed().get(name)
    if path is None:
        raise H3Error(
            f"{name!r} is not an H3 latent upscaler in ComfyUI's {_FOLDER} folder. Pick one from the list."
        )
    return open_upscaler(path)


def run_upscaler(part: UpscalerPart, video: Tensor, canvas: Canvas, progress: Progress) -> Tensor:
    device = comfy.model_management.get_torch_device()
    dtype = compute_dtype(device)
    needed = upscaling_bytes(part, video.shape[2], canvas, dtype) + SPARE_BYTES
    if device.type != "cpu":
        comfy.model_management.free_memory(needed, device)
    with current_device(device):
        return upscale(part, video, canvas, device, dtype, progress)


def _listed() -> dict[str, Path]:
    return upscalers_in(map(Path, folder_paths.get_folder_paths(_FOLDER)))
