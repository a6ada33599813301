"""LoKr, LoHa, DoRA, differences, replacements and per-step heads, against PEFT and against merged weights.

`tests/host/test_lora_node.py` compares them with ComfyUI's merging.
"""

import json
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.functional import frequency_ladder
from comfyui_h3.h3.models.linears import QuantisedLinear, prepare_quantised
from comfyui_h3.h3.models.quant.quantised import INT8, Quantised, WeightFormat
from comfyui_h3.h3.models.runtime import PreparedModule, prepare_resident
from comfyui_h3.h3.weights import keymaps
from comfyui_h3.h3.weights.lora import patch, patched
from comfyui_h3.h3.weights.lora.applying import with_loras
from comfyui_h3.h3.weights.lora.keys import Dialect, parse_key
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice
from support import loras, networks, ranks
from support.command import h3
from support.compare import assert_matches, distance
from support.lora_kinds import HEADS, KINDS, head_tensors, kind_tensors, with_weights
from support.loras import lora_tensors, merged, noise, random_lora, velocity, weight_changes
from support.renders import saved_latents

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def dit(tiny):
    return networks.dit(tiny)


@pytest.fixture(autouse=True)
def _several_slabs(monkeypatch):
    monkeypatch.setattr(patch, "_SLAB_ROWS", 100)
    monkeypatch.setattr(patched, "_SLAB_TOKENS", 5)


@pytest.fixture
def written(tmp_path):
    def written(tensors, strength=1.0, metadata=None, **options):
        save_file(tensors, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors", metadata)
        return LoraChoice(path, strength, **options)

    return written


def from_diffusers(dit, stored):
    sources = {name: keymaps.diffusers_dit(name) for name in dit.state_dict()}
    return with_weights(dit, {n: s.join(*(stored[name] for name in s.names)) for n, s in sources.items()})


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("Lora", {"lora_alpha": 2, "use_dora": True}),
        ("LoHa", {"alpha": 2, "alpha_pattern": {"to_v": 5}}),
        ("LoKr", {"alpha": 2, "decompose_both": True, "r": 2}),
        ("LoKr", {"alpha": 20, "r": 64, "rank_pattern": {"to_v": 100}}),
    ],
    ids=["DoRA", "LoHa", "LoKr of pairs", "LoKr of whole factors"],
)
def test_what_peft_saves_gives_what_peft_merges(dit, tiny, tmp_path, method, settings):
    """Of Q, K and V it leaves K out. Its SwiGLU has the other order."""
    import peft
    from diffusers import MiniMaxH3Transformer3DModel

    targets = r".*(to_q|to_v|to_out\.0|net\.0\.proj|net\.2|adaln_proj\.linear|proj_out|proj_in)"
    config = getattr(peft, f"{method}Config")(**{"r": 4, "target_modules": targets} | settings)
    model = peft.get_peft_model(MiniMaxH3Transformer3DModel.from_pretrained(tiny / "transformer"), config)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "magnitude" in name:
                tensor *= 1 + noise(name, *tensor.shape) / 8
            elif tensor.requires_grad:
                tensor.copy_(noise(name, *tensor.shape) / (8 if method == "Lora" else 3))
    model.save_pretrained(tmp_path)
    path, whole = (
        tmp_path / "adapter_model.safetensors",
        from_diffusers(dit, model.merge_and_unload().state_dict()),
    )
    weaker = velocity(dit, LoraChoice(path, 0.6))
    assert_matches(velocity(dit, path), velocity(whole), TOLERANCE, control=weaker)

    between = {name: tensor.lerp(whole.state_dict()[name], 0.6) for name, tensor in dit.state_dict().items()}
    assert_matches(weaker, velocity(with_weights(dit, between)), TOLERANCE, control=velocity(dit))


def test_a_replacement_fades_in_with_its_strength_and_erases_what_came_before(dit, written):
    tensors = kind_tensors(dit, "set") | {"condition_proj.set_bias": noise("bias", 64)}
    tensors = {name.removeprefix("diffusion_model."): tensor for name, tensor in tensors.items()}
    new = {name.replace(".set_", "."): tensor for name, tensor in tensors.items()}
    between = {name: dit.get_parameter(name).lerp(tensor, 0.3) for name, tensor in new.items()}
    whole, expected = written(tensors), velocity(with_weights(dit, between))
    assert_matches(velocity(dit, written(tensors, 0.3)), expected, TOLERANCE, control=velocity(dit, whole))

    lora = written(kind_tensors(dit, "lora"))
    expected = velocity(with_weights(dit, new))
    assert_matches(velocity(dit, lora, whole), expected, TOLERANCE, control=velocity(dit, whole, lora))


def test_k_alone_can_have_its_columns_scaled(dit, written):
    weight = dit.blocks[1].attn.qkv_proj.weight.clone()
    key = weight.chunk(3)[1]
    up, down, magnitude = noise("up", len(key), 2) / 8, noise("down", 2, 64), 1 + noise("m", 1, 64).abs()
    key.copy_(F.normalize(key + up @ down, dim=0) * magnitude)
    roles = {"lora_up.weight": up, "lora_down.weight": down, "dora_scale": magnitude}
    choice = written({f"lycoris_transformer_blocks_1_attn_to_k.{role}": t for role, t in roles.items()})
    expected = velocity(with_weights(dit, {"blocks.1.attn.qkv_proj.weight": weight}))
    assert_matches(velocity(dit, choice), expected, TOLERANCE, control=velocity(dit))


@pytest.mark.parametrize("is_gate_first", [True, False])
def test_simpletuner_says_which_half_of_the_swiglu_is_the_gate(dit, written, is_gate_first):
    lora = random_lora(dit, "mlp")
    tensors = lora_tensors(lora, "peft")
    if is_gate_first:
        tensors |= {n: t.roll(len(t) // 2, 0) for n, t in tensors.items() if "net.0.proj.lora_B" in n}

    def stating(value):
        config = {"transformer.lora_alpha": loras.ALPHA, "transformer.swiglu_gate_first": value}
        return velocity(dit, written(tensors, metadata={"lora_adapter_metadata": json.dumps(config)}))

    expected = velocity(merged(dit, weight_changes(lora)))
    assert_matches(stating(is_gate_first), expected, TOLERANCE, control=stating(not is_gate_first))


@pytest.fixture(scope="module")
def int8_and_plain(dit):
    int8, plain = deepcopy(dit), deepcopy(dit)
    for name, (outputs, inputs) in Base.of(dit).shapes.items():
        if ".attn." in name or ".mlp." in name:
            codes = (40 * noise(name, outputs, inputs)).clamp(-127, 127).to(torch.int8)
            weight = Quantised(
                WeightFormat(INT8, rotation=64), codes, torch.full((outputs, 1), inputs**-0.5 / 40)
            )
            int8.set_submodule(name, QuantisedLinear(weight, None))
            plain.get_submodule(name).weight.copy_(weight.dequantise(torch.float32))
    return int8, plain


@pytest.mark.parametrize("kind", KINDS)
def test_on_rotated_int8_each_kind_gives_what_it_does_on_the_dequantised_weights(int8_and_plain, written, kind):
    int8, plain = int8_and_plain
    choice = written(kind_tensors(plain, kind, "blocks"), 0.8)
    assert_matches(velocity(int8, choice), velocity(plain, choice), TOLERANCE, control=velocity(int8))


def test_dora_norms_the_weight_itself_where_a_kernel_would_round_its_input(int8_and_plain, written):
    int8, plain = int8_and_plain
    layer, x = int8.blocks[0].mlp.fc2, noise("x", 3, int8.config.block.mlp_width).round()
    choice = written(kind_tensors(plain, "dora", "blocks.0.mlp.fc2"))

    def kernel(x, weight, bias):  # exact on even numbers, and blind to ones
        return F.linear(2 * (x / 2).trunc(), weight.dequantise(x.dtype), bias)

    @contextmanager
    def on_kernel(layer, like):
        yield prepare_quantised(layer.prepare(like).weight, None, like.dtype, kernel)

    def output(model, layer, prepare):
        with with_loras(prepare, model, loras.load(model, choice))(layer, x) as prepared:
            return prepared(2 * x)

    expected = output(plain, plain.blocks[0].mlp.fc2, prepare_resident)
    assert_matches(output(int8, layer, on_kernel), expected, TOLERANCE, control=layer(2 * x))


def test_layers_that_can_only_be_called_take_them_too(dit, written):
    @contextmanager
    def only_called(layer, like):
        yield PreparedModule(layer)

    choices = [written(kind_tensors(dit, kind), 0.5) for kind in ("set", "dora", "column dora")]
    ours = velocity(dit, *choices, prepare=only_called)
    assert_matches(ours, velocity(dit, *choices), TOLERANCE, control=velocity(dit, *choices[1:]))


def test_dora_reads_a_weight_once_for_each_stack_that_it_is_in(dit, written, monkeypatch):
    lora, dora = loras.load(
        dit, *(written(kind_tensors(dit, kind, "blocks.1.mlp.fc2")) for kind in ("lora", "dora"))
    )
    reads, read = [], patched._weight_of
    monkeypatch.setattr(patched, "_weight_of", lambda *arguments: reads.append(1) or read(*arguments))
    with torch.no_grad():
        first, again, stacked = (loras.run(dit, stack) for stack in ([dora], [dora], [lora, dora]))
        assert len(reads) == 2 and distance(first, again) == 0
        assert_matches(stacked, loras.run(deepcopy(dit), [lora, dora]), 0, control=first)


@pytest.mark.parametrize("kind", ["lokr", "loha", "dora", "column dora", "set"])
def test_bfloat16_is_as_close_as_with_merged_weights(dit, written, kind):
    def halved(model):
        half = DiT(model.config, dtype=torch.bfloat16)
        half.load_state_dict(model.state_dict())
        return half

    choice, whole = written(kind_tensors(dit, kind)), deepcopy(dit)
    for name, change in loras.load(dit, choice)[0].items():
        change.merge_into(whole.get_parameter(f"{name}.weight").data)
    exact = velocity(dit, choice)
    rounding = distance(velocity(halved(whole)), exact)
    assert distance(velocity(halved(dit), choice), exact) < 2 * rounding
    assert distance(velocity(halved(dit)), exact) > 10 * rounding


@pytest.mark.parametrize("kind", ["lokr", "loha", "diff", "dora", "set"])
def test_wide_adaln_keys_of_each_kind_on_a_pruned_model(dit, written, kind):
    pruned, grid = loras.pruned_from(dit), written({"silu_t_emb_grid": loras.time_grid(dit)}).path
    choice = written(kind_tensors(dit, kind, "adaln"), 0.8, time_embedding=grid)
    if kind in ("dora", "set"):
        with pytest.raises(H3Error, match=r"need the whole weight\. Use an unpruned model"):
            velocity(pruned, choice)
    else:
        assert_matches(velocity(pruned, choice), velocity(dit, choice), TOLERANCE, control=velocity(pruned))


@pytest.mark.parametrize("style", ["set", "reshape", "whole"])
@torch.no_grad()
def test_per_step_heads_widen_the_output_layers(dit, written, style):
    """A plain LoRA on top changes the first head, and so all of them."""
    (tensors, meant), x = head_tensors(dit, 4, style), noise("x", 11, 64)
    plain = random_lora(dit, "_out")
    choices = written(tensors | kind_tensors(dit, "lora", "fc2"), 0.7), written(lora_tensors(plain))

    def outputs(layer, *choices):
        with with_loras(prepare_resident, dit, loras.load(dit, *choices))(layer, x) as head:
            return head(x)

    for name in HEADS:
        layer = dit.get_submodule(name)
        bank, size = F.linear(x, meant[f"{name}.weight"], meant[f"{name}.bias"]), layer.out_features
        expected = 0.7 * bank
        expected[:, :size] += 0.3 * layer(x) + F.linear(x, weight_changes(plain)[f"{name}.weight"])
        assert_matches(outputs(layer, *choices), expected, 1e-5, control=outputs(layer, choices[0]))


def test_the_command_line_renders_with_them_as_with_a_model_that_has_them(dit, tiny, written, tmp_path):
    def render(model, *choices):
        rope = {"rope.inv_freq": frequency_ladder(dit.config.rope_frequencies, dit.config.rope_theta)}
        flags = [f"--dit={written(model | rope).path}", *(f"--lora={choice.path}" for choice in choices)]
        h3(*ranks.request(tiny, tmp_path, "--steps=2", *flags))
        return saved_latents(tmp_path / "latents")

    heads, meant = head_tensors(dit, 4, "reshape")
    lokr, diff = kind_tensors(dit, "lokr", "fc1"), kind_tensors(dit, "diff", "adaln")
    changes = {name.replace(".diff_b", ".bias").replace(".diff", ".weight"): t for name, t in diff.items()}
    for stem in {name.rpartition(".")[0] for name in lokr}:
        changes[f"{stem}.weight"] = torch.kron(lokr[f"{stem}.lokr_w1"], lokr[f"{stem}.lokr_w2"])
    whole = merged(dit, {name.removeprefix("diffusion_model."): t for name, t in changes.items()}).state_dict()
    ours = render(dit.state_dict(), written(heads), written(lokr | diff))
    assert_matches(ours, render(whole | meant), TOLERANCE, control=render(whole))


def test_two_sets_of_per_step_heads_must_be_as_many(dit, written):
    with pytest.raises(H3Error, match="8 per-step heads, but the model or an earlier LoRA has 4"):
        loras.load(dit, *(written(head_tensors(dit, count, "set")[0]) for count in (4, 8)))


@pytest.mark.parametrize(
    ("key", "dialect"),
    [
        ("blocks.0.attn.qkv_proj.lora_B.default.weight", Dialect.DIFFSYNTH),
        ("blocks.0.attn.qkv_proj.lora_B.style_0.weight", Dialect.DIFFSYNTH),
        ("pipe.dit.blocks.0.attn.qkv_proj.lora_B.weight", Dialect.DIFFSYNTH),
        ("blocks.0.attn.qkv_proj.lora_B.weight", Dialect.BARE),
    ],
)
def test_an_adapters_name_does_not_decide_the_qkv_order(key, dialect):
    assert parse_key(key).dialect is dialect
