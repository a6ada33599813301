"""The example workflows, and how to run one without the real weights."""

import copy
import json
import shutil
from pathlib import Path

import pytest

from comfyui_h3.h3.weights.opening import open_dit

from . import h3_image
from .loras import random_dit, random_lora, write_lora
from .model_files import AUDIO_VAE, DIT, QWEN, REFERENCE_DIT, TOKENIZER, VIDEO_VAE, tiny_in

EXAMPLES = Path(__file__).resolve().parents[2] / "example_workflows"
NAMES = sorted(path.stem for path in (EXAMPLES / "api").glob("*.json"))
RENDERS = [name for name in NAMES if name != "doctor"]  # those that end in a picture or a video
STILL_FRAMES = 5
_STAND_INS = {
    "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors": DIT,
    "diffusion_models/minimax_h3_ref2va_pruned_int8_convrot.safetensors": REFERENCE_DIT,
    "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors": QWEN,
    "vae/minimax_h3_video_vae_int8_convrot.safetensors": VIDEO_VAE,
    "vae/minimax_h3_audio_vae_fp32.safetensors": AUDIO_VAE,
}
_IMAGE_STAND_INS = {
    "diffusion_models/minimax_h3_image_pruned_int8_convrot.safetensors": h3_image.DIT,
    "vae/minimax_h3_image_vae_fp16.safetensors": h3_image.VAE,
}
_TURBO = "loras/minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16.safetensors"


def api_form(name):
    return json.loads((EXAMPLES / "api" / f"{name}.json").read_text(encoding="utf-8"))


def canvas_form(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text(encoding="utf-8"))


def shrunk(prompt):
    """The same graph with a small canvas, a short clip and two steps."""
    prompt = copy.deepcopy(prompt)
    widens = any("widen" in node["inputs"] for node in prompt.values())
    for node in prompt.values():
        kind, inputs = node["class_type"], node["inputs"]
        if kind == "H3PackShot" and not inputs["width"]:
            inputs |= {"width": 128 if widens else 96, "height": 64}
            if inputs.get("picture"):
                inputs["preset"] = "draft"  # which is sampled at that size
            elif inputs["num_frames"] != STILL_FRAMES:
                inputs |= {"num_frames": 22, "allow_untrained_length": True}
        if kind == "H3PackEdit" and inputs["end_time"]:
            inputs |= {"start_time": 0, "end_time": 0.5}
        if "widen" in inputs:
            inputs["widen"] = "2:1"
        if kind == "H3PackDecode" and "trim_to" in inputs:
            inputs["trim_to"] = 0
        if kind in ("H3PackExtend", "H3PackJoin"):
            inputs["overlap"] = STILL_FRAMES
        if kind == "H3PackTrain":
            inputs |= {"iterations": 1, "steps": 2}
        if kind == "H3PackFinetune":
            inputs |= {"iterations": 1, "num_frames": STILL_FRAMES}
        if (
            kind == "H3PackSampler"
            and isinstance(inputs["steps"], int)
            and not _samples_a_picture(prompt, inputs)
        ):
            inputs["steps"] = min(inputs["steps"] or 2, 2)
    return prompt


def _samples_a_picture(prompt, inputs):
    return "h3_image" in prompt[inputs["model"][0]]["inputs"].get("diffusion_model", "")


@pytest.fixture(scope="module")
def example_models(server, tmp_path_factory):
    """The tiny checkpoint under the names of the files that the examples ask for."""
    tiny_models, models = tiny_in("comfy", tmp_path_factory), server.base / "models"
    for name, source in _STAND_INS.items():
        (models / name).parent.mkdir(exist_ok=True)
        shutil.copy2(tiny_models / source, models / name)
    for name, source in _IMAGE_STAND_INS.items():
        shutil.copy2(h3_image.both_in(tmp_path_factory) / source, models / name)
    shutil.copytree(tiny_models / TOKENIZER, models / TOKENIZER)
    (models / _TURBO).parent.mkdir(exist_ok=True)
    write_lora(models / _TURBO, random_lora(random_dit(open_dit(tiny_models / DIT).config), only="mlp"))
    yield
    shutil.rmtree(models / TOKENIZER)
    for name in *_STAND_INS, *_IMAGE_STAND_INS, _TURBO:
        (models / name).unlink()
