"""On the canvas, prompts share one read of the text encoder: through a list, and through RAM."""

import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from comfyui_h3.h3.models.text_encoder import kept_weights
from comfyui_h3.h3.weights.stored import Weights
from comfyui_h3.harness.graphs import clip_graph, node
from support.stages import call, our_clip_and_vaes, our_model

SMALL = {"width": 64, "height": 32, "num_frames": 5, "allow_untrained_length": True}
MATRICES = 7 * 50


@pytest.fixture
def clip(comfyui, tiny, monkeypatch):
    import comfy.model_management

    comfy.model_management.unload_all_models()
    monkeypatch.setattr(kept_weights, "spare_ram", lambda: 10**11)
    return our_clip_and_vaes(tiny)[0]


@pytest.fixture
def reads(monkeypatch):
    layers, real = [], Weights.matrix
    monkeypatch.setattr(Weights, "matrix", lambda weights, layer: layers.append(layer) or real(weights, layer))
    return layers


def encode(clip, prompt):
    return call("conditioning.TextEncode", clip=clip, shot=call("shot.NewShot", **SMALL)[0], prompt=prompt)[0]


def test_a_list_shares_one_read_with_no_spare_ram_and_an_interrupted_list_is_forgotten(
    clip, reads, monkeypatch
):
    from comfy_execution.utils import CurrentNodeContext

    from comfyui_h3.nodes.conditioning import TextEncode

    def each_of(run, prompts, work):
        for index, prompt in enumerate(prompts):
            with CurrentNodeContext(run, "text", index):
                yield work(prompt)

    def announce(prompt):
        return TextEncode.check_lazy_status(clip, call("shot.NewShot", **SMALL)[0], prompt, False)

    monkeypatch.setattr(kept_weights, "spare_ram", lambda: 0)
    list(each_of("interrupted", ["Snow."] * 5, announce))
    prompts = ["A kite.", "A red boat.", "A kite."]
    list(each_of("next", prompts, announce))
    together = list(each_of("next", prompts, lambda prompt: encode(clip, prompt)))
    assert len(reads) == MATRICES
    for prompt, ((states, extras),) in zip(prompts, together, strict=True):
        ((expected, own),) = encode(clip, prompt)
        assert torch.equal(states, expected) and states.dtype == expected.dtype and extras.keys() == own.keys()
        assert extras["h3pack_plan"].prompt is prompt


def test_two_nodes_share_the_weights_in_ram_until_the_user_unloads_the_models(clip, reads, monkeypatch):
    import comfy.model_management

    encode(clip, "A kite.")
    encode(clip.clone(), "A boat.")
    assert len(reads) == MATRICES

    queue, kept = SimpleNamespace(get_tasks_remaining=lambda: 1), clip.cond_stage_model.kept
    server = SimpleNamespace(PromptServer=SimpleNamespace(instance=SimpleNamespace(prompt_queue=queue)))
    monkeypatch.setitem(sys.modules, "server", server)
    comfy.model_management.unload_all_models()  # as a run does, to make room on the card
    kept.give_way()
    assert kept.nbytes > 0
    queue.get_tasks_remaining = lambda: 0
    kept.give_way()
    assert kept.nbytes == 0


def test_the_weights_give_way_to_a_model_whose_mapped_file_needs_the_ram(clip, tiny):
    import comfy.model_management

    encode(clip, "A kite.")
    kept, model = clip.cond_stage_model.kept, our_model(tiny)
    comfy.model_management.load_models_gpu([model])
    kept.give_way()
    assert kept.nbytes > 0
    model.size = int(0.8 * psutil.virtual_memory().total)
    kept.give_way()
    assert kept.nbytes == 0


def test_on_a_server_a_prompt_list_is_encoded_as_one_group(server):
    prompts = "A kite in a list.\nA boat in a list.\nRain in a list."
    graph = clip_graph(
        shots=node("H3PackPromptList", file="the prompts below", prompts=prompts, seeds="1, 2"),
        shot=SMALL,
        text={"prompt": ["shots", 0], "cache": False},
        sampler={"steps": 1},
    )
    shown = [event for event in server.run(graph).of_type("progress") if event["node"] == "text"]
    assert {event["max"] for event in shown} == {3 * 50}
