from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.diffusion.geometry import GROUP_FRAMES, MAX_FRAMES, STILL_FRAMES
from ..h3.distributed.child import Call
from ..h3.training.data.buckets import Limits
from ..h3.training.data.clips import TASKS, read_clips
from ..h3.training.data.demo_clips import write_novel_clips
from ..h3.training.launch import FinetuneRequest, finetune_lora
from ..h3.training.run_folder import FinetuneFolder
from ..h3.training.settings import FinetuneSettings
from .host import training as host
from .host.storage import own_folder
from .loader import part_inputs
from .schema import RARE, fingerprint, schema
from .training_inputs import lora_output, machine_inputs, read_request, run_name_input, setting_inputs, trained

DEMO_CLIPS = "demo clips (a zib, for the demo model)"
_USUAL = "iterations", "learning_rate", "rank", "guidance", "seed"
_RARE = "batch_size", "sound_weight", "held_out", "save_every", "keep_every", "sample_every", "sample_steps"


class Finetune(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        usual = Limits()
        return schema(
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
                run_name_input("h3_finetune"),
                io.Float.Input(
                    "megapixels",
                    default=usual.megapixels,
                    min=0,
                    max=8,
                    step=0.01,
                    tooltip="The most area of a clip, which keeps its own shape. 0 is H3's own 768p.",
                ),
                io.Int.Input(
                    "num_frames",
                    default=usual.frames,
                    min=STILL_FRAMES,
                    max=MAX_FRAMES,
                    step=GROUP_FRAMES,
                    tooltip="The most frames of a clip: 17k+5. A longer one is cut.",
                ),
                *setting_inputs(FinetuneSettings, _USUAL),
                io.Combo.Input(
                    "task",
                    list(TASKS),
                    **RARE,
                    tooltip="keyframes and first-and-last give each clip its own frames as keyframes.",
                ),
                *setting_inputs(FinetuneSettings, _RARE, **RARE),
                *machine_inputs(),
            ],
            outputs=[lora_output()],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, dataset: str, run_name: str, **_: Any) -> object:
        def files() -> list[Path]:
            return [_find(dataset), FinetuneFolder(host.run_path(run_name)).checkpoint]

        return fingerprint(files, dataset, run_name)

    @classmethod
    def execute(
        cls, dataset: str, caption: str, sample_prompts: str, run_name: str, **inputs: Any
    ) -> io.NodeOutput:
        folder, data = FinetuneFolder(host.run_path(run_name)), _find(dataset)
        (limits := Limits(megapixels=inputs["megapixels"], frames=inputs["num_frames"])).check()
        request = FinetuneRequest(
            **read_request(FinetuneSettings, inputs, data, folder, limits._asdict()),
            caption=caption,
            sample_prompts=[line.strip() for line in sample_prompts.split("\n") if line.strip()],
        )
        read_clips(data, request["task"], caption, within=host.input_folder())
        result = trained(folder, host.train_in_child(Call(finetune_lora, request), [folder.plot, folder.strip]))
        result.ui["samples"] = [host.as_output(path) for path in folder.samples(inputs["iterations"])]
        return result


def _find(dataset: str) -> Path:
    if dataset == DEMO_CLIPS:
        return write_novel_clips(own_folder() / "demo_clips")
    return host.find_dataset(dataset, host.clip_datasets())
