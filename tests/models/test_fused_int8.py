"""The fused int8 block and decoder give the unfused results, and do without any kernel that fails its trial."""

from contextlib import nullcontext
from dataclasses import replace
from functools import wraps

import pytest
import torch

from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.fusing import BOOST, AdaptiveNorm, Modulated
from comfyui_h3.h3.models.linears import QuantisedLinear
from comfyui_h3.h3.models.quant import kernels
from comfyui_h3.h3.models.quant.encodings import FP8, INT8
from comfyui_h3.h3.models.quant.quantised import WeightFormat
from comfyui_h3.h3.models.runtime import PreparedNorm, Runtime, take_rows
from comfyui_h3.h3.weights.lora.adapter import Update
from comfyui_h3.h3.weights.lora.applying import Merger, add_loras, merge_in_place, merge_obstacle
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.harness.contenders import int8_video_vae
from comfyui_h3.harness.gpu_timing import SMALL
from support import loras
from support import model_files as files
from support.compare import assert_matches, distance
from support.kitchen import needs_newest, use_kernels
from support.loras import noise
from support.networks import CPU
from support.wide import write_wide, write_wide_lora

pytestmark = pytest.mark.kitchen
LATENTS, TEXT = loras.inputs(32)
CHUNKS, GROUPS, DEPTH = 5, 4, 2  # of 35 rows
ROTATED = WeightFormat(INT8, 256)


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    return open_dit(write_wide(tmp_path_factory.mktemp("wide") / "dit.safetensors", files.int8)).load(
        CPU, torch.float32
    )


@pytest.fixture(scope="module")
def lora(dit, tmp_path_factory):
    return loras.load(dit, write_wide_lora(tmp_path_factory.mktemp("wide") / "lora.safetensors"))


@pytest.fixture
def calls(monkeypatch):
    with torch.no_grad():
        yield use_kernels(monkeypatch)


def velocity(dit, adapters=(), merge=False, **options):
    runtime = add_loras(Runtime(chunk_rows=8, group_heads=1, **options), dit, adapters, CPU, merge)
    return dit(LATENTS, loras.SIGMAS, Text(dit.refine_text(TEXT.states, runtime), TEXT.tags), [], runtime)


def relative(ours, theirs):
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("with_lora", [False, True], ids=["alone", "lora"])
def test_fusing_changes_no_more_than_rounding(dit, lora, calls, with_lora, low_memory, monkeypatch):
    """Without the activations' rounding, which the last bit of a norm can tip."""
    from comfy_kitchen.backends import eager

    def unrounded(x):
        return x, torch.ones(len(x), 1)

    for module in eager, eager.quantization:
        monkeypatch.setattr(module, "quantize_int8_rowwise", unrounded)
    monkeypatch.setattr(eager.quantization, "_int8_matmul_accumulate", lambda a, b: a @ b.float())
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: a @ b.float())
    wanted, other = (lora, ()) if with_lora else ((), lora)
    fused = velocity(dit, wanted, low_memory=low_memory)
    assert_matches(fused, velocity(dit, wanted, fuse=False), 1e-4, velocity(dit, other))
    assert not any(kitchen._verdicts.values()) and calls["rotation"]


@needs_newest
def test_a_block_quantises_its_input_once_and_fuses_the_rest(dit, lora, calls):
    for adapters in (), lora:
        velocity(dit, adapters, merge=True)  # the trials
        calls.clear()
        velocity(dit, adapters, merge=True)
        each = {"quantised": CHUNKS, "from codes": GROUPS, "rotation": GROUPS, "norm": 2 * CHUNKS}
        # One product is AdaLN's.
        each |= {"product": 2 * CHUNKS + 1, "swiglu": CHUNKS, "residual": 2 * CHUNKS}
        assert calls == {name: DEPTH * count for name, count in each.items()}


def test_quantising_once_gives_the_same_bits_even_if_its_kernel_declines_later(dit, calls, monkeypatch):
    once = velocity(dit)
    monkeypatch.setattr(kernels, "_multiply_into", lambda *_: False)
    assert distance(velocity(dit), once) == 0
    monkeypatch.setattr(kitchen, "_verdicts", {})
    calls.clear()
    assert distance(velocity(dit), once) == 0
    assert calls["quantised"] == 1  # its trial, which it failed


def test_a_small_gain_keeps_its_digits_in_bfloat16(calls):
    x, weight = noise("x", 16, 256).bfloat16(), torch.full((256,), 0.02).bfloat16()
    gain = (1 + noise("gain", 1, 256) / 4).bfloat16()
    exact = PreparedNorm(weight.float(), 1e-5)(x.float()) * gain.float()
    fused = Modulated(AdaptiveNorm(PreparedNorm(weight, 1e-5), gain, 0 * gain), 0).boosted(x) / BOOST
    plainly_folded = pytest.importorskip("comfy_kitchen").rms_adaln(x, weight * gain - 1, 0 * gain, 1e-5)
    assert relative([fused], [exact]) < 0.005 < 0.03 < relative([plainly_folded], [exact])


@pytest.mark.parametrize("fault", ["raises", "wrong"])
@pytest.mark.parametrize(
    "kernel", ["rms_adaln", "int8_linear", "input_act", pytest.param("residual", marks=needs_newest)]
)
def test_a_faulty_kernel_is_done_without(dit, calls, kernel, fault, monkeypatch, caplog):
    import comfy_kitchen

    function = kernel if hasattr(comfy_kitchen, kernel) else "int8_linear"
    expected, sound = velocity(dit), getattr(comfy_kitchen, function)

    @wraps(sound)
    def faulty(*args, **options):
        if kernel not in (function, *options):
            return sound(*args, **options)
        if fault == "raises":
            raise RuntimeError("no kernel image is available")
        return sound(*args, **options).flip(-1)

    monkeypatch.setattr(comfy_kitchen, function, faulty)
    monkeypatch.setattr(kitchen, "_verdicts", {})
    assert relative(velocity(dit), expected) < 0.1
    assert caplog.text.count("H3 Pack does without") == (2 if kernel == "int8_linear" else 1)  # AdaLN's format
    monkeypatch.setattr(kitchen, "_verdicts", dict.fromkeys(kitchen._verdicts))
    assert fault == "raises" or relative(velocity(dit), expected) > 0.5, "the fault matters"


def test_a_faulty_fp8_product_gives_way_to_the_dequantised_weight(calls, monkeypatch):
    weight, x = kernels.trial_weight(WeightFormat(FP8), CPU), noise("x", 8, 512)
    plain = x @ weight.dequantise(torch.float32).T
    assert 0 < relative([QuantisedLinear(weight, None)(x)], [plain]) < 0.05
    monkeypatch.setitem(kernels.KERNELS, FP8, lambda x, *_: x[:, :384])
    monkeypatch.setattr(kitchen, "_verdicts", {})
    assert distance(QuantisedLinear(weight, None)(x), plain) == 0


def test_merged_loras_give_the_exact_ones_result_but_for_rounding(dit, lora, calls):
    both = [*lora, {name: update.times(-0.3) for name, update in lora[0].items() if "attn" in name}]
    exact = velocity(dit, both)
    assert 0 < relative(velocity(dit, both, merge=True), exact) < 0.05
    assert relative(velocity(dit, lora, merge=True), exact) > 0.15


def test_a_4_bit_layer_is_merged_at_each_step_and_stays_4_bit(tmp_path, lora, calls):
    dit = open_dit(write_wide(tmp_path / "dit.safetensors", files.w4a8)).load(CPU, torch.float32)
    exact, left = velocity(dit, lora), merge_in_place(dit, lora, torch.empty(0))
    assert left[0].keys() == lora[0].keys() and str(dit.blocks[0].mlp.fc1.format) == "asym_w4a8_int8"
    assert 0 < relative(velocity(dit, left, merge=True), exact) < 0.05 < relative(velocity(dit), exact) / 3


def test_a_merged_row_is_the_same_in_any_group_and_a_row_of_zeros_takes_its_update(calls):
    weight = kernels.trial_weight(ROTATED, CPU)
    weight.weight[5], weight.weight_scale[5] = 0, 1e-30
    update, rows = Update(noise("down", 4, 512), noise("up", 384, 4), 1e-3), [slice(0, 64), slice(256, 320)]
    whole = Merger(weight, [update])().dequantise(torch.float32)
    assert distance(Merger(weight, [update])(rows).dequantise(torch.float32), take_rows(whole, rows)) == 0
    assert relative([whole[5]], [1e-3 * update.up[5] @ update.down]) < 0.02


def test_a_merge_that_rounds_the_update_away_fails_its_trial(calls, monkeypatch):
    assert merge_obstacle(CPU) is None
    monkeypatch.setattr(kitchen, "_verdicts", {})
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda dither, *_, **__: dither.zero_())
    assert "failed its trial" in merge_obstacle(CPU)


@needs_newest
def test_the_decoder_fuses_everything_around_its_products(calls):
    vae = int8_video_vae(replace(SMALL.vae, decoder=replace(SMALL.vae.decoder, depth=1)), CPU)
    for _ in range(2):  # the first has the trials
        calls.clear()
        vae.decode_window(noise("latent", 1, 24, 7, 2, 2))
    assert calls == {"rms_norm": 2, "rotation": 1, "product": 1, "swiglu": 1, "residual": 2}


def test_a_trial_runs_on_its_own_card_and_forgets_a_lack_of_memory(monkeypatch):
    @kitchen.trial("example")
    def verdict(device):
        if len(entered) == 1:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return torch.ones(1), torch.ones(1)

    entered, second = [], torch.device("cuda", 1)
    monkeypatch.setattr(kitchen, "_verdicts", {})
    monkeypatch.setattr(torch.cuda, "device", lambda card: nullcontext(entered.append(card)))
    with pytest.raises(RuntimeError):
        verdict(second)
    assert (verdict(second), verdict(second), entered) == (None, None, [second, second])
