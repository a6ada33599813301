"""A damaged or foreign file gets one message with its name and the cause, before any weight is read."""

import json
import shutil

import pytest
import torch

from comfyui_h3.h3.weights.tensor_files import StoredTensor
from support import model_files as files
from support.command import refusal
from support.model_files import int8, marker, rewrite

LAYER = "blocks.1.mlp.fc1"
LARGEST_FACT = 32_800  # bytes of the largest tensor that opening reads: a pruned file's time table


@pytest.fixture
def generate(models, tmp_path, monkeypatch):
    def read(stored):
        assert stored.size <= LARGEST_FACT and not stored.name.endswith(".weight"), stored.name
        return really_read(stored)

    really_read = StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", read)
    return lambda *flags: refusal(
        "generate", "--prompt=A kite.", "-o", tmp_path / "out.mp4", "--model", models, *flags
    )


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def holding(name, tensor):
    return lambda tensors: tensors | {name: tensor}


def described(**description):
    return holding(f"{LAYER}.comfy_quant", marker(**description)["comfy_quant"])


def test_the_guard_on_reading_trips_on_a_sound_request(generate):
    with pytest.raises(AssertionError, match="weight"):
        generate()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (lambda data: b"GGUF\x03\0\0\0" + b"\xff" * 64, "damaged header"),
        (lambda data: b"PK\x03\x04" + bytes(64), "pickle"),
        (lambda data: (10**8 + 1).to_bytes(8, "little") + data[8:], "over 100 MB"),
        (lambda data: data[:20] + b"\0" + data[21:], "damaged header"),
    ],
)
def test_a_bad_download(models, generate, tmp_path, damage, cause):
    path = tmp_path / "models/diffusion_models/下载 h3.safetensors"
    path.parent.mkdir(parents=True)
    path.write_bytes(damage((models / files.DIT).read_bytes()))
    for message in generate("--dit", path), generate("--model", tmp_path / "models"), refusal("inspect", path):
        assert str(path) in message and cause in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([without(f"{LAYER}.weight")], f"lacks the tensor {LAYER}.weight"),
        ([without("audio_patch_proj.weight")], "lacks the tensor audio_patch_proj.weight"),
        ([holding(f"{LAYER}.weight", torch.zeros(3, 3))], "has shape [3, 3]"),
        ([holding("blocks.0.attn.q_norm.weight", torch.zeros(3, 3))], "has shape [3, 3]"),
        ([holding("extra.weight", torch.zeros(1))], "such as extra.weight"),
        ([without("audio")], "H3-Image"),
        ([holding("blocks.0.attn.to_gate_compress.weight", torch.zeros(128, 64))], "lacks the tensor"),
        ([holding("time_embedder.table", torch.zeros(1025, 8))], "pruned H3 in diffusers' layout"),
        ([holding("final_layer.video_out.weight", torch.zeros(4 * 96, 64))], "has shape"),
        (
            [int8, described(format="awq_w4a16")],
            f"{LAYER} as awq_w4a16, which H3 Pack does not read. In ComfyUI",
        ),
        (
            [holding(f"{LAYER}.weight.quant_state.bitsandbytes__nf4", torch.zeros(1))],
            "quantised with bitsandbytes",
        ),
        ([holding("scaled_fp8", torch.zeros(1))], "ComfyUI's older scaled fp8"),
        ([int8, holding(f"{LAYER}.comfy_quant", torch.zeros(9, dtype=torch.uint8))], "damaged description"),
        ([int8, described(format="int8_tensorwise", convrot=True, convrot_groupsize=32)], "groups of 32"),
        ([int8, described(format="int8_tensorwise", convrot=True)], "not whole groups"),
        ([int8, described(format="nvfp4")], "has shape [384, 128]"),
        ([int8, described()], "a format without a name"),
        ([int8, without(f"{LAYER}.comfy_quant")], "does not say how it is quantised"),
        ([int8, without(f"{LAYER}.weight_scale")], "lacks its weight_scale"),
        ([int8, holding(f"{LAYER}.weight_scale", torch.ones(7))], "weight_scale of shape [7]"),
        ([lambda _: {"double_blocks.0.img_attn.qkv.weight": torch.zeros(1)}], "another model's"),
        ([lambda _: {"diffusion_model.blocks.0.mlp.fc1.lora_A.weight": torch.zeros(1, 64)}], "is a LoRA"),
    ],
)
def test_a_dit_that_is_incomplete_or_another_model(models, generate, tmp_path, changes, cause):
    path = rewrite(models / files.DIT, tmp_path / "dit.safetensors", *changes)
    message = generate("--dit", path)
    assert str(path) in message and cause in message


@pytest.mark.parametrize(
    ("flag", "name", "lost"),
    [
        ("--text-encoder", files.QWEN, "model.layers.7.mlp.up_proj.weight"),
        ("--video-vae", files.VIDEO_VAE, "decoder.transformer_blocks.0.scale1"),
        ("--audio-vae", files.AUDIO_VAE, "decoder.conv_post.weight"),
    ],
)
def test_a_tensor_missing_from_another_part(models, generate, tmp_path, flag, name, lost):
    path = rewrite(models / name, tmp_path / "part.safetensors", without(lost))
    assert f"{path} lacks the tensor {lost}" in generate(flag, path)


def test_swapped_vaes(models, generate):
    assert "is H3's audio VAE, not its video VAE" in generate("--video-vae", models / files.AUDIO_VAE)


def test_a_missing_shard(generate, original, tmp_path):
    source = original / "FL2VA/transformer"
    folder = shutil.copytree(source, tmp_path / "transformer", ignore=shutil.ignore_patterns("*00001-of*"))
    assert f"model-00001-of-00002.safetensors is missing from {folder}" in generate("--dit", folder)


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("transformer", {"num_layers": 3}, "lacks the tensor transformer_blocks.2."),
        ("transformer", {"num_layers": "2"}, "sets num_layers to '2'"),
        ("transformer", {"norm_eps": None}, "sets norm_eps to None"),
        ("transformer", {"patch_size": [1, 4, 4]}, "sets patch_size to [1, 4, 4]"),
        ("vae", {"norm_num_groups": 5}, "do not fit its tensors"),
        ("vae", {"latents_std": [0] * 24}, "latents_std"),
        ("text_encoder", {"text_config": []}, "sets text_config to []"),
        ("text_encoder", {"text_config": {"hidden_size": "wide"}}, "not Qwen3-VL's"),
    ],
)
def test_an_edited_config(tiny, tmp_path, part, change, cause):
    config = shutil.copytree(tiny / part, tmp_path / part) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in refusal("inspect", config.parent)


def test_saved_latents_never_replace_a_picked_file(models, generate, tmp_path):
    path = shutil.copyfile(models / files.DIT, tmp_path / "dit.safetensors")
    assert "would overwrite" in generate("--dit", path, "--save-latents", path)
