"""`h3 inspect` on every file that ComfyUI's ten local H3 templates name, and on what else users pick.

No real file was opened. The headers are derived from the code that loads them.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.sparse_files import read_manifest, write_sparse
from support import model_files as files
from support.command import h3, refusal

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="NTFS would fill in the sparse files")

PRUNED_INT8 = {"kind": "dit", "pruned": True, "quantisation": "int8_convrot"}
PLAIN_DIT = PRUNED_INT8 | {"sparse_gate": False, "step_heads": 1}
TURBO = "lora_lightx2v_comfy", {"kind": "lora"}
# Each file's manifest, and what the report must say.
LOADED = {
    "minimax_h3_fl2va_pruned_int8_convrot": (
        "dit_comfy_pruned_int8_convrot",
        PLAIN_DIT | {"partition": "fl2va"},
    ),
    "minimax_h3_ref2va_pruned_int8_convrot": (
        "dit_comfy_pruned_int8_convrot",
        PLAIN_DIT | {"partition": "ref2va"},
    ),
    "minimax_h3_fl2va_pruned_bf16": ("dit_comfy_pruned_bf16", PLAIN_DIT | {"quantisation": None}),
    "qwen3vl_32b_minimax_h3_nvfp4_awq": ("text_encoder_comfy_nvfp4_awq", {"quantisation": "nvfp4"}),
    "qwen3vl_32b_minimax_h3_int8_convrot": ("text_encoder_comfy_int8_convrot", {"kind": "text_encoder"}),
    "minimax_h3_video_vae_fp16": ("video_vae_comfy_fp16", {"kind": "video_vae", "variant": None}),
    "minimax_h3_video_vae_int8_convrot": ("video_vae_comfy_int8_convrot", {"variant": None, "encoder": True}),
    "minimax_h3_audio_vae_fp32": ("audio_vae_comfy_fp32", {"kind": "audio_vae"}),
    "minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16": TURBO,
    "minimax_h3_fl2v_turbo_4step_v1.0_768p_comfyui_bf16": TURBO,
    "minimax_h3_ref2v_turbo_4step_v0.1_comfyui_bf16": TURBO,
    "minimax_h3_turbo_4step_ema_ckpt850": ("lora_larryvrh", {"kind": "lora"}),
}
# Its heads, and its published size in bytes with how exactly that is known.
FAST_H3 = {
    "fastvideo_fasth3_8step_v2_pruned_int8_convrot": (1, 20.61 * 2**30, 0.005 * 2**30),
    "fasth3_omniref_8step_pruned_int8_convrot": (32, 22_213_723_064, 1e6),
}
# The tensors that ComfyUI tells each by, and words of our answer.
STRANGERS = {
    "minimax_h3_fun_controlnet_union_pruned_int8_convrot": (
        [
            "control_proj_in.weight",
            "control_blocks.0.attn.qkv_proj.weight",
            "control_blocks.0.after_proj.weight",
        ],
        ["Fun ControlNet", "models/model_patches"],
    ),
    "sdpose_wholebody_fp16": (
        [f"model.diffusion_model.{name}.weight" for name in ("input_blocks.0.0", "heatmap_head.conv_layers.0")],
        ["SDPose", "Load Checkpoint"],
    ),
    "rt_detr_v4-x-hgnet_fp16": (["encoder.pan_blocks.1.cv4.conv.weight"], ["RT-DETR", "Load Diffusion Model"]),
    "h3_image": (
        ["video_patch_proj.weight", "condition_proj.weight", "blocks.0.attn.qkv_proj.weight"],
        ["H3-Image", "Load Diffusion Model"],
    ),
    "h3_lite_encoder": (
        ["encoder.conv_in.weight", "encoder.down.5.block.0.nin_shortcut.weight", "quant_conv.weight"],
        ["encoder alone", "Load VAE"],
    ),
    "taeh3": (["decoder.1.weight", "decoder.22.bias"], ["previews", "vae_approx"]),
    "h3_silu_temb_grid": (["silu_t_emb_grid"], ["--lora-time-embedding"]),
    "qwen3vl_8b": (["model.layers.0.self_attn.q_proj.weight"], ["fewer than 50 layers", "Qwen3-VL-32B"]),
    "wan": (["head.modulation", "blocks.0.modulation"], ["Wan", "another model's"]),
}


def written(path, manifest):
    write_sparse(manifest, path := path.with_name(f"{path.name}.safetensors"))
    return path


def stranger(folder, name):
    return written(folder / name, dict.fromkeys(STRANGERS[name][0], ("F16", [4, 4])))


@pytest.mark.parametrize("name", LOADED)
def test_a_file_that_we_load(shared, tmp_path, name):
    manifest, expected = LOADED[name]
    path = written(tmp_path / name, read_manifest(shared, manifest))
    assert expected.items() <= h3("inspect", path).items()


@pytest.mark.parametrize("name", FAST_H3)
def test_fasth3(shared, tmp_path, name):
    """The default DiT with int8 gates, an int8 refiner and any more heads comes to the published size."""

    def int8(layer, rows, columns):
        parts = {"weight": ("I8", [rows, columns]), "weight_scale": ("F32", [rows, 1]), "comfy_quant": marker}
        return {f"{layer}.{part}": entry for part, entry in parts.items()}

    (heads, size, rounding), manifest = FAST_H3[name], read_manifest(shared, "dit_comfy_pruned_int8_convrot")
    marker = manifest["blocks.0.mlp.fc1.comfy_quant"]
    for tensor, (dtype, shape) in list(manifest.items()):
        if tensor.startswith("token_refiner.blocks.") and len(shape) == 2:
            manifest |= int8(tensor.removesuffix(".weight"), *shape)
        elif re.match(r"final_layer\.(video|audio)_out\.", tensor):
            manifest[tensor] = dtype, [heads * shape[0], *shape[1:]]
    for block in range(50):
        manifest |= int8(f"blocks.{block}.attn.to_gate_compress", 56 * 128, 5376)
    report = h3("inspect", written(tmp_path / name, manifest))
    assert (PRUNED_INT8 | {"sparse_gate": True, "step_heads": heads}).items() <= report.items()
    assert report["file_bytes"] == pytest.approx(size, abs=rounding)


def test_an_embedding(tmp_path):
    path = written(tmp_path / "minimaxh3_art_is_explosion", {"qwen3vl_32b": ("BF16", [50, 5120])})
    expected = {"kind": "embedding", "tokens": 50, "in_a_prompt": "embedding:minimaxh3_art_is_explosion"}
    assert expected.items() <= h3("inspect", path).items()


def test_the_light_vaes_at_full_size(shared, tmp_path):
    def shallower(depth):
        block = re.compile(r"decoder\.transformer_blocks\.(\d+)")
        return {n: entry for n, entry in whole.items() if not (m := block.match(n)) or int(m[1]) < depth}

    whole = read_manifest(shared, "video_vae_comfy_fp16")
    assert h3("inspect", written(tmp_path / "light", shallower(12)))["variant"] == "LightVAE"
    sol = {
        name.removeprefix("decoder.").removeprefix("transformer_"): ("F32", shape)
        for name, (_, shape) in shallower(24).items()
        if name.startswith(("decoder.", "post_quant_conv.")) and "mask_token" not in name
    }
    report = h3("inspect", written(tmp_path / "sol", sol))
    assert (report["variant"], report["encoder"]) == ("Sol-H3-VAE", False)
    assert report["memory_bytes"] == pytest.approx(3.24e9, rel=3e-3)  # as published


@pytest.mark.parametrize("name", STRANGERS)
def test_a_stranger_is_named_with_the_way_that_works(tiny, tmp_path, name):
    path = stranger(tmp_path, name)
    picking = ["generate", "--model", tiny, "--dit", path, "--prompt=A kite.", "-o", tmp_path / "out.mp4"]
    for message in refusal("inspect", path), refusal(*picking):
        assert all(words in message for words in STRANGERS[name][1])
        assert "damaged" not in message and "again" not in message


def test_a_vae_for_single_pictures_is_not_taken_for_h3s(shared, tmp_path):
    manifest = read_manifest(shared, "video_vae_comfy_fp16") | {"decoder.proj_out.weight": ("F16", [768, 2048])}
    assert "single pictures" in refusal("inspect", written(tmp_path / "vae", manifest))


def test_h3_image_in_a_models_folder_is_passed_over_or_named(models, tmp_path):
    root = shutil.copytree(models, tmp_path / "models")
    stranger(root / "diffusion_models", "h3_image")
    assert CheckpointFolder(root).dit().weights.path == root / files.DIT
    for name in files.DIT, files.REFERENCE_DIT:
        (root / name).unlink()
    (problem,) = h3("inspect", root)["problems"]
    assert "There is no H3 diffusion model" in problem and "is H3-Image" in problem


def test_gguf_in_a_models_folder_serves_where_no_other_file_can(models, tmp_path):
    root = shutil.copytree(models, tmp_path / "models")
    files.write_gguf(root / files.DIT, gguf := root / "unet/fl2va-Q4.gguf")
    unnamed = (root / files.DIT).rename(root / "diffusion_models/merge.safetensors")
    assert CheckpointFolder(root).dit().weights.path == unnamed
    unnamed.unlink()
    assert CheckpointFolder(root).dit().weights.path == gguf


def test_the_docs_list_each_file_of_the_templates():
    text = (Path(__file__).parents[2] / "docs/model-files.md").read_text(encoding="utf-8")
    assert [name for name in [*LOADED, *FAST_H3, *list(STRANGERS)[:3]] if f"`{name}`" not in text] == []


def test_unrelated_files_are_not_parsed(models, tmp_path, monkeypatch):
    """Parsing is what made a folder of thousands slow."""
    root, parsed, loads = shutil.copytree(models, tmp_path / "models"), [], json.loads
    other = written(tmp_path / "other", {f"unrelated.{index}.weight": ("F16", [2]) for index in range(20)})
    for index in range(300):
        shutil.copy(
            other, root / ("diffusion_models", "text_encoders", "vae")[index % 3] / f"{index}.safetensors"
        )
    monkeypatch.setattr(json, "loads", lambda text, **more: parsed.append(text) or loads(text, **more))
    assert len(h3("inspect", root)["parts"]) == 5
    assert any(isinstance(text, bytes) and b"video_patch_proj" in text for text in parsed)
    assert not any(isinstance(text, bytes) and b"unrelated" in text for text in parsed)
