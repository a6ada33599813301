"""ComfyUI's default files at their full size, on a simulated CUDA card that asserts each kernel's contract."""

import sys
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.base import memory as nvml
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.models import fusing, kitchen
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.functional import Rotation
from comfyui_h3.h3.models.quant import int8
from comfyui_h3.h3.models.runtime import SHORT_CHUNK, Runtime
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.sample import spills, tuning
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import plan, sample
from comfyui_h3.h3.request.qwen_inputs import QwenInputs
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, LoraStack, open_stack
from comfyui_h3.h3.weights.opening import open_dit, open_qwen, open_video_vae
from comfyui_h3.harness import production, traffic
from comfyui_h3.harness.contenders import AT_EACH_STEP, BESIDE, Contenders, Request
from comfyui_h3.harness.kernel_contracts import ContractError
from comfyui_h3.harness.simulated_cuda import CUDA, Stream, simulated_card
from comfyui_h3.harness.sparse_files import DEFAULT_SET, read_manifest, write_default_set, write_sparse
from support.compare import told
from support.kitchen import needs_kitchen, needs_newest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)
DIT, QWEN, VIDEO_VAE, _ = DEFAULT_SET.values()
TURBO = "loras/minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16.safetensors"
STILL = ClipShape(Canvas(512, 288), 5)
GB = 10**9


@pytest.fixture(scope="module")
def default_set(shared, tmp_path_factory):
    models = tmp_path_factory.mktemp("default set")
    write_default_set(shared, models)
    write_sparse(read_manifest(shared, "lora_lightx2v_comfy"), models / TURBO)
    return models


def one_step(card, models, attention, shape=production.CLIP, depth=50, low_memory=False, **context):
    """Late in the schedule, where it may be sparse. Gives its tally, and all that was said."""
    part, said, tallies = open_dit(models / DIT), [], []
    (turbo,) = open_stack([LoraChoice(models / TURBO)], Base.of(part.build(torch.bfloat16))).loras
    within = tuple(
        name for name in turbo.direct if not name.startswith("blocks.") or int(name.split(".")[1]) < depth
    )
    loras = LoraStack((replace(turbo, direct=within),))
    part = replace(part, config=replace(part.config, depth=depth))
    text = Text(torch.zeros(production.TEXT_ROWS, 5120), torch.full((production.TEXT_ROWS,), Tag.TEXT))
    job = Job(
        SamplerSettings(1, denoise=0.5, attention=attention, low_memory=low_memory),
        text,
        [],
        Latents.empty(shape),
    )

    def watch(stage):
        return lambda *_: tallies.append(card.count()) if stage == "Sampling" else None

    context = Context(CUDA, torch.bfloat16, watch, said.append, log=said.append, **context)
    sample(context, part, job, loras, plan(context, part, job, loras))
    return tallies[0], said


@needs_newest
@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "kernel"), [("exact", "sdpa"), ("int8", "sage_sdpa"), ("sparse", "sol_attn")]
)
def test_a_whole_step_on_a_12_gb_card_with_16_gb_of_free_ram(default_set, attention, kernel, monkeypatch):
    monkeypatch.setattr(memory, "_free_ram", lambda: int(0.8 * 16 * GB))
    with simulated_card(12) as card:
        one_step(card, default_set, attention, STILL, depth=1)  # the trials
        tally, said = one_step(card, default_set, attention)
        assert kitchen.failed_trials() == []
    attended = {name: tally.calls[name] for name in ("sdpa", "sage_sdpa", "sol_attn") if tally.calls[name]}
    assert attended == {kernel: 50 * 7} and tally.calls["rms_rope"] == 50 * 7
    lora = "LoRAs exact" if attention == "exact" else "LoRAs merged"
    assert told(
        said, "In use: fused int8 linears", f"{attention} attention", lora, "in RAM", "read from the file"
    )
    assert tally.hidden_bytes > 12 * GB and tally.exposed_bytes < 0.002 * tally.hidden_bytes  # the latents


@pytest.mark.kitchen
@pytest.mark.parametrize("low_memory", [False, True])
def test_the_best_that_this_comfy_kitchen_has_is_taken_and_named(default_set, low_memory):
    version, shape = kitchen.version(), ClipShape(production.CANVAS, 39)
    with simulated_card() as card:
        tally, said = one_step(card, default_set, "sparse", shape, depth=1, low_memory=low_memory)
        assert kitchen.failed_trials() == []
    if version is None:
        assert told(said, "In use: bfloat16 linears from int8_convrot weights, exact attention", "pip install")
        assert tally.calls.keys() == {"sdpa"}
    elif kitchen.lacking("sol_attn"):
        assert told(said, "Sparse attention is off", f"{version} lacks it", "int8 attention takes its place")
        update = f"to {kitchen.NEWEST}"
        assert told(said, "In use: int8 linears, int8 attention, LoRAs merged", "Some fusing is off", update)
        assert tally.calls["sage_sdpa"] == 7 + low_memory
    else:
        assert told(said, "In use: fused int8 linears, sparse attention in 1 of 1 steps, LoRAs merged")
        assert tally.calls["sol_attn"] == 7 + low_memory


@needs_newest
@pytest.mark.slow
@pytest.mark.parametrize(  # a single step tries only the widest chunking beside the usual one
    ("gigabytes", "said"), [(4.6, "8 heads at a time (no room for more)"), (24, "of 2 that")]
)
def test_chunks_fit_the_card(default_set, gigabytes, said, monkeypatch):
    monkeypatch.setattr(tuning, "_TIMED_BLOCKS", 1)
    is_small = gigabytes < 5
    with simulated_card(gigabytes) as card:
        tally, lines = one_step(card, default_set, "sparse", depth=2 if is_small else 8)
    assert told(lines, "In use", said) and not told(lines, "low-memory")
    rows, passing = production.CLIP.rows + production.TEXT_ROWS, 2 * production.DIT.block.matrix_weights
    assert (tally.peak_bytes - passing <= 48 * 1024 * rows) == is_small


@needs_newest
def test_weights_leave_a_card_that_another_program_has_filled(default_set, monkeypatch):
    def driver(device):
        looks.append(card.live_bytes)
        taken = card.memory_bytes - looks[0] if looks[0] else 0
        free = max(0, card.memory_bytes - card.live_bytes - taken)
        return nvml.CardMemory(card.memory_bytes - free, free)

    def excess(device):  # the other program comes once the model is loaded
        monkeypatch.setattr(nvml, "card_memory", driver)
        return excess_bytes(device)

    looks, excess_bytes = [], spills.excess_bytes
    monkeypatch.setattr(spills, "can_spill", lambda device: True)
    monkeypatch.setattr(spills, "excess_bytes", excess)
    with simulated_card(12) as card:
        _, said = one_step(card, default_set, "exact", STILL, depth=6)
    assert told(said, "spilling into RAM", "1.2 GB of weights were moved off") and told(
        said, "3 of 6 blocks resident"
    )
    assert max(looks[-6:]) < looks[0] - 0.5 * GB


@needs_newest
def test_the_line_says_what_would_be_faster(default_set):
    shape = ClipShape(production.CANVAS, 39)
    with simulated_card() as card:
        _, said = one_step(card, default_set, "exact", shape, depth=1)
        assert not [name for name, *_ in kitchen._verdicts if "attention" in name or "merging" in name]
    assert told(
        said, "1 of 1 blocks resident", " s a step", "(--attention) to sparse", "(--lora-mode) to merged"
    )
    with simulated_card(capability=(7, 0)) as card:
        _, said = one_step(card, default_set, "int8", STILL, depth=1)
    assert told(said, "In use: bfloat16 linears from", "int8 linears are off", "capability 7.5")


@needs_kitchen
def test_kernels_that_did_not_load_and_an_older_cuda_are_named(monkeypatch):
    with simulated_card(), monkeypatch.context() as patcher:
        assert kitchen.obstacle(CUDA, "int8_linear") is None
        patcher.setattr(pytest.importorskip("comfy_kitchen").registry, "_disabled", {"cuda"})
        assert "did not load its CUDA kernels" in kitchen.obstacle(CUDA, "int8_linear")
        patcher.setattr(torch.version, "cuda", "12.8")
        assert "PyTorch for CUDA 13, and this one is for 12.8" in kitchen.obstacle(CUDA, "int8_linear")


@pytest.mark.kitchen
@pytest.mark.parametrize("shape", [STILL, pytest.param(production.CLIP, marks=pytest.mark.slow)], ids=str)
def test_a_window_is_decoded(default_set, shape):
    with simulated_card(12) as card:
        vae = open_video_vae(default_set / VIDEO_VAE).load(CUDA, without="encoder")
        frames = vae.decode_window(torch.zeros(1, 24, 7, *shape.video_latent[3:]).to(CUDA))
        assert kitchen.failed_trials() == []
    assert frames.shape == (22, shape.canvas.height, shape.canvas.width, 3) and frames.dtype == torch.float32
    assert (card.tally.calls["cutlass_int8_dequant_residual"] > 72) == (not kitchen.lacking("sol_attn"))


@pytest.mark.kitchen
def test_a_window_is_decoded_again_in_float32(default_set):
    with simulated_card(12) as card:
        vae = open_video_vae(default_set / VIDEO_VAE).load(CUDA, without="encoder")
        del vae.decoder.transformer_blocks[2:]
        frames = vae.decode_window(torch.zeros(1, 24, 7, 16, 16).to(CUDA), dtype=torch.float32)
        assert kitchen.failed_trials() == []
    assert frames.shape == (22, 256, 256, 3)
    assert bool(card.tally.calls["cutlass_int8_dequant_residual"]) == (not kitchen.lacking("sol_attn"))


def test_the_text_encoders_weights_arrive_behind_its_work(default_set, monkeypatch):
    _, encoder = open_qwen(default_set / QWEN)
    encoder._config.text_config.num_hidden_layers = 2
    monkeypatch.setattr("comfyui_h3.h3.models.quant.quantised._SLAB", 1 << 26)
    with simulated_card() as card:
        encoder.encode(QwenInputs(torch.arange(64), torch.ones(64), {}), CUDA, torch.bfloat16)
    assert card.tally.hidden_bytes > 0.5 * GB > 30 * card.tally.exposed_bytes


@needs_kitchen
@pytest.mark.kitchen
def test_the_text_encoders_weights_are_dequantised_in_one_pass(default_set):
    weights, _ = open_qwen(default_set / QWEN)
    layers = [f"language_{layer}" for layer in weights.formats if ".layers.0." in layer]
    with simulated_card() as card:
        matrices = [weights.matrix(layer).weight.to(CUDA) for layer in layers]
        matrices[0].dequantise(torch.bfloat16)  # for the trial
        tally = card.count()
        for matrix in matrices:
            matrix.dequantise(torch.bfloat16)
    assert tally.calls == {"dequantize_nvfp4": 7} and 50 * tally.moved.total() <= 100 * GB


def test_events_are_timed_by_the_bytes_moved_between_them():
    with simulated_card():
        x = torch.empty(GB, dtype=torch.uint8, device=CUDA)
        start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        start.record()
        x.clone()
        middle.record()
        x.clone().clone()
        end.record()
        assert (start.elapsed_time(middle), middle.elapsed_time(end)) == (2, 4)
        with pytest.raises(ContractError, match="enable_timing"):
            start.elapsed_time(torch.cuda.Event())


def small_forward(attention="sparse", **options):
    config = replace(production.PRUNED_DIT, depth=1)
    contenders = Contenders(config, CUDA, torch.bfloat16, int8=True)
    return lambda: contenders.ours(attention, **options)(Request.random(config, STILL, 64, CUDA))


def spoilt(owner, name, change):
    """Plants an error in what `owner.name` gives."""
    original = getattr(owner, name)
    return lambda monkeypatch: monkeypatch.setattr(owner, name, lambda *given: change(original(*given)))


def spoilt_property(owner, name, change):
    original = getattr(owner, name).func
    return lambda monkeypatch: monkeypatch.setattr(owner, name, property(lambda own: change(original(own))))


def tables(change):
    return spoilt_property(fusing.AdaptiveNorm, "boosted_tables", lambda both: tuple(map(change, both)))


PLANTED = {
    "a table on the CPU": (tables(torch.Tensor.cpu), "cpu|not on the card"),
    "a float32 table": (tables(torch.Tensor.float), "rms_adaln: one dtype"),
    "a rotation on the CPU": (spoilt_property(Rotation, "matrices", torch.Tensor.cpu), "cpu|not on the card"),
    "scales for too few rows": (
        spoilt(int8, "to_codes", lambda c: c._replace(scales=c.scales[1:])),
        "a scale a row",
    ),
    "codes too narrow": (
        spoilt(int8, "to_codes", lambda c: c._replace(values=c.values[:, 256:])),
        "shapes that agree",
    ),
    "unsigned codes": (spoilt(int8, "to_codes", lambda c: c._replace(values=c.values.byte())), "int8 operands"),
}


@needs_newest
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_error_is_caught(fault, monkeypatch):
    plant, message = PLANTED[fault]
    with simulated_card():
        forward = small_forward()
        forward()
        plant(monkeypatch)
        with pytest.raises(Exception, match=message):
            forward()


@needs_kitchen
@pytest.mark.parametrize("wait", ["wait_event", "wait_stream"])
def test_a_missing_wait_between_the_streams_is_caught(wait, monkeypatch):
    with simulated_card():
        small_forward("exact", lora=BESIDE)()
    sound = Stream.wait_event
    monkeypatch.setattr(Stream, "wait_stream", lambda own, other: sound(own, other.record_event()))
    monkeypatch.setattr(Stream, wait, lambda *_: None)
    with pytest.raises(ContractError, match="another stream"), simulated_card():
        small_forward("exact", lora=BESIDE)()


@needs_newest
@pytest.mark.slow
def test_the_counted_targets():
    plain, stock = traffic.block_cost(), traffic.block_cost(stock=True)
    assert plain.outside_gb <= 12 < stock.outside_gb and plain.all_gb <= stock.all_gb
    whole = Runtime(chunk_rows=10**6, group_heads=56)
    assert traffic.block_cost(runtime=whole).all_gb <= 0.95 * stock.all_gb
    # Merging costs the same bytes under any chunking.
    short, merged = (
        traffic.block_cost(lora=lora, runtime=Runtime(chunk_rows=SHORT_CHUNK)) for lora in (None, AT_EACH_STEP)
    )
    assert short.all_gb < merged.all_gb <= 1.15 * short.all_gb
    # An exact LoRA reads and writes each output once more, and parts two residuals from their products.
    block, rows = production.DIT.block, production.CLIP.rows + production.TEXT_ROWS
    passes = 4 * rows * (3 * block.attention_width + 2 * block.mlp_width + 4 * block.width) / GB
    assert passes < traffic.block_cost(lora=BESIDE).all_gb - plain.all_gb < 1.2 * passes
    assert traffic.decode_terabytes() <= 2.5
    for low_memory, most in (False, 48), (True, 36):
        assert traffic.block_cost("sparse", lora=BESIDE, low_memory=low_memory).kib_per_row <= most
    assert traffic.block_cost("sparse", int8=False, lora=BESIDE).kib_per_row <= 48
