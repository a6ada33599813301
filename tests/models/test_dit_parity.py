"""One forward, and one backward, of the DiT against diffusers'."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import before_denoise

from comfyui_h3.h3.diffusion.latents import NO_MASKS, Condition, Masks
from comfyui_h3.h3.diffusion.packing import Clocks
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.dit.network import Text, step_runtimes
from comfyui_h3.h3.models.functional import Rotation, frequency_ladder
from comfyui_h3.h3.models.runtime import Runtime, prepare_resident
from comfyui_h3.h3.weights.keymaps import diffusers_dit
from comfyui_h3.harness.films import noise, random_latents
from support import networks
from support.compare import assert_matches, distance
from support.reference import pipeline

LATENTS = random_latents(96, 64, 22)
TEXT = Text(noise(9, 32, seed=1), torch.tensor([1, 1, 0, 0, 0, 0, 1, 1, 1]))
KEYFRAMES = [Condition(noise(1, 24, 1, 4, 6, seed=2 + frame), frame=frame) for frame in (0, 21)]
SIGMAS = Sigmas(0.8, 0.45)
TOLERANCE = 1e-4
RUNTIMES = {
    "whole": Runtime(),
    "even": Runtime(chunk_rows=32, group_heads=2),
    "uneven": Runtime(chunk_rows=7, group_heads=3),
    "single": Runtime(chunk_rows=1, group_heads=1),
}
FLOAT32_LAYERS = (
    "video_patch_proj",
    "audio_patch_proj",
    "time_embedder.proj_in",
    "time_embedder.proj_out",
    "final_layer.video_out",
    "final_layer.audio_out",
)


def as_rows(latents):
    video = before_denoise.patchify_video_latents(latents[0], (1, 2, 2))
    return video, latents[1][0].permute(1, 2, 0).flatten(0, 1)


def ours(dit, runtime, sigmas=SIGMAS, keyframes=KEYFRAMES, states=TEXT.states, masks=NO_MASKS):
    text = Text(dit.refine_text(states.to(dit.dtype), runtime), TEXT.tags)
    return as_rows(dit(LATENTS, sigmas, text, keyframes, runtime, masks))


def theirs(transformer, masks=NO_MASKS):
    """Laid out by diffusers' own code, so that our packing is under test too."""
    positions, tags, *indices, held, _ = before_denoise.MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        TEXT.tags, *LATENTS.video.shape[2:], LATENTS.audio.shape[-1], (1, 2, 2), 2, 2, 0, ("first", "last")
    )
    times = before_denoise.MiniMaxH3SetTimestepsStep.build_row_timesteps(
        *indices[:2], held, 0, len(TEXT.tags), 1 - SIGMAS.video, 1 - SIGMAS.audio, 0.999, 1.0
    )
    each_row = times[0][times[1]]
    if masks.video is not None:
        cells = before_denoise.patchify_video_latents(masks.video, (1, 2, 2))
        each_row[indices[0][held:]] = (1 - cells.amax(1) * SIGMAS.video).clamp(max=0.999)
    if masks.audio is not None:
        each_row[indices[1]] = 1 - masks.audio.flatten() * SIGMAS.audio
    times = each_row.unique(return_inverse=True)
    video, audio = as_rows((torch.cat([*(k.video for k in KEYFRAMES), LATENTS.video], dim=2), LATENTS.audio))
    output = transformer(video[None], audio[None], TEXT.states[None], *times, tags, positions, *indices)
    return output.sample[0, held:], output.audio_sample[0]


@pytest.fixture(scope="module")
def dit(tiny):
    return networks.dit(tiny)


@pytest.fixture(scope="module")
def expected(tiny):
    with torch.no_grad():
        return theirs(pipeline(tiny).transformer)


@pytest.mark.parametrize("runtime", RUNTIMES.values(), ids=RUNTIMES)
@torch.no_grad()
def test_forward(dit, expected, runtime):
    control = ours(dit, Runtime(), states=TEXT.states.flip(0))
    assert_matches(ours(dit, runtime), expected, TOLERANCE, control)


@pytest.mark.parametrize(
    "change",
    [
        {"sigmas": Sigmas(SIGMAS.video, SIGMAS.video)},
        {"sigmas": Sigmas(SIGMAS.audio, SIGMAS.audio)},
        {"keyframes": [KEYFRAMES[0], replace(KEYFRAMES[1], frame=20)]},
    ],
    ids=["audio timestep", "video timestep", "keyframe position"],
)
@torch.no_grad()
def test_each_input_moves_both_streams(dit, expected, change):
    assert_matches(ours(dit, Runtime()), expected, TOLERANCE, ours(dit, Runtime(), **change))


def mixed_mask(stream, seed):
    """Kept, soft and whole values, with cells of one row that differ."""
    return (noise(1, 1, *stream.shape[2:], seed=seed) - 0.3).clamp(0, 1)


@pytest.mark.parametrize("runtime", ["whole", "uneven"])
@pytest.mark.parametrize(
    "masks",
    [
        Masks(mixed_mask(LATENTS.video, 1), mixed_mask(LATENTS.audio, 2)),
        Masks(0 * mixed_mask(LATENTS.video, 1), None),
        Masks.holding_sound(LATENTS),
    ],
    ids=["mixed", "picture kept", "sound kept"],
)
@torch.no_grad()
def test_each_row_runs_at_its_masks_timestep(tiny, dit, masks, runtime):
    result = ours(dit, RUNTIMES[runtime], masks=masks)
    assert_matches(result, theirs(pipeline(tiny).transformer, masks), TOLERANCE, control=ours(dit, Runtime()))
    tables = step_runtimes(dit, RUNTIMES[runtime], [SIGMAS, Sigmas(0, 0)], networks.CPU, Clocks.of(masks))
    assert distance(ours(dit, tables(SIGMAS), masks=masks), result) == 0


@torch.no_grad()
def test_a_mask_of_ones_is_no_mask(dit):
    ones = Masks(*(torch.ones(1, 1, *stream.shape[2:]) for stream in LATENTS))
    assert distance(ours(dit, Runtime(), masks=ones), ours(dit, Runtime())) == 0
    assert ones.widened() == NO_MASKS


@torch.no_grad()
def test_working_in_place_leaves_the_inputs_alone(dit):
    text = Text(dit.refine_text(TEXT.states, Runtime()), TEXT.tags)
    inputs = [*LATENTS, text.states, *(keyframe.video for keyframe in KEYFRAMES)]
    before = [tensor.clone() for tensor in inputs]
    dit(LATENTS, SIGMAS, text, KEYFRAMES, RUNTIMES["uneven"])
    assert distance(inputs, before) == 0


@pytest.mark.parametrize("runtime", ["whole", "uneven"])
def test_every_gradient(tiny, runtime):
    def gradients(network, velocities, seed=0):
        loss = sum((velocity * noise(*velocity.shape, seed=seed)).mean() for velocity in velocities)
        names, parameters = zip(*network.named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))

    dit, transformer = networks.dit(tiny).requires_grad_(), pipeline(tiny).transformer
    stored = gradients(transformer, theirs(transformer))
    control = gradients(dit, ours(dit, Runtime()), seed=1)
    for name, gradient in gradients(dit, ours(dit, RUNTIMES[runtime])).items():
        source = diffusers_dit(name)
        expected = source.join(*(stored.pop(part) for part in source.names))
        assert_matches(gradient, expected, 1e-4 * expected.abs().max().item(), control[name])
    assert not stored


@torch.no_grad()
def test_bfloat16_keeps_the_float32_parts(tiny):
    dit = networks.dit(tiny, torch.bfloat16)
    names, seen = {layer: name for name, layer in dit.named_modules()}, defaultdict(set)

    @contextmanager
    def watched(layer, like):
        with prepare_resident(layer, like) as held:

            def call(x, rows=None):
                result = held(x, rows)
                seen[names[layer]] |= {layer.weight.dtype, x.dtype, result.dtype}
                return result

            yield call

    velocities = ours(dit, Runtime(prepare=watched))
    assert {velocity.dtype for velocity in velocities} == {torch.float32}
    layers = {name.rpartition(".")[0] for name, _ in dit.named_parameters()}
    assert seen == {name: {torch.float32 if name in FLOAT32_LAYERS else torch.bfloat16} for name in layers}


@torch.no_grad()
def test_bfloat16_is_as_close_to_float32_as_diffusers_is(tiny, expected):
    from diffusers import MiniMaxH3Transformer3DModel

    def error(velocities):
        return (torch.cat([v.flatten() for v in velocities]) - torch.cat([v.flatten() for v in expected])).std()

    peer = MiniMaxH3Transformer3DModel.from_pretrained(tiny / "transformer", dtype=torch.bfloat16)
    assert 0 < error(ours(networks.dit(tiny, torch.bfloat16), Runtime())) <= 1.25 * error(theirs(peer))


def test_rotary_angles_are_float32_under_bfloat16():
    # A late row of a long clip: bfloat16 holds such a position only to the nearest 4.
    positions, frequencies = torch.tensor([[1001.67, 3.3, 7.7]]), frequency_ladder(16, 10_000)
    like = torch.empty(0, dtype=torch.bfloat16)
    exact = (positions.double().T * frequencies.double()).flatten().cos()
    ours, rounded = (
        Rotation.at(at, frequencies, like).cos.flatten() for at in (positions, positions.bfloat16())
    )
    assert_matches(ours, exact, 2**-8, rounded)
