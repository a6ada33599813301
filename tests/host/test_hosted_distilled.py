"""Per-step heads and FastH3 in real ComfyUI, under H3 Sampler and the host's own sampler."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.models.dit import block as dit_block
from comfyui_h3.h3.pipeline.sample import fast_paths
from comfyui_h3.h3.weights.lora.stack import LoraChoice
from comfyui_h3.h3.weights.opening import open_dit
from support import model_files as files
from support.compare import assert_matches, distance, told
from support.distilled import (
    GATE,
    HEADS,
    fast_h3_lora,
    offset_heads,
    plain_tiles,
    plain_vsa,
    whole_heads,
    with_gates,
)
from support.kitchen import needs_newest
from support.lora_kinds import head_tensors
from support.networks import dit
from support.patches import ksample, plain_attention, stock_model, streams
from support.renders import command_line_latents
from support.stages import call, condition, our_clip_and_vaes, our_model
from support.wide import write_wide

pytestmark = pytest.mark.kitchen
TOLERANCE = 1e-4


def ours(path):
    from comfyui_h3.nodes.host.model import load_model

    return load_model(open_dit(path))


@pytest.fixture(scope="module")
def small(comfyui, tiny):
    return condition(*our_clip_and_vaes(tiny))


@pytest.fixture(scope="module")
def large(comfyui, tiny):
    return condition(*our_clip_and_vaes(tiny), width=256, height=192, num_frames=39)


def sampled(model, request, **settings):
    output = call("sampler.Sampler", model=model, positive=request[0], latent=request[1], **settings)
    return streams(output[0]), output.ui["notes"]


def test_h3_sampler_takes_the_heads_that_the_command_line_takes(small, models, tiny, tmp_path):
    path = files.rewrite(models / files.DIT, tmp_path / "fl2va.safetensors", whole_heads(6))
    latents, notes = sampled(ours(path), small, seed=7, steps=3, solver="adams")
    expected = command_line_latents(models, tmp_path, dit=path, prompt="A kite.", solver="adams")
    assert_matches(latents, expected, TOLERANCE, sampled(our_model(models), small, seed=7, steps=3)[0])
    assert told(notes, "per-step heads", "Set solver to euler")


def test_ksampler_takes_each_steps_heads(small, models, tmp_path):
    def with_mean_heads(network, x, timestep, *given, **named):
        first = 0 if timestep == 1000 else 2
        for layer, shift in zip(HEADS, (12, 3), strict=True):
            levels = torch.linspace(1, 0, 5)[first : first + 3]
            falls = (shift * levels / (1 + (shift - 1) * levels)).diff()
            for part, tensor in network.class_obj.get_submodule(layer).named_parameters():
                heads = whole[f"{layer}.{part}"].unflatten(0, (4, -1))[first : first + 2]
                tensor.data = torch.tensordot(falls / falls.sum(), heads, 1)
        return network(x, timestep, *given, **named)

    whole, stock = whole_heads(4)(files.read(models / files.DIT)[0]), stock_model(models)
    control, path = (
        ksample(stock, *small),
        files.rewrite(models / files.DIT, tmp_path / "a.safetensors", offset_heads(4)),
    )
    stock.add_wrapper_with_key("diffusion_model", "test", with_mean_heads)
    assert_matches(ksample(ours(path), *small), ksample(stock, *small), TOLERANCE, control)


def test_heads_from_the_hosts_lora_loader_work_or_are_refused(small, models, tmp_path):
    import comfy.sd

    from comfyui_h3.nodes.host.lora import apply_lora
    from comfyui_h3.nodes.host.model_facts import host_takes_heads

    def loaded(model, style):
        return comfy.sd.load_lora_for_models(model, None, head_tensors(dit(models), 4, style)[0], 1, 0)[0]

    save_file(head_tensors(dit(models), 4, "set")[0], path := tmp_path / "heads.safetensors")
    base = our_model(models)
    plain, expected = sampled(base, small, steps=4)[0], sampled(apply_lora(base, LoraChoice(path))[0], small)[0]
    assert_matches(sampled(loaded(base, "reshape"), small)[0], expected, TOLERANCE, control=plain)
    latents, notes = sampled(base, small, steps=3)
    assert not told(notes, "heads") and distance(latents, sampled(our_model(models), small, steps=3)[0]) == 0
    for model in [] if host_takes_heads() else [loaded(base, "set"), loaded(stock_model(models), "reshape")]:
        with pytest.raises(H3Error, match=r"4 per-step heads.*H3 Loader and H3 LoRA"):
            sampled(model, small)


@pytest.fixture(scope="module")
def v2(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("fast") / "fasth3_8step_v2.safetensors", with_gates, heads=2)


@pytest.fixture(autouse=True)
def _sparse_in_short_clips(monkeypatch):
    monkeypatch.setattr(fast_paths, "FEWEST_SPARSE_ROWS", 0)


def with_sparse_node(model, vsa=True):
    """Patches as the host's Model Sparse Attention does, with the plain calculation for its kernel."""

    def patch_of(attn):
        def attention(x, rope_freqs, transformer_options):
            layout = transformer_options["minimax_h3_layout"]
            _, frames, height, width, _ = layout.signature
            lengths = [stop - start for start, stop, _ in layout.segments[:-1]]
            tiles, gate = plain_tiles(lengths, (frames, height // 2, width // 2)), attn.to_gate_compress(x)

            def attend(*parts):
                q, k, v = (part.transpose(0, 1) for part in parts)
                return plain_vsa(q, k, v, gate.view_as(v), *tiles).transpose(0, 1)

            return plain_attention(attn, x, rope_freqs, attend)

        def patch(args, extra):
            is_sparse = args["transformer_options"]["sigmas"] < 1
            return extra["original_block"](args | {"attention": attention} if is_sparse else args)

        return patch

    model, state = model.clone(), SimpleNamespace(vsa=vsa, topk_ratio=0.1)
    model.add_callback_with_key("on_cleanup", "block_sparse_attention", lambda patcher: state)
    for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
        model.set_model_patch_replace(patch_of(block.attn), "dit", "double_block", index)
    return model


@needs_newest
def test_fasth3_gives_the_command_lines_clip_and_that_of_the_hosts_node(large, v2, tiny, tmp_path, monkeypatch):
    from comfyui_h3.nodes.host.lora import apply_lora

    lora = {f"blocks.0.{GATE}.lora_{side}.weight": 0.2 * torch.eye(256) + 0.01 for side in "AB"}
    save_file(lora, path := tmp_path / "gate.safetensors")
    model = apply_lora(ours(v2), LoraChoice(path, 10))[0]
    latents, notes = sampled(model, large, steps=2, seed=7)
    assert told(notes, "VSA in 1 of 2 steps") and told(notes, "FastH3 v2") and not told(notes, "This render")
    size = {"width": 256, "height": 192, "frames": 39, "steps": 2, "prompt": "A kite."}
    expected = command_line_latents(tiny, tmp_path, dit=v2, lora=f"{path}:10", **size)
    assert_matches(latents, expected, TOLERANCE, sampled(model, large, steps=2, seed=7, attention="dense")[0])

    (passing := model.clone()).set_model_patch_replace(
        lambda args, extra: extra["original_block"](args), "dit", "double_block", 0
    )
    assert distance(sampled(passing, large, steps=2, seed=7)[0], latents) <= TOLERANCE

    without_lora = sampled(ours(v2), large, steps=2, seed=7)[0]
    monkeypatch.delattr(dit_block.Attention, "_attend_gated")
    by_node, notes = sampled(
        with_sparse_node(model), large, steps=2, seed=7, attention="sparse", lora_mode="exact"
    )
    assert_matches(by_node, latents, TOLERANCE, control=without_lora)
    assert told(notes, "Model Sparse Attention decides") and not told(notes, "taken over")


def test_fasth3s_steps_and_shifts_are_set_and_the_wrong_method_is_named(small, v2):
    sampling = (model := ours(v2)).get_model_object("model_sampling")
    assert (sampling.shift, sampling.audio_shift) == (10, 3)
    automatic, seven = (sampled(model, small, attention="dense", steps=steps)[0] for steps in (0, 7))
    assert_matches(automatic, sampled(model, small, attention="dense", steps=8)[0], 0, control=seven)
    assert told(sampled(with_sparse_node(model, vsa=False), small, steps=1)[1], "set to sla", "Pick vsa")


def test_a_stock_fasth3_never_gets_plain_sparse_attention(large, v2):
    model = stock_model(v2.parent, v2.name)
    latents, notes = sampled(model, large, steps=2, attention="sparse")
    assert told(notes, "own sparse attention is off", "H3 Loader", "set to vsa", "Dense exact")
    assert told(notes, "shifts 10 / 3", "This render has shifts 12 / 3")
    assert distance(latents, sampled(model, large, steps=2, attention="dense")[0]) == 0


@needs_newest
def test_fasth3s_sparse_lora_gives_our_base_model_its_gates(large, models, tmp_path):
    from comfyui_h3.nodes.host.lora import apply_lora

    base = write_wide(tmp_path / "base.safetensors", heads=2)
    tensors, metadata, weights = fast_h3_lora(open_dit(base).load(torch.device("cpu"), torch.float32), True)
    save_file(tensors, path := tmp_path / "adapter_model.safetensors", metadata)
    whole = write_wide(tmp_path / "fasth3_4step.safetensors", lambda stored: stored | weights, heads=2)
    model = apply_lora(ours(base), LoraChoice(path))[0]
    (latents, notes), expected = sampled(model, large, steps=1), sampled(ours(whole), large, steps=1)[0]
    assert_matches(latents, expected, TOLERANCE, control=sampled(model, large, steps=1, attention="dense")[0])
    assert told(notes, "VSA in 1 of 1 steps")

    model.set_model_patch_replace(lambda args, extra: extra["original_block"](args), "dit", "double_block", 0)
    assert distance(sampled(model, large, steps=1)[0], expected) <= TOLERANCE
    tensors, metadata, _ = fast_h3_lora(dit(models), True)
    save_file(tensors, path := tmp_path / "small.safetensors", metadata)
    with pytest.raises(H3Error, match=r"brings FastH3's gates.*H3 Loader"):
        apply_lora(stock_model(models), LoraChoice(path))
