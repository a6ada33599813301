"""The nvfp4 text encoder at its full size on the simulated card, and its section of the GPU report."""

import math
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.text_encoder import encoder as text_encoder
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.network_cache import NetworkCache
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.dit_loading import load_dit
from comfyui_h3.h3.request.labels import ShownVideo
from comfyui_h3.h3.weights.lora.stack import LoraStack
from comfyui_h3.h3.weights.opening import open_dit, open_text_encoder
from comfyui_h3.harness import gpu_text, production, text_traffic
from comfyui_h3.harness.gpu_timing import SHALLOW, SMALL, Bench
from comfyui_h3.harness.pictures import picture
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.sparse_files import DEFAULT_SET, read_manifest, write_sparse
from support.kitchen import needs_kitchen

needs_cuda_build = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)


@pytest.fixture(scope="module")
def part(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen") / "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors"
    write_sparse(read_manifest(shared, "text_encoder_comfy_nvfp4_awq"), path)
    return open_text_encoder(path, shared / "tokenizer")


def with_video(part):
    video = ShownVideo([picture(672, 384, seed=seed) for seed in range(4)], [0, 0.5, 1, 1.5])
    return part.processor.process("<Video 1> meets <Picture 1>.", [picture(512, 512), video])


@pytest.mark.slow
@needs_cuda_build
@needs_kitchen
def test_a_prompt_with_a_video_goes_through_all_the_layers_in_the_memory_that_it_asks_for(part):
    shown = with_video(part)
    with simulated_card(12) as card:
        states = part.encoder.encode(shown, CUDA, torch.bfloat16)
        assert kitchen.failed_trials() == []
    assert states.shape == (len(shown.ids), 5120) and len(shown.ids) > 700
    assert card.tally.calls["sdpa"] == 27 * (1 + 2) + 50  # the picture, and each pair of frames
    assert card.tally.calls["dequantize_nvfp4"] >= 7 * 50
    assert card.tally.peak_bytes <= part.encoder.working_bytes(len(shown.ids), CUDA, torch.bfloat16)


@pytest.mark.slow
@needs_cuda_build
@needs_kitchen
def test_a_group_copies_each_weight_once_in_the_memory_that_it_asks_for(part, monkeypatch):
    monkeypatch.setattr(part.encoder._config.text_config, "num_hidden_layers", 3)
    shown = part.processor.process("A kite.", [picture(512, 512)])
    group = [shown, with_video(part), part.processor.process("A boat. " * 100)]
    with simulated_card(12) as card:
        part.encoder.encode(shown, CUDA, torch.bfloat16)
        alone, together = card.tally, card.count()
        part.encoder.encode_group(group, CUDA, torch.bfloat16)
    assert together.hidden_bytes == alone.hidden_bytes > 1e9
    asked = part.encoder.group_bytes(group, CUDA, torch.bfloat16)
    assert alone.peak_bytes < together.peak_bytes <= asked < 2 * together.peak_bytes


@pytest.mark.slow
@needs_cuda_build
@pytest.mark.parametrize(("total_gb", "available_gb", "stays_gb"), [(34, 27, 0), (68, 60, 15)])
def test_the_kept_weights_never_push_the_dit_out_to_its_file(
    shared, tmp_path, monkeypatch, total_gb, available_gb, stays_gb
):
    manifest, relative = next(iter(DEFAULT_SET.items()))
    write_sparse(read_manifest(shared, manifest), tmp_path / relative)
    networks = NetworkCache(CUDA, keeps_text=True)
    kept = networks.text_weights

    def machine():
        return SimpleNamespace(total=total_gb * 10**9, available=available_gb * 10**9 - kept.nbytes)

    monkeypatch.setattr(psutil, "virtual_memory", machine)
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", tmp_path / "none")
    for layer in range(50):
        kept.fetch(str(layer), lambda name: torch.empty(3 * 10**8, dtype=torch.uint8, device="meta"))
    assert kept.nbytes == 15 * 10**9
    job = Job(SamplerSettings(1), Text(torch.zeros(9, 5120), torch.ones(9)), [], Latents.empty(production.CLIP))
    with simulated_card(12):
        context = Context(CUDA, torch.bfloat16, networks=networks)
        residency = load_dit(context, open_dit(tmp_path / relative), LoraStack(), False, job, False).residency
        assert "in RAM" in residency and "file" not in residency and kept.nbytes == stays_gb * 10**9
        networks.unload()


@pytest.mark.slow
@needs_cuda_build
@needs_kitchen
def test_the_counts_meet_their_targets():
    counts = text_traffic.text_counts()
    assert all(count.is_met for count in counts)
    assert counts[0].ours == counts[1].ours > 60  # each weight is at least read and written


@pytest.mark.slow
@needs_cuda_build
def test_the_gpu_reports_section_rehearses_on_the_simulated_card():
    bench = Bench(SHALLOW, CUDA, torch.bfloat16, math.inf)
    with simulated_card():
        table = "\n".join(gpu_text.text_table(bench, has_numbers=False))
    assert bench.failures == [] and table.count("no numbers") == 2


def test_the_gpu_reports_section_fails_when_a_group_changes_the_bits(monkeypatch):
    def failures():
        bench = Bench(SMALL, torch.device("cpu"), torch.bfloat16, math.inf)
        assert f"| {gpu_text.MANY} |" in "\n".join(gpu_text.text_table(bench))
        return bench.failures

    def off(encoder, prompts, *given, real=text_encoder.TextEncoder.encode_group):
        return [states * (1 + (len(prompts) - 1) / 64) for states in real(encoder, prompts, *given)]

    assert failures() == []
    monkeypatch.setattr(text_encoder.TextEncoder, "encode_group", off)
    (failure,) = failures()
    assert "together" in failure
