"""H3 Sampler with masks, caches, context windows and patches that change each step's result."""

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.latents import Latents, Masks
from comfyui_h3.h3.diffusion.sampling import draw_noise
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import sample as sample_locally
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.films import noise
from support.compare import assert_matches, distance, told
from support.networks import CPU
from support.patches import both_models, stock_model, streams
from support.stages import call, condition, our_clip_and_vaes, our_model, sample

TOLERANCE = 1e-4
EITHER = pytest.mark.parametrize("load", [our_model, stock_model], ids=["ours", "stock"])
GIVEN = Latents(noise(1, 24, 7, 4, 6, seed=1), noise(1, 32, 2, 37, seed=2))


@pytest.fixture(scope="module")
def request_(comfyui, tiny):
    return condition(*our_clip_and_vaes(tiny))


def masked(*masks):
    from comfy.nested_tensor import NestedTensor

    return {"samples": NestedTensor(tuple(GIVEN)), "noise_mask": NestedTensor(masks) if masks[1:] else masks[0]}


def soft_masks():
    return (noise(1, 1, 7, 4, 6, seed=3) / 2 - 0.2).clamp(0, 1), (noise(1, 1, 2, 37, seed=4) + 0.5).clamp(0, 1)


def in_the_stock_sampler(model, positive, latent, steps):
    """ComfyUI's Euler, from H3 Sampler's noise and on its schedule."""
    import comfy.sample
    import comfy.samplers
    from comfy.nested_tensor import NestedTensor

    start = NestedTensor(tuple(draw_noise(0, Latents(*streams(latent)).clip_shape(), [])[1]))
    sigmas = torch.tensor([level.video for level in SamplerSettings(steps).schedule()])
    euler = comfy.samplers.sampler_object("euler")
    with torch.inference_mode():
        return comfy.sample.sample_custom(
            model, start, 1, euler, sigmas, positive, positive, latent["samples"], seed=0
        ).unbind()


def test_a_mask_of_ones_changes_nothing_and_one_of_zeros_gives_the_latent_back(request_, models):
    model, (positive, empty) = our_model(models), request_
    plain = streams(sample(model, positive, empty))
    assert_matches(streams(sample(model, positive, masked(torch.ones(1, 1, 64, 96)))), plain, 0, tuple(GIVEN))
    zeros = masked(torch.zeros(1, 1, 64, 96), torch.zeros(1, 1, 2, 37))
    assert_matches(streams(sample(model, positive, zeros, solver="adams", steps=3)), tuple(GIVEN), 0, plain)


def test_a_soft_mask_gives_the_cores_result(request_, models):
    from comfyui_h3.nodes.host.data import text_of

    positive, masks = request_[0], Masks(*soft_masks()).widened()
    job = Job(SamplerSettings(3), text_of(positive), [], GIVEN, masks)
    expected = sample_locally(Context(CPU, torch.float32), CheckpointFolder(models).dit(), job)
    result, control = (
        streams(sample(our_model(models), positive, masked(*given), steps=3))
        for given in (soft_masks(), [mask.ceil() for mask in soft_masks()])
    )
    assert_matches(result, expected, TOLERANCE, control)
    for ours, given, mask in zip(result, GIVEN, masks, strict=True):
        assert torch.equal(ours == given, (mask == 0).expand_as(given)) and 0 < (mask == 0).float().mean() < 1


def test_a_drawn_mask_is_widened_to_rows_and_the_note_says_how_far(request_, models):
    (mask := torch.zeros(1, 1, 64, 96))[..., :16, :16] = 1
    result = call(
        "sampler.Sampler", model=our_model(models), positive=request_[0], latent=masked(mask), steps=1
    )
    changed = (streams(result[0])[0] != GIVEN.video).any(dim=1)[0]
    assert changed[:, :2, :2].all() and changed.sum() == 7 * 4
    assert told(result.ui["notes"], "covers 4% of the picture, and 17%")


def test_the_hosts_mask_arguments_scale_the_velocity_outside_the_wrappers(comfyui, models):
    from comfy.patcher_extension import WrappersMP

    def wrapper(network, *given, **named):
        seen.append((named["denoise_mask"], network(*given, **named)))
        return seen[-1][1]

    network, seen, (video, audio) = our_model(models).model.diffusion_model, [], Masks(*soft_masks()).widened()
    options = {"wrappers": {WrappersMP.DIFFUSION_MODEL: {"other": [wrapper]}}}
    inputs = list(GIVEN), torch.tensor([700.0]), noise(1, 3, network.hidden_size), options, {}
    with torch.no_grad():
        result, plain = network(*inputs, denoise_mask=video, audio_denoise_mask=audio), network(*inputs)
    assert network.patch_size == (1, 2, 2) and seen[0][0] is video
    assert_matches(
        result, [seen[0][1][0] * video, seen[0][1][1] * audio], 0, [plain[0] * video, plain[1] * audio]
    )


def test_a_stock_model_that_would_ignore_a_mask_is_refused(request_, models):
    from comfyui_h3.nodes.host.model_facts import takes_masks

    if takes_masks((model := stock_model(models)).model):
        pytest.skip("this ComfyUI's own model follows masks")
    with pytest.raises(H3Error, match="H3 Loader, or update ComfyUI"):
        sample(model, request_[0], masked(*soft_masks()))


def test_a_mask_over_an_empty_latent_is_refused(request_, models):
    with pytest.raises(H3Error, match="the latent is empty"):
        sample(our_model(models), request_[0], request_[1] | {"noise_mask": soft_masks()[0]})


def test_held_sound_is_the_same_on_both_models_and_wrappers_see_the_true_shifts(request_, models):
    from comfy.patcher_extension import WrappersMP

    def wrapper(network, x, timestep, context, options, **named):
        seen.add((options["minimax_h3_sigma_shift_video"], options["minimax_h3_sigma_shift_audio"]))
        return network(x, timestep, context, options, **named)

    seen, results, latent = set(), [], masked(torch.ones(1, 1, 4, 6), torch.zeros(1, 1, 2, 37))
    for model in both_models(models):
        model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "other", wrapper)
        results.append(streams(sample(model, request_[0], latent, spacing="cosine", steps=3)))
    control = streams(sample(model, *request_, spacing="cosine", steps=3))
    assert_matches(*results, TOLERANCE, control)
    assert seen == {(12, 3)} and torch.equal(results[0][1], GIVEN.audio)


@EITHER
@pytest.mark.parametrize("stream", [0, 1], ids=["picture", "sound"])
def test_a_patch_of_one_stream_counts(request_, models, load, stream):
    def halved(run, given):
        denoised, edge = run(given["input"], given["timestep"], **given["c"]), GIVEN.video.numel()
        denoised[..., slice(edge, None) if stream else slice(edge)] *= 0.5
        return denoised

    model = load(models)
    plain = list(streams(sample(model, *request_, steps=1)))
    model.set_model_unet_function_wrapper(halved)
    result = streams(sample(model, *request_, steps=1))
    assert_matches(result[stream], plain[stream] / 2, TOLERANCE, control=plain[stream])
    assert distance(result[1 - stream], plain[1 - stream]) == 0


def test_the_hosts_rounding_to_bfloat16_does_not_reach_the_result(request_, models, monkeypatch):
    monkeypatch.setattr("comfy.cli_args.args.bf16_unet", True)
    monkeypatch.setattr("comfy.model_management.unet_manual_cast", lambda *_: None)
    model = our_model(models)
    assert model.model.get_dtype_inference() == torch.bfloat16
    plain = streams(sample(model, *request_, steps=4))
    model.model.diffusion_model.register_forward_hook(lambda _, __, out: [v.bfloat16() for v in out])
    assert_matches(
        streams(sample(model, *request_, steps=4)), plain, 0, streams(sample(model, *request_, steps=3))
    )


@EITHER
@pytest.mark.parametrize("name", ["EasyCache", "LazyCache"])
def test_a_cache_skips_steps_as_in_the_stock_sampler_and_says_what_that_costs(request_, models, load, name):
    from comfy_extras import nodes_easycache

    model, forwards = load(models), []
    # In float32 the stock network hands EasyCache the stock sampler's own latent, which it would overwrite.
    model.add_wrapper("diffusion_model", lambda run, x, *a, **k: run([part.clone() for part in x], *a, **k))
    cached = getattr(nodes_easycache, f"{name}Node").execute(model, 3, 0.2, 0.9, False)[0]
    model.model.diffusion_model.blocks[0].norm1.register_forward_hook(lambda *_: forwards.append(None))
    result = call("sampler.Sampler", model=cached, positive=request_[0], latent=request_[1], steps=8)
    assert 2 < len(forwards) < 7
    assert told(result.ui["notes"], name, "approximate", "sound", "resumes")
    assert result[0]["h3pack_plan"].film.settings["cache"] == name
    uncached = streams(sample(model, *request_, steps=8))
    assert_matches(streams(result[0]), in_the_stock_sampler(cached, *request_, 8), 1e-3, control=uncached)


@EITHER
def test_context_windows_give_the_stock_samplers_clip(comfyui, tiny, models, load):
    """Cut as newer hosts cut them: the oldest cannot, and a window's sound may be a latent short."""
    import comfy.utils

    def in_windows(run, given):
        video, audio = comfy.utils.unpack_latents(given["input"], given["c"]["latent_shapes"])
        results = torch.empty_like(video), torch.empty_like(audio)
        for frames, sound in (slice(0, 12), slice(0, 64)), (slice(5, 17), slice(28, 93)):
            x, shapes = comfy.utils.pack_latents([video[:, :, frames], audio[..., sound]])
            denoised = run(x, given["timestep"], **given["c"] | {"latent_shapes": shapes})
            results[0][:, :, frames], results[1][..., sound] = comfy.utils.unpack_latents(denoised, shapes)
        return comfy.utils.pack_latents(results)[0]

    model, request = load(models), condition(*our_clip_and_vaes(tiny), num_frames=56)
    (windowed := model.clone()).set_model_unet_function_wrapper(in_windows)
    result, control = (streams(sample(given, *request, steps=2)) for given in (windowed, model))
    assert_matches(result, in_the_stock_sampler(windowed, *request, 2), TOLERANCE, control)


def test_context_windows_on_a_host_that_cannot_cut_them_are_refused(request_, models):
    from comfy_extras.nodes_context_windows import ContextWindowsManualNode

    if hasattr((model := our_model(models)).model, "map_context_window_to_modalities"):
        pytest.skip("this ComfyUI cuts them")
    windowed = ContextWindowsManualNode.execute(model, 12, 5, "standard_static", 1, False, "pyramid", 2, False)[
        0
    ]
    with pytest.raises(H3Error, match=r"context windows\. Update it"):
        sample(windowed, *request_)


def test_an_h3_image_model_is_refused_by_name(request_, models, monkeypatch):
    import comfy.model_base

    monkeypatch.setattr(
        comfy.model_base, "MiniMaxH3Image", type("Image", (comfy.model_base.MiniMaxH3,), {}), False
    )
    (model := stock_model(models)).model.__class__ = comfy.model_base.MiniMaxH3Image
    with pytest.raises(H3Error, match=r"H3-Image only from H3 Loader.*as H3 Loader's diffusion_model"):
        sample(model, *request_)
