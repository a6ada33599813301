"""Our DiT under ComfyUI's memory manager and patches."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.models.working_memory import sampling_bytes
from comfyui_h3.h3.weights.opening import open_dit
from support import model_files as files
from support.compare import assert_matches
from support.stages import condition, our_clip_and_vaes, our_model, sample


@pytest.fixture(scope="module")
def request_(comfyui, tiny):
    return condition(*our_clip_and_vaes(tiny))


def streams(latent):
    return tuple(latent["samples"].unbind())


def test_an_offloaded_weight_is_cast_once_per_forward(request_, tiny, monkeypatch):
    import comfy.model_management
    import comfy.ops

    resident = streams(sample(our_model(tiny), *request_))
    model = our_model(tiny)
    network = model.model.diffusion_model
    network.runtime = replace(network.runtime, chunk_rows=16, group_heads=1)
    model.patch_model(model.load_device, lowvram_model_memory=1)
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **__: None)
    layers = [layer for layer in network.blocks.modules() if hasattr(layer, "weight")]
    assert all(layer.comfy_cast_weights for layer in layers)

    casts, products = Counter(), Counter()
    cast, linear = comfy.ops.cast_bias_weight, torch.nn.functional.linear
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda s, *a, **k: casts.update([s]) or cast(s, *a, **k))
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, w, b: products.update([w.data_ptr()]) or linear(x, w, b)
    )
    offloaded = streams(sample(model, *request_, steps=2))

    assert [casts[layer] for layer in layers] == [2] * len(layers)
    assert products[network.blocks[0].mlp.fc1.weight.data_ptr()] >= 2 * 4
    assert_matches(offloaded, resident, 1e-4, streams(sample(model, *request_, seed=1)))


def test_a_cancel_acts_inside_a_forward(request_, tiny):
    import comfy.model_management

    def cancel_then_attend(attend, *args, **kwargs):
        calls.append(1)
        comfy.model_management.interrupt_current_processing()
        return attend(*args, **kwargs)

    calls, model = [], our_model(tiny)
    model.model_options["transformer_options"]["optimized_attention_override"] = cancel_then_attend
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(model, *request_)
    assert len(calls) == 1


def test_another_packs_wrapper_sees_the_true_latents(request_, tiny):
    from comfy.patcher_extension import WrappersMP

    def halved(network, x, *args, **kwargs):
        seen.append(x[1])
        return [slope / 2 for slope in network(x, *args, **kwargs)]

    seen, model = [], our_model(tiny)
    whole = streams(sample(model, *request_, steps=1))[1]
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "other", halved)
    half = streams(sample(model, *request_, steps=1))[1]
    assert_matches(half, (seen[0] + whole) / 2, 1e-5, whole)


def test_bfloat16_keeps_the_float32_parts(request_, tiny, monkeypatch):
    from comfy.cli_args import args

    exact = streams(sample(our_model(tiny), *request_))
    monkeypatch.setattr(args, "fp16_unet", True)  # which H3 cannot run in
    network = (model := our_model(tiny)).model.diffusion_model
    assert network.blocks[0].mlp.fc1.weight.dtype == torch.bfloat16
    for layer in network.video_patch_proj, network.time_embedder.proj_out, network.final_layer.audio_out:
        assert layer.weight.dtype == torch.float32
    for rounded, expected in zip(streams(sample(model, *request_)), exact, strict=True):
        assert rounded.dtype == torch.float32
        assert 0 < (rounded - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("is_lazy", [False, True], ids=["copied", "as dynamic VRAM loads"])
@torch.inference_mode()
def test_a_quantised_file_in_bfloat16_keeps_its_float32_parts(
    comfyui, tiny, models, tmp_path, monkeypatch, is_lazy
):
    import comfy.memory_management
    import comfy.model_base
    import comfy.model_management

    from comfyui_h3.nodes.host.model import load_model

    def head_too(tensors):
        weight = tensors["final_layer.video_out.weight"]
        scale = weight.abs().amax(1, keepdim=True) / 127
        parts = {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}
        parts |= files.marker(format="int8_tensorwise")
        return tensors | {f"final_layer.video_out.{name}": part for name, part in parts.items()}

    path = files.rewrite(models / files.DIT, tmp_path / "dit.safetensors", files.pruned, files.int8, head_too)
    request = condition(*our_clip_and_vaes(tiny), num_frames=5)
    exact = sample(load_model(open_dit(path)), *request, steps=1)["samples"].unbind()

    monkeypatch.setattr(comfy.model_management, "unet_dtype", lambda **_: torch.bfloat16)
    monkeypatch.setattr(comfy.model_management, "unet_manual_cast", lambda *_: torch.bfloat16)
    with monkeypatch.context() as lazy:
        if is_lazy:  # layers start with no weight and are handed the file's own tensors
            load = comfy.model_base.BaseModel.load_model_weights
            lazy.setattr(comfy.memory_management, "aimdo_enabled", True)
            lazy.setattr("comfy.utils.load_torch_file", lambda path: files.read(path)[0])
            lazy.setattr(
                comfy.model_base.BaseModel, "load_model_weights", lambda *a, assign: load(*a, assign=True)
            )
        model = load_model(open_dit(path))
    assert model.model.diffusion_model.blocks[0].adaln_proj.linear.weight.dtype in (
        torch.float32,
        torch.float16,
    )
    for rounded, expected in zip(sample(model, *request, steps=1)["samples"].unbind(), exact, strict=True):
        assert 0 < (rounded - expected).norm() < 0.1 * expected.norm()


def test_the_host_is_told_of_text_and_keyframe_rows(comfyui, tiny, monkeypatch):
    import comfy.model_management

    model, asked = our_model(tiny), []
    positive, latent = condition(*our_clip_and_vaes(tiny), first_frame=torch.rand(1, 64, 96, 3))
    load_models = comfy.model_management.load_models_gpu
    monkeypatch.setattr(
        comfy.model_management, "load_models_gpu", lambda *a, **k: asked.append(k) or load_models(*a, **k)
    )
    sample(model, positive, latent)
    text_rows = positive[0][0].shape[1]
    rows = text_rows + (7 + 1) * 2 * 3 + 2 * 37
    assert asked[0]["memory_required"] == sampling_bytes(model.model.part.config, rows, 4, text_rows)


def failing(model, calls_that_fail):
    """Gives the list of each forward's low-memory setting."""

    def wrapper(network, x, timestep, context, options, **extra):
        modes.append(bool(options.get("h3pack_low_memory")))
        if len(modes) in calls_that_fail:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return network(x, timestep, context, options, **extra)

    modes = []
    model.add_wrapper_with_key("diffusion_model", "failing", wrapper)
    return modes


@pytest.mark.parametrize("loader", ["ours", "stock"])
def test_a_step_that_runs_out_of_memory_is_tried_again(request_, tiny, models, loader):
    import comfy.sd

    def load():
        return our_model(tiny) if loader == "ours" else comfy.sd.load_diffusion_model(str(models / files.DIT))

    def latents(model, **settings):
        return tuple(sample(model, *request_, steps=3, **settings)["samples"].unbind())

    model = load()
    modes = failing(model, {2})
    assert_matches(latents(model), latents(load()), 1e-4, latents(load(), seed=1))
    assert modes == [False, False, True, True]
    assert "h3pack_low_memory" not in model.model_options["transformer_options"]

    failing(model := load(), {2, 3})
    with pytest.raises(H3Error, match=r"Step 2 of 96×64, 22 frames.*smaller canvas"):
        latents(model)
