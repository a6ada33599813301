from pathlib import Path
from typing import Any

from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..h3.checkpoints.detection import Kind
from ..h3.checkpoints.folders import CheckpointFolder
from ..h3.checkpoints.opening import open_audio_vae, open_dit, open_text_encoder, open_video_vae
from ..h3.checkpoints.parts import check_fit
from ..h3.errors import H3Error
from ..h3.keeping.identity import path_identity
from .host import catalogue
from .host.catalogue import Entry
from .host.clip import load_clip
from .host.model import load_model
from .host.vae import HostedAudioVae, HostedVideoVae
from .schema import RARE, output, schema

NODE_ID = "H3PackLoader"
VAE_SLOTS = {2: "video", 3: "audio"}

_FROM_FOLDER = "from the model's folder"
NONE = "none"
AUTOMATIC = "automatic"
PARTS = {
    "diffusion_model": Kind.DIT,
    "text_encoder": Kind.TEXT_ENCODER,
    "video_vae": Kind.VIDEO_VAE,
    "audio_vae": Kind.AUDIO_VAE,
}


class Loader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def part(name: str, tooltip: str) -> io.Combo.Input:
            others = catalogue.TINY if PARTS[name] is Kind.DIT else [_FROM_FOLDER]
            return io.Combo.Input(name, [*catalogue.entries(PARTS[name]), *others, NONE], tooltip=tooltip)

        return schema(
            node_id=NODE_ID,
            display_name="H3 Loader",
            description="Loads MiniMax H3's model, text encoder and two VAEs, in any layout and any mix.",
            inputs=[
                part(
                    "diffusion_model",
                    "FL2VA for text and keyframes, Ref2VA for references. For GGUF, pick none here and "
                    "use the ComfyUI-GGUF pack's loader.",
                ),
                part("text_encoder", "H3's Qwen3-VL-32B."),
                part("video_vae", "H3's video VAE."),
                part("audio_vae", "H3's audio VAE."),
                io.Combo.Input(
                    "tokenizer",
                    [AUTOMATIC, *catalogue.tokenizers()],
                    **RARE,
                    tooltip="Automatic: the checkpoint's own, or else ComfyUI's with H3's tags added.",
                ),
                io.Combo.Input(
                    "qkv_order",
                    [AUTOMATIC, "stacked", "per-head"],
                    **RARE,
                    tooltip="Set per-head only for a third-party conversion that otherwise makes noise.",
                ),
            ],
            outputs=[
                io.Model.Output("model", tooltip="For H3 Sampler, H3 LoRA or a stock sampler."),
                io.Clip.Output("clip", tooltip="The text encoder, for H3 Text Encode."),
                io.Vae.Output("vae", tooltip="The video VAE."),
                io.Vae.Output("audio_vae", tooltip="The audio VAE."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, tokenizer: str | None = AUTOMATIC, **names: str | None) -> object:
        picked = {kind: names[name] for name, kind in PARTS.items()}
        # A linked name is unknown here, and NaN never equals itself, so the files are opened again.
        if tokenizer is None or None in picked.values():
            return float("nan")
        try:
            paths = {entry.extent for entry in picked_entries(names).values()} | {picked_tokenizer(tokenizer)}
        except H3Error:
            return float("nan")
        return [path_identity(path) for path in sorted(filter(None, paths))]

    @classmethod
    def execute(cls, tokenizer: str = AUTOMATIC, qkv_order: Any = AUTOMATIC, **names: str) -> io.NodeOutput:
        openers: dict[Kind, Any] = {
            Kind.DIT: lambda path: open_dit(path, None if qkv_order == AUTOMATIC else qkv_order),
            Kind.TEXT_ENCODER: lambda path: open_text_encoder(
                path, picked_tokenizer(tokenizer), catalogue.HOST_FOLDER
            ),
            Kind.VIDEO_VAE: open_video_vae,
            Kind.AUDIO_VAE: open_audio_vae,
        }
        # Every header is checked before any weights are read.
        parts = {kind: openers[kind](entry.path) for kind, entry in picked_entries(names).items()}
        if Kind.DIT in parts and Kind.TEXT_ENCODER in parts:
            check_fit(parts[Kind.DIT], parts[Kind.TEXT_ENCODER])
        loaders: list[Any] = [load_model, load_clip, HostedVideoVae, HostedAudioVae]
        loaded = [
            load(parts[kind])
            if kind in parts
            else ExecutionBlocker(f"H3 Loader's {name} is none. Pick a file.")
            for (name, kind), load in zip(PARTS.items(), loaders, strict=True)
        ]
        is_tiny = names["diffusion_model"] in catalogue.TINY
        return output(
            *loaded, notes=["These weights are random: the picture and sound will be noise."] * is_tiny
        )


def picked_entries(names: dict[str, Any]) -> dict[Kind, Entry]:
    found: dict[Kind, Entry] = {}
    for name, kind in PARTS.items():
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


NODES = [Loader]
