"""Redoing a film's clip on the demo model, judged by what is seen."""

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents, Masks
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.h3.pipeline.placements.seams import Seams
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import COLOURS, DEMO_MODEL, FRAMES, HEIGHT, WIDTH
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.demo_judge import LARGEST_STEP, sight

pytestmark = pytest.mark.slow

STARTS = 0, 34, 119  # of clips of 56, 107 and 56 frames that overlap by 22


def chain(path):
    """A red ball that the model did not make, in three clips. It rests, crosses the picture, and rests."""
    moving = demo_clips.straight_path(torch.tensor([0.3, 0.1]), "right", FRAMES)
    way = torch.cat([moving[:1].expand(34, -1), moving, moving[-1:].expand(34, -1)])
    folder, segments = CheckpointFolder(DEMO_MODEL), []
    video_vae, audio_vae = (part.load(torch.device("cpu")) for part in (folder.video_vae(), folder.audio_vae()))
    for start, frames in zip(STARTS, (56, FRAMES, 56), strict=True):
        part = way[start : start + frames]
        empty = Latents.empty(ClipShape(Canvas(WIDTH, HEIGHT), frames))
        levels = (demo_clips.draw(COLOURS["red"], "ball", part) * 255).round().byte()
        sound = torch.nn.functional.pad(demo_clips.play(part), (0, 800))[:, : empty.audio.shape[-1] * 800]
        latents = Latents(video_vae.encode(levels, torch.device("cpu")), audio_vae.encode(sound))
        segments.append(Segment(latents, 22 if start else 0))
    save_film(Film(tuple(segments)), path)
    return path


@torch.no_grad()
def test_a_redone_clip_takes_its_new_prompt_and_joins_at_both_ends(tmp_path, monkeypatch):
    pipe, film = H3Pipeline.from_pretrained(DEMO_MODEL, resume=False), chain(tmp_path / "film")

    def redone():
        clip = pipe.redo(film, 2, "A green ball moves right.", steps=8, seed=1, callback=lambda event: None)
        seen = sight(np.stack(list(clip.frames())), clip.sound)
        return seen, [seen.steps[52:58].max(), seen.steps[116:144].max()]

    seen, steps = redone()
    monkeypatch.setattr(Seams, "holding_ends", lambda seams, shape: Masks())
    _, control = redone()
    print(f"Largest step at each end: {steps}; without held ends: {control}")
    print([seen.part(*part).colour() for part in ((0, 54), (58, 117), (121,))])
    assert [seen.part(*part).colour() for part in ((0, 54), (58, 117), (121,))] == ["red", "green", "red"]
    assert max(steps) <= LARGEST_STEP < min(control)
