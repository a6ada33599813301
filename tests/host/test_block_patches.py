"""Other packs' patches of the blocks act on our MODEL as on the stock one."""

import types
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.latents import Condition
from comfyui_h3.harness.films import noise
from support import model_files as files
from support.compare import assert_matches, distance, told
from support.loras import random_lora, write_lora
from support.networks import dit
from support.patches import both_models, ksample, plain_attention, stock_model, streams
from support.stages import call, condition, our_clip_and_vaes, our_model, sample

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def request_(comfyui, tiny):
    """With a keyframe, a guide's sound and references, and text of two tags."""
    from comfyui_h3.nodes.host.data import TOKEN_TAGS, with_conditions, with_extras

    positive, latent = condition(*our_clip_and_vaes(tiny))
    conditions = [
        Condition(noise(1, 24, 1, 4, 6, seed=1), frame=0),
        Condition(audio=noise(1, 32, 2, 4, seed=2), frame=9),
        Condition(noise(1, 24, 1, 2, 4, seed=3)),
        Condition(noise(1, 24, 2, 2, 2, seed=4), noise(1, 32, 2, 8, seed=5)),
    ]
    tags = torch.ones(positive[0][0].shape[1], dtype=torch.long)
    tags[1:3] = 0
    return with_extras(with_conditions(positive, conditions), {TOKEN_TAGS: tags}), latent


def sampled(model, request):
    return streams(sample(model, *request, allow_hybrid=True))


def patched(model, patch, block=0):
    (model := model.clone()).set_model_patch_replace(patch, "dit", "double_block", block)
    return model


CHANGES = {
    "img": lambda img: img.roll(1, 0),
    "t_emb": lambda t_emb: t_emb.flip(0) + t_emb.mean(0),
    "mod_segments": lambda segments: [(a, b, segments[-n][2]) for n, (a, b, _) in enumerate(segments)],
    "rope_freqs": lambda rope: rope.flip(1),
    "transformer_options": lambda options: (
        options | {"optimized_attention_override": lambda attend, q, *a, **k: attend(-q, *a, **k)}
    ),
}


def using(names):
    def patch(args, extra):
        given = args["img"]
        out = extra["original_block"](args | {name: CHANGES[name](args[name]) for name in names})["img"]
        return {"img": out + 0.3 * given * args["transformer_options"]["sigmas"]}

    return patch


@pytest.mark.parametrize("is_pruned", [False, True], ids=["whole", "pruned"])
def test_a_patch_that_uses_every_argument(request_, models, tmp_path, is_pruned):
    from comfyui_h3.h3.weights.opening import open_dit
    from comfyui_h3.nodes.host.model import load_model

    path = files.rewrite(
        models / files.DIT, tmp_path / "dit.safetensors", *([files.pruned] if is_pruned else [])
    )
    ours, stock = load_model(open_dit(path)), stock_model(tmp_path, path.name)
    network = ours.model.diffusion_model
    network.runtime = replace(network.runtime, chunk_rows=16, group_heads=3)
    result, expected = (ksample(patched(model, using(CHANGES)), *request_) for model in (ours, stock))
    for left_out in CHANGES:
        control = ksample(patched(ours, using(CHANGES.keys() - {left_out})), *request_)
        assert_matches(result, expected, TOLERANCE, control)
    # The stock block works in place, so a patch that keeps its input sees the output.
    result, expected = (sampled(patched(model, using([])), request_) for model in (ours, stock))
    assert_matches(result, expected, TOLERANCE, sampled(ours, request_))


def test_a_patch_sees_the_layout_the_block_index_and_the_true_schedule(request_, models):
    seen = []

    def patch(args, extra):
        seen.append((args["layout"], dict(args["transformer_options"]), args["mod_segments"]))
        return extra["original_block"](args)

    sampled(patched(our_model(models), patch, block=1), request_)
    (layout, first, segments), (_, second, _) = seen
    text = request_[0][0][0].shape[1]
    sizes = {"text": text, "cond": 6, "cond_audio": 8, "ref_img": 2, "ref_audio": 16, "audio": 74, "video": 42}
    kinds = ["text", "cond", "cond_audio", "ref_img", "ref_audio", "ref_img", "audio", "video"]
    assert [(kind, stop - start) for start, stop, kind in layout.segments] == [(k, sizes[k]) for k in kinds]
    assert layout.signature == (text, 7, 4, 6, 37) and first["minimax_h3_layout"] is layout
    assert layout.position_ids.shape == (layout.seq_len, 3) and layout.position_ids.dtype == torch.float64
    assert (int(layout.img_update.sum()), len(layout.img_pos), int(layout.audio_update.sum())) == (42, 52, 74)
    assert [stop for _, stop, _ in segments] == [1, 3, *(stop for _, stop, _ in layout.segments)]
    assert first["block_index"] == 1 and first["sample_sigmas"].tolist() == pytest.approx([1, 12 / 13, 0])
    assert [float(options["sigmas"]) for options in (first, second)] == pytest.approx([1, 12 / 13])
    assert [second[f"minimax_h3_sigma_shift_{stream}"] for stream in ("video", "audio")] == [12, 3]


def test_an_attention_override_sees_the_layout_and_each_blocks_index(request_, models):
    """As Block Sparse Attention needs them, to keep its exact rows and dense blocks."""

    def override(attend, q, *given, **named):
        options = named["transformer_options"]
        if "minimax_h3_layout" in options:  # the text refiner's calls have none
            seen.append((options["block_index"], options["minimax_h3_layout"].seq_len == q.shape[2]))
        return attend(q, *given, **named)

    seen, model = [], our_model(models)
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    sampled(model, request_)
    assert seen == [(0, True), (1, True)] * 2


def test_nodes_take_our_network_for_the_stock_class(comfyui, models):
    from comfy.ldm.minimax.model import MiniMaxH3Model

    network = our_model(models).get_model_object("diffusion_model")
    assert isinstance(network, MiniMaxH3Model) and network.blocks[0].attn.to_gate_compress is None


def with_attention(model, factor):
    attn = model.get_model_object("diffusion_model").blocks[0].attn

    def attention(x, rope_freqs, transformer_options):
        return factor * plain_attention(attn, x, rope_freqs)

    return patched(model, lambda args, extra: extra["original_block"](args | {"attention": attention}))


def with_forwards(model, factor, parts=("attn", "mlp", "adaln_proj", "")):
    """Each part's forward is written afresh from its layers, and scaled."""
    import comfy.ops

    def attn(self, x, rope_freqs=None, transformer_options=None):
        return factor * plain_attention(self, x, rope_freqs)

    def mlp(self, x):
        return factor * comfy.ops.linear_input_act(self.fc2, self.fc1(x), "swiglu")

    def adaln_proj(self, t_emb):
        return (factor * self.linear(torch.nn.functional.silu(t_emb))).view(3 * len(t_emb), 6, -1).unbind(1)

    def block(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None):
        roles = torch.cat([torch.as_tensor(row).expand(stop - start) for start, stop, row in mod_segments])
        shift1, scale1, gate1, shift2, scale2, gate2 = (table[roles] for table in self.adaln_proj(t_emb))
        normed = self.norm1(x) * (1 + scale1) + shift1
        x = x + gate1 * self.attn(normed, rope_freqs=rope_freqs, transformer_options=transformer_options)
        return x + factor * gate2 * self.mlp(self.norm2(x) * (1 + scale2) + shift2)

    model = model.clone()
    for part in parts:
        name = f"diffusion_model.blocks.0.{part}".rstrip(".")
        forward = {"attn": attn, "mlp": mlp, "adaln_proj": adaln_proj, "": block}[part]
        model.add_object_patch(f"{name}.forward", types.MethodType(forward, model.get_model_object(name)))
    return model


@pytest.mark.parametrize("part", ["attn", "mlp", "adaln_proj", ""], ids=lambda part: part or "block")
def test_a_replaced_forward_acts_as_on_the_stock_model_and_leaves_no_trace(request_, models, part):
    ours, stock = both_models(models)
    before = sampled(ours, request_)
    result, expected = (sampled(with_forwards(model, 0.5, [part]), request_) for model in (ours, stock))
    assert_matches(result, expected, TOLERANCE, control=before)
    assert distance(sampled(ours, request_), before) == 0


def test_a_patchs_attention_replaces_the_blocks_own(request_, models):
    """The oldest host's block has no such argument, so there a replaced forward is the witness."""
    ours, stock = both_models(models)
    expected = sampled(with_forwards(stock, 0.5, ["attn"]), request_)
    assert_matches(sampled(with_attention(ours, 0.5), request_), expected, TOLERANCE, sampled(ours, request_))


@pytest.mark.parametrize("patch", [with_attention, with_forwards])
def test_our_loras_reach_layers_that_a_patch_calls_itself(comfyui, request_, models, tiny, patch):
    (folder := comfyui / "models" / "loras").mkdir(parents=True, exist_ok=True)
    write_lora(folder / "first block.safetensors", random_lora(dit(tiny), "blocks.0"))
    model = our_model(models)
    styled = call("lora.Lora", model=model, lora_name="first block.safetensors")[0]
    result, control = (sampled(patch(given, 1), request_) for given in (styled, model))
    assert_matches(result, sampled(styled, request_), TOLERANCE, control)


def test_the_sampler_says_when_a_patchs_attention_displaces_its_own(request_, models, monkeypatch):
    from comfyui_h3.h3.models.runtime import torch_attention
    from comfyui_h3.h3.pipeline.sample import fast_paths

    monkeypatch.setattr(fast_paths, "int8_obstacle", lambda *_: None)
    monkeypatch.setattr(fast_paths, "int8_attention", torch_attention)
    model = with_attention(our_model(models), 1)
    model.set_model_patch_replace(lambda args, _: {"img": args["img"]}, "dit", "double_block", 1)
    inputs = dict(zip(("positive", "latent"), request_, strict=True))
    result = call("sampler.Sampler", model=model, **inputs, steps=1, attention="int8", allow_hybrid=True)
    assert told(result.ui["notes"], "Another node has taken over")


@pytest.mark.parametrize("name", ["final_layer.forward", "token_refiner.blocks.0.attn.forward", "_forward"])
def test_a_replaced_forward_outside_the_blocks_is_refused_by_name_before_sampling(request_, models, name):
    def my_forward(*_):
        raise AssertionError("it ran")

    ours = our_model(models)
    (model := ours.clone()).add_object_patch(f"diffusion_model.{name}", my_forward)
    with pytest.raises(
        H3Error, match=rf"my_forward, from .*test_block_patches.* {name}, .* Load Diffusion Model"
    ):
        ksample(model, *request_)
    ksample(ours, *request_)


def test_the_controlnet_may_use_ref2va_without_references(comfyui, tiny, models):
    from comfyui_h3.h3.weights.opening import open_dit
    from comfyui_h3.nodes.host.model import load_model

    class MiniMaxH3FunControlBlockPatch:
        def __call__(self, args, extra):
            out = extra["original_block"](args)
            out["img"][args["layout"].img_pos] += 0.5
            return out

    model, request = load_model(open_dit(models / files.REFERENCE_DIT)), condition(*our_clip_and_vaes(tiny))
    with pytest.raises(H3Error, match="needs FL2VA"):
        sample(model, *request)
    controlled = streams(sample(patched(model, MiniMaxH3FunControlBlockPatch()), *request))
    assert distance(controlled, sampled(model, request)) > 0.01


@pytest.mark.parametrize(
    "shapes",
    [((1, 4, 6), 1), ((7, 4, 6), 36), ((9, 3, 5), 50)],
    ids=["one frame, as for text to image", "a context window's sound", "off the grid"],
)
def test_our_model_takes_any_latent_that_the_stock_one_does(comfyui, tiny, models, shapes):
    from comfy.nested_tensor import NestedTensor

    positive, _ = condition(*our_clip_and_vaes(tiny))
    latent = {"samples": NestedTensor((torch.zeros(1, 24, *shapes[0]), torch.zeros(1, 32, 2, shapes[1])))}
    ours, stock = both_models(models)
    control = ksample(ours, positive, latent, steps=1)
    assert_matches(ksample(ours, positive, latent), ksample(stock, positive, latent), TOLERANCE, control)


def test_condition_noise_of_another_strength(request_, models):
    from comfyui_h3.nodes.host.data import with_extras

    ours, stock = both_models(models)
    for name in "minimax_visual_cond_noise_aug", "minimax_audio_cond_noise_aug":
        request = with_extras(request_[0], {name: 0.3}), request_[1]
        assert_matches(ksample(ours, *request), ksample(stock, *request), TOLERANCE, ksample(ours, *request_))


def test_a_latent_without_sound_is_refused(request_, models):
    with pytest.raises(H3Error, match="no sound"):
        our_model(models).model.diffusion_model([torch.zeros(1, 24, 1, 2, 2)], torch.ones(1), None, {}, {})


def test_a_patch_reads_a_norms_weight_with_our_lora_in_it(comfyui, request_, models):
    from safetensors.torch import save_file

    def patch(args, extra):
        seen.append((attn.q_norm.weight.clone(), attn.q_norm.eps))
        return extra["original_block"](args)

    (folder := comfyui / "models" / "loras").mkdir(parents=True, exist_ok=True)
    seen, attn = [], (model := our_model(models)).model.diffusion_model.blocks[0].attn
    plain = attn.q_norm.weight.clone()
    save_file(
        {"diffusion_model.blocks.0.attn.q_norm.diff": torch.ones_like(plain)}, folder / "norm.safetensors"
    )
    sampled(patched(call("lora.Lora", model=model, lora_name="norm.safetensors")[0], patch), request_)
    assert_matches(seen[0][0], plain + 1, 1e-6, control=plain)
    assert seen[0][1] == attn.q_norm.eps


def test_the_host_leaves_room_for_a_patchs_whole_blocks(request_, models, monkeypatch):
    import comfy.model_management as host

    asked, load, model = [], host.load_models_gpu, our_model(models)
    monkeypatch.setattr(
        host, "load_models_gpu", lambda *a, **k: asked.append(k["memory_required"]) or load(*a, **k)
    )
    for given in model, patched(model, using([])), with_forwards(model, 1, ["mlp"]), model:
        ksample(given, *request_, steps=1)
    assert [size / asked[0] for size in asked] == [1, 3, 3, 1]
