"""Fused kernels, low-memory mode and batched tiles change what a forward costs, and not what it gives."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from comfyui_h3.h3.models import linears
from comfyui_h3.h3.models.dit import block
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.runtime import Runtime, prepare_resident
from comfyui_h3.h3.models.vae import video
from comfyui_h3.h3.weights import tiny_model
from comfyui_h3.h3.weights.lora.adapter import Update
from comfyui_h3.h3.weights.lora.applying import with_loras
from comfyui_h3.h3.weights.opening import open_dit
from support import loras, networks
from support import model_files as files
from support.compare import assert_matches, distance
from support.kitchen import use_kernels
from support.loras import noise

pytestmark = pytest.mark.kitchen

TOLERANCE = 1e-4
LATENTS, TEXT = loras.inputs(tiny_model.DIT.text_dim)


@pytest.fixture(scope="module")
def plain():
    return loras.random_dit(tiny_model.DIT)


@pytest.fixture(scope="module")
def int8_part(models, tmp_path_factory):
    source = models / files.DIT
    return open_dit(files.rewrite(source, tmp_path_factory.mktemp("fast") / "dit.safetensors", files.int8))


@pytest.fixture(scope="module")
def int8(int8_part):
    return int8_part.load(networks.CPU, torch.float32)


def adapter(dit, only=""):
    return {
        name: Update(noise(name, 4, layer.in_features) / 8, noise(f"{name} up", layer.out_features, 4) / 4)
        for name, layer in dit.named_modules()
        if name.startswith("blocks.") and only in name and hasattr(layer, "in_features")
    }


def forward(dit, *adapters, states=TEXT.states, **options):
    runtime = Runtime(with_loras(prepare_resident, dit, adapters), chunk_rows=8, group_heads=3, **options)
    return dit(LATENTS, loras.SIGMAS, Text(dit.refine_text(states, runtime), TEXT.tags), [], runtime)


@torch.no_grad()
def infer(*args, **options):
    return forward(*args, **options)


def test_the_fused_norm_and_rotation_give_the_plain_result(plain, monkeypatch):
    expected, calls = infer(plain), use_kernels(monkeypatch)
    assert_matches(infer(plain), expected, TOLERANCE, infer(plain, states=-TEXT.states))
    assert calls["rotation"] > 2 * plain.config.depth


def test_a_hooked_norm_is_called_not_fused(monkeypatch):
    dit, calls, seen = loras.random_dit(replace(tiny_model.DIT, depth=1)), use_kernels(monkeypatch), []
    dit.blocks[0].attn.k_norm.register_forward_hook(lambda *_: seen.append(1))
    infer(dit)
    assert seen and not calls


def test_swiglu_is_folded_into_int8(int8, monkeypatch):
    calls = use_kernels(monkeypatch)
    folded = infer(int8)
    assert calls["swiglu"] > int8.config.depth
    assert_matches(folded, infer(int8, fuse=False), TOLERANCE, infer(int8, states=-TEXT.states))


def test_gradients_are_the_plain_ones_and_values_the_kernels(int8, monkeypatch):
    def with_gradient():
        states = TEXT.states.clone().requires_grad_()
        velocity = forward(int8, states=states)
        return velocity, torch.autograd.grad(velocity.video.square().sum(), states)[0]

    calls, comfy_kitchen = use_kernels(monkeypatch), pytest.importorskip("comfy_kitchen")
    with patch.object(block, "fuses_rotation", lambda *_: False):
        _, expected = with_gradient()
    rotate = comfy_kitchen.rms_rope_split_half_
    # As a card's kernel does, this one rounds in a way of its own.
    monkeypatch.setattr(comfy_kitchen, "rms_rope_split_half_", lambda *a, **k: rotate(*a, **k)[0].mul_(1.001))
    velocity, gradient = with_gradient()
    assert min(calls["rotation"], calls["product"]) > 1
    assert distance(velocity, infer(int8, fuse=False)) == 0
    assert 0 < (gradient - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("fault", ["absent", "refuses", "wrong"])
def test_another_version_of_the_rotation_is_done_without(plain, fault, monkeypatch, caplog):
    expected = infer(plain)
    use_kernels(monkeypatch)
    comfy_kitchen = pytest.importorskip("comfy_kitchen")
    if fault == "absent":
        monkeypatch.delattr(comfy_kitchen, "rms_rope_split_half_")
    else:
        other = {"refuses": lambda q, k, matrices: None, "wrong": lambda *_, **__: None}[fault]
        monkeypatch.setattr(comfy_kitchen, "rms_rope_split_half_", other)
    assert distance(infer(plain), expected) == 0
    assert caplog.text.count("does without comfy-kitchen's fused norm") == (fault != "absent")


def test_an_int8_product_that_knows_no_activations_still_serves(int8, monkeypatch):
    calls, comfy_kitchen = use_kernels(monkeypatch), pytest.importorskip("comfy_kitchen")
    expected, multiply = infer(int8), comfy_kitchen.int8_linear

    def older(*args, convrot, convrot_groupsize):
        return multiply(*args, convrot=convrot, convrot_groupsize=convrot_groupsize)

    monkeypatch.setattr(comfy_kitchen, "int8_linear", older)
    calls.clear()
    assert distance(infer(int8), expected) == 0
    assert calls["product"] and not calls["swiglu"]


@pytest.mark.parametrize("with_lora", [False, True], ids=["alone", "lora"])
@pytest.mark.parametrize("weights", ["plain", "int8", "int8 kernels"])
def test_low_memory_mode_gives_the_same_result(request, weights, with_lora, monkeypatch):
    dit = request.getfixturevalue(weights.split()[0])
    if "kernels" in weights:
        use_kernels(monkeypatch)
    lora = adapter(dit)
    wanted, other = ([lora], []) if with_lora else ([], [lora])
    spared, control = infer(dit, *wanted, low_memory=True), infer(dit, *other, low_memory=True)
    assert_matches(spared, infer(dit, *wanted), TOLERANCE, control)


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_streamed_weight_is_fetched_and_decoded_once_per_forward(int8_part, int8, low_memory, monkeypatch):
    lora, counts = adapter(int8), Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or original(*args))

    for owner, name in (type(int8_part.weights), "matrix"), (linears.Quantised, "dequantise"), (Update, "to"):
        count(owner, name)
    dit = int8_part.load(networks.CPU, torch.float32, streamed=lora.keys())
    quantised = sum(isinstance(layer, linears.QuantisedLinear) for layer in int8.modules())
    counts.clear()
    infer(dit, lora, low_memory=low_memory)
    assert counts == {"matrix": len(lora), "to": len(lora), "dequantise": quantised}


@torch.no_grad()
def test_batched_tiles_give_the_same_picture(monkeypatch):
    config = tiny_model.VIDEO_VAE
    vae = video.VideoVae(replace(config, decoder=replace(config.decoder, depth=1)))
    vae.load_state_dict(tiny_model.random_weights(vae.state_dict(), 0, "vae"))
    latent, batches = noise("tiles", 1, 24, 7, 2, 70), []
    alone = vae.decode_window(latent)
    monkeypatch.setattr(video, "tiles_at_once", lambda device: video.TILES_AT_ONCE)
    vae.decoder.register_forward_pre_hook(lambda _, given: batches.append(len(given[0])))
    together = vae.decode_window(latent)
    assert batches == [4, 2]
    assert_matches(together, alone, 1e-5, vae.decode_window(latent.flip(-1)))
