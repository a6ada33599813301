"""Files in each format, from the command line. `tests/models/test_quantised_layers.py` has their numbers."""

import pytest
import torch

from comfyui_h3.h3.weights.opening import open_dit
from support import model_files as files
from support.command import h3, refusal
from support.compare import assert_matches
from support.narrow_files import w3a8, w5a8
from support.networks import CPU
from support.renders import command_line_latents

pytestmark = pytest.mark.kitchen


@pytest.fixture
def written(models, tmp_path):
    return lambda name, *changes: files.rewrite(models / files.DIT, tmp_path / f"{name}.safetensors", *changes)


def through_fc1(path):
    with torch.no_grad():
        return open_dit(path).load(CPU, torch.float32).blocks[1].mlp.fc1(torch.eye(64))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (files.w6a8, "w6a8_int8"),
        (w5a8, "w5a8_int8"),
        (files.w4a8, "asym_w4a8_int8"),
        (files.w4a4, "convrot_w4a4"),
        (files.mxfp8, "mxfp8"),
        (files.fp8_e5m2, "float8_e5m2"),
    ],
)
def test_a_file_is_named_by_its_format_and_is_near_the_plain_one(models, written, change, name):
    path, plain = written("dit", change), through_fc1(models / files.DIT)
    assert h3("inspect", path)["quantisation"] == name
    assert 0 < (through_fc1(path) - plain).norm() < 0.15 * plain.norm()


def test_a_3_bit_file_is_named_and_is_about_twice_as_coarse_as_a_4_bit_one(models, written):
    paths, plain = (written("three", w3a8), written("four", files.w4a8)), through_fc1(models / files.DIT)
    assert h3("inspect", paths[0])["quantisation"] == "w3a8_int8"
    three, four = ((through_fc1(path) - plain).norm() for path in paths)
    assert 1.5 * four < three < 2.5 * four


@pytest.mark.parametrize("change", [files.w6a8, w5a8, w3a8])
def test_a_grouped_file_renders_as_its_dequantised_weights_do(models, tmp_path, written, change):
    def dequantised(tensors):
        weights = open_dit(path).weights
        return {name: weights.plain(name) for name in tensors}

    path = written("dit", change)
    ours, theirs, control = (
        command_line_latents(models, tmp_path, dit=dit, steps=1)
        for dit in (path, written("plain", dequantised), models / files.DIT)
    )
    assert_matches(ours, theirs, 1e-5, control)


def test_int8_that_names_only_its_rotation_is_int8(written):
    def described(**description):
        marker = files.marker(**description)["comfy_quant"]
        return lambda tensors: tensors | {"blocks.1.mlp.fc1.comfy_quant": marker}

    unnamed = written("unnamed", files.int8, described(convrot=True, convrot_groupsize=64))
    unrotated = written("unrotated", files.int8, described(format="int8_tensorwise"))
    assert_matches(through_fc1(unnamed), through_fc1(written("dit", files.int8)), 0, through_fc1(unrotated))


def test_hints_for_comfyuis_attention_are_not_weights(written):
    def hinted(name):
        return lambda tensors: (
            tensors | {f"blocks.0.attn.{name}": files.marker(attention="int8")["comfy_quant"]}
        )

    assert h3("inspect", written("dit", hinted("comfy_attention.config")))["problems"] == []
    assert "such as blocks.0.attn.other.config" in refusal("inspect", written("other", hinted("other.config")))


def test_plain_fp8_weights_are_their_own_values_and_are_counted_as_bytes(models, written):
    path, weight = written("dit", files.plain_fp8), through_fc1(models / files.DIT)
    assert_matches(through_fc1(path), weight.to(torch.float8_e4m3fn).float(), 0, control=weight)
    narrow = [tensor.numel() for tensor in files.read(path)[0].values() if tensor.itemsize == 1]
    spared = h3("inspect", models / files.DIT)["memory_bytes"] - h3("inspect", path)["memory_bytes"]
    assert spared == sum(narrow) - 4 * len(narrow) > 0  # against bfloat16; each is given a scale of 1


def test_a_variant_of_a_format_is_not_called_damaged(written):
    def unscaled(tensors):
        return {name: tensor for name, tensor in tensors.items() if "s_channel" not in name}

    message = refusal("inspect", written("dit", files.w4a8, unscaled))
    assert "lacks its weight_s_channel" in message and "Load Diffusion Model" in message
    assert "damaged" not in message and "download" not in message.lower()
