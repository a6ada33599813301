from pathlib import Path
from typing import Any, NoReturn

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.weights.demo import DEMO_NOTE
from ..h3.weights.kinds import Kind
from ..h3.weights.opening import open_audio_vae, open_dit, open_text_encoder, open_video_vae
from ..h3.weights.parts import check_fit
from .host import catalogue
from .host.clip import load_clip
from .host.model import load_model
from .host.vae import HostedAudioVae, HostedVideoVae
from .schema import fingerprint, output, schema
from .weight_inputs import AUTOMATIC, PART_INPUTS, part_inputs, picked_entries, picked_tokenizer, reading_inputs

NODE_ID = "H3PackLoader"
VAE_SLOTS = {2: "video", 3: "audio"}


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
    def fingerprint_inputs(cls, tokenizer: str = AUTOMATIC, **names: str) -> object:
        def files() -> list[Path]:
            paths = {entry.extent for entry in picked_entries(names).values()} | {picked_tokenizer(tokenizer)}
            return sorted(filter(None, paths))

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
        loaders: list[Any] = [load_model, load_clip, HostedVideoVae, HostedAudioVae]
        loaded = [
            load(parts[kind]) if kind in parts else _LeftOut(name)
            for (name, kind), load in zip(PART_INPUTS.items(), loaders, strict=True)
        ]
        notes = dict.fromkeys(catalogue.TINY, "These weights are random: the picture and sound will be noise.")
        note = (notes | {catalogue.DEMO: DEMO_NOTE}).get(names["diffusion_model"])
        return output(*loaded, notes=[note] if note else [])


NODES = [Loader]
