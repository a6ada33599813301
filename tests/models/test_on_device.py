"""The kernels' results on a card. Each test that can has a twin on the CPU, through comfy-kitchen's fallbacks.

`benchmarks/gpu.py` runs this file where there may be no av, diffusers or ComfyUI.
"""

import math
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.base.devices import compute_dtype
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.attention import approximate
from comfyui_h3.h3.models.attention.approximate import Protected, sparse_attention
from comfyui_h3.h3.models.kitchen import noise
from comfyui_h3.h3.models.quant import kernels
from comfyui_h3.h3.models.quant import kernels as widening
from comfyui_h3.h3.models.quant.encodings import FP8, GROUPED, INT8, NVFP4, W3A8, W4A8, tiled
from comfyui_h3.h3.models.quant.quantised import Quantised, WeightFormat
from comfyui_h3.h3.models.runtime import torch_attention
from comfyui_h3.h3.models.vae import video
from comfyui_h3.h3.models.working_memory import sampling_bytes
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.sample import tuning
from comfyui_h3.h3.pipeline.sample.local_engine import plan, sample
from comfyui_h3.h3.request.qwen_inputs import QwenInputs
from comfyui_h3.h3.weights import tiny_model
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.lora.adapter import Update
from comfyui_h3.h3.weights.lora.applying import Merger
from comfyui_h3.harness import gpu_blocks, gpu_steps, gpu_vae, production
from comfyui_h3.harness.contenders import AT_EACH_STEP, Contenders, Request, int8_video_vae
from comfyui_h3.harness.gpu_timing import FULL, SMALL, Bench
from comfyui_h3.harness.vae_traffic import random_encoder
from support.compare import assert_matches, distance
from support.kitchen import needs_kitchen, needs_newest, use_kernels
from support.spills import plant_spills

pytestmark = pytest.mark.kitchen
CPU, ROTATED = torch.device("cpu"), WeightFormat(INT8, 256)
only_on_a_card = pytest.mark.parametrize(
    "bench", [pytest.param("cuda:0", marks=pytest.mark.cuda)], indirect=True
)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def bench(request, monkeypatch):
    device = torch.device(request.param)
    if device == CPU:
        use_kernels(monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    with torch.no_grad():
        yield Bench(SMALL if device == CPU else FULL, device, compute_dtype(device), math.inf)


def relative(found, expected):
    return gpu_blocks.error([found.cpu()], [expected.cpu().float()])


@pytest.mark.parametrize("int8", [False, True])
def test_a_block_gives_the_float32_result(bench, int8):
    errors = gpu_blocks.parity(bench, int8, [])
    assert all(isinstance(error, float) and error <= gpu_blocks.TOLERANCE for error in errors.values()), errors


@needs_newest
def test_every_kernel_passes_its_trial(bench):
    device, dtype, sizes = bench.device, bench.dtype, bench.sizes
    request = Request.random(sizes.config, sizes.short, sizes.text_rows, device)
    Contenders(sizes.config, device, dtype, int8=True).ours(lora=AT_EACH_STEP)(request)
    if device == CPU or torch.cuda.get_device_capability() >= (8, 9):
        assert kernels.product_obstacle(WeightFormat(FP8), device, dtype) is None
    assert gpu_blocks.attentions(bench) == ["exact", *["int8"] * (device != CPU), "sparse"]
    assert len(kitchen._verdicts) >= 7 and not any(kitchen._verdicts.values()), kitchen._verdicts


@needs_newest
def test_sparse_attention_is_dense_for_the_sound_and_where_nothing_is_skipped(bench, monkeypatch):
    parts = (1.5 * noise(3, 1, 2, 1500, 128)).to(bench.device, torch.bfloat16)
    exact, protected = torch_attention(*parts.float()), Protected(100, 300)
    sparse = sparse_attention(protected, *parts)
    monkeypatch.setattr(approximate, "THRESHOLD", -1e4)
    # The reference differs by the result's rounding to bfloat16. A card's kernel multiplies in int8.
    tolerance = 2**-8 if bench.device == CPU else 0.04
    assert relative(sparse_attention(protected, *parts), exact) <= tolerance
    assert relative(sparse[:, 100:300], exact[:, 100:300]) <= tolerance
    assert relative(sparse[:, 320:], exact[:, 320:]) > 0.2


@needs_kitchen
@pytest.mark.parametrize("steps", [0.01, 0.1, 1, 30])
def test_a_merged_update_arrives_whole_however_small(bench, steps):
    weight = kernels.trial_weight(ROTATED, bench.device, columns=16_384)
    down, up = noise(8, 16_384, seed=2).to(bench.device), noise(384, 8, seed=3).to(bench.device)
    update = Update(down, up * weight.weight_scale, steps / 8**0.5)
    wanted, before = update.scale * update.up @ down, weight.dequantise(torch.float32)
    change = Merger(weight, [update])().dequantise(torch.float32) - before
    assert (change * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1 if steps < 0.1 else 0.02)
    assert (change - wanted).norm() < 0.015 * (before + wanted).norm()  # the file's own rounding is about 0.01


@needs_kitchen
@pytest.mark.parametrize("lora_mode", ["exact", "merged"])
def test_weights_give_the_same_bits_from_the_card_from_ram_and_from_the_file(
    bench, tmp_path, lora_mode, monkeypatch
):
    config = replace(bench.sizes.config, time_dim=8, time_table_rows=1025)
    part, loras = gpu_steps.write_model(Contenders(config, bench.device, bench.dtype, int8=True), 3, tmp_path)
    job = gpu_steps.job_for(
        Request.random(config, bench.sizes.short, bench.sizes.text_rows, CPU), lora_mode=lora_mode
    )

    def sampled(loras=loras, **budgets):
        context = Context(bench.device, bench.dtype, **budgets)
        paths = plan(context, part, job, loras)
        assert paths.merges_loras == (lora_mode == "merged" and bool(loras.loras))
        return sample(context, part, job, loras, paths)

    resident = sampled()
    assert distance(sampled(weight_budget=0, ram_budget=1 << 40), resident) == 0
    assert distance(sampled(weight_budget=0, ram_budget=0), resident) == 0
    with monkeypatch.context() as patcher:
        looks = plant_spills(patcher, {4: 1})
        assert distance(sampled(), resident) == 0 and len(looks) == 2 * 3 + 1
    monkeypatch.setattr(tuning, "can_tune", lambda device: False)
    assert distance(sampled(), resident) == 0
    assert distance(sampled(type(loras)()), resident) > 0.1


@needs_kitchen
def test_the_int8_decoder_gives_the_float32_picture(bench):
    config = replace(bench.sizes.vae, decoder=replace(bench.sizes.vae.decoder, depth=2))
    fused, plain = (int8_video_vae(config, bench.device, exact) for exact in (False, True))
    latent = noise(1, 24, 7, 2, 20).to(bench.device)
    expected = plain.decode_window(latent)
    assert relative(fused.decode_window(latent), expected) < 0.02
    assert relative(fused.decode_window(latent.flip(-1)), expected) > 0.2
    is_fused = fused.decoder.transformer_blocks[0].fuses_stream(latent.half())
    assert kitchen.failed_trials() == [] and is_fused == (not kitchen.lacking("sol_attn"))


@needs_kitchen
@only_on_a_card
def test_the_decoder_gives_it_in_int8_attention_too(bench):
    config = replace(bench.sizes.vae, decoder=replace(bench.sizes.vae.decoder, depth=2))
    if obstacle := approximate.int8_obstacle(bench.device, torch.float16, config.decoder.head_dim):
        pytest.skip(obstacle)
    fused, plain = (int8_video_vae(config, bench.device, exact) for exact in (False, True))
    latent = noise(1, 24, 7, 16, 20).to(bench.device)
    found = fused.decode_window(latent, approximate.int8_attention)
    assert relative(found, plain.decode_window(latent)) < gpu_vae.DECODER_TOLERANCE
    assert not torch.equal(found, fused.decode_window(latent))


def test_the_float16_encoder_gives_the_float32_latents(bench):
    vae, frames = random_encoder(bench.sizes.vae, bench.device), noise(5, 32, 48, 3).sigmoid()
    found, control = (vae.posterior(shown, bench.device, torch.float16)[0] for shown in (frames, 1 - frames))
    exact = vae.posterior(frames, bench.device)[0]
    assert relative(found, exact) < gpu_vae.ENCODER_TOLERANCE and relative(control, exact) > 0.5
    assert kitchen.failed_trials() == []


def test_an_overflow_in_the_float16_encoder_is_noticed(bench):
    vae = random_encoder(bench.sizes.vae, bench.device)
    vae.encoder.conv_in.weight.fill_(60_000)
    with pytest.raises(ArithmeticError, match="overflowed"):
        vae.posterior(noise(5, 32, 32, 3).sigmoid(), bench.device, torch.float16)


@needs_kitchen
def test_nvfp4_is_dequantised_as_on_the_cpu(bench):
    codes = (1000 * noise(400, 296)).int().to(torch.uint8)
    scales = tiled(noise(400, 37, seed=1).exp().to(torch.float8_e4m3fn).view(torch.uint8))
    weight = Quantised(WeightFormat(NVFP4), codes, torch.tensor(0.01), scales)
    found = weight.to(bench.device).dequantise(torch.float32)
    assert relative(found, weight.format.encoding.decode(weight.tensors)) < 1e-6
    assert kitchen.failed_trials() == []


@needs_kitchen
@pytest.mark.parametrize("name", GROUPED)
def test_widening_gives_the_cpus_codes(bench, name):
    weight = widening.narrow_trial_weight(
        WeightFormat(name, 256), (400, 768), torch.uint8, name in (W3A8, W4A8)
    )
    assert torch.equal(widening.widened(weight.to(bench.device)).weight.cpu(), weight.integers())
    assert kitchen.failed_trials() == []


def test_the_text_encoder_gives_the_cpus_states(bench, tiny):
    encoder = CheckpointFolder(tiny).text_encoder().encoder
    shown, other = (QwenInputs(torch.arange(first, first + 40), torch.ones(40), {}) for first in (0, 1))
    ours, control = (encoder.encode(each, bench.device, torch.float32) for each in (shown, other))
    assert_matches(ours, encoder.encode(shown, CPU, torch.float32), 1e-3, control)


@only_on_a_card
@pytest.mark.parametrize("int8", [False, True])
def test_the_cards_peak_is_within_the_estimate(bench, int8):
    config, shape = FULL.config, production.CLIP
    forward = Contenders(config, bench.device, bench.dtype, int8).ours(gpu_blocks.attentions(bench)[-1])
    forward(Request.random(config, FULL.short, 512, bench.device))  # for the libraries' workspaces
    request = Request.random(config, shape, 512, bench.device)
    estimate = sampling_bytes(config, shape.rows + 512, bench.dtype.itemsize, 512)
    assert estimate / 1.3 <= 2**30 * bench.cost(lambda: forward(request))[1] <= estimate


@only_on_a_card
def test_the_cards_batched_tiles_give_the_cpus_picture(bench):
    config = tiny_model.VIDEO_VAE
    vae = video.VideoVae(replace(config, decoder=replace(config.decoder, depth=1)))
    vae.load_state_dict(tiny_model.random_weights(vae.state_dict(), 0, "vae"))
    latent = noise(1, 24, 7, 18, 30)
    expected = vae.decode_window(latent)
    ours, control = (
        vae.to(bench.device).decode_window(z.to(bench.device)).cpu() for z in (latent, latent.flip(-1))
    )
    assert_matches(ours, expected, 2e-3, control)  # convolutions there round to TF32
