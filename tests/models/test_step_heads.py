"""Per-step heads, against taking each head's own small step in turn."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import NO_MASKS, Latents, Masks
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import SamplerSettings, Shifts
from comfyui_h3.h3.diffusion.step_heads import Stride, head_notes
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import sample
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.kinds import Kind
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.harness.films import noise
from support import model_files as files
from support import ranks
from support.command import h3
from support.compare import assert_matches, told
from support.distilled import HEADS, offset_heads, whole_heads
from support.networks import CPU
from support.renders import saved_latents

COUNT, TOLERANCE = 12, 1e-4
SHAPE = ClipShape(Canvas(96, 64), 5)


@pytest.fixture(scope="module")
def written(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    changes = {"whole": whole_heads(COUNT), "offsets": offset_heads(COUNT)}
    return {
        name: files.rewrite(models / files.DIT, folder / f"fl2va {name}.safetensors", change)
        for name, change in changes.items()
    }


def job_of(sampler):
    given = Latents(noise(*SHAPE.video_latent, seed=1), noise(*SHAPE.audio_latent, seed=2))
    return Job(sampler, Text(noise(5, 32), torch.full((5,), Tag.TEXT)), [], given)


@torch.no_grad()
def head_by_head(models, whole, job, edges, shifts):
    """Each forward's features serve all the heads from one edge to the next, each over its own interval."""
    dit, tensors = open_dit(models / files.DIT).load(CPU, torch.float32), files.read(whole)[0]
    text, latents = job.text._replace(states=dit.refine_text(job.text.states, Runtime())), job.start.latents
    levels = torch.linspace(1, 0, COUNT + 1, dtype=torch.float64)
    falls = [-(shift * levels / (1 + (shift - 1) * levels)).diff() for shift in shifts]
    for sigmas, first, stop in zip(job.start.schedule, edges, edges[1:], strict=False):
        shown = latents
        for head in range(first, stop):
            own = {
                name: tensor.chunk(COUNT)[head] for name, tensor in tensors.items() if name.startswith(HEADS)
            }
            dit.load_state_dict(own, strict=False)
            moves = zip(latents, falls, dit(shown, sigmas, text, [], Runtime()), strict=True)
            latents = Latents(*(x + fall[head].item() * velocity for x, fall, velocity in moves))
    return latents


@pytest.mark.parametrize(
    ("stored", "sampler", "edges"),
    [
        ("offsets", SamplerSettings(3), [0, 4, 8, 12]),
        ("whole", SamplerSettings(2, shifts=Shifts(6, 2)), [0, 6, 12]),
        ("offsets", SamplerSettings(2, denoise=0.5), [6, 9, 12]),
    ],
)
def test_a_step_goes_as_far_as_its_heads_do_in_turn(models, written, stored, sampler, edges, monkeypatch):
    def sampled():
        return sample(Context(CPU, torch.float32), open_dit(written[stored]), job)

    job = job_of(sampler)
    ours, expected = sampled(), head_by_head(models, written["whole"], job, edges, sampler.shifts)
    weights = Stride.head_weights
    monkeypatch.setattr(Stride, "head_weights", lambda stride, count, shift: weights(stride, count, 1.0))
    assert_matches(ours, expected, TOLERANCE, control=sampled())


def test_steps_off_the_edges_take_the_nearest_heads_and_at_least_one():
    def heads(steps, dtype=torch.float64, count=8):
        levels = torch.tensor(
            [sigmas.video for sigmas in SamplerSettings(steps).schedule()], dtype=dtype
        ).tolist()
        return [list(Stride.at(sigma, levels, Shifts()).head_weights(count, 3)) for sigma in levels]

    assert heads(3) == [[0, 1, 2], [3, 4], [5, 6, 7], [7]]
    assert heads(6, count=2) == [[0], [0], [1], [1], [1], [1], [1]]
    assert heads(64, torch.float32, 32) == heads(64, count=32)  # every other level lies halfway


def test_settings_that_the_heads_were_not_trained_for_are_noted():
    def notes(masks=NO_MASKS, count=32, **settings):
        return list(head_notes(count, replace(SamplerSettings(8), **settings), masks))

    hard, soft = (Masks(audio=torch.tensor([1, value])) for value in (0, 0.5))
    assert notes() == notes(hard) == notes(steps=2, denoise=0.25) == notes(soft, 1, solver="adams") == []
    assert told(notes(solver="adams"), "Set solver to euler") and told(notes(soft), "between 0 and 1")
    assert told(notes(steps=20), "nearest", "8 steps would") and told(notes(spacing="cosine"), "nearest")
    assert told(notes(denoise=0.15), "1 step for each 0.125 of denoise")


def test_they_are_refused_without_a_schedule_and_in_training(models, written):
    dit, job = open_dit(written["offsets"]).load(CPU, torch.float32), job_of(SamplerSettings())
    with pytest.raises(H3Error, match=r"12 per-step heads.*schedule"):
        dit(job.given, job.start.schedule[0], job.text._replace(states=noise(5, 64)), [], Runtime())
    with pytest.raises(H3Error, match=r"per-step heads.*Train on an FL2VA"):
        Networks.open(CheckpointFolder(models, {Kind.DIT: written["offsets"]}), has_references=False)


def command(models, folder, *flags):
    return [word for word in ranks.request(models, folder, *flags) if word != "--steps=3"]


def test_a_loras_heads_give_the_checkpoints_clip_in_a_fitting_number_of_steps(models, written, tmp_path):
    def rendered(*flags):
        return h3(*command(models, tmp_path, *flags))["steps"], saved_latents(tmp_path / "latents")

    heads = {
        name: tensor for name, tensor in files.read(written["offsets"])[0].items() if name.startswith(HEADS)
    }
    lora = {name.replace("_out.", "_out.set_"): tensor for name, tensor in heads.items()}
    save_file(lora, path := tmp_path / "heads.safetensors")
    (steps, ours), (same, expected) = rendered(f"--lora={path}"), rendered(f"--dit={written['offsets']}")
    assert steps == same == 6
    assert_matches(ours, expected, TOLERANCE, control=rendered("--steps=6")[1])


@pytest.mark.slow
@pytest.mark.forks
def test_two_ranks_choose_the_same_heads(models, written, tmp_path):
    with_heads = ranks.request(models, tmp_path, f"--dit={written['offsets']}", "--no-resume")
    with_heads = [word for word in with_heads if not word.startswith("--state-dir")]
    results = []
    for run in (
        h3,
        lambda *words: ranks.on_ranks([words] * 2),
        lambda *words: h3(*words, f"--dit={models / files.DIT}"),
    ):
        run(*with_heads)
        results.append(saved_latents(tmp_path / "latents"))
    assert_matches(results[1], results[0], TOLERANCE, control=results[2])
