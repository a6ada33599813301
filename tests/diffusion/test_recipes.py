"""What a recipe fills in, explicit sigmas and shifts, and the re-noising solver."""

import json
from dataclasses import replace

import pytest
import torch

from comfyui_h3.h3.base.identity import digest
from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.latents import Latents, Masks
from comfyui_h3.h3.diffusion.sampling import State
from comfyui_h3.h3.diffusion.schedule import Recipe, SamplerSettings
from comfyui_h3.h3.weights.lora.recipes import DMAD, OPEN_2K, PIKA
from comfyui_h3.harness.films import random_latents
from support.compare import distance, told
from support.samplers import run_sampler


def settled(recipe, usual_denoise=1, **options):
    notes = []
    return SamplerSettings.of(options, recipe, notes.append, usual_denoise), notes


@pytest.mark.parametrize(
    ("recipe", "options", "grid"),
    [
        (PIKA, {}, PIKA.grid),
        (PIKA, {"steps": 6}, PIKA.grid),
        (PIKA, {"sigmas": "1, 0.5"}, (1, 0.5, 0)),
        (PIKA, {"denoise": 0.25}, (0.25, 0.1, 0.04, 0)),
        (PIKA, {"denoise": 0.26}, (0.26, 0.1, 0.04, 0)),  # no sliver down to 0.25
        (PIKA, {"denoise": 0.4, "steps": 4}, (0.4, 0.25, 0.1, 0.04, 0)),
        (PIKA, {"denoise": 0.02}, (0.02, 0)),
        (PIKA, {"usual_denoise": 0.15}, (0.15, 0.1, 0.04, 0)),
        (Recipe(), {"sigmas": torch.tensor([0.5, 0.25]), "usual_denoise": 0.15}, (0.5, 0.25, 0)),
        (Recipe(), {"sigmas": "[1\uff0c0.5\uff0c0.1\uff0c0]", "denoise": 0.3}, (0.3, 0.1, 0)),
        (OPEN_2K, {"usual_denoise": 0.15}, OPEN_2K.grid),
        (OPEN_2K, {"steps": 2}, (0.28, 0.14, 0)),
        (OPEN_2K, {"denoise": 0.4}, (0.4, 0.25, 0)),
    ],
)
def test_a_grid_sets_the_steps_and_the_strength(recipe, options, grid):
    settings, notes = settled(recipe, **options)
    assert (settings.sigmas, settings.steps, settings.denoise) == (grid, len(grid) - 1, grid[0])
    was_cut = "denoise" in options or (recipe is PIKA and "usual_denoise" in options)
    assert len(notes) == told(notes, "the sigmas are") == was_cut
    recorded = SamplerSettings.among(json.loads(json.dumps(settings.record())))
    assert recorded == replace(settings, rounds_keyframes=False)


def test_other_steps_or_another_solver_are_honoured_with_a_note_where_the_author_has_none():
    for options in {"steps": 4}, {"spacing": "cosine"}:
        settings, notes = settled(PIKA, **options)
        assert settings.sigmas is None and told(notes, "not the sigmas that Pika H3 Flex was made for")
    settings, notes = settled(PIKA, solver="euler")
    assert settings.solver == "euler" and told(notes, "made for renoise", "Set solver to auto")
    assert settled(OPEN_2K, steps=4)[0].denoise == OPEN_2K.grid[0]
    assert settled(DMAD, steps=8) == (SamplerSettings(8, solver="renoise", shifts=(12, 2)), [])


def test_the_new_defaults_leave_a_runs_digest_and_record_as_they_were():
    for options in {}, {"solver": "euler", "shifts": "12 / 3", "sigmas": " "}:
        settings, _ = settled(Recipe(), seed=1, **options)
        assert digest(settings) == digest({"seed": 1}) and "sigmas" not in settings.record()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sigmas": "1,0.5,0", "steps": 3}, "steps is 3, but the sigmas 1, 0.5, 0 make 2"),
        ({"sigmas": "0.5,0", "denoise": 0.3}, "denoise is 0.3, but sigmas start at 0.5"),
        ({"sigmas": "1,0", "spacing": "cosine"}, "sigmas and spacing"),
        ({"sigmas": "1,half"}, "must be numbers"),
        ({"sigmas": 0.5}, "must be numbers"),
        *(({"sigmas": bad}, "fall towards 0") for bad in ("0.5,1", "1,1", "999,500", "0", "1,-1", "1,nan", [])),
        ({"shifts": "12"}, "two numbers"),
        ({"shifts": (12, 0)}, "audio shift is 0"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, words):
    with pytest.raises(H3Error, match=words):
        settled(Recipe(), **options)


def test_renoising_keeps_each_row_at_its_own_level_and_kept_rows_to_the_bit():
    """The model knows the clean clip, so what it is shown, less that, is the noise at the row's level."""
    given = random_latents(frames=22, seed=5)
    levels = torch.tensor([0, 0.25, 1, 1, 0.25, 0, 1]).view(1, 1, -1, 1, 1)
    masks = Masks(levels.expand_as(given.video[:, :1]), Masks.holding_sound(given).audio)
    drawn = []

    def predict(latents, sigmas):
        velocity = (given.video - latents.video) / (levels * sigmas.video).clamp(min=1e-3)
        drawn.append((given.video - velocity)[:, :, [1, 4]])
        return Latents(velocity, torch.ones_like(latents.audio))

    result = run_sampler(settled(PIKA)[0], given, [], lambda *_: predict, masks=masks)
    assert [float(noise.std()) for noise in drawn] == pytest.approx([1] * 6, abs=0.15)
    assert torch.corrcoef(torch.stack(drawn).flatten(1)).triu(1).abs().max() < 0.2  # fresh at each step
    assert torch.equal(result.video[:, :, [0, 5]], given.video[:, :, [0, 5]])
    assert torch.equal(result.audio, given.audio) and distance(result.video, given.video) < 1e-5


def test_a_job_can_start_in_the_middle_of_its_schedule_with_its_own_seeds_noise():
    def from_step_four(seed):
        settings = settled(PIKA, seed=seed)[0]
        return run_sampler(settings, given, [], lambda *_: lambda x, sigmas: x, resume=State(4, given))

    given = random_latents(frames=5)
    assert distance(from_step_four(1), from_step_four(1)) == 0 < distance(from_step_four(1), from_step_four(2))
