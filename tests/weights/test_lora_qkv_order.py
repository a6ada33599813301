"""The order of a LoRA's rows for Q, K and V: told from its values, or else asked for."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import comfyui_h3
from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.base.identity import digest, path_identity
from comfyui_h3.h3.pipeline.components import Components
from comfyui_h3.h3.pipeline.model_options import ModelOptions
from comfyui_h3.h3.training.checkpoint import Learner
from comfyui_h3.h3.training.settings import FinetuneSettings
from comfyui_h3.h3.weights.lora.qkv import order_shown
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, fit_lora
from support import loras, networks
from support.command import h3, refusal
from support.compare import assert_matches, told
from support.lora_kinds import kind_tensors
from support.loras import lora_tensors, noise, random_lora, write_unpatterned

ORDERS = "stacked", "per-head"
HEADS, HEAD_DIM = 56, 128
QKV = "blocks.0.attn.qkv_proj"


def in_order(up, order, head_dim):
    return up if order == "stacked" else up.unflatten(0, (3, -1, head_dim)).transpose(0, 1).reshape(up.shape)


@pytest.fixture(scope="module")
def dit(tiny):
    return networks.dit(tiny)


@pytest.fixture(scope="module")
def demo():
    return networks.dit(Path(comfyui_h3.__file__).parent / "h3" / "weights" / "demo_model")


@pytest.fixture(scope="module", params=[(16, 10), (32, 3)], ids=str)
def trained(request, demo):
    """The QKV updates of a LoRA after some steps of Adam on the demo model."""
    rank, steps = request.param
    learner = Learner(demo, FinetuneSettings(rank=rank), networks.CPU)
    optimiser = torch.optim.Adam(learner.weights.values(), 1e-3)
    with torch.enable_grad():
        for _ in range(steps):
            optimiser.zero_grad()
            velocity = loras.run(demo, [learner.adapter])
            (velocity.video.square().mean() + velocity.audio.square().mean()).backward()
            optimiser.step()
    return {name: each.mapped(torch.Tensor.detach) for name, each in learner.adapter.items() if "qkv" in name}


@pytest.mark.parametrize("adapter_name", [".default", ""])
@pytest.mark.parametrize("order", ORDERS)
def test_a_trained_lora_shows_its_order(demo, trained, tmp_path, order, adapter_name):
    base, tensors = Base.of(demo), {}
    for layer, update in trained.items():
        tensors[f"{layer}.lora_A{adapter_name}.weight"] = update.down
        tensors[f"{layer}.lora_B{adapter_name}.weight"] = in_order(update.up, order, base.head_dim)
    save_file(tensors, path := tmp_path / "a.safetensors")
    lora = fit_lora(LoraChoice(path), base)
    adapter = lora.load()
    assert len(adapter) == 4 and all(adapter[layer].up.equal(update.up) for layer, update in trained.items())
    is_as_usual = (order, adapter_name) == ("stacked", "")
    assert bool(told(list(lora.notes()), f"read as {order}, as its values show")) != is_as_usual


def production_up(seed, of_kinds):
    """A stacked B whose heads differ widely, and whose Q, K and V differ by `of_kinds` times as much."""
    mixing = noise(f"{seed}heads", HEADS, 4, 4) + of_kinds * noise(f"{seed}kinds", 3, 1, 4, 4)
    sizes = noise(f"{seed}sizes", HEADS, 1, 1).exp()
    return (noise(f"{seed}rows", 3, HEADS, HEAD_DIM, 4) @ mixing * sizes).flatten(0, 2)


@pytest.mark.parametrize("order", ORDERS)
def test_at_the_real_size_only_a_difference_between_q_k_and_v_decides(order):
    def shown(seeds, of_kinds):
        return order_shown([in_order(production_up(n, of_kinds), order, HEAD_DIM) for n in seeds], HEAD_DIM)

    assert shown(range(16), 1) == order
    assert shown(range(16), 0) is None
    assert {shown([seed], 0) for seed in range(30)} == {None}


@pytest.mark.parametrize("value", [0, 1, 0.1, torch.nan, torch.inf])
@pytest.mark.parametrize("heads", [1, 4, HEADS])
def test_constant_values_show_no_order(value, heads):
    assert order_shown([torch.full((3 * heads * HEAD_DIM, 4), value)] * 2, HEAD_DIM) is None


def test_values_that_say_nothing_need_the_switch_for_each_lora(tiny, dit, tmp_path):
    path = write_unpatterned(tmp_path / "a.safetensors", dit)
    flags = (
        "generate",
        "--model",
        tiny,
        "--prompt=Kite.",
        "--width=64",
        "--height=32",
        "--frames=5",
        "--steps=1",
    )
    flags += "--allow-untrained-length", "-o", tmp_path / "a.mp4"
    assert "FILE:stacked" in refusal(*flags, "--lora", path)
    notes = h3(*flags, "--lora", f"{path}:stacked", "--lora", f"{path}:0.5:per-head", "--lora", f"{path}:0")[
        "notes"
    ]
    assert all(told(notes, f"read as {order}, as you set") for order in ORDERS)

    options = ModelOptions(tiny, loras=[(path, 1, "stacked"), (path, 1, "per-head")])
    for_a_rank = json.loads(json.dumps(Components(options, None).rank_options, default=str))
    stacked, per_head = loras.load(dit, *Components(ModelOptions(**for_a_rank), None).lora_choices)
    stored = load_file(path)[f"{QKV}.lora_B.default.weight"]
    assert stacked[QKV].up.equal(stored) and in_order(per_head[QKV].up, "per-head", 32).equal(stored)
    with pytest.raises(H3Error, match="use stacked or per-head"):
        H3Pipeline.from_pretrained(tiny, loras=[(path, 1, "fused")])


def test_flashgens_metadata_tells_the_order(dit, tmp_path):
    metadata = {"key_format": "minimax-h3-native", "qkv_layout": "grouped"}
    path = write_unpatterned(tmp_path / "a.safetensors", dit, metadata)
    assert fit_lora(LoraChoice(path), Base.of(dit)).rows == ("per-head", "as its metadata says")


def test_the_switch_also_orders_a_lora_of_another_kind(dit, tmp_path):
    tensors = kind_tensors(dit, "diff", "qkv")
    save_file(tensors, stacked := tmp_path / "stacked.safetensors")
    turned = {name: in_order(tensor, "per-head", 32) for name, tensor in tensors.items()}
    save_file(turned, per_head := tmp_path / "per head.safetensors")
    ours = loras.velocity(dit, LoraChoice(per_head, qkv_order="per-head"))
    assert_matches(ours, loras.velocity(dit, stacked), 1e-5, control=loras.velocity(dit, per_head))


@pytest.mark.parametrize(
    ("dialect", "metadata", "order", "is_as_before"),
    [
        ("diffsynth", None, None, True),
        ("diffsynth", None, "per-head", True),
        ("diffsynth", None, "stacked", False),
        ("comfy", {"lora_alpha": "1"}, "stacked", True),
        ("comfy", None, "per-head", False),
        ("peft", {"alpha": "1"}, "per-head", True),
        ("peft", {"lora_alpha": str(loras.RANK)}, None, True),
        ("peft", {"lora_alpha": "1"}, None, False),
    ],
)
def test_a_loras_identity_changes_only_with_how_it_is_read(
    dit, tmp_path, dialect, metadata, order, is_as_before
):
    save_file(lora_tensors(random_lora(dit, "qkv"), dialect, 32), path := tmp_path / "a.safetensors", metadata)
    lora = fit_lora(LoraChoice(path, 0.5, qkv_order=order), Base.of(dit))
    assert (lora.identity == digest([path, 0.5, None, False], [path_identity(path)])) == is_as_before
