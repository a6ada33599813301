"""H3 Train in real ComfyUI, and the LoRA that it makes in each loader."""

import re
from dataclasses import fields
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.media.pictures import Picture
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.training.checkpoint import Learner
from comfyui_h3.h3.training.policy import Policy
from comfyui_h3.h3.training.settings import RewardSettings
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.harness.graphs import FROM_FOLDER, TINY
from comfyui_h3.harness.pictures import picture
from support import loras, model_files, networks
from support.compare import assert_matches
from support.model_files import single_file_tensors
from support.networks import CPU
from support.samplers import run_sampler
from support.training import ROWS, read_lines, write_media, write_rows

SHOT = plan_shot(width=64, height=32, frames=5)
INPUTS = {
    "shot": SHOT,
    "diffusion_model": TINY,
    **dict.fromkeys(("text_encoder", "video_vae", "audio_vae"), FROM_FOLDER),
    **{"dataset": "训练/rows.jsonl", "prompts": "", "rewards": "motion\n\nsharpness:0.5", "run_name": "风筝 1"},
    **{"iterations": 2, "groups": 1, "group_size": 2, "steps": 3, "learning_rate": 0.01, "rank": 4, "seed": 0},
}


@pytest.fixture(scope="module")
def node(comfyui):
    import folder_paths

    from comfyui_h3.nodes.training import Train

    folder_paths.add_model_folder_path("loras", str(comfyui / "output" / "loras"))  # as the server does
    write_rows(write_media(comfyui / "input" / "训练") / "rows.jsonl", ROWS["keyframes"])
    return Train


@pytest.fixture(scope="module")
def model_file(tiny, tmp_path_factory):
    save_file(
        single_file_tensors(CheckpointFolder(tiny).dit()),
        path := tmp_path_factory.mktemp("dit") / "a.safetensors",
    )
    return path


@pytest.fixture(scope="module")
def trained(node, model_file, comfyui):
    """A run that is cancelled as soon as its second iteration is under way, and what the host saw of it."""
    import comfy.model_management as host
    import comfy.sd

    seen = {"before": set(psutil.Process().children()), "progress": []}

    def hook(done, total, preview, node_id=None):
        seen["progress"].append((done, total))

    def show_status(line):
        if line and line.startswith("Iteration 2"):
            seen["status"], seen["loaded"] = line, host.loaded_models()
            seen["children"] = set(psutil.Process().children()) - seen["before"]
            host.interrupt_current_processing()

    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        host.load_models_gpu([model := comfy.sd.load_diffusion_model(str(model_file))])
        assert model in host.loaded_models()
        patch.setattr("comfy.utils.PROGRESS_BAR_HOOK", hook)
        patch.setattr("comfyui_h3.nodes.host.training_view.show_status", show_status)
        with pytest.raises(host.InterruptProcessingException):
            node.execute(**INPUTS | {"iterations": 1000})
        patch.undo()
        seen["done"] = len(read_lines(comfyui / "output" / "loras" / INPUTS["run_name"] / "metrics.jsonl"))
        seen["result"] = node.execute(**INPUTS | {"iterations": seen["done"] + 1})
    return seen


@pytest.fixture(scope="module")
def policies(trained, comfyui, tiny):
    """The policy as training left it, from the checkpoint and not from the export, and a weaker one."""
    dit = networks.dit(tiny)
    learner = Learner(dit, RewardSettings(rank=4), CPU)
    learner.restore(model_files.read(comfyui / "output" / "loras" / "风筝 1" / "checkpoint.h3train")[0])
    weaker = {name: update.times(0.8) for name, update in learner.adapter.items()}
    return [Policy(dit, adapter, SamplerSettings(2, seed=3), CPU) for adapter in (learner.adapter, weaker)]


@pytest.mark.slow
def test_it_trains_alone_shows_its_time_left_and_ends_on_cancel(trained):
    assert trained["loaded"] == []
    assert re.fullmatch(r"Iteration 2 of 1000, with [\d:]+ left\.", trained["status"])
    assert trained["progress"][-1][1] == 4000
    (child,) = trained["children"]
    assert not child.is_running()


@pytest.mark.slow
def test_running_it_again_goes_on(trained, comfyui):
    ui = trained["result"].ui
    (plot,) = ui["plot"]
    folder = comfyui / plot["type"] / plot["subfolder"]
    assert (folder / plot["filename"]).exists()
    done = trained["done"]
    assert [at for at, _ in ui["training"][0]["curves"]["reward"]] == list(range(1, done + 2))
    assert f"Resuming after iteration {done} of {done + 1}." in ui["notes"]
    assert [(row["iteration"], "reward/motion" in row) for row in read_lines(folder / "metrics.jsonl")] == [
        (number + 1, True) for number in range(done + 1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["H3 LoRA", "stock"])
def test_comfyui_applies_the_lora(trained, policies, model_file, loader):
    import comfy.sd
    from comfy.nested_tensor import NestedTensor
    from nodes import LoraLoaderModelOnly

    from comfyui_h3.nodes.host.model import load_model
    from comfyui_h3.nodes.lora import Lora
    from comfyui_h3.nodes.sampler import Sampler

    name, text, empty = trained["result"][0], loras.inputs(32)[1], Latents.empty(SHOT.shape)

    def sampled(policy):
        refined = policy.prompt(text, [], SHOT.shape).text
        return run_sampler(
            policy.sampler, empty, [], lambda *_: partial(policy.velocity, text=refined, noised=[])
        )

    with torch.inference_mode():
        if loader == "stock":
            base = comfy.sd.load_diffusion_model(str(model_file))
            (model,) = LoraLoaderModelOnly().load_lora_model_only(base, name, 1.0)
        else:
            model = Lora.execute(load_model(open_dit(model_file)), name, 1.0)[0]
        inputs = [[text.states[None], {}]], {"samples": NestedTensor(tuple(empty))}
        theirs = Sampler.execute(model, *inputs, steps=2, seed=3, resume=False)[0]["samples"].unbind()
        assert_matches(sampled(policies[0]), theirs, 1e-4, control=sampled(policies[1]))
        comfy.model_management.unload_all_models()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"run_name": "../elsewhere"}, "not a folder's name"),
        ({"dataset": "../output/a.txt"}, "not in ComfyUI's input folder"),
        ({"dataset": "outside.jsonl"}, "line 1: .* not a relative path within"),
        ({"dataset": "the prompts below"}, "has no prompts"),
        (
            {"dataset": "the prompts below", "prompts": "A.\noverall_soundscape: B."},
            "prompts.txt, line 2: overall",
        ),
        ({"dataset": "the prompts below", "prompts": "positive: A.\n---"}, "line 1: it starts with a label"),
        ({"rewards": "os:system"}, "no reward called 'os'"),
        ({"rewards": "clip=../../input"}, "not a folder in"),
        ({"audio_vae": "none"}, "needs all four parts"),
        ({"group_size": 1}, "use 2"),
        ({"shot": plan_shot(first_frame=Picture("A keyframe", picture(64, 32)))}, "only its size and length"),
    ],
)
def test_a_bad_input_is_refused_before_any_child_starts(node, comfyui, monkeypatch, change, words):
    picture(64, 32).save(comfyui / "outside.png")
    write_rows(comfyui / "input" / "outside.jsonl", {"prompt": "A.", "image": "../outside.png"})
    monkeypatch.delattr("comfyui_h3.nodes.host.training.train_in_child")
    with pytest.raises(H3Error, match=words):
        node.execute(**INPUTS | change)


def test_every_setting_is_an_input(node):
    assert {setting.name for setting in fields(RewardSettings)} <= {
        each.id for each in node.define_schema().inputs
    }
