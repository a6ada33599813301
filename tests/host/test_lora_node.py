"""H3 LoRA in real ComfyUI, on our MODEL and on the stock one."""

import gc
import json
import os
from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.errors import H3Error
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.sampling import denoise, draw_noise
from comfyui_h3.h3.diffusion.schedule import Shifts, sigma_schedule
from comfyui_h3.h3.models.dit import Text
from comfyui_h3.h3.models.functional import frequency_ladder
from comfyui_h3.h3.models.runtime import Runtime, prepare_resident
from comfyui_h3.h3.weights.lora.stack import LoraChoice
from comfyui_h3.h3.weights.opening import open_dit
from support import loras, networks
from support.compare import assert_matches, distance
from support.loras import random_lora, write_lora

TOLERANCE = 1e-4
SHAPE, SEED, STEPS = ClipShape(Canvas(64, 32), 5), 3, 2
STYLE, OTHER, FC2, WIDE, GRID = (f"{name}.safetensors" for name in ("风格/é 1", "other", "fc2", "wide", "grid"))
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

    def build(loader, weights=None):
        frequencies = frequency_ladder(full.config.rope_frequencies, full.config.rope_theta)
        tensors = (weights or full.state_dict()) | {"rope.inv_freq": frequencies}
        path = tmp_path / f"{loader}.safetensors"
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

    ours.model.diffusion_model.blocks[0].register_forward_hook(collect)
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
def test_a_turbo_lora_sets_the_steps_and_the_shifts(node, build, full, folder, loader):
    import comfy.sample
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3SigmaShift

    base = build(loader)
    turbo, _ = added(node, base, TURBO_4)
    expected = core(full, folder / TURBO_4, steps=4, shifts=(6, 3))
    assert_matches(sampled(turbo, 0), expected, TOLERANCE, control=core(full, folder / TURBO_4, steps=4))
    assert base.get_attachment("h3pack.steps") is None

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
    assert both.get_attachment("h3pack.steps") == 8 and "earlier 4 steps with shifts 6 / 3" in notes[-1]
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
