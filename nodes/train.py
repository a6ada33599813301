import tempfile
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.base.errors import H3Error
from ..h3.distributed.child import Call
from ..h3.request.shot import Shot
from ..h3.training.data.prompts import TASKS, read_dataset
from ..h3.training.data.rows import Size
from ..h3.training.grpo.rewards import DEFAULT_REWARD, HUB, MEASURES, MODELS, parse_rewards
from ..h3.training.launch import TrainingRequest, train_lora
from ..h3.training.run_folder import RewardFolder
from ..h3.training.settings import RewardSettings
from .host import training as host
from .loader import part_inputs
from .schema import RARE, ShotSocket, fingerprint, schema
from .training_inputs import lora_output, machine_inputs, read_request, run_name_input, setting_inputs, trained

TYPED = "the prompts below"
_USUAL = "iterations", "groups", "group_size", "steps", "learning_rate", "rank", "seed"
_RARE = "noise", "noise_level", "window", "updates", "clip_range", "kl_weight", "keep_every"


class Train(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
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
                    tooltip="A .txt, .csv or .jsonl in the input folder. Media go in its columns.",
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
                run_name_input("h3_run"),
                *setting_inputs(RewardSettings, _USUAL),
                io.Combo.Input("task", list(TASKS), **RARE, tooltip="What the dataset's images are."),
                *setting_inputs(RewardSettings, _RARE, **RARE),
                *machine_inputs(),
            ],
            outputs=[lora_output()],
            is_output_node=True,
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
            data = (
                _write_prompts(prompts, Path(scratch))
                if dataset == TYPED
                else host.find_dataset(dataset, host.datasets())
            )
            request = TrainingRequest(
                **read_request(RewardSettings, inputs, data, folder, _size(shot)), rewards=located
            )
            read_dataset(data, request["task"], within=host.input_folder())
            notes = host.train_in_child(Call(train_lora, request), [folder.plot])
        if dataset != TYPED and prompts.strip():
            notes.append(f"The typed prompts were not used, because the dataset is {dataset}.")
        return trained(folder, notes)


def _size(shot: Shot) -> Size:
    if shot.media or shot.sound is not None or shot.previous is not None:
        raise H3Error(
            "The shot holds pictures, sound or an earlier clip, but H3 Train takes only its size and length. "
            "Disconnect them. Keyframes and references go in the rows of a .jsonl dataset."
        )
    size = {"width": shot.shape.canvas.width, "height": shot.shape.canvas.height, "frames": shot.shape.frames}
    return size | {"allow_untrained_length": True}  # H3 Shot has checked that


def _write_prompts(prompts: str, folder: Path) -> Path:
    if not prompts.strip():
        raise H3Error("H3 Train has no prompts. Type one on each line, or pick a dataset.")
    (path := folder / "prompts.txt").write_bytes(prompts.encode(errors="surrogatepass"))
    return path
