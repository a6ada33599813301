"""The inputs that pick the weights, which H3 Loader and H3 Train share."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.weights.folders import CheckpointFolder
from ..h3.weights.kinds import QKV_ORDERS, Kind
from .host import catalogue
from .host.catalogue import Entry
from .schema import RARE

NONE = "none"
AUTOMATIC = "automatic"
PART_INPUTS = {
    "diffusion_model": Kind.DIT,
    "text_encoder": Kind.TEXT_ENCODER,
    "video_vae": Kind.VIDEO_VAE,
    "audio_vae": Kind.AUDIO_VAE,
}
_FROM_FOLDER = "from the model's folder"


def part_inputs() -> list[io.Input]:
    def part(name: str, tooltip: str) -> io.Combo.Input:
        others = [catalogue.DEMO, *catalogue.TINY] if PART_INPUTS[name] is Kind.DIT else [_FROM_FOLDER]
        return io.Combo.Input(name, [*catalogue.entries(PART_INPUTS[name]), *others, NONE], tooltip=tooltip)

    return [
        part("diffusion_model", "FL2VA for text and keyframes, Ref2VA for references. Safetensors or GGUF."),
        part("text_encoder", "H3's Qwen3-VL-32B."),
        part("video_vae", "H3's video VAE, or a light one."),
        part("audio_vae", "H3's audio VAE."),
    ]


def reading_inputs() -> list[io.Input]:
    """Returns the node inputs for what a weight file cannot say for itself: its tokenizer and its QKV order."""
    return [
        io.Combo.Input(
            "tokenizer",
            [AUTOMATIC, *catalogue.tokenizers()],
            **RARE,
            tooltip="Automatic: the checkpoint's own, or else ComfyUI's with H3's tags added.",
        ),
        io.Combo.Input(
            "qkv_order",
            [AUTOMATIC, *QKV_ORDERS],
            **RARE,
            tooltip="Set per-head only for a third-party conversion that otherwise makes noise.",
        ),
    ]


def picked_entries(names: dict[str, Any]) -> dict[Kind, Entry]:
    found: dict[Kind, Entry] = {}
    for name, kind in PART_INPUTS.items():
        if names[name] == _FROM_FOLDER:
            checkpoint = found[Kind.DIT].checkpoint if Kind.DIT in found else None
            if checkpoint is None:
                raise H3Error(
                    f"{names['diffusion_model']} is not in a checkpoint folder. Pick a file for {name}."
                )
            found[kind] = Entry(CheckpointFolder(checkpoint).candidates(kind)[0], checkpoint)
        elif names[name] != NONE:
            found[kind] = catalogue.find(kind, names[name])
    return found


def picked_tokenizer(name: str) -> Path | None:
    if name == AUTOMATIC:
        return None
    if name not in (folders := catalogue.tokenizers()):
        raise H3Error(f"{name!r} is not a tokenizer in ComfyUI's text_encoders or diffusers folder. Pick one.")
    return folders[name]
