"""The fast paths and low-memory mode under ComfyUI, with its kernels' CPU fallbacks."""

from collections import Counter
from dataclasses import replace
from functools import wraps

import pytest
import torch

from comfyui_h3.h3.models.dit.block import Attention
from comfyui_h3.h3.weights.opening import open_dit
from support import loras
from support import model_files as files
from support.compare import assert_matches
from support.kitchen import use_kernels
from support.stages import condition, our_clip_and_vaes, sample

pytestmark = pytest.mark.kitchen

LATENTS, TEXT = loras.inputs(32)


@pytest.fixture(autouse=True)
def _as_on_a_card(comfyui, monkeypatch):
    import comfy.model_management

    from comfyui_h3.nodes.host import layers

    for name in "supports_fp8_compute", "supports_nvfp4_compute":
        monkeypatch.setattr(comfy.model_management, name, lambda *_: True)
    monkeypatch.setattr(layers, "has_kernels", lambda device: True)
    with torch.inference_mode():
        yield


@pytest.fixture
def rewritten(models, tmp_path):
    source = models / files.DIT
    return lambda *changes: files.rewrite(source, tmp_path / "dit.safetensors", *changes)


def ours(path):
    from comfyui_h3.nodes.host.model import load_model

    network = load_model(open_dit(path)).model.diffusion_model
    network.runtime = replace(network.runtime, chunk_rows=8, group_heads=3)
    return network


def slopes(network, sigma=0.7, **options):
    context = network.preprocess_text_embeds(TEXT.states[None])
    return network(list(LATENTS), torch.tensor([1000 * sigma]), context, options, minimax_payload={})


def fp8_without_input_scales(tensors):
    return {name: tensor for name, tensor in files.fp8(tensors).items() if "input_scale" not in name}


def nvfp4_products(tensors):
    marked = files.marker(format="nvfp4")["comfy_quant"]
    return {n: marked.clone() if "comfy_quant" in n else t for n, t in files.nvfp4_awq(tensors).items()}


@pytest.mark.parametrize("quantise", [files.int8, fp8_without_input_scales])
def test_fused_kernels_give_the_stock_models_result(rewritten, quantise, monkeypatch):
    import comfy.sd

    path = rewritten(files.pruned, quantise)
    expected = slopes(comfy.sd.load_diffusion_model(str(path)).model.diffusion_model)
    network, calls = ours(path), use_kernels(monkeypatch)
    assert_matches(slopes(network), expected, 1e-4, slopes(network, sigma=0.3))
    assert calls["rotation"] > 1 and (calls["swiglu"] > 1) == (quantise is files.int8)


@pytest.mark.parametrize(("changes", "spares"), [((), True), ((files.int8,), True), ((nvfp4_products,), False)])
def test_low_memory_mode_casts_each_weight_once(rewritten, changes, spares, monkeypatch):
    import comfy.ops

    monkeypatch.setitem(comfy.ops.QUANT_ALGOS["nvfp4"], "quantize_input", False)  # a CPU cannot multiply those
    network = ours(rewritten(*changes))
    expected, control = slopes(network), slopes(network, sigma=0.3)
    casts, cast, modes, attend = Counter(), comfy.ops.cast_bias_weight, [], Attention.forward
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda s, *a, **k: casts.update([s]) or cast(s, *a, **k))
    watched = wraps(attend)(lambda own, x, *given: modes.append(x.runtime.low_memory) or attend(own, x, *given))
    monkeypatch.setattr(Attention, "forward", watched)
    assert_matches(slopes(network, h3pack_low_memory=True), expected, 1e-4, control)
    assert modes[-1] == spares  # nvfp4 has no rows to give, and would run whole for each group of heads
    assert {casts[layer] for layer in network.blocks.modules() if hasattr(layer, "weight")} == {1}


def test_bfloat16_weights_under_a_float32_cast_read_time_in_float32(rewritten, monkeypatch):
    from comfyui_h3.nodes.host import model

    path = rewritten(lambda tensors: {name: tensor.bfloat16().float() for name, tensor in tensors.items()})
    expected = slopes(ours(path))
    monkeypatch.setattr(model, "_dtypes", lambda *_: (torch.bfloat16, torch.float32))
    network = ours(path)
    assert network.blocks[0].adaln_proj.linear.weight.dtype == torch.bfloat16
    assert_matches(slopes(network), expected, 1e-5, slopes(network, sigma=0.3))


def test_the_benchmarks_give_comfyui_the_same_network():
    from comfyui_h3.harness import gpu_report
    from comfyui_h3.harness.contenders import BESIDE, Contenders, Request

    sizes, cpu = gpu_report.SMALL, torch.device("cpu")
    contenders = Contenders(sizes.config, cpu, torch.float32)
    request = Request.random(sizes.config, sizes.short, sizes.text_rows, cpu)
    control = contenders.ours(lora=BESIDE)(request)
    assert_matches(contenders.ours()(request), contenders.comfyui()(request), 1e-4, control)


@pytest.mark.parametrize("quantise", [files.int8, files.fp8, files.nvfp4_awq])
def test_quantised_kernels_give_the_stock_models_result(tiny, rewritten, quantise):
    import comfy.sd

    from comfyui_h3.nodes.host.model import load_model

    path = rewritten(files.pruned, quantise)
    request = condition(*our_clip_and_vaes(tiny), num_frames=5)

    def latents(model, **settings):
        return tuple(sample(model, *request, steps=1, **settings)["samples"].unbind())

    ours = load_model(open_dit(path))
    ours.model.diffusion_model.runtime = replace(
        ours.model.diffusion_model.runtime, chunk_rows=8, group_heads=3
    )
    assert_matches(
        latents(ours), latents(comfy.sd.load_diffusion_model(str(path))), 1e-4, latents(ours, seed=1)
    )
