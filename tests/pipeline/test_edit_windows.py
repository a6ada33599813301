"""For any range, window and film: each wanted latent is made exactly once, and nothing else changes."""

import random

import pytest
import torch

from comfyui_h3.h3.base.progress import no_notes
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape, latent_at
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.sampler_settings import SamplerSettings
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.in_memory import to_media
from comfyui_h3.h3.pipeline.denoiser import Job
from comfyui_h3.h3.pipeline.encoding import encode_shot
from comfyui_h3.h3.pipeline.passes import Passes
from comfyui_h3.h3.request.edit import EditRequest
from comfyui_h3.h3.request.edit_source import film_source, video_source
from comfyui_h3.h3.request.shot import Shot

CANVAS = Canvas(32, 32)


def ones(frames):
    return Latents(*(stream + 1 for stream in Latents.empty(ClipShape(CANVAS, frames))))


def any_source(draw):
    if draw.random() < 0.5:
        rate = draw.choice([12, 24, 30])
        return video_source(to_media((torch.zeros(draw.randint(3 * rate, 8 * rate), 32, 32, 3), rate), "It"))
    overlaps = [draw.choice([0, 22]), *draw.choices([5, 22], k=draw.randint(0, 2))]
    return film_source(Film(tuple(Segment(ones(draw.choice([107, 124])), overlap) for overlap in overlaps)))


def counted(shot):
    """The film after a sampler that adds 1 to whatever it makes."""
    encoders = lambda levels: ones(len(levels)).video, lambda sound: torch.ones(1, 32, 2, sound.shape[1] // 800)
    _, film = encode_shot(shot, *encoders)
    passes = Passes(film, shot.edit, Job(SamplerSettings(), None, [], film.latents), no_notes)
    for job in passes:
        assert job.given.clip_shape() == shot.shape and job.given.video.all()
        passes.finish(
            Latents(*(x + (1 if m is None else m) for x, m in zip(job.given, job.masks, strict=True)))
        )
    return passes.film({})


@pytest.mark.parametrize("kind", ["range", "outside", "loop"])
def test_every_frame_that_was_asked_for_is_made_once(kind):
    for seed in range(40):
        draw = random.Random(seed)
        source = any_source(draw)
        start, end = sorted(draw.sample(range(source.frames), 2))
        if kind == "loop":
            start, end = source.frames - draw.randint(1, 15), draw.randint(1, 15)
        request = EditRequest(source, start / 24, end / 24, outside=kind == "outside", loop=kind == "loop")
        shot = Shot(ClipShape(CANVAS, draw.choice([22, 39, 56, 124]))).editing(request)
        film = counted(shot)
        shown = [
            int(segment.latents.video[0, 0, latent_at(frame), 0, 0])
            for segment in film.segments
            for frame in range(segment.overlap, segment.latents.clip_shape().frames)
        ]
        first = source.frames - film.frames if source.film else shot.edit.first
        made = {
            (first + at) % source.frames if kind == "loop" else first + at
            for at, n in enumerate(shown)
            if n == 2
        }
        asked = (
            {*range(start, end)}
            if kind == "range"
            else {*range(source.frames)} - {*range(*sorted((start, end)))}
        )
        asked -= {*range(first)} if source.film else set()
        assert max(shown) == 2 and asked <= made, seed
        assert all(
            min(abs(frame - other) for other in asked | {first}) <= 22
            for frame in made
            if 0 <= frame < source.frames
        ), seed
        assert max(int(segment.latents.audio.max()) for segment in film.segments) <= 2, seed
        for segment in film.segments if kind == "range" else ():
            assert ((segment.latents.audio[0, 0, 0] == 2).nonzero()[:, 0].diff() == 1).all(), seed


@pytest.mark.parametrize(("most", "frames"), [(124, 107), (39, 39)])
def test_a_short_video_is_padded_to_a_trained_length_but_never_to_a_second_window(most, frames):
    source = video_source(to_media(torch.zeros(30, 32, 32, 3), "It"))
    shot = Shot(ClipShape(CANVAS, most)).editing(EditRequest(source))
    assert (shot.shape.frames, shot.edit.windows) == (frames, (0,))
