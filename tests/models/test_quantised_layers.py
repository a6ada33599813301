"""Quantised weights: comfy-kitchen's numbers, kept small in memory, and usable in every way that a layer is."""

import weakref
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.linears import Matrix, QuantisedLinear, StreamedLinear
from comfyui_h3.h3.models.quant import quantised
from comfyui_h3.h3.models.quant.encodings import FP8, FP8_E5M2, INT8, MXFP8, NVFP4, W3A8, W4A4, W4A8, W5A8, W6A8
from comfyui_h3.h3.models.quant.int8 import PreparedInt8
from comfyui_h3.h3.models.quant.quantised import Quantised, WeightFormat
from comfyui_h3.h3.models.runtime import prepare_resident, take_rows
from comfyui_h3.h3.weights.formats import assemble, described_format, misfit
from comfyui_h3.h3.weights.opening import open_dit, open_video_vae
from comfyui_h3.harness.films import noise
from support import model_files as files
from support.compare import assert_matches, distance
from support.kitchen import use_kernels
from support.narrow_files import needs_odd_bits, w3a8, w5a8
from support.networks import CPU

pytestmark = pytest.mark.kitchen

OUTPUTS = 288
ROWS = [slice(16, 48), slice(130, 162)]
FORMATS = {
    "int8": (WeightFormat(INT8), "TensorWiseINT8Layout", {"per_channel": True}),
    "int8-one-scale": (WeightFormat(INT8), "TensorWiseINT8Layout", {}),
    "int8-convrot": (WeightFormat(INT8, 256), "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "fp8": (WeightFormat(FP8), "TensorCoreFP8Layout", {}),
    "nvfp4": (WeightFormat(NVFP4), "TensorCoreNVFP4Layout", {}),
    "e5m2": (WeightFormat(FP8_E5M2), "TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}),
    "mxfp8": (WeightFormat(MXFP8), "TensorCoreMXFP8Layout", {}),
    "w4a4": (WeightFormat(W4A4, 256), "TensorCoreConvRotW4A4Layout", {}),
    "w4a8": (WeightFormat(W4A8, 256), "AsymW4A8Int8Layout", {}),
    "w4a8-uniform": (
        WeightFormat(W4A8, 256),
        "AsymW4A8Int8Layout",
        {"codebook": False, "scale_dtype": torch.float32},
    ),
    "w6a8": (WeightFormat(W6A8, 256, group=32), "AsymW4A8Int8Layout", {"bits": 6, "group_size": 32}),
    "w5a8": (WeightFormat(W5A8, 256), "AsymW4A8Int8Layout", {"bits": 5}),
    "w3a8": (WeightFormat(W3A8, 256, group=64), "AsymW4A8Int8Layout", {"bits": 3, "group_size": 64}),
}
each_format = pytest.mark.parametrize("name", FORMATS)


@cache
def by_kitchen(name, shape=(OUTPUTS, 512)):
    """Rows differ in size, so that a misplaced scale shows."""
    _, layout, options = FORMATS[name]
    if options.get("bits") in (3, 5):
        needs_odd_bits()
    if "bits" in options and not files.has_six_bits():
        pytest.skip("needs a comfy-kitchen that can write 6 bits")
    return files.kitchen_tensor(noise(*shape) * noise(shape[0], 1, seed=1).exp() / 50, layout, **options)


def quantise(name, *shape):
    """Ours, and comfy-kitchen's dequantisation."""
    format, theirs = FORMATS[name][0], by_kitchen(name, *shape)
    stored = theirs.state_dict("weight")
    if name == "mxfp8":  # as a file gives them
        stored["weight_scale"] = stored["weight_scale"].view(torch.uint8)
    assert misfit(format, stored) is None
    return assemble(format, stored), theirs.dequantize()


@each_format
def test_dequantisation_is_comfy_kitchens(name, monkeypatch):
    monkeypatch.setattr(quantised, "_SLAB", 256 * 512)
    ours, theirs = quantise(name)
    assert theirs.std() > 0.01
    assert distance(ours.dequantise(torch.float32), theirs) <= (1e-6 if ours.format.rotation else 0)


def test_nvfp4_scales_that_do_not_fill_their_tiles():
    ours, theirs = quantise("nvfp4", (144, 80))
    assert torch.equal(ours.dequantise(torch.float32), theirs)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("rows", [ROWS, [slice(128, 256), slice(0, 128)], [slice(256, None), slice(0, 128)]])
def test_rows_take_their_tiled_scales_along(name, rows):
    ours, theirs = quantise(name)
    assert torch.equal(ours.rows(rows).dequantise(torch.float32), take_rows(theirs, rows))


@pytest.mark.parametrize("shape", [(OUTPUTS, 512), (144, 80)])
def test_nvfp4_is_dequantised_in_one_pass_with_its_awq_factors(shape, monkeypatch):
    (weight, dense), factors = quantise("nvfp4", shape), noise(shape[1]).exp()
    calls = use_kernels(monkeypatch)
    ours = replace(weight, pre_quant_scale=factors).dequantise(torch.float32)
    assert torch.equal(ours, dense * factors) and calls["nvfp4"] == 2  # and its trial


def test_an_nvfp4_kernel_that_reads_the_nibbles_the_other_way_is_not_used(monkeypatch):
    weight, dense = quantise("nvfp4")
    use_kernels(monkeypatch)
    own = pytest.importorskip("comfy_kitchen").dequantize_nvfp4
    monkeypatch.setattr("comfy_kitchen.dequantize_nvfp4", lambda *given: own(*given, hi_first=False))
    assert torch.equal(weight.dequantise(torch.float32), dense) and "nvfp4" in kitchen.failed_trials()[0]


@pytest.mark.parametrize("name", ["w4a4", "w4a8", "w4a8-uniform", "w6a8", "w5a8", "w3a8"])
def test_a_3_to_6_bit_product_is_comfy_kitchens_own(name, monkeypatch):
    (weight, dense), x, bias = quantise(name), noise(32, 512), noise(OUTPUTS)
    theirs = F.linear(x, by_kitchen(name), bias)
    use_kernels(monkeypatch)
    with prepare_resident(QuantisedLinear(weight, bias), x) as held:
        assert isinstance(held, PreparedInt8) == (name != "w4a4")
        assert_matches(held(x), theirs, 1e-5, control=F.linear(x, dense, bias))
        assert_matches(held(x[:16], ROWS), take_rows(theirs[:16].T, ROWS).T, 1e-5, control=theirs[:16, :64])


def test_3_bits_without_their_codebook_are_refused():
    stored = by_kitchen("w3a8").state_dict("weight")
    del stored["weight_codebook"]
    assert misfit(FORMATS["w3a8"][0], stored) == "lacks its weight_codebook"


def test_a_4_bit_file_that_asks_for_8_bit_inputs_gets_them(monkeypatch):
    (weight, dense), x = quantise("w4a4"), noise(32, 512)
    use_kernels(monkeypatch)
    asking = replace(weight, format=described_format(W4A4, {"linear_dtype": "int8"}))
    four, eight = ((QuantisedLinear(each, None)(x) - x @ dense.T).norm() for each in (weight, asking))
    assert 0 < 10 * eight < four


def test_mxfp8_reaches_its_product_with_the_scales_of_its_own_rows(monkeypatch):
    """No CPU has that product, so comfy-kitchen's dequantisation of its operands stands in."""

    def product(a, b, a_scales, b_scales, bias, dtype):
        return F.linear(
            *(comfy_kitchen.dequantize_mxfp8(*pair, dtype) for pair in ((a, a_scales), (b, b_scales))), bias
        )

    (weight, dense), x, bias = quantise("mxfp8"), noise(21, 512), noise(OUTPUTS)
    use_kernels(monkeypatch)
    monkeypatch.setattr(comfy_kitchen := pytest.importorskip("comfy_kitchen"), "scaled_mm_mxfp8", product)
    rounded = files.kitchen_tensor(x, "TensorCoreMXFP8Layout").dequantize()
    theirs, plain = (take_rows(F.linear(rows, dense, bias).T, ROWS).T for rows in (rounded, x))
    with prepare_resident(QuantisedLinear(weight, bias), x) as held:
        assert_matches(held(x, ROWS), theirs, 1e-5, control=plain)


@pytest.mark.parametrize("is_sound", [True, False])
@pytest.mark.parametrize("name", ["w6a8", "w5a8", "w3a8"])
def test_the_kernel_that_widens_is_used_only_if_it_passes_its_trial(name, is_sound, monkeypatch):
    def widen(*operands):
        calls.append(operands[0].shape)
        return own(*operands).roll(0 if is_sound else 1, 1)

    (weight, _), x, calls = quantise(name), noise(32, 512), []
    own = pytest.importorskip("comfy_kitchen.backends.eager.w4a8_int8")._dequant_int4_grouped_to_int8
    theirs = F.linear(x, by_kitchen(name))
    use_kernels(monkeypatch)
    monkeypatch.setattr("comfy_kitchen.backends.cuda._dequant_int4_grouped_to_int8", widen)
    assert_matches(QuantisedLinear(weight, None)(x), theirs, 1e-5, control=x @ weight.dequantise(x.dtype).T)
    assert (weight.weight.shape in calls) == is_sound != bool(kitchen.failed_trials())


@pytest.mark.parametrize("name", ["int8", "int8-one-scale", "int8-convrot", "fp8"])
def test_a_kernel_is_near_the_plain_product_and_exact_under_chunking(name, monkeypatch):
    use_kernels(monkeypatch)
    (weight, dense), x, bias = quantise(name), noise(32, 512), noise(OUTPUTS)
    with prepare_resident(QuantisedLinear(replace(weight, input_scale=torch.tensor(0.02)), bias), x) as held:
        whole, part = held(x), held(x[:16], ROWS)
    plain = F.linear(x, dense, bias)
    assert 1e-3 < (whole - plain).norm() / plain.norm() < 0.04
    assert_matches(part, take_rows(whole[:16].T, ROWS).T, 1e-5, control=whole[:16, : part.shape[1]])


@each_format
def test_holding_dequantises_once_and_slices_rows(name, monkeypatch):
    (weight, dense), x, bias = quantise(name), noise(9, 512), noise(OUTPUTS)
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
    (weight, dense), x, upstream = quantise(name), noise(2, 9, 512).requires_grad_(), noise(2, 9, 64)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor.data_ptr()) or tensor, lambda t: t
        ),
        prepare_resident(QuantisedLinear(weight, noise(OUTPUTS)), x) as held,
    ):
        result = held(x, ROWS).add_(1)  # a LoRA adds in place
    result.backward(upstream)
    assert saved == [tensor.data_ptr() for tensor in weight.tensors.values()]  # no copy, and not the input
    assert_matches(x.grad, upstream @ take_rows(dense, ROWS), 1e-5, control=upstream @ dense[:64])


@each_format
def test_casting_the_layer_leaves_its_numbers_alone(name):
    layer, x = QuantisedLinear(quantise(name)[0], None), noise(3, 512)
    before = layer(x)
    assert torch.equal(layer.to(torch.bfloat16)(x), before)
    assert layer.to("meta")(x.to("meta")).shape == before.shape


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (files.int8, 0.28),
        (files.fp8, 0.26),
        (files.plain_fp8, 0.26),
        (files.fp8_e5m2, 0.26),
        (files.w6a8, 0.21),
        (w5a8, 0.19),
        (files.w4a8, 0.16),
        (w3a8, 0.13),
        (files.w4a4, 0.14),
        (files.nvfp4_awq, 0.15),
    ],
)
def test_loaded_layers_stay_quantised(models, tmp_path, change, most):
    source = models / files.DIT
    sizes = []
    for path in source, files.rewrite(source, tmp_path / "dit.safetensors", change):
        mlp = open_dit(path).load(CPU, torch.float32).blocks[0].mlp
        sizes.append(sum(tensor.nbytes for tensor in mlp.state_dict().values()))
    assert sizes[1] <= most * sizes[0]


def test_a_loaded_mxfp8_layer_stays_quantised():
    """The tiny model's layers would not show it, since their tiles of scales are mostly padding."""
    weight, dense = quantise("mxfp8", (256, 512))
    assert sum(tensor.nbytes for tensor in QuantisedLinear(weight, None).parameters()) <= 0.26 * dense.nbytes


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
        return Matrix(Quantised(WeightFormat(INT8), codes, torch.full((8, 1), 0.5)), None)

    copies, x = [], torch.ones(2, 8, requires_grad=True)
    y = checkpoint(StreamedLinear((8, 8), read), x, use_reentrant=False)
    assert [copy() for copy in copies] == [None]
    y.sum().backward()
    assert x.grad.eq(4).all()
