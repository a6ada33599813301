"""Quantised weights: comfy-kitchen's numbers, kept small in memory, and usable in every way that a layer is."""

import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from comfyui_h3.h3.models import quantised
from comfyui_h3.h3.models.linears import Matrix, QuantisedLinear, StreamedLinear
from comfyui_h3.h3.models.quantised import FP8, FP8_E5M2, INT8, NVFP4, Format, Quantised
from comfyui_h3.h3.models.runtime import prepare_resident, take_rows
from comfyui_h3.h3.weights.formats import assemble, misfit
from comfyui_h3.h3.weights.opening import open_dit, open_video_vae
from comfyui_h3.harness.films import noise
from support import model_files as files
from support.compare import assert_matches, distance
from support.kitchen import use_kernels
from support.networks import CPU

pytestmark = pytest.mark.kitchen

ROWS = [slice(16, 48), slice(130, 140)]
FORMATS = {
    "int8": (Format(INT8), "TensorWiseINT8Layout", {"per_channel": True}),
    "int8-one-scale": (Format(INT8), "TensorWiseINT8Layout", {}),
    "int8-convrot": (Format(INT8, 256), "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "fp8": (Format(FP8), "TensorCoreFP8Layout", {}),
    "nvfp4": (Format(NVFP4), "TensorCoreNVFP4Layout", {}),
}
each_format = pytest.mark.parametrize("name", FORMATS)


def quantise(name, shape=(272, 512)):
    """Ours, and comfy-kitchen's dequantisation. Rows differ in size, so that a misplaced scale shows."""
    format, layout, options = FORMATS[name]
    theirs = pytest.importorskip("comfy_kitchen.tensor").QuantizedTensor.from_float(
        noise(*shape) * noise(shape[0], 1, seed=1).exp() / 50, layout, **options
    )
    stored = theirs.state_dict("weight")
    assert misfit(format, stored) is None
    return assemble(format, stored), theirs.dequantize()


@each_format
def test_dequantisation_is_comfy_kitchens(name, monkeypatch):
    monkeypatch.setattr(quantised, "_SLAB", 100 * 512)
    ours, theirs = quantise(name)
    assert theirs.std() > 0.01
    assert distance(ours.dequantise(torch.float32), theirs) <= (1e-6 if ours.format.rotation else 0)


def test_nvfp4_scales_that_do_not_fill_their_tiles():
    ours, theirs = quantise("nvfp4", (144, 80))
    assert torch.equal(ours.dequantise(torch.float32), theirs)


def test_fp8_with_a_wider_exponent():
    codes = noise(8, 16).to(torch.float8_e5m2)
    weight = assemble(Format(FP8_E5M2), {"weight": codes, "weight_scale": torch.tensor(0.3)})
    assert torch.equal(weight.dequantise(torch.float32), codes.float() * 0.3)


@pytest.mark.parametrize("name", ["int8", "int8-one-scale", "int8-convrot", "fp8"])
def test_a_kernel_is_near_the_plain_product_and_exact_under_chunking(name, monkeypatch):
    use_kernels(monkeypatch)
    (weight, dense), x, bias = quantise(name), noise(32, 512), noise(272)
    with prepare_resident(QuantisedLinear(replace(weight, input_scale=torch.tensor(0.02)), bias), x) as held:
        whole, part = held(x), held(x[:16], ROWS)
    plain = F.linear(x, dense, bias)
    assert 1e-3 < (whole - plain).norm() / plain.norm() < 0.04
    assert_matches(part, take_rows(whole[:16].T, ROWS).T, 1e-5, control=whole[:16, : part.shape[1]])


@each_format
def test_holding_dequantises_once_and_slices_rows(name, monkeypatch):
    (weight, dense), x, bias = quantise(name), noise(9, 512), noise(272)
    calls, dequantise = [], Quantised.dequantise
    monkeypatch.setattr(Quantised, "dequantise", lambda *given: calls.append(1) or dequantise(*given))
    with prepare_resident(QuantisedLinear(weight, bias), x) as held:
        whole, part = held(x), held(x, ROWS)
    assert len(calls) == 1
    assert_matches(whole, F.linear(x, dense, bias), 1e-5, control=whole - bias)
    assert_matches(part, take_rows(whole.T, ROWS).T, 1e-5, control=whole[:, : part.shape[1]])


@pytest.mark.parametrize(("name", "kernels"), [*((name, False) for name in FORMATS), ("int8-convrot", True)])
def test_the_gradient_reaches_the_input_and_backward_keeps_no_plain_weight(name, kernels, monkeypatch):
    if kernels:
        use_kernels(monkeypatch)
    (weight, dense), x, upstream = quantise(name), noise(2, 9, 512).requires_grad_(), noise(2, 9, 42)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor.data_ptr()) or tensor, lambda t: t
        ),
        prepare_resident(QuantisedLinear(weight, noise(272)), x) as held,
    ):
        result = held(x, ROWS).add_(1)  # a LoRA adds in place
    result.backward(upstream)
    assert saved == [tensor.data_ptr() for tensor in weight.tensors.values()]  # no copy, and not the input
    assert_matches(x.grad, upstream @ take_rows(dense, ROWS), 1e-5, control=upstream @ dense[:42])


@each_format
def test_casting_the_layer_leaves_its_numbers_alone(name):
    layer, x = QuantisedLinear(quantise(name)[0], None), noise(3, 512)
    before = layer(x)
    assert torch.equal(layer.to(torch.bfloat16)(x), before)
    assert layer.to("meta")(x.to("meta")).shape == before.shape


@pytest.mark.parametrize(("change", "most"), [(files.int8, 0.28), (files.fp8, 0.26), (files.nvfp4_awq, 0.15)])
def test_loaded_layers_stay_quantised(models, tmp_path, change, most):
    source = models / files.DIT
    sizes = []
    for path in source, files.rewrite(source, tmp_path / "dit.safetensors", change):
        mlp = open_dit(path).load(CPU, torch.float32).blocks[0].mlp
        sizes.append(sum(tensor.nbytes for tensor in mlp.state_dict().values()))
    assert sizes[1] <= most * sizes[0]


def test_a_vae_takes_its_precision_from_one_device_and_waits_on_another(models, tmp_path):
    source = models / files.VIDEO_VAE
    part = open_video_vae(files.rewrite(source, tmp_path / "vae.safetensors", files.int8))
    vae, latent = part.load(torch.device("cuda"), place_on=CPU), noise(1, 24, 7, 2, 2)
    assert vae.decoder.proj_out.weight.dtype == torch.float16
    assert vae.decoder.transformer_blocks[0].ff.w1.weight.dtype == torch.int8
    with torch.no_grad():
        assert 0 < distance(vae.decode_window(latent), part.load(CPU).decode_window(latent)) < 0.01
    assert all(tensor.is_meta for tensor in vae.to("meta").state_dict().values())


def test_checkpointing_lets_go_of_a_streamed_quantised_weight():
    def read():
        codes = torch.ones(8, 8, dtype=torch.int8)
        copies.append(weakref.ref(codes.untyped_storage()))
        return Matrix(Quantised(Format(INT8), codes, torch.full((8, 1), 0.5)), None)

    copies, x = [], torch.ones(2, 8, requires_grad=True)
    y = checkpoint(StreamedLinear((8, 8), read), x, use_reentrant=False)
    assert [copy() for copy in copies] == [None]
    y.sum().backward()
    assert x.grad.eq(4).all()
