"""Which LoRA files are taken, what is said of them, and the flags that name them."""

import json
import math
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.errors import H3Error
from comfyui_h3.h3.cli.loras import add_lora_flags
from comfyui_h3.h3.cli.model import read_model_options
from comfyui_h3.h3.models.dit import DiT
from comfyui_h3.h3.models.runtime import prepare_resident
from comfyui_h3.h3.pipeline.components import Components
from comfyui_h3.h3.weights import tiny_model
from comfyui_h3.h3.weights.lora import files
from comfyui_h3.h3.weights.lora.applying import with_loras
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, fit_lora
from comfyui_h3.h3.weights.lora.turbo import known_turbo
from comfyui_h3.h3.weights.parts import DiTPart
from comfyui_h3.h3.weights.tensor_files import DTYPES, StoredTensor, TensorFiles
from comfyui_h3.harness import production
from support.loras import RANK, lora_tensors, random_lora, write_lora

FC1 = "diffusion_model.blocks.0.mlp.fc1"


def on_meta(config):
    with torch.device("meta"):
        return DiT(config)


@pytest.fixture(scope="module")
def dit():
    return on_meta(tiny_model.DIT)


def opened(*flags):
    add_lora_flags(parser := ArgumentParser())
    options = parser.parse_args([str(flag) for flag in flags], Namespace(model="."))
    stack = Components(read_model_options(options), None).loras(DiTPart(None, tiny_model.DIT))
    return stack, list(stack.notes())


@pytest.mark.parametrize(
    ("manifest", "dialect", "modules", "ranks", "adaln"),
    [
        ("lora_lightx2v_comfy", "comfy", 208, [128, 384], 0),
        ("lora_lightx2v_peft", "peft", 208, [128], 0),
        ("lora_larryvrh", "bare", 259, [16, 64], 51),
    ],
)
def test_the_real_files_fit_the_real_model(shared, monkeypatch, manifest, dialect, modules, ranks, adaln):
    path = shared / "checkpoints" / "manifests" / f"{manifest}.json"
    listed = json.loads(path.read_bytes())
    tensors = {
        name: StoredTensor(path, 0, DTYPES[dtype], tuple(shape)) for name, (dtype, shape) in listed.items()
    }
    monkeypatch.setattr(files, "open_file", lambda _: TensorFiles(path, tensors, {}))
    monkeypatch.setattr(
        StoredTensor, "read", lambda stored: stored.meta() if stored.shape else torch.tensor(8.0)
    )

    dit = on_meta(production.DIT)
    lora = fit_lora(LoraChoice(path), Base.of(dit))
    found = lora.file.describe()
    assert (found["dialect"], found["modules"], found["ranks"], lora.applied) == (
        dialect,
        modules,
        ranks,
        modules,
    )
    adapter = lora.load()
    for name, update in adapter.items():
        assert (len(update.up), update.down.shape[1]) == dit.get_submodule(name).weight.shape
    x = torch.empty(5, 5376, device="meta")
    with with_loras(prepare_resident, dit, [adapter])(dit.blocks[49].attn.qkv_proj, x) as qkv:
        assert qkv(x, [slice(0, 1024), slice(7168, 8192)]).shape == (5, 2048)

    pruned = Base.of(on_meta(replace(production.DIT, time_dim=8, time_table_rows=1025)))
    assert len(fit_lora(LoraChoice(path, skip_adaln=True), pruned).skipped) == adaln


def pair(stem, outputs=8, inputs=8, down="lora_A.weight", up="lora_B.weight"):
    return {f"{stem}.{down}": torch.ones(2, inputs), f"{stem}.{up}": torch.ones(outputs, 2)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            pair("lora_unet_double_blocks_0_img_attn_qkv", down="lora_down.weight", up="lora_up.weight"),
            "not a LoRA for H3.*double_blocks_0_img_attn_qkv",
        ),
        (
            pair("transformer.transformer_blocks.0.attn.to_q")
            | pair("transformer.single_transformer_blocks.0.attn.to_q"),
            "2 of the 4 tensors.*single_transformer_blocks",
        ),
        (pair("transformer.transformer_blocks.0.attn.to_q", 3072, 3072), r"\[3072, 3072\].*\[128, 64\]"),
        ({}, "not a LoRA for H3"),
    ],
    ids=["Flux from kohya", "Flux from diffusers", "Flux with only H3's names", "empty"],
)
def test_a_lora_for_another_model_is_refused(tmp_path, tensors, message):
    save_file(tensors, path := tmp_path / "flux.safetensors")
    with pytest.raises(H3Error, match=message) as refusal:
        opened("--lora", path)
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{FC1}.dora_scale": torch.ones(384)}, "DoRA"),
        ({"diffusion_model.blocks.0.norm1.diff": torch.ones(64)}, r"\(\.diff\).*norm1\.diff"),
        ({f"{FC1}.set_weight": torch.ones(384, 64)}, r"\(\.set_weight\)"),
        ({f"{FC1}.lora_mid.weight": torch.ones(4, 4)}, r"1 of the .*lora_mid"),
        (pair("lora_te_layers_0_mlp_fc1"), "lora_te_layers_0"),
        (pair("diffusion_model.blocks.2.mlp.fc1", 384, 64), r"blocks\.2\.mlp\.fc1, which this model lacks"),
        (pair(FC1, 384, 65), r"blocks\.0\.mlp\.fc1 changes a weight of shape \[384, 65\]"),
        (pair("blocks.0.mlp.fc1", 384, 64), "twice"),
        (pair("blocks.0.attn.qkv_proj", 384, 64, "lora_A.default.weight", "lora_B.default.weight"), "mixes"),
        ({f"{FC1}.lora_B.weight": None}, r"fc1 needs a down \(A\) and an up \(B\)"),
        ({f"{FC1}.lora_B.weight": torch.ones(384, 3)}, r"of one rank.*up \[384, 3\]"),
        ({f"{FC1}.diff_b": torch.ones(5)}, r"bias \[5\]"),
        ({f"{FC1}.lora_A.weight": torch.ones(RANK, 64, dtype=torch.int8)}, "torch.int8"),
    ],
)
def test_nothing_in_a_file_is_dropped(dit, tmp_path, change, message):
    tensors = lora_tensors(random_lora(dit, "mlp")) | change
    save_file({name: t for name, t in tensors.items() if t is not None}, path := tmp_path / "a.safetensors")
    with pytest.raises(H3Error, match=message):
        opened("--lora", path)


@pytest.mark.parametrize(
    ("name", "turbo"),
    [
        ("minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16", (8, (12, 3))),
        ("minimax_h3_fl2v_turbo_4step_v1.0_768p_bf16", (4, (6, 3))),
        ("minimax_h3_ref2v_turbo_4step_v0.1_comfyui_bf16 (1)", (4, (12, 3))),
        ("MiniMax_H3_ref2v_turbo_8step_v1.0_768p_comfyui_bf16", (8, (6, 3))),
        ("minimax_h3_turbo_4step_ckpt500", (4, (12, 3))),
        ("minimax_h3_turbo_v4_step600_ema", (6, (12, 3))),
        ("turbo_car_style_4step", None),
    ],
)
def test_turbo_files_are_known_by_name(name, turbo):
    assert known_turbo(Path(f"{name}.safetensors")) == turbo


@pytest.mark.parametrize(
    ("name", "dialect", "metadata", "scale"),
    [
        ("minimax_h3_fl2v_turbo_4step_v0.1", "peft", None, 8 / RANK),
        ("minimax_h3_fl2v_turbo_4step_v0.1", "peft", {"alpha": "1"}, 1 / RANK),
        ("minimax_h3_fl2v_turbo_4step_v0.1", "bare", None, 1),
        ("minimax_h3_fl2v_turbo_4step_v0.1_resized", "peft", None, 1),
        ("style", "comfy", {"alpha": "1"}, 2 / RANK),
    ],
)
def test_where_alpha_comes_from(dit, tmp_path, name, dialect, metadata, scale):
    save_file(
        lora_tensors(random_lora(dit, "fc2"), dialect), path := tmp_path / f"{name}.safetensors", metadata
    )
    stack, notes = opened("--lora", path)
    assert stack.load()[0]["blocks.0.mlp.fc2"].scale == scale
    assert any("records no alpha" in note for note in notes) == name.endswith("resized")


def test_an_unreadable_alpha_is_refused(dit, tmp_path):
    save_file(
        lora_tensors(random_lora(dit, "fc2"), "peft"), path := tmp_path / "a.safetensors", {"alpha": "auto"}
    )
    with pytest.raises(H3Error, match=r"alpha.*auto"):
        opened("--lora", path)


def test_the_last_turbo_that_is_on_decides(dit, tmp_path):
    names = "fl2v_turbo_8step_v1.0", "fl2v_turbo_4step_v1.0_768p", "風格 é"
    eight, four, style = (
        write_lora(tmp_path / f"{name}.safetensors", random_lora(dit, "fc2")) for name in names
    )
    stack, notes = opened("--lora", eight, "--lora", four, "--lora", f"{style}:-0.5")
    assert stack.turbo == (4, (6, 3))
    assert "風格 é.safetensors: applied 3 of 3 modules at strength -0.5." in notes
    assert sum("disagree" in note and "8 steps with shifts 12 / 3" in note for note in notes) == 1

    stack, notes = opened("--lora", eight, "--lora", f"{four}:0")
    assert stack.turbo == (8, (12, 3)) and stack.load()[1] == {}
    assert not any("disagree" in note for note in notes)


@pytest.mark.parametrize(
    ("text", "name", "strength"),
    [
        (r"C:\loras\a.safetensors", r"C:\loras\a.safetensors", 1),
        (r"C:\loras\a.safetensors:0.8", r"C:\loras\a.safetensors", 0.8),
        ("D:a.safetensors:-1e-1", "D:a.safetensors", -0.1),
        ("take 12:30.safetensors", "take 12:30.safetensors", 1),
    ],
)
def test_a_strength_is_a_number_after_the_last_colon(text, name, strength):
    add_lora_flags(parser := ArgumentParser())
    options = parser.parse_args(["--lora", text])
    assert options.loras == [(Path(name), strength)]


def test_flags_that_cannot_be_meant_are_refused(dit, tmp_path):
    path = write_lora(tmp_path / "a.safetensors", random_lora(dit, "fc2"))
    with pytest.raises(H3Error, match=r"strength .* is inf"):
        opened("--lora", f"{path}:{math.inf}")
    with pytest.raises(H3Error, match=r"--lora names .*:0,8, which does not exist"):
        opened("--lora", f"{path}:0,8")
    with pytest.raises(H3Error, match="without --lora"):
        opened("--lora-skip-adaln")
