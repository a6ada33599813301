"""The inputs that H3 Train and H3 Fine-tune share, and the training request that is built from them."""

from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.distributed.rank_info import MOST_DEVICES
from ..h3.pipeline.model_options import ModelOptions
from ..h3.training.data.rows import Size
from ..h3.training.launch import RunRequest
from ..h3.training.run_folder import RunFolder
from ..h3.training.settings import LoraSettings
from .host import training as host
from .loader import AUTOMATIC, NONE, PART_INPUTS, picked_entries, picked_tokenizer, reading_inputs
from .schema import RARE, output


def run_name_input(default: str) -> io.Input:
    return io.String.Input(
        "run_name", default=default, tooltip="Its folder in output/loras. The same name resumes."
    )


def setting_inputs(kind: type[LoraSettings], names: Sequence[str], **options: Any) -> list[io.Input]:
    """Builds node inputs from training settings, in the order of `names`, which saved workflows depend on."""
    settings = {setting.name: setting for setting in fields(kind)}
    return [_input(settings[name], **options) for name in names]


def machine_inputs() -> list[io.Input]:
    return [
        *reading_inputs(),
        io.Float.Input(
            "weight_memory",
            default=-1,
            min=-1,
            max=1000,
            **RARE,
            tooltip="The most GB of weights to keep on the device. -1 keeps all that fit.",
        ),
        io.Boolean.Input(
            "allow_hybrid", default=False, **RARE, tooltip="FL2VA with references, or Ref2VA without."
        ),
        io.Boolean.Input(
            "allow_changes", default=False, **RARE, tooltip="Resume with other settings, data or files."
        ),
        io.Int.Input(
            "devices",
            default=1,
            min=1,
            max=MOST_DEVICES,
            **RARE,
            tooltip="GPUs that share the clips, from ComfyUI's own on.",
        ),
    ]


def lora_output() -> io.Output:
    return io.Combo.Output("lora_name", tooltip="For H3 LoRA, or the stock LoRA loader.")


def read_request(
    kind: type[LoraSettings], inputs: dict[str, Any], data: Path, folder: RunFolder, size: Size
) -> RunRequest:
    settings = kind(
        **{setting.name: inputs[setting.name] for setting in fields(kind) if setting.name in inputs}
    )
    return RunRequest(
        model=_model(inputs),
        data=data,
        out=folder.path,
        task=inputs.get("task", "auto"),
        size=size,
        settings=vars(settings),
        allow_hybrid=bool(inputs.get("allow_hybrid")),
        allow_changes=bool(inputs.get("allow_changes")),
        check=False,
        devices=inputs.get("devices", 1),
    )


def trained(folder: RunFolder, notes: list[str]) -> io.NodeOutput:
    name = str(Path(folder.path.name, folder.lora.name))  # with the system's own slash, as the host lists it
    result = output(name, notes=[*notes, f"The LoRA is {name}, in output/loras."])
    # Not under "images": the canvas would show the last preview a second time in their place.
    result.ui["plot"] = [host.as_output(folder.plot)]
    return result


def _input(setting: Field[Any], **options: Any) -> Any:
    meaning = setting.metadata["meaning"]
    options |= {"default": setting.default, "tooltip": f"{meaning[0].upper()}{meaning[1:]}."}
    if choices := setting.metadata.get("choices"):
        return io.Combo.Input(setting.name, list(choices), **options)
    low, high = setting.metadata["range"]
    if setting.type is float:
        return io.Float.Input(setting.name, min=low, max=high, step=low or 1e-4, **options)
    # The canvas would change a seed after each run, and a run with another seed does not resume.
    return io.Int.Input(setting.name, min=low, max=high, control_after_generate=False, **options)


def _model(inputs: dict[str, Any]) -> ModelOptions:
    if missing := [name for name in PART_INPUTS if inputs[name] == NONE]:
        raise H3Error(f"The input {missing[0]} is none, but training needs all four parts. Pick a file.")
    qkv_order, weight_memory = inputs.get("qkv_order", AUTOMATIC), inputs.get("weight_memory", -1)
    return host.model_options(
        **{kind.value: entry.path for kind, entry in picked_entries(inputs).items()},
        tokenizer=picked_tokenizer(inputs.get("tokenizer", AUTOMATIC)),
        qkv_order=None if qkv_order == AUTOMATIC else qkv_order,
        weight_memory=None if weight_memory < 0 else weight_memory,
    )
