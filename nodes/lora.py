"""H3 LoRA, the node that applies a LoRA to any H3 model."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.base.reporting import H3Error
from ..h3.weights.kinds import QKV_ORDERS, Kind
from ..h3.weights.lora.files import open_lora
from ..h3.weights.lora.pruned import open_time_embedding
from ..h3.weights.lora.stack import LoraChoice
from .host.catalogue import where_to_get
from .host.lora import apply_lora, find_lora, lora_names
from .loader import AUTOMATIC
from .schema import RARE, fingerprint, output, schema, verdict

NO_EMBEDDING = "none"


class Lora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="H3PackLora",
            display_name="H3 LoRA",
            description="Applies an H3 LoRA from any trainer. Chain several to stack them.",
            inputs=[
                io.Model.Input("model", tooltip="Any H3 model, quantised and pruned included."),
                io.Combo.Input(
                    "lora_name",
                    lora_names(),
                    tooltip="A known few-step LoRA also sets the steps, sigmas, shifts and solver.",
                ),
                io.Float.Input(
                    "strength", default=1.0, min=-100.0, max=100.0, step=0.01, tooltip="0 turns the LoRA off."
                ),
                io.Combo.Input(
                    "time_embedding",
                    [NO_EMBEDDING, *lora_names()],
                    default=NO_EMBEDDING,
                    optional=True,
                    tooltip="For a LoRA's AdaLN keys on a pruned model: h3_silu_temb_grid.safetensors.",
                ),
                io.Boolean.Input(
                    "skip_adaln",
                    default=False,
                    optional=True,
                    tooltip="Leave out AdaLN keys that the model cannot take. May weaken prompt following.",
                ),
                io.Combo.Input(
                    "qkv_order",
                    [AUTOMATIC, *QKV_ORDERS],
                    default=AUTOMATIC,
                    **RARE,
                    tooltip="Set it when asked: stacked if the LoRA was trained on a ComfyUI file, per-head "
                    "if on the original shards.",
                ),
            ],
            outputs=[io.Model.Output("model", tooltip="The model with this LoRA applied.")],
        )

    @classmethod
    def validate_inputs(cls, lora_name: str | None, time_embedding: str | None = None) -> bool | str:
        """Checks the LoRA's files before anything runs. A linked input is None here, and is checked later."""

        def check() -> None:
            if lora_name is not None:
                open_lora(_find(lora_name))
            if path := _find_embedding(time_embedding):
                open_time_embedding(path)

        return verdict(check)

    @classmethod
    def fingerprint_inputs(
        cls, lora_name: str | None, time_embedding: str | None = NO_EMBEDDING, **_: Any
    ) -> object:
        """Fingerprints the LoRA's files for ComfyUI's cache.

        A linked name, as from H3 Train, stands for the whole folder, so that the model can stay cached.
        """
        names = lora_names() if lora_name is None or time_embedding is None else [lora_name, time_embedding]
        return fingerprint(lambda: [find_lora(name, "lora_name") for name in names if name != NO_EMBEDDING])

    @classmethod
    def execute(
        cls,
        model: Any,
        lora_name: str,
        strength: float,
        time_embedding: str = NO_EMBEDDING,
        skip_adaln: bool = False,
        qkv_order: Any = AUTOMATIC,
    ) -> io.NodeOutput:
        path, embedding = _find(lora_name), _find_embedding(time_embedding)
        order = None if qkv_order == AUTOMATIC else qkv_order
        patched, notes = apply_lora(model, LoraChoice(path, strength, embedding, skip_adaln, order))
        return output(patched, notes=notes)


def _find(name: str) -> Path:
    """Finds the LoRA of this name. If it is missing and a known file, the refusal says where to get it."""
    try:
        return find_lora(name, "lora_name")
    except H3Error as error:
        raise H3Error(where_to_get(name, Kind.LORA, lora_names()) or str(error)) from None


def _find_embedding(name: str | None) -> Path | None:
    return None if name is None or name == NO_EMBEDDING else find_lora(name, "time_embedding")
