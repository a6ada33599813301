"""Which LoRA files are taken, what is said of them, and the flags that name them."""

import json
import math
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.cli.flags import add_flags
from comfyui_h3.h3.diffusion.schedule import Recipe
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.runtime import prepare_resident
from comfyui_h3.h3.pipeline.components import Components
from comfyui_h3.h3.pipeline.model_options import ModelOptions
from comfyui_h3.h3.weights import tiny_model
from comfyui_h3.h3.weights.inspection import describe
from comfyui_h3.h3.weights.lora import files
from comfyui_h3.h3.weights.lora.applying import with_loras
from comfyui_h3.h3.weights.lora.keys import is_lora
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, fit_lora
from comfyui_h3.h3.weights.lora.turbo import known_turbo
from comfyui_h3.h3.weights.partition import tell_partition
from comfyui_h3.h3.weights.parts import DiTPart
from comfyui_h3.h3.weights.tensor_files import DTYPES, StoredTensor, TensorFiles
from comfyui_h3.harness import production
from support.compare import told
from support.lora_kinds import kind_tensors
from support.loras import RANK, lora_tensors, random_dit, random_lora, steps_and_shifts, write_lora

FC1 = "diffusion_model.blocks.0.mlp.fc1"
QKV, NORM = "diffusion_model.blocks.0.attn.qkv_proj", "diffusion_model.blocks.0.norm1"
VIDEO_OUT = "diffusion_model.final_layer.video_out"


def on_meta(config):
    with torch.device("meta"):
        return DiT(config)


@pytest.fixture(scope="module")
def dit():
    return on_meta(tiny_model.DIT)


def opened(*flags):
    add_flags(parser := ArgumentParser(), ModelOptions, without=["model"])
    options = parser.parse_args([str(flag) for flag in flags], Namespace(model="."))
    stack = Components(ModelOptions.among(vars(options)), None).loras(DiTPart(None, tiny_model.DIT))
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
    monkeypatch.setattr(files, "open_file", lambda _: TensorFiles(path, tensors, {"alpha": "8"}))
    monkeypatch.setattr(
        StoredTensor, "read", lambda stored: stored.meta() if stored.shape else torch.tensor(8.0)
    )

    dit = on_meta(production.DIT)
    choice = LoraChoice(path, qkv_order="stacked")  # there are no values to read
    lora = fit_lora(choice, Base.of(dit))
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
    assert len(fit_lora(choice._replace(skip_adaln=True), pruned).skipped) == adaln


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
        ({f"{FC1}.dora_scale": torch.ones(5)}, r"magnitude \[5\].*damaged"),
        ({f"{NORM}.diff": torch.ones(65)}, r"norm1 changes a weight of shape \[65\]"),
        ({f"{NORM}.diff_b": torch.ones(64)}, "a bias or a magnitude, which H3's norms lack"),
        (pair(NORM, 64, 64), r"norm1 changes a weight of shape \[64, 64\]"),
        ({f"{FC1}.set_weight": torch.ones(384, 64)}, "twice"),
        ({f"{FC1}.lora_mid.weight": torch.ones(4, 4)}, "Tucker factors.*lora_mid.*Merge it"),
        ({f"{QKV}.oft_blocks": torch.ones(4, 4, 4)}, "OFT.*stock Load LoRA"),
        ({f"{QKV}.lokr_w1": torch.ones(4, 4)}, "lokr_w1 and lokr_w2.*damaged"),
        ({f"{QKV}.lokr_w1": torch.ones(4, 4), f"{QKV}.lokr_w2": torch.ones(96, 17)}, r"\[384, 68\]"),
        ({f"{QKV}.hada_w1_a": torch.ones(384, 2), f"{QKV}.hada_w1_b": torch.ones(2, 64)}, "two pairs"),
        ({f"{QKV}.set_weight": torch.ones(768, 64)}, r"\[768, 64\]"),
        ({f"{QKV}.diff": torch.ones(384, 64, 1, 1)}, "convolution"),
        (pair(QKV, 384, 64) | pair("transformer_blocks.0.attn.to_q", 128, 64), "twice"),
        (pair("controlnet.blocks.0.attn.qkv_proj", 384, 64), "2 of the .*controlnet.*another pack's node"),
        ({"blocks.0.attn.to_gate_compress.diff": torch.ones(128, 64)}, "It is for FastH3"),
        ({"blocks.0.attn.to_gate_compress.set_weight": torch.ones(128, 64)}, "gates for only 1 of"),
        ({f"{VIDEO_OUT}.set_weight": torch.ones(4 * 96, 64)}, "4 per-step heads for one of picture and sound"),
        ({f"{VIDEO_OUT}.set_weight": torch.ones(100, 64)}, r"\[100, 64\]"),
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
    with pytest.raises(H3Error, match=message) as refusal:
        opened("--lora", path)
    is_damaged = any(sign in message for sign in ("damaged", "needs a down", "one rank", "bias \\[", "pairs"))
    assert ("damaged" in str(refusal.value)) == is_damaged


@pytest.mark.parametrize(
    ("stem", "down", "up"),
    [
        ("blocks.1.attn.out.proj", "lora_A.weight", "lora_B.weight"),
        ("base_model.model.dit.blocks.1.attn.out_proj", "lora_A.ink.weight", "lora_B.ink.weight"),
        ("_orig_mod.transformer_ref.transformer_blocks.1.attn.to_out.0", "lora.down.weight", "lora.up.weight"),
        ("lycoris_transformer_blocks_1_attn_to_out_0", "lora_down.weight", "lora_up.weight"),
        ("lora_transformer_blocks_1_attn_out_proj", "lora_down", "lora_up"),
        ("diffusion_model.blocks.1.attn.to_out.0", "lora_A", "lora_B"),
    ],
)
def test_a_key_is_known_by_its_structure(tmp_path, stem, down, up):
    save_file(pair(stem, 64, 128, down, up), path := tmp_path / "a.safetensors")
    ((layer, update),) = opened("--lora", path)[0].load()[0].items()
    assert (layer, update.up.shape, update.down.shape) == ("blocks.1.attn.out_proj", (64, 2), (2, 128))


def test_an_old_converters_dots_and_a_prefix_that_looks_like_diffusers(dit, tmp_path):
    tensors = lora_tensors(random_lora(dit, "blocks.0.a"), "diffsynth", tiny_model.DIT.block.head_dim)
    save_file(tensors, usual := tmp_path / "usual.safetensors")
    respelt = {f"transformer.{name.replace('_proj', '.proj')}": tensor for name, tensor in tensors.items()}
    save_file(respelt, old := tmp_path / "old.safetensors")
    expected, ours = opened("--lora", usual, "--lora", old)[0].load()
    assert len(ours) == 5 and all(ours[layer].up.equal(update.up) for layer, update in expected.items())


def test_text_encoder_keys_and_a_copy_of_the_table_are_skipped_with_a_note(dit, tmp_path):
    for_text = pair("lora_te_layers_0_mlp_fc1", down="lora_down.weight", up="lora_up.weight")
    extras = for_text | {"diffusion_model.adaln_t_table": torch.ones(1025, 8)}
    save_file(lora_tensors(random_lora(dit, "fc2")) | extras, path := tmp_path / "a.safetensors")
    stack, notes = opened("--lora", path)
    assert len(stack.load()[0]) == 3 and told(notes, "applied 3 of 3")
    assert told(notes, "skipped 2 text-encoder tensors") and told(notes, "skipped", "adaln_t_table")

    save_file(for_text, path)
    with pytest.raises(H3Error, match=r"text encoder alone.*stock Load LoRA"):
        opened("--lora", path)


@pytest.mark.parametrize(
    ("kind", "kinds"),
    [
        ("lokr", ["lokr"]),
        ("loha", ["loha"]),
        ("dora", ["dora"]),
        ("lokr dora", ["dora", "lokr"]),
        ("diff", ["diff"]),
        ("set", ["set_weight"]),
    ],
)
def test_inspect_describes_each_kind_as_a_lora(tmp_path, kind, kinds):
    tensors = kind_tensors(random_dit(tiny_model.DIT), kind, "qkv")
    save_file(tensors, path := tmp_path / "a.safetensors")
    report = describe(path)
    assert (report["kind"], report["kinds"], report["modules"], report["heads"]) == ("lora", kinds, 3, 1)


def test_no_models_own_tensors_are_taken_for_a_lora(dit):
    assert not is_lora([*dit.state_dict(), "encoder.block.1.alpha", "blocks.0.mlp.fc1.weight_scale"])


@pytest.mark.parametrize(
    ("name", "metadata", "source"),
    [
        ("minimax_h3_ref2v_turbo_4step_v0.1", None, "name"),
        ("ink", {"ss_h3_training_mode": "ref2va_omni"}, "metadata"),
        ("ink", {"ss_base_model_version": "minimax_h3_ref2va"}, "metadata"),
        ("ink", {"ss_base_model_version": "minimax_h3"}, None),
        ("ink_fl2va_and_ref2va", None, None),
        ("ink_fl2va", {"ss_h3_training_mode": "ref2va"}, None),
    ],
)
def test_a_lora_for_the_other_partition_is_applied_with_a_note(dit, tmp_path, name, metadata, source):
    save_file(lora_tensors(random_lora(dit, "fc2")), path := tmp_path / f"{name}.safetensors", metadata)
    stack, _ = opened("--lora", path)
    fl2va, ref2va, unknown = (tell_partition(Path(model)) for model in ("fl2va", "ref2va", "h3"))
    notes = stack.partition_notes(fl2va)
    assert told(notes, f"made for Ref2VA (its {source} says", "the model is FL2VA") if source else not notes
    assert stack.loras[0].applied and not stack.partition_notes(ref2va) + stack.partition_notes(unknown)
    assert not opened("--lora", f"{path}:0")[0].partition_notes(fl2va)


@pytest.mark.parametrize(
    ("name", "turbo"),
    [
        ("minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16", (8, (12, 3))),
        ("minimax_h3_fl2v_turbo_4step_v1.0_768p_bf16", (4, (6, 3))),
        ("minimax_h3_ref2v_turbo_4step_v0.1_comfyui_bf16 (1)", (4, (12, 3))),
        ("MiniMax_H3_ref2v_turbo_8step_v1.0_768p_comfyui_bf16", (8, (6, 3))),
        ("minimax_h3_turbo_4step_ckpt500", (4, (12, 3))),
        ("minimax_h3_turbo_v4_step600_ema", (6, (12, 3))),
        ("MiniMax-H3-FL2VA-Acc-8Step_pruned_comfy", (8, (12, 3))),
        ("turbo_car_style_4step", None),
    ],
)
def test_turbo_files_are_known_by_name(name, turbo):
    assert steps_and_shifts(known_turbo(Path(f"{name}.safetensors"))) == turbo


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


@pytest.mark.parametrize(
    ("dialect", "metadata", "scale"),
    [
        *(("peft", {name: "1.0"}, 1 / RANK) for name in ("lora_alpha", "network_alpha", "ss_network_alpha")),
        ("bare", {"linear_alpha": "1", "rank": "4"}, 1 / RANK),
        ("kohya", {"ss_network_alpha": "1", "ss_network_module": "networks.lora"}, 1 / RANK),
        ("peft", {"lora_alpha": "1", "use_rslora": "True"}, 1 / RANK**0.5),
        ("peft", {"lora_alpha": "1", "alpha": "3"}, 3 / RANK),
        ("peft", {"ss_network_alpha": "None", "network_alpha": "0", "rank": "dynamic"}, 1),
        ("comfy", {"ss_network_alpha": "1", "ss_network_module": "networks.lora"}, 1),  # musubi's converter
        ("comfy", {"lora_alpha": "1", "baked_scale": "0.25"}, 1),
        ("comfy", {"lora_alpha": "1", "conversion": "alpha folded into lora_B"}, 1),
        ("comfy", {"training_alpha": "1"}, 1),
    ],
)
def test_alpha_under_a_trainers_own_name_counts_once(dit, tmp_path, dialect, metadata, scale):
    tensors = lora_tensors(random_lora(dit, "fc2"), dialect)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("alpha")}
    save_file(tensors, path := tmp_path / "a.safetensors", metadata)
    stack, notes = opened("--lora", path)
    assert stack.load()[0]["blocks.0.mlp.fc2"].scale == scale
    assert scale == 1 or not told(notes, "records no alpha")


def test_fusing_q_k_and_v_keeps_the_scale_that_the_metadata_states(dit, tmp_path):
    metadata = {"lora_alpha": "1", "lora_rank": str(RANK)}
    save_file(lora_tensors(random_lora(dit, "attn"), "bare"), path := tmp_path / "a.safetensors", metadata)
    updates = opened("--lora", path)[0].load()[0].values()
    assert {(update.rank, update.scale) for update in updates} == {(RANK, 1 / RANK), (3 * RANK, 1 / RANK)}


def test_the_metadatas_alphas_must_agree_only_where_they_are_needed(dit, tmp_path):
    lora, metadata = random_lora(dit, "fc2"), {"lora_alpha": "1", "network_alpha": "8"}
    save_file(lora_tensors(lora, "kohya"), path := tmp_path / "a.safetensors", metadata)
    assert opened("--lora", path)[0].load()[0]["blocks.0.mlp.fc2"].scale == 2 / RANK
    save_file(lora_tensors(lora, "peft"), path, metadata)
    with pytest.raises(H3Error, match="lora_alpha 1 and network_alpha 8"):
        opened("--lora", path)


def test_simpletuners_fused_projection_is_read_as_stacked(tmp_path):
    up = torch.arange(768.0).view(384, 2).cos()
    stem = "transformer.transformer_blocks.1.attn.to_qkv"
    save_file(pair(stem, 384, 64) | {f"{stem}.lora_B.weight": up}, path := tmp_path / "a.safetensors")
    assert opened("--lora", path)[0].load()[0]["blocks.1.attn.qkv_proj"].up.equal(up)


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
    assert steps_and_shifts(stack.recipe(Recipe())) == (4, (6, 3))
    assert "風格 é.safetensors: applied 3 of 3 modules at strength -0.5." in notes
    assert sum("disagree" in note and "8 steps with shifts 12 / 3" in note for note in notes) == 1

    stack, notes = opened("--lora", eight, "--lora", f"{four}:0")
    assert steps_and_shifts(stack.recipe(Recipe())) == (8, (12, 3)) and stack.load()[1] == {}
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
    add_flags(parser := ArgumentParser(), ModelOptions, without=["model"])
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
