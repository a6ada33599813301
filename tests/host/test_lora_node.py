"""H3 LoRA in real ComfyUI, on our MODEL and on the stock one."""

import gc
import json
import os
from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.sampling import denoise, draw_noise
from comfyui_h3.h3.diffusion.schedule import Shifts, sigma_schedule
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.functional import frequency_ladder
from comfyui_h3.h3.models.runtime import Runtime, prepare_resident
from comfyui_h3.h3.weights.lora.adapter import StoredUpdate
from comfyui_h3.h3.weights.lora.stack import LoraChoice
from comfyui_h3.h3.weights.opening import open_dit
from support import loras, networks
from support.compare import assert_matches, distance, told
from support.lora_kinds import KINDS, head_tensors, kind_tensors, with_weights
from support.loras import random_lora, write_lora

TOLERANCE = 1e-4
SHAPE, SEED, STEPS = ClipShape(Canvas(64, 32), 5), 3, 2
STYLE, OTHER, FC2, WIDE, GRID = (f"{name}.safetensors" for name in ("风格/é 1", "other", "fc2", "wide", "grid"))
NOISE = "noise.safetensors"
TURBO_4, TURBO_8 = (f"minimax_h3_fl2v_turbo_{name}.safetensors" for name in ("4step_v1.0_768p", "8step_v1.0"))


@pytest.fixture(scope="module")
def full(tiny):
    return networks.dit(tiny)


@pytest.fixture(scope="module", autouse=True)
def folder(comfyui, full):
    folder = comfyui / "models" / "loras"
    (folder / STYLE).parent.mkdir(parents=True)
    write_lora(folder / STYLE, random_lora(full), "peft")
    write_lora(folder / OTHER, random_lora(full, "attn", 1), "diffsynth", full.config.block.head_dim)
    write_lora(folder / WIDE, random_lora(full, "adaln"), "bare")
    loras.write_unpatterned(folder / NOISE, full)
    for name in FC2, TURBO_4, TURBO_8:
        write_lora(folder / name, random_lora(full, "fc2"))
    save_file({"silu_t_emb_grid": loras.time_grid(full)}, folder / GRID)
    return folder


@pytest.fixture(autouse=True)
def _as_the_server_runs_nodes(comfyui):
    import comfy.model_management

    with torch.inference_mode():
        yield
        comfy.model_management.unload_all_models()


@pytest.fixture(scope="module")
def node(comfyui):
    from comfyui_h3.nodes.lora import Lora

    return Lora


@pytest.fixture
def build(full, tmp_path):
    """A MODEL of these weights as a single file, from our loader or the stock one."""
    import comfy.sd

    from comfyui_h3.nodes.host.model import load_model

    def build(loader, weights=None, name=""):
        frequencies = frequency_ladder(full.config.rope_frequencies, full.config.rope_theta)
        tensors = (weights or full.state_dict()) | {"rope.inv_freq": frequencies}
        path = tmp_path / f"{loader}{name}.safetensors"
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
        return load_model(open_dit(path)) if loader == "ours" else comfy.sd.load_diffusion_model(str(path))

    return build


def int8_weights(dit):
    from comfy.quant_ops import QuantizedTensor

    weights = dit.state_dict()
    settings = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}).encode()
    for name in random_lora(dit):
        if name.startswith("blocks.") and "adaln" not in name:
            quantised = QuantizedTensor.from_float(
                weights[f"{name}.weight"],
                "TensorWiseINT8Layout",
                per_channel=True,
                convrot=True,
                convrot_groupsize=64,
            )
            weights[f"{name}.weight"], weights[f"{name}.weight_scale"] = (
                quantised._qdata,
                quantised._params.scale,
            )
            weights[f"{name}.comfy_quant"] = torch.tensor(list(settings), dtype=torch.uint8)
    return weights


def added(node, model, name, strength=1.0, **options):
    result = node.execute(model, name, strength, **options)
    return result[0], result.ui["notes"]


def graph_inputs():
    from comfy.nested_tensor import NestedTensor

    samples = NestedTensor((torch.zeros(SHAPE.video_latent), torch.zeros(SHAPE.audio_latent)))
    return [[loras.inputs(32)[1].states[None], {}]], {"samples": samples}


def sampled(model, steps=STEPS):
    from comfyui_h3.nodes.sampler import Sampler

    (latent,) = Sampler.execute(model, *graph_inputs(), steps=steps, seed=SEED, resume=False).args
    return tuple(latent["samples"].unbind())


def core(dit, *choices, steps=STEPS, shifts=(12, 3)):
    runtime = Runtime(prepare=loras.with_loras(prepare_resident, dit, loras.load(dit, *choices)))
    states, tags = loras.inputs(32)[1]
    predict = partial(dit, text=Text(dit.refine_text(states, runtime), tags), conditions=[], runtime=runtime)
    return denoise(predict, draw_noise(SEED, SHAPE, [])[1], sigma_schedule(steps, Shifts(*shifts)))


@pytest.mark.parametrize("loader", ["ours", "stock"])
def test_a_stack_gives_the_cores_result_and_leaves_upstream_models_alone(node, build, full, folder, loader):
    base = build(loader)
    before = sampled(base)
    one, notes = added(node, base, STYLE, 0.7)
    assert notes == ["é 1.safetensors: applied 22 of 22 modules at strength 0.7."]
    two, _ = added(node, one, OTHER, -0.5)
    choices = LoraChoice(folder / STYLE, 0.7), LoraChoice(folder / OTHER, -0.5)

    with_two, with_one = sampled(two), sampled(one)
    assert_matches(with_two, core(full, *choices), TOLERANCE, control=with_one)
    assert_matches(with_one, core(full, choices[0]), TOLERANCE, control=before)
    assert distance(sampled(base), before) == 0
    if loader == "ours":
        assert list(two.injections) == ["h3pack.loras"] and not two.patches


@pytest.mark.parametrize("loader", ["ours", "stock"])
def test_a_large_lora_stays_in_its_file(node, build, full, folder, loader, monkeypatch):
    from comfyui_h3.nodes.host import identity

    monkeypatch.setattr(identity, "STARTED", float("inf"))  # or the model's new file could have changed
    monkeypatch.setattr("comfyui_h3.h3.weights.lora.stack.MOST_KEPT_BYTES", 0)
    base = build(loader)
    model, notes = added(node, base, STYLE, 0.7)
    if loader == "ours":
        held = identity.adapters_of(model)[0]["blocks.0.attn.qkv_proj"]
    else:
        held = model.patches["diffusion_model.blocks.0.attn.qkv_proj.weight"][0][1].weights[0]
    assert isinstance(held, StoredUpdate) and told(notes, "is large", "read from its file")
    assert_matches(sampled(model), core(full, LoraChoice(folder / STYLE, 0.7)), TOLERANCE, sampled(base))
    same, weaker = (identity.patcher_identity(added(node, base, STYLE, each)[0]) for each in (0.7, 0.6))
    assert identity.patcher_identity(model) == same != weaker


def test_comfyui_is_asked_for_the_room_that_a_loras_work_takes(node, build):
    base, asked = build("ours"), []
    for model in base, added(node, base, STYLE)[0], base:
        sampled(model)
        asked.append(model.model.memory_required([1, 1, 96 * 1000]))
    assert asked[1] - asked[0] >= 1000 * 3 * loras.RANK * 4 and asked[2] == asked[0]


def merged_by_comfyui(dit, *choices):
    import comfy.lora

    weights = {f"diffusion_model.{name}": tensor.clone() for name, tensor in dit.state_dict().items()}
    for tensors, strength in choices:
        keys = {name.removesuffix(".weight"): name for name in weights}
        for key, patch in comfy.lora.load_lora(tensors, keys).items():
            weights[key] = comfy.lora.calculate_weight([(strength, patch, 1.0, None, None)], weights[key], key)
    return with_weights(dit, {name.removeprefix("diffusion_model."): t for name, t in weights.items()})


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"dora", "lokr dora"}))  # it norms rows as no trainer does
def test_each_kind_gives_what_comfyuis_merging_gives(full, tmp_path, kind):
    save_file(tensors := kind_tensors(full, kind), path := tmp_path / "a.safetensors")
    strength = 1 if kind == "set" else -0.7  # it replaces whatever the strength
    ours, control = (loras.velocity(full, LoraChoice(path, each)) for each in (strength, 0.9 * strength))
    assert_matches(ours, loras.velocity(merged_by_comfyui(full, (tensors, strength))), TOLERANCE, control)


def test_a_stack_of_kinds_gives_what_comfyuis_merging_gives_in_its_order(full, tmp_path):
    stack = [
        ("lokr", 0.5),
        ("lora", 1.2),
        ("column dora", 0.8),
        ("loha", -1),
        ("column dora", 1),
        ("diff", 0.3),
    ]
    files = [(kind_tensors(full, kind, seed=seed), strength) for seed, (kind, strength) in enumerate(stack)]
    choices = [LoraChoice(tmp_path / f"{index}.safetensors", each) for index, (_, each) in enumerate(files)]
    for choice, (tensors, _) in zip(choices, files, strict=True):
        save_file(tensors, choice.path)
    ours, reversed_order = loras.velocity(full, *choices), loras.velocity(full, *choices[::-1])
    assert_matches(ours, loras.velocity(merged_by_comfyui(full, *files)), TOLERANCE, control=reversed_order)


@pytest.mark.parametrize("loader", ["ours", "stock", "stock, offloaded"])
def test_the_node_stacks_every_kind_as_the_core_does(node, build, full, folder, loader, monkeypatch):
    import comfy.model_management

    if "offloaded" in loader:
        load = comfy.model_management.LoadedModel.model_load
        monkeypatch.setattr(
            comfy.model_management.LoadedModel, "model_load", lambda self, *_, **__: load(self, 0.1)
        )
    base = model = build(loader)
    before, choices = sampled(base), []
    for seed, kind in enumerate(["set", "lokr", "dora", "loha", "diff", "column dora"]):
        tensors = kind_tensors(full, kind, seed=seed)
        if "offloaded" in loader:  # the stock network then reads these unpatched, as the note warns
            tensors = {name: t for name, t in tensors.items() if "q_norm" not in name and "k_norm" not in name}
        save_file(tensors, folder / f"{kind}.safetensors")
        choices.append(LoraChoice(folder / f"{kind}.safetensors", 0.6))
    for choice in choices:
        model, notes = added(node, model, choice.path.name, choice.strength)
        assert told(notes, "norms of Q and K") == (loader == "stock" and choice.path.stem in ("set", "diff"))
    assert_matches(sampled(model), core(full, *choices), TOLERANCE, control=core(full, *choices[1:]))
    assert base.model.model_lowvram == ("offloaded" in loader)
    assert distance(sampled(base), before) == 0


def test_the_node_applies_them_to_int8_weights(node, build, full, folder):
    import nodes
    from comfy.quant_ops import QuantizedTensor

    tensors = kind_tensors(full, "column dora", "mlp") | kind_tensors(full, "loha", "attn")
    save_file(tensors, path := folder / "for int8.safetensors")
    ours = build("ours", int8_weights(full))
    stored = dict(ours.model.diffusion_model.named_parameters())
    plain = {
        name: weight.dequantize() for name, weight in stored.items() if isinstance(weight, QuantizedTensor)
    }
    whole = merged_by_comfyui(with_weights(full, plain), (tensors, 1))
    expected, before = core(whole, steps=1), sampled(ours, 1)
    assert_matches(sampled(added(node, ours, path.name)[0], 1), expected, TOLERANCE, control=before)

    # The stock model requantises, which magnifies a last bit. A LoHa's bits are the same from either node.
    save_file(kind_tensors(full, "loha", "blocks"), path)
    stock = build("stock", int8_weights(full))
    (theirs,) = nodes.LoraLoaderModelOnly().load_lora_model_only(stock, path.name, 1.0)
    assert_matches(sampled(added(node, stock, path.name)[0], 1), sampled(theirs, 1), TOLERANCE, control=before)


def test_dora_takes_its_norms_again_under_a_stock_lora(node, build, full, folder):
    import nodes

    save_file(kind_tensors(full, "dora", "fc2"), path := folder / "dora of fc2.safetensors")
    dora, _ = added(node, build("ours"), path.name)
    (both,) = nodes.LoraLoaderModelOnly().load_lora_model_only(dora, FC2, 3.0)
    alone = sampled(dora)
    assert_matches(sampled(both), core(full, LoraChoice(folder / FC2, 3), path), TOLERANCE, control=alone)
    assert distance(sampled(dora), alone) == 0


def test_per_step_heads_need_a_model_that_runs_them(node, build, full, folder):
    for count in 4, 8:
        save_file(head_tensors(full, count, "set")[0], folder / f"{count} heads.safetensors")
    with pytest.raises(H3Error, match=r"4 per-step heads.*H3 Loader, or update ComfyUI"):
        added(node, build("stock"), "4 heads.safetensors")
    model, notes = added(node, build("ours"), "4 heads.safetensors")
    assert told(notes, "gives the model 4 per-step heads")
    baked = build("ours", full.state_dict() | head_tensors(full, 4, "set")[1], "baked")
    assert_matches(sampled(model), sampled(baked), TOLERANCE, control=core(full))
    with pytest.raises(H3Error, match="8 per-step heads, but the model or an earlier LoRA has 4"):
        added(node, model, "8 heads.safetensors")


@pytest.mark.parametrize("style", ["set", "reshape"])
def test_the_patches_for_a_newer_stock_model_grow_its_heads(comfyui, full, tmp_path, style):
    import comfy.lora

    from comfyui_h3.nodes.host.lora import host_patches

    tensors, expected = head_tensors(full, 4, style)
    save_file(tensors, path := tmp_path / "heads.safetensors")
    patches = host_patches(loras.load(full, path)[0], full)
    for name, wanted in expected.items():
        key, weight = f"diffusion_model.{name}", full.get_parameter(name)
        whole, weaker = ([(strength, patches[key], 1.0, None, None)] for strength in (1.0, 0.9))
        assert comfy.lora.calculate_shape(whole, weight, key) == wanted.shape
        ours, control = (comfy.lora.calculate_weight(each, weight.clone(), key) for each in (whole, weaker))
        assert_matches(ours, wanted, 1e-6, control)


def test_the_node_tells_of_a_lora_for_the_other_partition(node, build, folder):
    assert told(added(node, build("ours", name="ref2va"), TURBO_8)[1], "made for FL2VA", "model is Ref2VA")
    assert told(added(node, build("stock", name="ref2va"), TURBO_8)[1], "made for FL2VA", "model is Ref2VA")
    assert not told(added(node, build("ours", name="fl2va"), TURBO_8)[1], "made for FL2VA")


def test_clones_that_are_not_sampling_neither_add_nor_remove_a_lora(node, build):
    """A clone of the loaded MODEL injects when it is patched, and ejects when it is collected."""
    ours = build("ours")
    before = sampled(ours)
    styled, _ = added(node, ours, FC2)
    expected = sampled(styled)
    idle = [styled.clone(), styled.clone()]
    assert distance(sampled(ours), before) == 0
    idle[0].add_patches({})
    assert_matches(sampled(ours), before, 0, control=expected)

    def collect(*_):
        idle.clear()
        gc.collect(0)

    ours.model.diffusion_model.blocks[0].adaln_proj.linear.register_forward_hook(collect)
    assert distance(sampled(styled), expected) == 0 < distance(expected, before)


@pytest.mark.parametrize("loader", ["ours", "stock"])
def test_wide_adaln_keys_on_a_pruned_model(node, build, full, folder, loader):
    pruned = loras.pruned_from(full)
    base = build(loader, pruned.state_dict())
    with pytest.raises(H3Error, match=r"time_embedding.*skip_adaln"):
        added(node, base, WIDE)
    model, notes = added(node, base, WIDE, 0.8, time_embedding=GRID)
    assert_matches(sampled(model), core(full, LoraChoice(folder / WIDE, 0.8)), TOLERANCE, control=sampled(base))
    assert any("fitted" in note for note in notes) == (loader == "stock")


@pytest.mark.parametrize("loader", ["ours", "stock"])
def test_the_node_asks_for_the_qkv_order_that_values_do_not_show(node, build, full, folder, loader):
    path, base = folder / NOISE, build(loader)
    with pytest.raises(H3Error, match="Set qkv_order in H3 LoRA"):
        node.execute(base, path.name, 1.0)
    ours = sampled(node.execute(base, path.name, 1.0, qkv_order="per-head")[0])
    expected, other = (core(full, LoraChoice(path, qkv_order=order)) for order in ("per-head", "stacked"))
    assert_matches(ours, expected, TOLERANCE, control=other)


@pytest.mark.parametrize("loader", ["ours", "stock"])
def test_a_turbo_lora_sets_the_steps_and_the_shifts(node, build, full, folder, loader):
    import comfy.sample
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3SigmaShift

    base = build(loader)
    turbo, _ = added(node, base, TURBO_4)
    expected = core(full, folder / TURBO_4, steps=4, shifts=(6, 3))
    assert_matches(sampled(turbo, 0), expected, TOLERANCE, control=core(full, folder / TURBO_4, steps=4))
    assert base.get_attachment("h3pack.recipe") is None

    def stock_sampled(model):
        positive, latent = graph_inputs()
        noise = comfy.sample.prepare_noise(latent["samples"], SEED)
        result = comfy.sample.sample(
            model, noise, 2, 1, "euler", "simple", positive, positive, latent["samples"], seed=SEED
        )
        return tuple(result.unbind())

    unnamed, _ = added(node, base, FC2)  # the same tensors
    by_hand = MiniMaxH3SigmaShift.execute(unnamed, 6.0, 3.0)[0]
    assert_matches(stock_sampled(turbo), stock_sampled(by_hand), 1e-6, control=stock_sampled(unnamed))

    both, notes = added(node, turbo, TURBO_8)
    assert both.get_attachment("h3pack.recipe").steps == 8 and "earlier 4 steps with shifts 6 / 3" in notes[-1]
    assert "replaces the model's shifts of 6 / 3" in added(node, by_hand, TURBO_8)[1][-1]


@pytest.mark.parametrize("lora_node", ["ours", "stock"])
def test_an_offloaded_int8_weight_is_cast_once_per_forward(node, build, full, monkeypatch, lora_node):
    import comfy.model_management
    import comfy.ops
    import nodes

    base = build("ours", int8_weights(full))
    dit, before = base.model.diffusion_model, sampled(base, 1)
    dit.runtime = Runtime(chunk_rows=6, group_heads=1)
    assert len(dit.runtime.chunks(0, 7 + 4 + 16)) >= 4  # text, video and sound
    if lora_node == "ours":
        model, _ = added(node, base, FC2)
    else:
        (model,) = nodes.LoraLoaderModelOnly().load_lora_model_only(base, FC2, 1.0)

    # On a CPU the host always loads in full.
    comfy.model_management.unload_all_models()
    load = comfy.model_management.LoadedModel.model_load
    monkeypatch.setattr(
        comfy.model_management.LoadedModel, "model_load", lambda self, *_, **__: load(self, 0.1)
    )
    casts, cast = Counter(), comfy.ops.cast_bias_weight
    monkeypatch.setattr(
        comfy.ops, "cast_bias_weight", lambda layer, *a, **k: casts.update([layer]) or cast(layer, *a, **k)
    )
    result = sampled(model, 1)

    layers = [layer for layer in dit.modules() if getattr(layer, "quant_format", None) == "int8_tensorwise"]
    assert base.model.model_lowvram and [casts[layer] for layer in layers] == [1] * 8
    assert distance(result, before) > 0.1


def test_only_a_stock_int8_model_is_requantised_and_says_so(node, build, full):
    weights = int8_weights(full)
    assert "requantises 2 layers" in added(node, build("stock", weights), FC2)[1][-1]
    assert len(added(node, build("ours", weights), FC2)[1]) == 1


def test_names_reach_only_the_loras_folder(node, build, folder, full):
    ours = build("ours")
    outside = write_lora(folder.parent / "outside.safetensors", random_lora(full, "fc2"))
    for name in (
        "../outside.safetensors",
        str(outside),
        str(folder / FC2),
        "https://example.invalid/a.safetensors",
    ):
        assert "lora_name" in node.validate_inputs(name, "none")
        assert "time_embedding" in node.validate_inputs(FC2, name)
        with pytest.raises(H3Error, match="not in ComfyUI's loras folder"):
            added(node, ours, name)
    assert node.validate_inputs(STYLE.replace("/", "\\"), GRID) is True
    assert node.validate_inputs(None, None) is True
    assert "not a LoRA for H3" in node.validate_inputs(GRID)


@pytest.mark.parametrize(("name", "changed"), [(FC2, FC2), (FC2, GRID), (None, OTHER)])
def test_a_rewritten_file_runs_the_node_again(node, folder, name, changed):
    fingerprint = partial(node.fingerprint_inputs, model=None, lora_name=name, strength=1, time_embedding=GRID)
    before = fingerprint()
    assert fingerprint() == before
    os.utime(folder / changed, ns=(0, (folder / changed).stat().st_mtime_ns + 10**9))
    assert fingerprint() != before
