"""What LoRAs do to a forward, against diffusers with PEFT and against merged weights."""

import json
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.runtime import prepare_resident
from comfyui_h3.h3.weights import keymaps, tiny_model
from comfyui_h3.h3.weights.lora.adapter import Update
from comfyui_h3.h3.weights.lora.applying import with_loras
from comfyui_h3.h3.weights.lora.files import open_lora, save_lora
from comfyui_h3.h3.weights.lora.stack import LoraChoice
from support import loras
from support.compare import assert_matches, distance
from support.loras import (
    DIALECTS,
    lora_tensors,
    merged,
    noise,
    random_lora,
    velocity,
    weight_changes,
    write_lora,
)
from support.reference import peft_velocity

TOLERANCE = 1e-4
# diffusers reads DiffSynth's rows with the real model's 128-wide heads.
CONFIG = replace(tiny_model.DIT, block=replace(tiny_model.DIT.block, heads=2, head_dim=128))


@pytest.fixture(scope="module")
def dit():
    return loras.random_dit(CONFIG)


def diffusers_dit(dit):
    from diffusers import MiniMaxH3Transformer3DModel

    block = CONFIG.block
    model = MiniMaxH3Transformer3DModel(
        hidden_size=block.width,
        num_attention_heads=block.heads,
        attention_head_dim=block.head_dim,
        ffn_dim=block.mlp_width,
        num_layers=CONFIG.depth,
        num_refiner_layers=CONFIG.refiner_depth,
        text_dim=CONFIG.text_dim,
        freq_dim=CONFIG.time_input_dim,
        time_embed_hidden_dim=CONFIG.time_hidden_dim,
        time_embed_dim=CONFIG.time_dim,
        rope_freq_dim=CONFIG.rope_frequencies,
    )
    stored = {}
    for name, tensor in dit.state_dict().items():
        source = keymaps.diffusers_dit(name)
        stored |= dict(zip(source.names, source.split(tensor), strict=True))
    model.load_state_dict(stored)
    return model.eval()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_gives_what_diffusers_and_merging_give(dit, tmp_path, dialect):
    lora = random_lora(dit)
    path = write_lora(tmp_path / "style.safetensors", lora, dialect, CONFIG.block.head_dim)
    assert open_lora(path).dialect == dialect
    order = "per-head" if dialect == "diffsynth" else None  # two heads are too few to show it
    ours, control = (velocity(dit, LoraChoice(path, strength, qkv_order=order)) for strength in (1, 0.9))
    assert_matches(ours, peft_velocity(diffusers_dit(dit), LoraChoice(path)), TOLERANCE, control)
    assert_matches(ours, velocity(merged(dit, weight_changes(lora))), TOLERANCE, control)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_two_stack_with_their_strengths(dit, tmp_path):
    first = LoraChoice(write_lora(tmp_path / "a.safetensors", random_lora(dit), "peft"), 0.6)
    second = LoraChoice(write_lora(tmp_path / "b.safetensors", random_lora(dit, "attn", 1), "kohya"), -1.3)
    ours = velocity(dit, first, second)
    assert_matches(
        ours, peft_velocity(diffusers_dit(dit), first, second), TOLERANCE, control=velocity(dit, first)
    )


def test_q_and_v_alone_with_their_own_ranks_and_alphas(dit, tmp_path):
    stem, inner = "transformer.transformer_blocks.1.attn", 256
    tensors, change = {}, torch.zeros(3, inner, 64)
    for part, letter, rank, alpha in (0, "q", 2, 3.0), (2, "v", 5, 1.0):
        a, b = noise(f"a{letter}", rank, 64) / 8, noise(f"b{letter}", inner, rank)
        change[part] = alpha / rank * b @ a
        roles = {"lora_A.weight": a, "lora_B.weight": b, "alpha": torch.tensor(alpha)}
        tensors |= {f"{stem}.to_{letter}.{role}": tensor for role, tensor in roles.items()}
    save_file(tensors, path := tmp_path / "qv.safetensors")
    expected = velocity(merged(dit, {"blocks.1.attn.qkv_proj.weight": change.flatten(0, 1)}))
    assert_matches(velocity(dit, path), expected, TOLERANCE, control=velocity(dit))


@pytest.mark.parametrize("beside", [False, True], ids=["diffusers' metadata", "PEFT's config file"])
def test_alpha_comes_from_a_peft_config(dit, tmp_path, beside):
    from peft import LoraConfig

    settings = {"lora_alpha": 3, "alpha_pattern": {"ff.net.2": 1}, "use_rslora": True}
    model = diffusers_dit(dit)
    model.add_adapter(LoraConfig(r=4, target_modules=["to_k", "ff.net.2"], init_lora_weights=False, **settings))
    tensors = {name.replace(".default", ""): t for name, t in model.state_dict().items() if "lora_" in name}
    changes = {
        name: layer.get_delta_weight("default")
        for name, layer in model.named_modules()
        if hasattr(layer, "lora_A")
    }
    path = tmp_path / "adapter_model.safetensors"
    if beside:
        save_file({f"base_model.model.{name}": tensor for name, tensor in tensors.items()}, path)
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    else:
        config = json.dumps({f"transformer.{key}": value for key, value in settings.items()})
        save_file({f"transformer.{n}": t for n, t in tensors.items()}, path, {"lora_adapter_metadata": config})
    (adapter,) = loras.load(dit, path)
    for layer, module, rows in (
        ("mlp.fc2", "ff.net.2", slice(None)),
        ("attn.qkv_proj", "attn.to_k", slice(256, 512)),
    ):
        update = adapter[f"blocks.1.{layer}"]
        product = (update.up @ update.down)[rows]
        assert_matches(update.scale * product, changes[f"transformer_blocks.1.{module}"], 1e-6, control=product)


def test_a_bias_follows_the_strength_but_not_the_alpha(dit, tmp_path):
    lora = random_lora(dit, "blocks.0.adaln_proj")
    biases = {name: noise(name, len(dit.get_submodule(name).bias)) for name in [*lora, "condition_proj"]}
    tensors = lora_tensors(lora) | {f"diffusion_model.{name}.diff_b": bias for name, bias in biases.items()}
    save_file(tensors, path := tmp_path / "bias.safetensors")
    changes = weight_changes(lora) | {f"{name}.bias": bias for name, bias in biases.items()}
    expected = velocity(merged(dit, {name: change / 2 for name, change in changes.items()}))
    assert_matches(velocity(dit, LoraChoice(path, 0.5)), expected, TOLERANCE, control=velocity(dit, path))


def test_bfloat16_is_as_close_as_the_bare_model(dit, tmp_path):
    path = write_lora(tmp_path / "a.safetensors", random_lora(dit))
    half = DiT(CONFIG, dtype=torch.bfloat16)
    half.load_state_dict(dit.state_dict())
    rounding = distance(velocity(half), velocity(dit))
    assert distance(velocity(half, path), velocity(dit, path)) < 2 * rounding
    assert distance(velocity(half), velocity(dit, path)) > 10 * rounding


def test_a_trained_adapter_gets_true_gradients_and_exports_its_result(dit, tmp_path):
    (start,) = loras.load(dit, write_lora(tmp_path / "start.safetensors", random_lora(dit)))
    factors = [tensor.requires_grad_() for update in start.values() for tensor in (update.down, update.up)]

    def gradients(result):
        return torch.autograd.grad(sum(stream.square().mean() for stream in result), factors)

    @contextmanager
    def hold_merged(layer, like):
        with prepare_resident(layer, like) as held:
            update = next((u for name, u in start.items() if dit.get_submodule(name) is layer), None)
            yield replace(held, weight=held.weight + update.scale * update.up @ update.down) if update else held

    trained = loras.run(dit, [start])
    weaker = loras.run(dit, [{name: update.times(0.5) for name, update in start.items()}])
    ours, expected, control = map(gradients, (trained, loras.run(dit, prepare=hold_merged), weaker))
    assert_matches(ours, expected, 1e-5, control)

    save_lora(start, path := tmp_path / "trained.safetensors")
    assert_matches(peft_velocity(diffusers_dit(dit), LoraChoice(path)), trained, TOLERANCE, control=weaker)


def test_head_groups_cost_no_more_than_the_whole_layer(dit):
    layer, x = dit.blocks[0].attn.qkv_proj, noise("x", 10, 64)
    adapter = {"blocks.0.attn.qkv_proj": Update(noise("a", 4, 64), noise("b", 768, 4))}
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}

    def flops(*requests):
        with (
            FlopCounterMode(display=False, custom_mapping=in_place) as counter,
            with_loras(prepare_resident, dit, [adapter])(layer, x) as held,
        ):
            for rows in requests:
                held(x, rows)
        return counter.get_total_flops()

    groups = [[slice(at + head, at + head + 128) for at in (0, 256, 512)] for head in (0, 128)]
    assert flops(*groups) == flops(None) == 2 * 10 * (64 * 768 + 64 * 4 + 4 * 768)
