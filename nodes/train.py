import tempfile
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.distributed.rank_info import MOST_DEVICES
from ..h3.pipeline.model_options import ModelOptions
from ..h3.request.shot import Shot
from ..h3.training.dataset import TASKS, read_dataset
from ..h3.training.launch import TrainingRequest
from ..h3.training.rewards import DEFAULT_REWARD, HUB, MEASURES, MODELS, parse_rewards
from ..h3.training.rows import Size
from ..h3.training.run_folder import RunFolder
from ..h3.training.settings import Settings
from .host import training as host
from .schema import RARE, ShotSocket, fingerprint, output, schema
from .weight_inputs import (
    AUTOMATIC,
    NONE,
    PART_INPUTS,
    part_inputs,
    picked_entries,
    picked_tokenizer,
    reading_inputs,
)

TYPED = "the prompts below"
# Named here, in the order that saved workflows hold them. The rest of each input is `Settings`' own.
_USUAL = "iterations", "groups", "group_size", "steps", "learning_rate", "rank", "seed"
_RARE = "noise", "noise_level", "window", "updates", "clip_range", "kl_weight", "keep_every"


class Train(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        settings = {setting.name: setting for setting in fields(Settings)}
        return schema(
            node_id="H3PackTrain",
            display_name="H3 Train",
            description="Trains a LoRA from rewards with FlowGRPO. After a cancel, run it again to go on.",
            inputs=[
                ShotSocket.Input("shot", tooltip="The canvas and length of every clip. Keep them small."),
                *part_inputs(),
                io.Combo.Input(
                    "dataset",
                    [TYPED, *host.datasets()],
                    tooltip="A .jsonl or .txt in the input folder. Keyframes and references need a .jsonl.",
                ),
                io.String.Input(
                    "prompts", multiline=True, tooltip="One on each line, unless a file is picked."
                ),
                io.String.Input(
                    "rewards",
                    default=DEFAULT_REWARD,
                    multiline=True,
                    tooltip=f"One on each line: name, name:weight or name=model. {', '.join(MEASURES)} "
                    f"need no model; {', '.join(MODELS)} need a folder in models/{host.REWARD_MODELS}, or "
                    f"{HUB}OWNER/NAME to download one.",
                ),
                io.String.Input(
                    "run_name", default="h3_run", tooltip="Its folder in output/loras. The same name resumes."
                ),
                *(_input(settings[name]) for name in _USUAL),
                io.Combo.Input("task", list(TASKS), **RARE, tooltip="What the dataset's images are."),
                *(_input(settings[name], **RARE) for name in _RARE),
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
            ],
            outputs=[io.Combo.Output("lora_name", tooltip="For H3 LoRA, or the stock LoRA loader.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, dataset: str, run_name: str, **_: Any) -> object:
        def files() -> list[Path]:
            data = [] if dataset == TYPED else [host.find_dataset(dataset)]
            return [*data, RunFolder(host.run_path(run_name)).checkpoint]

        return fingerprint(files, dataset, run_name)

    @classmethod
    def execute(
        cls, shot: Shot, dataset: str, prompts: str, rewards: str, run_name: str, **inputs: Any
    ) -> io.NodeOutput:
        folder, task = RunFolder(host.run_path(run_name)), inputs.get("task", TASKS[0])
        settings = Settings(**{name: inputs[name] for name in (*_USUAL, *_RARE) if name in inputs})
        choices = parse_rewards([line for line in rewards.splitlines() if line.strip()])
        located, size, model = [str(host.located(choice)) for choice in choices], _size(shot), _model(inputs)
        with tempfile.TemporaryDirectory() as scratch:
            data = _write_prompts(prompts, Path(scratch)) if dataset == TYPED else host.find_dataset(dataset)
            read_dataset(data, task, within=host.input_folder())
            request = TrainingRequest(
                model=model,
                data=data,
                out=folder.path,
                task=task,
                rewards=located,
                size=size,
                settings=vars(settings),
                allow_hybrid=bool(inputs.get("allow_hybrid")),
                allow_changes=bool(inputs.get("allow_changes")),
                check=False,
                devices=inputs.get("devices", 1),
            )
            notes = host.train_in_child(request, folder.plot)
        if dataset != TYPED and prompts.strip():
            notes.append(f"The typed prompts were not used, because the dataset is {dataset}.")
        name = str(Path(run_name, folder.lora.name))  # with the system's own slash, as the host lists it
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


def _size(shot: Shot) -> Size:
    if shot.media or shot.sound is not None or shot.previous is not None:
        raise H3Error(
            "The shot holds pictures, sound or an earlier clip, but H3 Train takes only its size and length. "
            "Disconnect them. Keyframes and references go in the rows of a .jsonl dataset."
        )
    size = {"width": shot.shape.canvas.width, "height": shot.shape.canvas.height, "frames": shot.shape.frames}
    return size | {"allow_untrained_length": True}  # H3 Shot has checked that


def _model(inputs: dict[str, Any]) -> ModelOptions:
    if missing := [name for name in PART_INPUTS if inputs[name] == NONE]:
        raise H3Error(f"H3 Train's {missing[0]} is none, but training needs all four parts. Pick a file.")
    qkv_order, weight_memory = inputs.get("qkv_order", AUTOMATIC), inputs.get("weight_memory", -1)
    return host.model_options(
        **{kind.value: entry.path for kind, entry in picked_entries(inputs).items()},
        tokenizer=picked_tokenizer(inputs.get("tokenizer", AUTOMATIC)),
        qkv_order=None if qkv_order == AUTOMATIC else qkv_order,
        weight_memory=None if weight_memory < 0 else weight_memory,
    )


def _write_prompts(prompts: str, folder: Path) -> Path:
    if not prompts.strip():
        raise H3Error("H3 Train has no prompts. Type one on each line, or pick a dataset.")
    (path := folder / "prompts.txt").write_bytes(prompts.encode(errors="surrogatepass"))
    return path


NODES = [Train]
