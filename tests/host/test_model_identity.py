"""Which MODELs count as the same for resuming, and what happens when memory runs out."""

import time

import pytest
import torch

from comfyui_h3.h3.checkpoints.opening import open_dit
from comfyui_h3.h3.errors import H3Error
from comfyui_h3.h3.memory import sampling_bytes
from support import model_files as files
from support.compare import assert_matches
from support.loras import random_lora, write_lora
from support.stages import call, condition, our_clip_and_vaes, our_model, sample


@pytest.fixture
def identity(comfyui):
    from comfyui_h3.nodes.host.identity import patcher_identity

    return patcher_identity


@pytest.fixture
def stock_file(comfyui, tmp_path_factory, monkeypatch):
    """As if it had been there when the server started."""
    path = files.tiny_in("comfy", tmp_path_factory) / files.DIT
    monkeypatch.setattr("comfyui_h3.nodes.host.identity.STARTED", time.time())
    return path


def stock_model(path):
    import comfy.sd

    return comfy.sd.load_diffusion_model(str(path))


@pytest.fixture(params=["ours", "stock"])
def load(request, comfyui, tiny, stock_file):
    return lambda: our_model(tiny) if request.param == "ours" else stock_model(stock_file)


def with_attention(model, name):
    import comfy.ldm.modules.attention

    model.set_model_optimized_attention(getattr(comfy.ldm.modules.attention, name))
    return model


def test_each_known_change_has_its_own_lasting_identity(identity, load, comfyui, stock_file):
    folder = comfyui / "models/loras"
    folder.mkdir(parents=True, exist_ok=True)
    for seed in 0, 1:
        write_lora(
            folder / f"identity{seed}.safetensors",
            random_lora(open_dit(stock_file).build(torch.float32), seed=seed),
        )

    def lora(seed, strength):
        return call("lora.Lora", model=load(), lora_name=f"identity{seed}.safetensors", strength=strength)[0]

    def identities():
        attentions = [with_attention(load(), name) for name in ("attention_basic", "attention_split")]
        return [identity(model) for model in (load(), lora(0, 1), lora(1, 1), lora(0, 0.5), *attentions)]

    first = identities()
    assert len(set(first)) == len(first)
    assert identities() == first


@pytest.mark.parametrize(
    "patch",
    [
        lambda model: model.add_wrapper_with_key("diffusion_model", "other", print),
        lambda model: model.add_callback("on_pre_run", print),
        lambda model: model.set_model_unet_function_wrapper(print),
        lambda model: model.add_object_patch("diffusion_model.blocks.0.forward", print),
        lambda model: model.model_options["transformer_options"].update(optimized_attention_override=print),
        lambda model: model.add_patches({"diffusion_model.blocks.0.norm1.weight": ("diff", (object(),))}),
    ],
)
def test_unknown_code_resumes_only_on_the_same_object(identity, load, patch):
    one, other = load(), load()
    for model in one, other:
        patch(model)
    assert identity(one) == identity(one)
    assert len({identity(model) for model in (one, other, one.clone(), load())}) == 4


def test_a_stock_file_that_changed_since_the_start_is_not_trusted(identity, tmp_path, tmp_path_factory):
    path = files.rewrite(files.tiny_in("comfy", tmp_path_factory) / files.DIT, tmp_path / "dit.safetensors")
    assert identity(stock_model(path)) != identity(stock_model(path))


def test_the_host_is_told_of_text_and_keyframe_rows(comfyui, tiny, monkeypatch):
    import comfy.model_management

    model, asked = our_model(tiny), []
    positive, latent = condition(*our_clip_and_vaes(tiny), first_frame=torch.rand(1, 64, 96, 3))
    load_models = comfy.model_management.load_models_gpu
    monkeypatch.setattr(
        comfy.model_management, "load_models_gpu", lambda *a, **k: asked.append(k) or load_models(*a, **k)
    )
    sample(model, positive, latent)
    rows = positive[0][0].shape[1] + (7 + 1) * 2 * 3 + 2 * 37
    assert asked[0]["memory_required"] == sampling_bytes(model.model.part.config.block, rows, 4)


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


def test_a_step_that_runs_out_of_memory_is_tried_again(load, tiny):
    def latents(model, **settings):
        return tuple(sample(model, *request, steps=3, **settings)["samples"].unbind())

    request, model = condition(*our_clip_and_vaes(tiny)), load()
    modes = failing(model, {2})
    assert_matches(latents(model), latents(load()), 1e-4, latents(load(), seed=1))
    assert modes == [False, False, True, True]
    assert "h3pack_low_memory" not in model.model_options["transformer_options"]

    failing(model := load(), {2, 3})
    with pytest.raises(H3Error, match=r"Step 2 of 96×64, 22 frames.*smaller canvas"):
        latents(model)
