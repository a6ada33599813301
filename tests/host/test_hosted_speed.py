"""H3 Sampler's attention and LoRA mode in real ComfyUI, and its weights' way to a card."""

from collections import Counter
from contextlib import nullcontext
from unittest.mock import Mock

import av
import pytest
import torch

from comfyui_h3.h3.models import kitchen, prefetch
from comfyui_h3.h3.pipeline.sample import fast_paths
from comfyui_h3.h3.weights.lora.stack import LoraChoice
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.harness.graphs import clip_graph, command_line_flags
from support import model_files as files
from support.command import h3
from support.compare import assert_matches, distance, told
from support.examples import api_form, example_models  # noqa: F401
from support.kitchen import needs_newest, use_kernels
from support.renders import saved_latents
from support.stages import call, condition, our_clip_and_vaes
from support.wide import write_wide, write_wide_lora

pytestmark = pytest.mark.kitchen
SIZES = {"heads": 2, "depth": 2}  # in one block, the sound's dense queries would hide sparseness from it


@pytest.fixture(autouse=True)
def _as_in_a_node():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("wide") / "dit.safetensors", **SIZES)


@pytest.fixture(scope="module")
def request_(comfyui, tiny):
    return condition(*our_clip_and_vaes(tiny), width=256, height=192, num_frames=39)


@pytest.fixture
def sampled(request_, monkeypatch):
    """The latents and the notes, with sparse attention for short clips too."""
    monkeypatch.setattr(fast_paths, "FEWEST_SPARSE_ROWS", 0)

    def run(model, **settings):
        positive, latent = request_
        output = call("sampler.Sampler", model=model, positive=positive, latent=latent, steps=2, **settings)
        return tuple(output[0]["samples"].unbind()), output.ui["notes"]

    return run


def ours(path):
    from comfyui_h3.nodes.host.model import load_model

    return load_model(open_dit(path))


@needs_newest
def test_sparse_is_the_same_on_our_model_a_stock_one_and_the_command_line(sampled, wide, tiny, tmp_path):
    import comfy.sd

    (sparse, notes), (exact, _) = sampled(ours(wide), attention="sparse"), sampled(ours(wide))
    assert told(notes, "In use: float32 linears, sparse attention in 1 of 2 steps (exact before)", " s a step")
    assert_matches(
        sampled(comfy.sd.load_diffusion_model(str(wide)), attention="sparse")[0], sparse, 1e-4, exact
    )
    flags = command_line_flags(
        prompt="A kite.", width=256, height=192, frames=39, seed=0, steps=2, attention="sparse"
    )
    h3(
        "generate",
        f"--model={tiny}",
        f"--dit={wide}",
        *flags,
        "-o",
        tmp_path / "a.png",
        "--save-latents",
        tmp_path / "a",
    )
    assert_matches(saved_latents(tmp_path / "a"), sparse, 1e-4, exact)


@needs_newest
def test_another_nodes_attention_serves_the_dense_steps_and_one_that_takes_over_is_reported(sampled, wide):
    def override(usual, query, *given, **options):
        rows.append(query.shape[2])
        return usual(query, *given, **options)

    def taking_over(network, x, timestep, context, options, **extra):
        return network(x, timestep, context, {k: v for k, v in options.items() if "atten" not in k}, **extra)

    model, rows = ours(wide), []
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    assert not told(sampled(model, attention="sparse")[1], "taken over") and len(rows) == 2
    model.add_wrapper_with_key("diffusion_model", "other", taking_over)
    notes = sampled(model, attention="sparse")[1]
    assert told(notes, "taken over", "sparse attention was not used") and told(
        notes, "In use", "exact attention"
    )


@pytest.fixture
def int8_with_lora(comfyui, tmp_path, monkeypatch):
    from comfyui_h3.nodes.host import layers
    from comfyui_h3.nodes.host.lora import apply_lora

    monkeypatch.setattr(layers, "has_kernels", lambda device: True)
    base = ours(write_wide(tmp_path / "int8.safetensors", files.int8, **SIZES))
    return base, apply_lora(base, LoraChoice(write_wide_lora(tmp_path / "lora.safetensors", **SIZES)))[0]


def test_a_merged_lora_is_near_the_exact_one_and_leaves_the_model_as_it_was(
    sampled, int8_with_lora, monkeypatch
):
    (base, patched), calls = int8_with_lora, use_kernels(monkeypatch)
    before, (exact, notes) = sampled(base)[0], sampled(patched)
    assert told(notes, "int8 linears", "LoRAs exact") and calls["from codes"]
    merged, notes = sampled(patched, lora_mode="merged")
    assert (
        told(notes, "LoRAs merged") and 0 < (merged[0] - exact[0]).norm() < 0.2 * (before[0] - exact[0]).norm()
    )
    assert distance(sampled(patched, attention="int8")[0], merged) == 0
    assert distance(sampled(patched, attention="int8", lora_mode="exact")[0], exact) == 0
    assert distance(sampled(base)[0], before) == 0


def test_offloaded_weights_are_fetched_ahead_with_the_same_result(sampled, int8_with_lora, monkeypatch):
    import comfy.model_management
    import comfy.ops

    from comfyui_h3.nodes.host import layers, network

    (_, model), casts, cast = int8_with_lora, Counter(), comfy.ops.cast_bias_weight
    expected, matrices = sampled(model)[0], prefetch.matrix_layers(model.model.diffusion_model)
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda s, *a, **k: casts.update([s]) or cast(s, *a, **k))
    monkeypatch.setattr(
        network, "is_offloaded", lambda layer, _: layers.is_offloaded(layer, torch.device("cuda"))
    )
    monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", 2)
    monkeypatch.setattr(prefetch, "has_streams", lambda device: True)
    monkeypatch.setattr(prefetch, "_pinned", lambda tensor: tensor)
    for name in "Stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in "stream", "device":
        monkeypatch.setattr(torch.cuda, name, lambda _: nullcontext())
    assert distance(sampled(model)[0], expected) == 0
    assert casts and not casts.keys() & matrices
    assert torch.cuda.Stream().record_event.call_count == 2 * 2 * 8  # steps, weights and LoRA, matrices

    matrices[0].weight_function = [lambda weight: weight]  # the host's own patch, so the host's to fetch
    assert not layers.is_offloaded(matrices[0], torch.device("cuda"))


def test_scales_of_any_precision_reach_the_kernels_as_float32(comfyui, tmp_path, monkeypatch):
    from comfyui_h3.nodes.host import layers

    def narrow_scales(tensors):
        return {
            name: tensor.bfloat16() if "weight_scale" in name else tensor for name, tensor in tensors.items()
        }

    monkeypatch.setattr(layers, "has_kernels", lambda device: True)
    network = ours(write_wide(tmp_path / "int8.safetensors", files.int8, narrow_scales)).model.diffusion_model
    with layers.prepare_hosted(network.blocks[0].attn.qkv_proj, torch.empty(0)) as held:
        assert held.weight.weight_scale.dtype == torch.float32


@pytest.mark.parametrize("why", ["Apple's GPU", "a failed trial"])
def test_int8_is_dequantised_where_there_is_no_int8_product(sampled, tmp_path, why, monkeypatch):
    from comfyui_h3.nodes.host import layers

    assert not layers.has_kernels(torch.device("mps")) and layers.has_kernels(torch.device("cuda"))
    model = ours(write_wide(tmp_path / "int8.safetensors", files.int8, **SIZES))
    expected, layer = sampled(model)[0], model.model.diffusion_model.blocks[0].mlp.fc1
    monkeypatch.setattr(torch, "_int_mm", Mock(side_effect=NotImplementedError("aten::_int_mm")))
    monkeypatch.setattr(kitchen, "_verdicts", {})
    if why == "a failed trial":
        monkeypatch.setattr(layers, "has_kernels", lambda device: True)
    else:
        assert layers.needs_preparing(layer, Mock(is_cpu=False, device=torch.device("mps")))
    latents, notes = sampled(model)
    assert distance(latents, expected) == 0 and told(notes, "float32 linears from int8_convrot weights")
    assert torch._int_mm.called == (why == "a failed trial")


def test_an_unknown_attention_is_refused_before_the_model_loads(server):
    assert "attention" in str(server.refusal(clip_graph(sampler={"attention": "sage"})))


@needs_newest
@pytest.mark.slow
@pytest.mark.usefixtures("example_models")
def test_the_fast_example_makes_its_clip_with_sparse_attention(server):
    prompt, models, sizes = api_form("fast"), server.base / "models", {"heads": 1, "depth": 1}
    nodes = {node["class_type"]: (key, node["inputs"]) for key, node in prompt.items()}
    dit = write_wide(models / "diffusion_models/wide.safetensors", files.pruned, files.int8, **sizes)
    lora = write_wide_lora(models / "loras/wide_fl2v_turbo_2step_v1.safetensors", **sizes)
    nodes["H3PackLoader"][1]["diffusion_model"], nodes["H3PackLora"][1]["lora_name"] = dit.name, lora.name
    nodes["H3PackShot"][1].update(width=768, height=512, num_frames=107)
    try:
        run = server.run(prompt)
    finally:
        dit.unlink(), lora.unlink()
    assert "sparse attention in 1 of 2 steps" in run.notes(nodes["H3PackSampler"][0])
    path = server.saved(run, nodes["SaveVideo"][0])
    with av.open(path) as file:
        assert sum(1 for _ in file.decode(video=0)) == 107
    assert h3("check", path)["settings"]["attention"] == "sparse"
