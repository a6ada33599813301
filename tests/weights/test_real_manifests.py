"""Every released file, as a full-size sparse file, maps onto the production network with nothing left over."""

import json
import shutil
import sys

import pytest
import torch

from comfyui_h3.h3.weights import configs
from comfyui_h3.h3.weights.detection import kind_of
from comfyui_h3.h3.weights.kinds import Kind
from comfyui_h3.h3.weights.opening import open_audio_vae, open_dit, open_qwen, open_video_vae
from comfyui_h3.h3.weights.parts import layer_bytes
from comfyui_h3.h3.weights.residency import streamed_layers
from comfyui_h3.h3.weights.tensor_files import DTYPES, StoredTensor
from comfyui_h3.harness import production
from comfyui_h3.harness.sparse_files import read_manifest, write_sparse
from support.command import h3
from support.model_files import single_file_tensors

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="NTFS would fill in the sparse files")

# The official parts: the folder with their configs, and their weights' place in it.
FOLDERS = {
    "dit_diffusers": ("transformer", "diffusion_pytorch_model.safetensors"),
    "dit_original": ("FL2VA/transformer", "model.safetensors"),
    "text_encoder_original": ("FL2VA/text_encoder", "model.safetensors"),
    "video_vae_diffusers": ("vae", "diffusion_pytorch_model.safetensors"),
    "video_vae_original": ("FL2VA/video_vae", "source/model.safetensors"),
    "audio_vae_diffusers": ("audio_vae", "diffusion_pytorch_model.safetensors"),
    "audio_vae_original": ("FL2VA/audio_vae", "model.safetensors"),
}
DITS = ["dit_diffusers", "dit_original", "dit_comfy_bf16", "dit_comfy_int8_convrot"]
DITS += [f"dit_comfy_pruned_{ending}" for ending in ("bf16", "fp8_scaled", "int8_convrot")]
QWENS = [
    f"text_encoder_{ending}" for ending in ("original", "comfy_bf16", "comfy_int8_convrot", "comfy_nvfp4_awq")
]
VIDEO_VAES = [f"video_vae_{ending}" for ending in ("diffusers", "original", "comfy_fp16", "comfy_int8_convrot")]
AUDIO_VAES = [f"audio_vae_{ending}" for ending in ("diffusers", "original", "comfy_fp32")]


@pytest.fixture
def real(shared, tmp_path):
    def write(name):
        manifest = read_manifest(shared, name)
        if name not in FOLDERS:
            write_sparse(manifest, tmp_path / "unnamed.safetensors")
            return tmp_path / "unnamed.safetensors"
        shutil.copytree(
            shared / "checkpoints", tmp_path / "official", copy_function=shutil.copyfile, dirs_exist_ok=True
        )
        folder = tmp_path / "official" / FOLDERS[name][0]
        shards = {FOLDERS[name][1]: manifest}
        for index in folder.glob("*.index.json"):
            shards = {}
            for tensor, shard in json.loads(index.read_bytes())["weight_map"].items():
                shards.setdefault(shard, {})[tensor] = manifest[tensor]
        for shard, tensors in shards.items():
            write_sparse(tensors, folder / shard)
        return folder

    return write


def statistics(shared, part):
    config = json.loads((shared / "checkpoints" / part / "config.json").read_bytes())
    return torch.tensor([config["latents_mean"], config["latents_std"]])


def test_no_manifest_is_left_out(shared):
    names = {path.stem for path in (shared / "checkpoints/manifests").glob("*.json")}
    assert {name for name in names if not name.startswith("lora_")} == {*DITS, *QWENS, *VIDEO_VAES, *AUDIO_VAES}


@pytest.mark.parametrize("name", DITS)
def test_a_dit(real, shared, name):
    path = real(name)
    part = open_dit(path)
    assert (kind_of(path), part.weights.layout.value) == (Kind.DIT, name.split("_")[1])
    assert (part.config.block, part.config.depth, part.config.refiner_depth) == (production.DIT.block, 50, 2)
    assert part.config.is_pruned if "pruned" in name else part.config == production.DIT
    single = read_manifest(shared, name if "comfy" in name else "dit_comfy_bf16")
    found = {
        key: (tensor.dtype, list(tensor.shape))
        for key, tensor in single_file_tensors(part, StoredTensor.meta).items()
    }
    assert found == {key: (DTYPES[dtype], shape) for key, (dtype, shape) in single.items()}


@pytest.mark.parametrize("name", QWENS)
def test_a_text_encoder(real, shared, name):
    from transformers import Qwen3VLConfig

    path = real(name)
    assert kind_of(path) is Kind.TEXT_ENCODER
    official = json.loads((shared / "checkpoints/text_encoder/config.json").read_bytes())
    ours, theirs = (Qwen3VLConfig.from_dict(side).to_dict() for side in (open_qwen(path)[0].settings, official))
    idle = {"architectures", "num_hidden_layers", "bos_token_id", "eos_token_id", "dtype", "model_type"}
    for config in ours, theirs:
        for table in config, config["text_config"], config["vision_config"]:
            for key in idle:
                table.pop(key, None)
    assert ours == theirs


@pytest.mark.parametrize("name", VIDEO_VAES)
def test_a_video_vae(real, shared, name):
    path = real(name)
    part = open_video_vae(path)
    assert (kind_of(path), part.weights.layout.value) == (Kind.VIDEO_VAE, name.split("_")[2])
    assert (part.config.encoder, part.config.decoder) == (
        production.VIDEO_VAE.encoder,
        production.VIDEO_VAE.decoder,
    )
    assert torch.equal(
        torch.tensor(part.config.statistics), statistics(shared, "vae")
    )  # not float16's rounding


@pytest.mark.parametrize("name", AUDIO_VAES)
def test_an_audio_vae(real, shared, name):
    path = real(name)
    part = open_audio_vae(path)
    assert (kind_of(path), part.weights.layout.value) == (Kind.AUDIO_VAE, name.split("_")[2])
    assert vars(part.config) | {"statistics": None} == vars(production.AUDIO_VAE) | {"statistics": None}
    for found in part.config.statistics, configs.AUDIO_STATISTICS:
        assert torch.equal(torch.tensor(found), statistics(shared, "audio_vae"))


def test_the_official_dit_keeps_under_63_percent_of_itself_resident(real):
    part = open_dit(real("dit_original"))
    sizes = layer_bytes(part.build(torch.bfloat16), part.weights)

    def resident(budget):
        streamed = streamed_layers(part, torch.bfloat16, budget)
        return sum(size for name, size in sizes.items() if name not in streamed)

    tables = 50 * sum(4 * 2 * part.weights.shape(f"{name}.bias")[0] for name in sizes if "adaln" in name)
    assert sum(sizes.values()) == pytest.approx(66.28e9, rel=1e-3)
    assert resident(10**12) + tables <= 0.63 * 66.28e9
    assert 9.6e9 < resident(10**10) <= 10e9


def test_inspect_on_the_default_dit(real):
    report = h3("inspect", real("dit_comfy_pruned_int8_convrot"))
    expected = {
        "kind": "dit",
        "layout": "comfy",
        "quantisation": "int8_convrot",
        "pruned": True,
        "partition": None,
    }
    assert expected.items() <= report.items()
    assert report["memory_bytes"] == pytest.approx(21.06e9, rel=2e-3)
