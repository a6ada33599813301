"""Shows a clip while it is sampled: moving on the canvas, and as ComfyUI's own still to other clients."""

import time
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy.cli_args import LatentPreviewMethod, args
from PIL import Image
from torch import Tensor

from ...h3.base.reporting import H3Error, Note
from ...h3.models.vae.tiny_decoder import TinyDecoder
from ...h3.pipeline.sample.preview import as_animation, coloured_frames, decoded_frames, middle_latent
from ...h3.weights.tensor_files import open_file
from .vae import HostedVideoVae
from .watching import send_to_page

PREVIEW_EVENT = "h3pack.preview"  # which js/preview.js listens for
_FOLDER, _NAME = "vae_approx", "taeh3"
_TIME_SHARE = 0.03  # of the sampling, that moving previews may take. Steps are skipped to keep to it


def is_from_canvas(hidden: Any) -> bool:
    """Says whether the running prompt came from a page that shows its nodes, and not a script or an app."""
    details = getattr(hidden, "extra_pnginfo", None)
    workflow = details.get("workflow") if isinstance(details, dict) else None
    if not isinstance(workflow, dict):
        return False
    extra = workflow.get("extra")
    return not (isinstance(extra, dict) and extra.get("linearMode"))


class Previews:
    """The previews of one run of H3 Sampler. Make it before sampling, since it may need the VAE once."""

    def __init__(self, model: Any, vae: Any, on_canvas: bool, note: Note) -> None:
        self._on_canvas, self._note, self._device = on_canvas, note, model.load_device
        self._is_on = on_canvas or args.preview_method != LatentPreviewMethod.NoPreviews
        self._due = 0.0
        self._path: Path | None = None  # of taeh3, while it serves
        self._decode: Callable[[Tensor], list[Image.Image]] | None = None
        if not self._is_on:
            return
        if isinstance(vae, HostedVideoVae) and (vae.is_demo or vae.is_image):  # whose latents are not H3's
            self._colours = vae.preview_colours
        else:
            format = model.model.latent_format
            self._colours = torch.tensor([*format.latent_rgb_factors, format.latent_rgb_factors_bias]) / 2
            self._colours[-1] += 0.5  # ComfyUI's give -1 to 1
            self._path = _find_tiny_decoder()

    def show(self, video: Tensor, is_last: bool) -> tuple[str, Image.Image, int] | None:
        """Shows a step's estimate of the clip. For other clients, it returns a still for the progress bar."""
        if not self._is_on:
            return None
        if not self._on_canvas:
            return "JPEG", self._frames(middle_latent(video))[0], args.preview_size
        begun = time.perf_counter()
        if is_last or begun >= self._due:
            animation = b64encode(as_animation(self._frames(video))).decode()
            send_to_page(PREVIEW_EVENT, {"webp": animation})
            self._due = begun + (time.perf_counter() - begun) / _TIME_SHARE
        return None

    def _frames(self, video: Tensor) -> list[Image.Image]:
        if self._path is not None:
            try:
                if self._decode is None:
                    dtype = torch.float16 if self._device.type == "cuda" else torch.float32
                    decoder = TinyDecoder(open_file(self._path).read_all(), self._device, dtype)
                    self._decode = partial(decoded_frames, decoder)
                return self._decode(video)
            except torch.OutOfMemoryError:
                self._note(f"There is no memory left for {self._path.name}, so the preview is coarse.")
            except (H3Error, ValueError, KeyError, RuntimeError):  # no preview is worth a render
                self._note(
                    f"{self._path.name} is damaged or is not H3's tiny decoder, so the preview is coarse. "
                    "Download it again."
                )
            self._path = self._decode = None
        return coloured_frames(self._colours, video)


def _find_tiny_decoder() -> Path | None:
    for name in folder_paths.get_filename_list(_FOLDER):
        if Path(name).name.lower().startswith(_NAME) and name.lower().endswith(".safetensors"):
            path = folder_paths.get_full_path(_FOLDER, name)
            if path is not None:
                return Path(path)
    return None
