"""H3 Loader, and the inputs that pick the weights, which the training nodes share."""

from pathlib import Path
from typing import Any, NoReturn

from comfy_api.latest import io

from ..h3.base.reporting import H3Error
from ..h3.weights.demo import DEMO_NOTE
from ..h3.weights.detection import check_family, is_h3_image
from ..h3.weights.folders import CheckpointFolder
from ..h3.weights.kinds import QKV_ORDERS, Kind
from ..h3.weights.opening import open_audio_vae, open_dit, open_text_encoder, open_video_vae
from ..h3.weights.parts import check_fit
from .host import catalogue
from .host.catalogue import Entry
from .host.clip import load_clip
from .host.model import load_model
from .host.vae import HostedAudioVae, HostedVideoVae
from .schema import RARE, fingerprint, output, schema

NODE_ID = "H3PackLoader"
VAE_SLOTS = {2: "vae", 3: "audio_vae"}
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
        return io.Combo.Input(name, _choices(PART_INPUTS[name]), tooltip=tooltip)

    return [
        part("diffusion_model", "FL2VA for text and keyframes, Ref2VA for references. Safetensors or GGUF."),
        part("text_encoder", "H3's Qwen3-VL-32B."),
        part("video_vae", "H3's video VAE, or a light one."),
        part("audio_vae", "H3's audio VAE."),
    ]


def _choices(kind: Kind) -> list[str]:
    others = [catalogue.DEMO, *catalogue.TINY] if kind is Kind.DIT else [_FROM_FOLDER]
    return [*catalogue.entries(kind), *others, NONE]


def check_parts(*names: str | None) -> bool | str:
    """Checks the names of the four parts for `validate_inputs`, and gives a line for each missing file.

    A linked input is None here, and is checked later.
    """
    lines = []
    for kind, name in zip(PART_INPUTS.values(), names, strict=True):
        choices = _choices(kind)
        if name is not None and name not in choices:
            lines.append(catalogue.why_unlisted(kind, name, choices))
    return "\n".join(lines) or True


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
            if kind is not Kind.AUDIO_VAE or not is_h3_image(found[Kind.DIT].path):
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


class _LeftOutError(H3Error, AttributeError):
    """The error for using a part set to none. An AttributeError too, since ComfyUI probes with `hasattr`."""


class _LeftOut:
    """A placeholder for a loader output that is set to none, which fails any node that uses it.

    ComfyUI's own blocker would end the run as a success.
    """

    def __init__(self, name: str) -> None:
        self._message = f"H3 Loader's {name} is none. Pick a file there, or connect another loader here."

    def __getattr__(self, _: str) -> NoReturn:
        raise _LeftOutError(self._message)


class Loader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id=NODE_ID,
            display_name="H3 Loader",
            description="Loads MiniMax H3's model, text encoder and two VAEs, in any layout and any mix.",
            inputs=[*part_inputs(), *reading_inputs()],
            outputs=[
                io.Model.Output("model", tooltip="For H3 Sampler, H3 LoRA or a stock sampler."),
                io.Clip.Output("clip", tooltip="The text encoder, for H3 Text Encode."),
                io.Vae.Output("vae", tooltip="The video VAE."),
                io.Vae.Output("audio_vae", tooltip="The audio VAE."),
            ],
        )

    @classmethod
    def validate_inputs(
        cls,
        diffusion_model: str | None = None,
        text_encoder: str | None = None,
        video_vae: str | None = None,
        audio_vae: str | None = None,
    ) -> bool | str:
        return check_parts(diffusion_model, text_encoder, video_vae, audio_vae)

    @classmethod
    def fingerprint_inputs(cls, tokenizer: str = AUTOMATIC, **names: str) -> object:
        def files() -> list[Path]:
            paths = {entry.checkpoint or entry.path for entry in picked_entries(names).values()}
            return sorted(filter(None, paths | {picked_tokenizer(tokenizer)}))

        return fingerprint(files, tokenizer, *(names[name] for name in PART_INPUTS))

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
        if Kind.DIT in parts and Kind.VIDEO_VAE in parts:
            vae = parts[Kind.VIDEO_VAE]
            check_family(vae.weights.path, vae.config.decoder.is_image, parts[Kind.DIT].config.is_image)
        loaders: list[Any] = [load_model, load_clip, HostedVideoVae, HostedAudioVae]
        loaded = [
            load(parts[kind]) if kind in parts else _LeftOut(name)
            for (name, kind), load in zip(PART_INPUTS.items(), loaders, strict=True)
        ]
        notes = []
        if names["diffusion_model"] == catalogue.DEMO:
            notes.append(DEMO_NOTE)
        elif names["diffusion_model"] in catalogue.TINY:
            notes.append("These weights are random: the picture and sound will be noise.")
        return output(*loaded, notes=notes)
