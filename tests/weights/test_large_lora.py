"""A LoRA too large for RAM stays in its file, and gives the bits that it gives from RAM."""

import weakref

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.identity import digest
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.weights.lora import stack
from comfyui_h3.h3.weights.lora.applying import add_loras, branch_ranks, merge_in_place
from comfyui_h3.h3.weights.lora.files import LoraFile
from comfyui_h3.h3.weights.lora.stack import LoraChoice
from comfyui_h3.h3.weights.opening import open_dit
from support import loras, model_files, networks
from support.compare import assert_matches
from support.kitchen import use_kernels
from support.lora_kinds import kind_tensors
from support.networks import CPU
from support.wide import write_wide


@pytest.fixture(scope="module")
def dit(tiny):
    return networks.dit(tiny)


@pytest.fixture
def choice(dit, tmp_path):
    loras.write_lora(path := tmp_path / "large.safetensors", loras.random_lora(dit), "peft")
    return LoraChoice(path, 0.7)


def streamed(dit, *choices):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack, "MOST_KEPT_BYTES", 0)
        return loras.load(dit, *choices)


@torch.no_grad()
def velocity(dit, adapters, merge=False):
    latents, text = loras.inputs(32)
    runtime = add_loras(Runtime(chunk_rows=8, group_heads=1), dit, adapters, CPU, merge)
    return dit(latents, loras.SIGMAS, Text(dit.refine_text(text.states, runtime), text.tags), [], runtime)


def test_only_the_layers_in_use_are_in_ram(dit, choice, monkeypatch):
    read, alive, counts = LoraFile.read, weakref.WeakSet(), []

    def counted(*arguments):
        update = read(*arguments)
        alive.add(update.up.untyped_storage())
        counts.append(len(alive))
        return update

    monkeypatch.setattr(LoraFile, "read", counted)
    adapters = streamed(dit, choice)
    assert len(counts) == 2  # the output heads, which are small
    velocity(dit, adapters)
    assert len(counts) == len(adapters[0]) == 22 and max(counts) <= 2 + 2  # an MLP's pair
    assert branch_ranks(adapters, "blocks.0.attn.qkv_proj", merge=False) == [3 * loras.RANK]


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_it_stacks_with_others_to_the_same_bits(dit, choice, tmp_path, kind):
    save_file(kind_tensors(dit, kind), other := tmp_path / "other.safetensors")
    ours, kept = velocity(dit, streamed(dit, choice, other)), velocity(dit, loras.load(dit, choice, other))
    assert_matches(ours, kept, 0, control=velocity(dit, streamed(dit, choice._replace(strength=0.6), other)))


@pytest.mark.kitchen
@pytest.mark.parametrize("at_load", [False, True])
def test_it_merges_into_int8_to_the_same_bits(tmp_path, monkeypatch, at_load):
    use_kernels(monkeypatch)
    part, results = open_dit(write_wide(tmp_path / "dit.safetensors", model_files.int8)), []
    for load, strength in (streamed, 1), (loras.load, 1), (streamed, 0.5):
        dit = part.load(CPU, torch.float32)
        loras.write_lora(path := tmp_path / "lora.safetensors", loras.random_lora(dit, "attn"), "peft")
        adapters = load(dit, LoraChoice(path, strength))
        assert branch_ranks(adapters, "blocks.0.attn.qkv_proj", merge=True) == []
        if at_load:
            adapters = merge_in_place(dit, adapters, torch.empty(0))
            assert "blocks.0.attn.qkv_proj" not in adapters[0]
        results.append(velocity(dit, adapters, merge=True))
    assert_matches(results[0], results[1], 0, control=results[2])


def test_its_digest_follows_the_file_and_the_strength(dit, choice):
    first = digest(streamed(dit, choice))
    assert digest(streamed(dit, choice)) == first != digest(streamed(dit, choice._replace(strength=0.6)))
    loras.write_lora(choice.path, loras.random_lora(dit, seed=1), "peft")
    assert digest(streamed(dit, choice)) != first
