"""The kinds of model file and their layouts. The command line names them before it imports torch."""

from enum import Enum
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
    FOLDER = "folder"  # a whole checkpoint, or ComfyUI's `models`

    def __str__(self) -> str:
        titles = {"dit": "diffusion model", "lora": "LoRA", "folder": "checkpoint folder"}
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
