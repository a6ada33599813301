import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.latents import Condition, Latents, Masks
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.sampling import State, denoise, draw_noise, start
from comfyui_h3.h3.diffusion.schedule import SPACINGS, SamplerSettings, Shifts
from comfyui_h3.h3.diffusion.solvers import ODE_SOLVERS, SOLVERS, euler
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.weights.tensor_files import as_safetensors
from comfyui_h3.harness.films import noise, random_latents
from support.networks import dit
from support.samplers import run_sampler

GIVEN = random_latents(frames=5, seed=5)
every_solver = pytest.mark.parametrize("solver", SOLVERS)


class Model:
    """A nonlinear stand-in in which the picture depends on the sound. It records what it is shown."""

    def __init__(self, broken=None, at=None):
        self.shown, self._broken, self._at = [], broken, at

    def __call__(self, conditions, schedule):
        self.conditions, self.schedule = conditions, schedule
        return self._predict

    def _predict(self, latents, sigmas):
        self.shown.append((Latents(*(stream.clone() for stream in latents)), sigmas))
        velocity = Latents((latents.video + latents.audio.sum()).sin(), (latents.audio * sigmas.video).cos())
        if len(self.shown) == self._at:
            getattr(velocity, self._broken)[0, 0, 0, 0] = math.nan
        return velocity


def same(ours, theirs):
    return all(map(torch.equal, ours, theirs))


def through_a_file(state):
    return State.from_tensors(safetensors.torch.load(as_safetensors(state.to_tensors())))


@every_solver
@pytest.mark.parametrize(("hold_sound", "denoise"), [(False, 1), (True, 0.6)])
def test_resume_is_exact_from_every_step(solver, hold_sound, denoise):
    sampler, steps = SamplerSettings(6, seed=3, solver=solver, spacing="cosine", denoise=denoise), []
    whole = run_sampler(sampler, GIVEN, [], Model(), hold_sound=hold_sound, on_step=steps.append)
    assert [step.done for step in steps] == [1, 2, 3, 4, 5, 6]
    for step in steps:
        model = Model()
        state = through_a_file(step.state)
        assert same(run_sampler(sampler, GIVEN, [], model, hold_sound=hold_sound, resume=state), whole)
        assert len(model.shown) == 6 - step.done
    assert not hasattr(model, "schedule")  # a finished run readies no model


@every_solver
def test_resume_is_exact_with_the_real_network(tiny, solver):
    network, runtime, sampler, steps = dit(tiny), Runtime(), SamplerSettings(5, solver=solver), []
    keyframe = [Condition(noise(1, 24, 1, 2, 4), frame=0)]

    def make_predict(conditions, schedule):
        text = Text(network.refine_text(noise(3, network.config.text_dim), runtime), torch.full((3,), Tag.TEXT))
        return lambda latents, sigmas: network(latents, sigmas, text, conditions, runtime)

    def resumed(state):
        return run_sampler(sampler, GIVEN, keyframe, make_predict, resume=through_a_file(state))

    with torch.no_grad():
        whole = run_sampler(sampler, GIVEN, keyframe, make_predict, on_step=steps.append)
        assert all(same(resumed(step.state), whole) for step in steps)
        assert same(resumed(State(3, steps[2].latents)), whole) == (solver != "adams")


@pytest.mark.parametrize("lost", ["done", "audio", "history.video.0"])
def test_a_state_with_a_tensor_missing_is_refused(lost):
    steps = []
    run_sampler(SamplerSettings(4, solver="adams"), GIVEN, [], Model(), on_step=steps.append)
    tensors = steps[2].state.to_tensors()
    del tensors[lost]
    with pytest.raises(H3Error, match="damaged"):
        State.from_tensors(tensors)


@every_solver
@pytest.mark.parametrize("denoise", [1, 0.4])
def test_held_sound_is_shown_clean_and_comes_back_untouched(solver, denoise):
    sampler, model, steps = SamplerSettings(5, solver=solver, denoise=denoise), Model("audio", at=2), []
    result = run_sampler(sampler, GIVEN, [], model, hold_sound=True, on_step=steps.append)
    assert [sigmas for _, sigmas in model.shown] == sampler.schedule()[:-1]
    for latents in result, *(shown for shown, _ in model.shown), *(step.estimate for step in steps):
        assert latents.audio.numpy().tobytes() == GIVEN.audio.numpy().tobytes()
    other = run_sampler(sampler, GIVEN._replace(audio=-GIVEN.audio), [], Model(), hold_sound=True)
    assert (other.video - result.video).abs().max() > 0.1


@pytest.mark.parametrize("solver", ODE_SOLVERS)
def test_a_row_follows_its_own_fraction_of_the_schedule(solver):
    """A model that knows the clean clip, and the level that each row is said to have, must arrive there."""
    levels = torch.tensor([0, 0.25, 1]).view(1, 1, 1, 1, 3).repeat_interleave(2, -1)
    given = Latents(noise(1, 24, 2, 2, 6, seed=1), noise(1, 32, 2, 8, seed=2))
    masks, shown = Masks(levels.expand(1, 1, 2, 2, 6), None), []
    drawn = draw_noise(0, given.clip_shape(), [])[1]

    def predict(latents, sigmas):
        shown.append((latents.video, sigmas.video))
        return Latents(*(clean - pure for clean, pure in zip(given, drawn, strict=True)))

    result = run_sampler(SamplerSettings(4, solver=solver), given, [], lambda *_: predict, masks=masks)
    for video, sigma in shown:  # kept rows carry a condition's trace of noise
        assert torch.allclose(
            video, torch.lerp(given.video, drawn.video, (levels * sigma).clamp(min=1e-3)), atol=1e-5
        )
    assert torch.allclose(result.video, given.video, atol=1e-5)
    assert torch.equal(result.video[..., :2], given.video[..., :2])


def test_widening_a_mask_never_narrows_it():
    given = noise(1, 3, 2, 4, 6, seed=3) - 1
    (widened, _), clamped = Masks(given).widened(), given.clamp(0, 1)
    assert (widened >= clamped - 1e-4).all() and len(widened.unique()) > 3 and (widened == 0).any()
    assert torch.equal(widened[..., ::2, ::2], widened[..., 1::2, 1::2]) and not (widened * 32).frac().any()
    with pytest.raises(H3Error, match="NaN"):
        Masks(given / 0 * 0).widened()


def test_full_strength_starts_from_the_seeds_noise_alone():
    model, keyframe = Model(), [Condition(noise(1, 24, 1, 2, 4), frame=0)]
    run_sampler(SamplerSettings(2, seed=9), Latents(*(stream * math.nan for stream in GIVEN)), keyframe, model)
    noised, drawn = draw_noise(9, GIVEN.clip_shape(), keyframe)
    assert same(model.shown[0][0], drawn)
    assert torch.equal(model.conditions[0].video, noised[0].video)


@pytest.mark.parametrize("spacing", SPACINGS)
def test_partial_strength_noises_each_stream_to_its_own_level(spacing):
    model = Model()
    run_sampler(SamplerSettings(3, seed=9, spacing=spacing, denoise=0.25), GIVEN, [], model)
    (first, sigmas), drawn = model.shown[0], draw_noise(9, GIVEN.clip_shape(), [])[1]
    assert (len(model.shown), sigmas, model.schedule[-1]) == (3, pytest.approx((0.8, 0.5)), (0, 0))
    expected = 0.2 * GIVEN.video + 0.8 * drawn.video, 0.5 * GIVEN.audio + 0.5 * drawn.audio
    torch.testing.assert_close(tuple(first), expected)


def test_partial_strength_is_the_tail_of_a_longer_schedule():
    torch.testing.assert_close(SamplerSettings(3, denoise=0.25).schedule(), SamplerSettings(12).schedule()[-4:])


def test_a_broken_given_latent_is_refused_before_the_model_is_readied():
    model = Model()
    with pytest.raises(H3Error, match="given audio latent holds NaN"):
        run_sampler(SamplerSettings(2), GIVEN._replace(audio=GIVEN.audio / 0), [], model, hold_sound=True)
    assert not hasattr(model, "schedule")


@every_solver
@pytest.mark.parametrize("stream", Latents._fields)
def test_nan_stops_at_its_step_and_names_the_stream(solver, stream):
    model, steps = Model(stream, at=3), []
    with pytest.raises(H3Error, match=rf"step 3: .* for the {stream}\. Likely causes"):
        run_sampler(SamplerSettings(5, solver=solver), GIVEN, [], model, on_step=steps.append)
    assert (len(model.shown), len(steps)) == (3, 2)


def test_a_solver_from_outside_drives_the_loop():
    moves = []

    def jolting(move):
        moves.append((move.stream, move.step, move.sigma))
        return euler(move)[0] + (move.step == 1), ()

    latents, conditions, schedule, _ = start(SamplerSettings(2), GIVEN, [])
    predict = Model()(conditions, schedule)
    result, plain = (denoise(predict, latents, schedule, solver=solver) for solver in (jolting, euler))
    assert moves == [("video", 0, 1), ("audio", 0, 1), ("video", 1, 12 / 13), ("audio", 1, 0.75)]
    assert same(result, [stream + 1 for stream in plain])


def test_a_recipe_survives_json_among_other_settings():
    sampler = SamplerSettings(
        8, seed=2**64 - 1, shifts=Shifts(6, 3), solver="adams", spacing="cosine", denoise=0.35
    )
    assert SamplerSettings.among(json.loads(json.dumps(sampler.record() | {"prompt": "a fox"}))) == sampler
    assert SamplerSettings.among({"steps": 4}) == SamplerSettings(4)
    assert json.dumps(sampler.record()) == json.dumps(replace(sampler, shifts=Shifts(6.0, 3.0)).record())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"steps": 0}, "0 steps"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"seed": -1}, "seed of -1"),
        ({"seed": True}, "seed is True"),
        ({"shifts": [12, 0]}, "audio shift is 0"),
        ({"solver": "heun"}, "'heun': use euler, adams or renoise"),
        ({"spacing": ["karras"]}, "use model or cosine"),
        ({"denoise": 0}, "denoise strength setting is 0"),
        ({"denoise": math.nan}, "denoise strength setting is nan"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, words):
    with pytest.raises(H3Error, match=words):
        SamplerSettings.among(settings)


def test_sampler_settings_need_no_torch():
    code = "import sys, comfyui_h3.h3.diffusion.schedule; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-I", "-c", code]).returncode == 0
