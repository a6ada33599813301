"""H3 Fine-tune in real ComfyUI, and its LoRA in the stock loader."""

from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.training.plots import loss_curves
from comfyui_h3.h3.training.settings import FinetuneSettings
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.graphs import FROM_FOLDER, TINY
from support.compare import assert_matches
from support.model_files import single_file_tensors
from support.training import read_lines, write_clips

INPUTS = {
    "diffusion_model": TINY,
    **dict.fromkeys(("text_encoder", "video_vae", "audio_vae"), FROM_FOLDER),
    **{"dataset": "微调/clips", "caption": "", "sample_prompts": "A kite.\n\nRain.", "run_name": "微调 1"},
    **{"megapixels": 0.26, "num_frames": 39, "iterations": 2, "learning_rate": 0.01, "rank": 4, "seed": 0},
    "sample_steps": 1,
}


@pytest.fixture(scope="module")
def node(comfyui):
    import folder_paths

    from comfyui_h3.nodes.training import Finetune

    folder_paths.add_model_folder_path("loras", str(comfyui / "output" / "loras"))  # as the server does
    write_clips(comfyui / "input" / "微调" / "clips")
    return Finetune


@pytest.mark.slow
def test_it_gives_its_plot_and_samples_and_stock_comfyui_applies_its_lora(node, comfyui, tiny, tmp_path):
    import comfy.sd
    from nodes import LoraLoaderModelOnly

    result = node.execute(**INPUTS)
    (plot,), rows = result.ui["training"], read_lines(comfyui / "output/loras/微调 1/metrics.jsonl")
    assert len(rows) == 2 and plot["frames"]["filename"] == "samples.png"
    for curve, metric in ("loss", "loss"), ("held_out", "held_out_loss"):
        assert plot["curves"][curve] == [(row["iteration"], row[metric]) for row in rows]
    assert [sample["filename"] for sample in result.ui["samples"]] == ["00002-1.mp4", "00002-2.mp4"]

    save_file(
        weights := single_file_tensors(CheckpointFolder(tiny).dit()), path := tmp_path / "dit.safetensors"
    )
    lora = load_file(comfyui / "output" / "loras" / result[0])
    with torch.inference_mode():
        (model,) = LoraLoaderModelOnly().load_lora_model_only(
            comfy.sd.load_diffusion_model(str(path)), result[0], 1
        )
        assert len(model.patches) == 8
        for key in model.patches:
            base = weights[key.removeprefix("diffusion_model.")]
            down, up = (lora[key.replace(".weight", f".lora_{side}.weight")] for side in "AB")
            assert_matches(
                model.patch_weight_to_device(key, return_weight=True), base + up @ down, 1e-6, control=base
            )


@pytest.mark.slow
def test_its_warnings_come_before_training_and_a_cancel_saves_and_says_so(node, comfyui, monkeypatch):
    import comfy.model_management as host

    def hook(done, total, preview, node_id=None):
        if total == 1000:
            shown_in_training.append(shown[-1])
            if done >= 14:  # ComfyUI drops updates that come quickly
                host.interrupt_current_processing()

    clips, shown, shown_in_training = write_clips(comfyui / "input" / "misnamed"), [], []
    (clips / "1.txt").rename(clips / "one.txt")
    monkeypatch.setattr("comfyui_h3.nodes.schema.show_notes", lambda lines: shown.append("\n".join(lines)))
    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", hook)
    changes = {"dataset": "misnamed", "caption": "A.", "run_name": "cancelled", "iterations": 1000}
    with pytest.raises(host.InterruptProcessingException):
        node.execute(**INPUTS | changes | {"save_every": 1000})
    assert shown_in_training[0].count("one.txt") == 1
    done = len(read_lines(comfyui / "output" / "loras" / "cancelled" / "metrics.jsonl"))
    assert done >= 14 and f"Stopped after iteration {done} of 1000, which is saved." in shown[-1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dataset": "../output"}, "not in ComfyUI's input folder"),
        ({"dataset": "outside.csv"}, "line 2: .* not a relative path within"),
        ({"run_name": "../elsewhere"}, "not a folder's name"),
        ({"num_frames": 40}, "17k\\+5"),
        ({"sample_prompts": "A kite.\noverall_soundscape: Wind."}, "line 2: overall_soundscape belongs"),
    ],
)
def test_a_bad_input_is_refused_before_any_child_starts(node, comfyui, monkeypatch, change, words):
    (comfyui / "beyond.png").touch()
    (comfyui / "input" / "outside.csv").write_text("image,prompt\n../beyond.png,A.")
    monkeypatch.delattr("comfyui_h3.nodes.host.training.train_in_child")
    with pytest.raises(H3Error, match=words):
        node.execute(**INPUTS | change)


@pytest.mark.parametrize(("iterations", "points"), [(2, 2), (10, 9), (19, 16), (100, 91), (100_000, 197)])
def test_a_run_of_any_length_has_a_curve_that_ends_at_its_last_iteration(iterations, points):
    curve = loss_curves([{"loss": float(at)} for at in range(1, iterations + 1)])["loss"]
    span = min(curve) if iterations <= 200 else iterations // 50
    assert len(curve) == points and curve[iterations] == iterations - (span - 1) / 2


def test_every_setting_is_an_input(node):
    assert {each.name for each in fields(FinetuneSettings)} <= {each.id for each in node.define_schema().inputs}
