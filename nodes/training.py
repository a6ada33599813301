"""The nodes that train a LoRA: H3 Train and H3 Fine-tune."""

import tempfile
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.base.reporting import H3Error, Note
from ..h3.base.writing import whole_file
from ..h3.diffusion.geometry import DEFAULT_FRAMES, MAX_FRAMES
from ..h3.pipeline.model_options import ModelOptions
from ..h3.request.shot import Shot
from ..h3.request.shot_list import check_prompts, typed_shot_list
from ..h3.training.data.clips import read_clips
from ..h3.training.data.demo_clips import write_novel_clips
from ..h3.training.data.prompts import Size, read_dataset
from ..h3.training.grpo.rewards import DEFAULT_REWARD, HUB, MEASURES, MODELS, parse_rewards
from ..h3.training.launch import Request
from ..h3.training.request import FinetuneRequest, RewardRequest, RunRequest
from ..h3.training.run_folder import FinetuneFolder, RewardFolder, RunFolder
from .host import training as host
from .host.storage import as_output, own_folder
from .loader import AUTOMATIC, NONE, PART_INPUTS, part_inputs, picked_entries, picked_tokenizer, reading_inputs
from .prompt import TYPED, list_inputs
from .schema import RARE, Notes, ShotSocket, fingerprint, frames_input, option_inputs, output, schema

_REWARD_USUAL = "iterations", "groups", "group_size", "steps", "learning_rate", "rank", "seed"
_REWARD_RARE = "task", "noise", "noise_level", "window", "updates", "clip_range", "kl_weight", "keep_every"
DEMO_CLIPS = "demo clips (a zib, for the demo model)"
_FINETUNE_USUAL = "iterations", "learning_rate", "rank", "guidance", "seed"
_FINETUNE_RARE = (
    "batch_size",
    "sound_weight",
    "held_out",
    "save_every",
    "keep_every",
    "sample_every",
    "sample_steps",
)


def _run_name_input(default: str) -> io.Input:
    return io.String.Input(
        "run_name", default=default, tooltip="Its folder in output/loras. The same name resumes."
    )


def _training_schema(inputs: list[io.Input], **definition: Any) -> io.Schema:
    """Builds a training node's schema, with the last inputs and the output that both nodes have."""
    shared = [
        *reading_inputs(),
        io.Float.Input(
            "weight_memory",
            default=-1,
            min=-1,
            max=1000,
            **RARE,
            tooltip="The most GB of weights to keep on the device. -1 keeps all that fit.",
        ),
        *option_inputs(RunRequest, ["allow_hybrid", "allow_changes"], **RARE),
        *option_inputs(
            ModelOptions, ["devices"], **RARE, tooltip="GPUs that share the clips, from ComfyUI's own on."
        ),
    ]
    lora = io.Combo.Output("lora_name", tooltip="For H3 LoRA, or the stock LoRA loader.")
    return schema(inputs=inputs + shared, outputs=[lora], is_output_node=True, **definition)


def _train(request: Request, folder: RunFolder, notes: Notes) -> io.NodeOutput:
    """Trains, and returns a training node's result: its LoRA's name, its notes and its plot."""
    checked = set(notes)

    def note(line: str) -> None:
        if line not in checked:  # the child process checks the dataset again
            notes.append(line)

    plot = host.train_in_child(request, folder, note)
    name = str(Path(folder.path.name, folder.lora.name))  # with the system's own slash, as the host lists it
    notes.append(f"The LoRA is {name}, in output/loras.")
    result = output(name, notes=notes)
    result.ui |= {"plot": [as_output(folder.plot)], "training": [plot]}
    return result


def _run_options(inputs: dict[str, Any], data: Path, folder: RunFolder) -> dict[str, Any]:
    """Returns a training node's inputs as the options of a request, with its model's files by their paths."""
    if missing := [name for name in PART_INPUTS if inputs[name] == NONE]:
        raise H3Error(f"The input {missing[0]} is none, but training needs all four parts. Pick a file.")
    qkv_order, weight_memory = inputs.get("qkv_order", AUTOMATIC), inputs.get("weight_memory", -1)
    model = host.model_options(
        **{kind.value: entry.path for kind, entry in picked_entries(inputs).items()},
        tokenizer=picked_tokenizer(inputs.get("tokenizer", AUTOMATIC)),
        qkv_order=None if qkv_order == AUTOMATIC else qkv_order,
        weight_memory=None if weight_memory < 0 else weight_memory,
        devices=inputs.get("devices", 1),
    )
    return inputs | vars(model) | {"data": data, "out": folder.path}


class Train(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _training_schema(
            node_id="H3PackTrain",
            display_name="H3 Train",
            description="Trains a LoRA from rewards with FlowGRPO. After a cancel, run it again to go on.",
            inputs=[
                ShotSocket.Input("shot", tooltip="The canvas and length of every clip. Keep them small."),
                *part_inputs(),
                *list_inputs("dataset", "A .txt, .csv or .jsonl in the input folder. Media go in its columns."),
                io.String.Input(
                    "rewards",
                    default=DEFAULT_REWARD,
                    multiline=True,
                    tooltip=f"One on each line: name, name:weight or name=model. {', '.join(MEASURES)} "
                    f"need no model; {', '.join(MODELS)} need a folder in models/{host.REWARD_MODELS}, or "
                    f"{HUB}OWNER/NAME to download one.",
                ),
                _run_name_input("h3_run"),
                *option_inputs(RewardRequest, _REWARD_USUAL),
                *option_inputs(RewardRequest, _REWARD_RARE, **RARE),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, dataset: str, run_name: str, **_: Any) -> object:
        def files() -> list[Path]:
            data = [] if dataset == TYPED else [host.find_dataset(dataset, host.datasets())]
            return [*data, RewardFolder(host.run_path(run_name)).checkpoint]

        return fingerprint(files, dataset, run_name)

    @classmethod
    def execute(
        cls, shot: Shot, dataset: str, prompts: str, rewards: str, run_name: str, **inputs: Any
    ) -> io.NodeOutput:
        folder = RewardFolder(host.run_path(run_name))
        choices = parse_rewards([line for line in rewards.splitlines() if line.strip()])
        located = [str(host.located(choice)) for choice in choices]
        with tempfile.TemporaryDirectory() as scratch:
            if dataset == TYPED:
                data = _write_prompts(prompts, Path(scratch))
            else:
                data = host.find_dataset(dataset, host.datasets())
            request = RewardRequest.among(
                _run_options(inputs, data, folder) | _size(shot) | {"rewards": located}
            )
            notes = Notes()
            read_dataset(data, request.task, within=host.input_folder(), note=notes.append)
            if dataset != TYPED and prompts.strip():
                notes.append(f"The typed prompts are not used, because the dataset is {dataset}.")
            return _train(request, folder, notes)


def _size(shot: Shot) -> Size:
    if shot.media or shot.sound is not None or shot.placement.VERB:
        raise H3Error(
            "The shot holds pictures, sound or an earlier clip, but H3 Train takes only its size and length. "
            "Disconnect them. Keyframes and references go in the rows of a .jsonl dataset."
        )
    size = {
        "width": shot.shape.canvas.width,
        "height": shot.shape.canvas.height,
        "num_frames": shot.shape.frames,
    }
    return size | {"allow_untrained_length": True}  # H3 Shot has checked that


def _write_prompts(prompts: str, folder: Path) -> Path:
    if not prompts.strip():
        raise H3Error("H3 Train has no prompts. Type one on each line, or pick a dataset.")
    path = folder / "prompts.txt"
    with whole_file(path) as file:
        file.write(prompts.encode(errors="surrogatepass"))
    return path


class Finetune(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _training_schema(
            node_id="H3PackFinetune",
            display_name="H3 Fine-tune",
            description="Trains a LoRA on your own clips and stills. After a cancel, run it again to go on.",
            inputs=[
                *part_inputs(),
                io.Combo.Input(
                    "dataset",
                    [*host.clip_datasets(), DEMO_CLIPS],
                    tooltip="A folder in the input folder, with a .txt beside each clip; or a .jsonl or .csv.",
                ),
                io.String.Input("caption", tooltip="For the clips that have none."),
                io.String.Input(
                    "sample_prompts",
                    multiline=True,
                    tooltip="One on each line, for the sample clips. Empty: the first clip's caption.",
                ),
                _run_name_input("h3_finetune"),
                *option_inputs(FinetuneRequest, ["megapixels"], min=0, max=8, step=0.01),
                frames_input(
                    "num_frames",
                    DEFAULT_FRAMES,
                    MAX_FRAMES,
                    "The most frames of a clip: 17k+5. A longer one is cut.",
                ),
                *option_inputs(FinetuneRequest, _FINETUNE_USUAL),
                *option_inputs(FinetuneRequest, ["task", *_FINETUNE_RARE], **RARE),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, dataset: str, run_name: str, **_: Any) -> object:
        def files() -> list[Path]:
            return [_find(dataset), FinetuneFolder(host.run_path(run_name)).checkpoint]

        return fingerprint(files, dataset, run_name)

    @classmethod
    def execute(cls, dataset: str, sample_prompts: str, run_name: str, **inputs: Any) -> io.NodeOutput:
        folder, data = FinetuneFolder(host.run_path(run_name)), _find(dataset)
        notes = Notes()
        prompts = _sample_prompts(sample_prompts, notes.append)
        request = FinetuneRequest.among(_run_options(inputs, data, folder) | {"sample_prompts": prompts})
        request.limits.check()
        read_clips(data, request.task, request.caption, within=host.input_folder(), note=notes.append)
        result = _train(request, folder, notes)
        result.ui["samples"] = [as_output(path) for path in folder.samples(inputs["iterations"])]
        return result


def _sample_prompts(typed: str, note: Note) -> list[str]:
    rows = typed_shot_list(typed, note, ["prompt"]) if typed.strip() else []
    check_prompts(rows)
    return [row.keywords["prompt"] for row in rows]


def _find(dataset: str) -> Path:
    if dataset == DEMO_CLIPS:
        return write_novel_clips(own_folder() / "demo_clips")
    return host.find_dataset(dataset, host.clip_datasets())
