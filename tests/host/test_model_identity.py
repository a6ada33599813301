"""Which MODELs count as the same for resuming."""

import time

import pytest
import torch

from comfyui_h3.h3.weights.opening import open_dit
from support import model_files as files
from support.loras import random_lora, write_lora
from support.stages import call, our_model


@pytest.fixture
def identity(comfyui):
    from comfyui_h3.nodes.host.identity import patcher_identity

    return patcher_identity


@pytest.fixture
def stock_file(comfyui, models, monkeypatch):
    """As if it had been there when the server started."""
    path = models / files.DIT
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


def test_a_stock_file_that_changed_since_the_start_is_not_trusted(identity, models, tmp_path):
    path = files.rewrite(models / files.DIT, tmp_path / "dit.safetensors")
    assert identity(stock_model(path)) != identity(stock_model(path))
