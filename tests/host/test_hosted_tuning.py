"""In real ComfyUI: chunkings are timed in any sampler, a file's hints are followed, and pinning can be off."""

from unittest.mock import MagicMock, Mock

import pytest
import torch

from comfyui_h3.h3.models import prefetch
from comfyui_h3.h3.models.attention import approximate
from comfyui_h3.h3.models.runtime import torch_attention
from comfyui_h3.h3.models.working_memory import sampling_bytes
from comfyui_h3.h3.pipeline.sample import tuning
from comfyui_h3.h3.training.run_folder import RewardFolder
from comfyui_h3.h3.weights.opening import open_dit
from support.compare import assert_matches, distance, told
from support.hints import INT8, hinted
from support.stages import call, condition, our_clip_and_vaes
from support.tuning import WHOLE, plant_timings, use_quick_kernels, write_racer
from support.wide import write_wide

pytestmark = pytest.mark.kitchen


@pytest.fixture(autouse=True)
def _as_in_a_node():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def request_(comfyui, tiny):
    return condition(*our_clip_and_vaes(tiny), num_frames=5)


@pytest.fixture
def racer(comfyui, tmp_path, monkeypatch):
    from comfyui_h3.nodes.host import layers, storage

    use_quick_kernels(monkeypatch)
    monkeypatch.setattr(layers, "has_kernels", lambda device: True)
    monkeypatch.setattr(storage, "own_folder", lambda: tmp_path)
    return write_racer(tmp_path)[0]


def ours(path):
    from comfyui_h3.nodes.host.model import load_model

    return load_model(open_dit(path))


def sampled(model, request_, **settings):
    positive, latent = request_
    output = call("sampler.Sampler", model=model, positive=positive, latent=latent, steps=3, **settings)
    return tuple(output[0]["samples"].unbind()), output.ui["notes"]


def in_ksampler(model, request_):
    import nodes

    positive, latent = request_
    return nodes.common_ksampler(model, 0, 3, 1.0, "euler", "simple", positive, positive, latent)


def test_the_fastest_is_named_and_remembered_and_room_is_asked_for(racer, request_, monkeypatch):
    timed = plant_timings(monkeypatch, WHOLE)
    with monkeypatch.context() as patcher:
        patcher.setattr(tuning, "can_tune", lambda device: False)
        expected, _ = sampled(ours(racer), request_)
    latents, notes = sampled(ours(racer), request_)
    assert (
        told(notes, "In use", f"{WHOLE} heads at a time (the fastest of 4") and distance(latents, expected) == 0
    )

    model, rows = ours(racer), 1 << 16
    timed.clear()
    assert told(sampled(model, request_)[1], f"{WHOLE} heads at a time (the best, as found before)")
    usual = sampling_bytes(model.model.part.config, rows, 4)
    assert not timed and model.model.memory_required((1, 1, rows * 96)) > 1.3 * usual
    assert not told(sampled(model, request_, low_memory=True)[1], "heads at a time")


@pytest.mark.parametrize("where", ["patcher", "layer"])
def test_a_block_whose_weights_the_host_patches_never_runs_twice(racer, request_, monkeypatch, where):
    """Dynamic VRAM patches a fetched weight in place, at each use."""
    timed, model = plant_timings(monkeypatch, WHOLE), ours(racer)
    if where == "patcher":
        model.add_patches({"diffusion_model.blocks.1.norm1.weight": ("diff", (torch.ones(256),))})
    else:
        model.model.diffusion_model.blocks[1].norm1.weight_lowvram_function = Mock()
    assert not told(sampled(model, request_)[1], "heads at a time") and not timed


def test_ksampler_times_them_too_but_not_through_another_nodes_attention(racer, request_, monkeypatch):
    timed, model = plant_timings(monkeypatch, WHOLE), ours(racer)
    patched = model.clone()
    override = Mock(side_effect=lambda usual, *given, **options: usual(*given, **options), spec=[])
    patched.model_options["transformer_options"]["optimized_attention_override"] = override
    in_ksampler(patched, request_)
    assert override.called and not timed
    in_ksampler(model, request_)
    assert len(set(timed)) == 4


def test_a_files_attention_is_followed_in_any_sampler_unless_dense_is_asked(request_, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(approximate, "int8_obstacle", lambda *_: None)
    monkeypatch.setattr(approximate, "int8_attention", lambda *p: calls.append(1) or -torch_attention(*p))
    model = ours(write_wide(tmp_path / "dit.safetensors", hinted({0: INT8}), heads=2))
    followed, notes = sampled(model, request_)
    assert told(notes, "names int8 attention in 1 of its 2 blocks") and len(calls) == 3
    in_ksampler(model, request_)
    assert len(calls) == 6
    exact, _ = sampled(ours(write_wide(tmp_path / "plain.safetensors", heads=2)), request_)
    assert_matches(sampled(model, request_, attention="dense")[0], exact, 0, followed)


@pytest.mark.parametrize("may_pin", [True, False])
def test_nothing_is_pinned_if_the_host_pins_nothing(comfyui, tiny, tmp_path, monkeypatch, may_pin):
    import comfy.model_management

    from comfyui_h3.nodes.host import training

    def spy(prefetcher):
        entered = enter(prefetcher)
        pins.append(prefetcher._pin)
        return entered

    pins, enter = [], prefetch.Prefetcher.__enter__
    monkeypatch.setattr(prefetch.Prefetcher, "__enter__", spy)
    monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", 1 << 30 if may_pin else -1)
    request_ = condition(*our_clip_and_vaes(tiny), num_frames=5)
    of_the_text_encoder = len(pins)
    sampled(ours(write_wide(tmp_path / "dit.safetensors")), request_)
    assert 0 < of_the_text_encoder < len(pins) and set(pins) == {may_pin}

    def crew(answer, count, variables, **_):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with prefetch.Prefetcher({}, torch.device("cpu")):
            return MagicMock()

    pins.clear()
    monkeypatch.setattr("comfyui_h3.h3.training.launch.Crew", crew)
    training.train_in_child(Mock(devices=1), RewardFolder(tmp_path), print)
    assert pins == [may_pin]
