"""The kinds of model file, their layouts, and listing them. The command line needs these before torch."""

import os
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import Literal, get_args

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf")

# The order of the rows of a native DiT's fused QKV weight, which nothing in a file records.
QkvOrder = Literal["stacked", "per-head"]
QKV_ORDERS = get_args(QkvOrder)


class Kind(Enum):
    DIT = "dit"
    TEXT_ENCODER = "text_encoder"
    VIDEO_VAE = "video_vae"
    AUDIO_VAE = "audio_vae"
    LORA = "lora"
    UPSCALER = "upscaler"
    FOLDER = "folder"  # a whole checkpoint, or ComfyUI's `models`

    def __str__(self) -> str:
        titles = {
            "dit": "diffusion model",
            "lora": "LoRA",
            "upscaler": "latent upscaler",
            "folder": "checkpoint folder",
        }
        return titles.get(self.value, self.value.replace("_vae", " VAE").replace("_", " "))

    @property
    def flag(self) -> str:
        """The command-line flag that picks a file of this kind, such as `--video-vae`."""
        return f"--{self.value.replace('_', '-')}"


PARTS = Kind.DIT, Kind.TEXT_ENCODER, Kind.VIDEO_VAE, Kind.AUDIO_VAE


class Layout(Enum):
    DIFFUSERS = "diffusers"
    ORIGINAL = "original"
    COMFY = "comfy"


def files_below(folders: Iterable[Path], suffixes: tuple[str, ...]) -> dict[str, Path]:
    """Lists the files below these folders, sorted by relative name. Of two with one name, the first counts."""
    files: dict[str, Path] = {}
    seen = set()
    for folder in folders:
        for parent, subfolders, names in os.walk(folder, followlinks=True):
            if (real := Path(parent).resolve()) in seen:  # a folder listed twice, or a loop of links
                subfolders.clear()
                continue
            seen.add(real)
            below = Path(parent).relative_to(folder)
            for name in names:
                if name.lower().endswith(suffixes) and not name.startswith("."):
                    files.setdefault((below / name).as_posix(), Path(parent, name))
    return dict(sorted(files.items()))
