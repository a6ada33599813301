"""Finding and opening the latent upscaler, and telling it from other files."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3 import H3Error
from comfyui_h3.h3.models.linears import without_weights
from comfyui_h3.h3.models.upscaler import Upscaler, UpscalerConfig
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.upscaler import open_upscaler, upscalers_in
from support import model_files
from support.command import h3
from support.upscalers import TINY_UPSCALER, UPSCALER, upscaler_weights, write_upscaler

# By a tensor that ComfyUI, or the author's 2D node, tells each by.
STRANGERS = {
    "an LTX latent upscaler": ["initial_conv.weight", "post_upsample_res_blocks.0.conv2.bias"],
    "a Hunyuan latent upscaler": ["in_conv.conv.weight", "blocks.0.block.0.conv.weight"],
    "a Hunyuan latent upscaler, not": ["conv_in.conv.weight", "up.0.block.0.conv1.conv.weight"],
    "a 2D latent upscaler": ["resizer.in_blocks.0.out_norm.weight", "resizer.out_blocks.0.out_norm.weight"],
    "other latents than H3's": ["conv_in.weight", "in_blocks.0.out_norm.weight", "in_blocks.1.dwconv.weight"],
}


def saved(path, weights):
    save_file(weights, path)
    return path


def stranger(path, what):
    return saved(path, {name: torch.zeros(4, 4) for name in STRANGERS[what]})


def test_the_default_sizes_have_the_published_number_of_weights():
    with without_weights():
        assert sum(weight.numel() for weight in Upscaler(UpscalerConfig()).parameters()) == 345_280_216


@pytest.mark.parametrize("prefix", ["", "upscaler."])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_each_form_loads_and_is_described(tmp_path, prefix, dtype):
    path = write_upscaler(tmp_path / "up.safetensors", prefix=prefix, dtype=dtype)
    part = open_upscaler(path)
    loaded = part.load(torch.device("cpu"), torch.float32).state_dict()
    assert part.config == TINY_UPSCALER and upscalers_in([tmp_path]) == {path.name: path}
    assert all(
        torch.equal(loaded[name], weight.to(dtype).float()) for name, weight in upscaler_weights().items()
    )
    report = h3("inspect", path)
    assert (report["kind"], report["blocks"], f"torch.{report['dtype']}") == ("upscaler", 3, str(dtype))


def test_the_rest_of_a_merged_file_is_passed_over(tmp_path):
    weights = {f"upscaler.{name}": weight for name, weight in upscaler_weights().items()}
    path = saved(tmp_path / "up.safetensors", weights | {"critic.weight": torch.zeros(2)})
    assert open_upscaler(path).config == TINY_UPSCALER


@pytest.mark.parametrize("what", STRANGERS)
def test_another_upscaler_is_refused_by_name(tmp_path, what):
    with pytest.raises(H3Error, match=what):
        open_upscaler(stranger(tmp_path / "up.safetensors", what))


def test_it_is_not_taken_for_another_part_nor_another_part_for_it(models, tmp_path):
    with pytest.raises(H3Error, match="is H3's diffusion model, not its latent upscaler"):
        open_upscaler(models / model_files.DIT)
    with pytest.raises(H3Error, match="is H3's latent upscaler, not its diffusion model"):
        open_dit(write_upscaler(tmp_path / "up.safetensors"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"norm_out.bias": None}, "lacks the tensor norm_out.bias"),
        ({"in_blocks.1.dwconv.weight": torch.zeros(64, 1, 4, 1, 1)}, "dwconv.weight has shape"),
        ({"conv_in.weight": torch.zeros(40, 24, 3, 3, 3)}, "make no network"),
        ({"in_blocks.3.q.weight": torch.zeros(2)}, "a variant"),
    ],
)
def test_a_damaged_file_is_refused_from_its_header(tmp_path, change, cause):
    weights = {name: weight for name, weight in (upscaler_weights() | change).items() if weight is not None}
    with pytest.raises(H3Error, match=cause):
        open_upscaler(saved(tmp_path / "up.safetensors", weights))


@pytest.mark.parametrize("layout", ["models", "tiny"])
def test_a_model_folder_gives_the_one_at_hand_or_the_one_named(request, tmp_path, layout):
    root = shutil.copytree(request.getfixturevalue(layout), tmp_path / "models")
    folder, before = CheckpointFolder(root), h3("inspect", root)
    assert folder.upscaler(None) is None

    first = write_upscaler(root / UPSCALER)
    stranger(first.with_name("ltx.safetensors"), "an LTX latent upscaler")
    first.with_name("empty.safetensors").touch()
    torch.save({}, first.with_name("fp32.pth"))
    assert folder.upscaler(None).weights.path == first
    after = h3("inspect", root)
    assert after["parts"].pop()["kind"] == "upscaler" and after == before

    second = write_upscaler(first.parent / "sharp/v2.safetensors", seed=1)
    with pytest.raises(H3Error, match=r"sharp/v2.safetensors, upscaler.safetensors. Pick one with --upscaler"):
        folder.upscaler(None)
    assert folder.upscaler(Path("sharp/v2.safetensors")).weights.path == second
    assert folder.upscaler(first).weights.identity != folder.upscaler(second).weights.identity
    with pytest.raises(H3Error, match=r"is a pickle.*Download the upscaler's bf16 or fp16"):
        folder.upscaler(Path("fp32.pth"))
    with pytest.raises(H3Error, match=r"--upscaler names absent.safetensors"):
        folder.upscaler(Path("absent.safetensors"))


def test_comfyuis_extra_paths_are_searched(tmp_path):
    (tmp_path / "models").mkdir()
    path = write_upscaler(tmp_path / "elsewhere/up.safetensors")
    (tmp_path / "extra_model_paths.yaml").write_text("other:\n  latent_upscale_models: elsewhere\n")
    assert CheckpointFolder(tmp_path / "models").upscaler(None).weights.path == path
