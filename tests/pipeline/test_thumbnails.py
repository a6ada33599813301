"""A picture of each clip in a latents file."""

import numpy as np
import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.film_clips import listing
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.h3.pipeline.deliver.thumbnails import thumbnails
from comfyui_h3.h3.weights import demo
from comfyui_h3.h3.weights.tensor_files import StoredTensor
from comfyui_h3.harness.films import random_latents
from comfyui_h3.tools.demo_model.latent_space import video_latent
from support.interface import KEPT

FIRST_THREE = torch.eye(25, 3)  # as red, green and blue


def test_each_picture_is_a_moment_that_its_clip_shows_and_no_more_is_read(tmp_path, monkeypatch):
    clips = [Segment(random_latents(64, 32, 73)), Segment(random_latents(64, 32, 39, 1), overlap=22)]
    clips.append(Segment(random_latents(64, 32, 22, 2), overlap=5, spare=6))  # which shows no group's first
    save_film(Film(tuple(clips)), path := tmp_path / "film.h3latent")
    sizes, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda stored: sizes.append(stored.size) or read(stored))
    _, pictures = thumbnails(path, FIRST_THREE)
    for picture, clip, moment in zip(pictures, clips, (10, 10, 3), strict=True):
        expected = (clip.latents.video[0, :3, moment].movedim(0, -1).clamp(0, 1) * 255).round()
        assert np.array_equal(picture, expected)
    assert sum(sizes) == 3 * clips[0].latents.video[0, :, 0].nbytes


@pytest.mark.parametrize("name", ["film_v1", "loop_v2", "exact_v3"])
def test_a_released_film_has_its_clips_and_a_picture_of_each(name):
    outline, pictures = thumbnails(KEPT / f"{name}.h3latent", FIRST_THREE)
    film = load_film(KEPT / f"{name}.h3latent")
    assert listing(outline) == listing(film)
    assert [picture.size[::-1] for picture in pictures] == [film.latents.video.shape[3:]] * len(film.segments)


def test_the_demo_models_ball_has_its_own_colour(tmp_path):
    empty = Latents.empty(ClipShape(demo.CANVAS, 22))
    balls = (video_latent(demo.COLOURS[name], "ball", torch.full((22, 2), 0.5)) for name in ("red", "blue"))
    film = Film(tuple(Segment(empty._replace(video=ball.reshape(empty.video.shape))) for ball in balls))
    save_film(film, path := tmp_path / "film.h3latent")
    for picture, name in zip(thumbnails(path, FIRST_THREE)[1], ("red", "blue"), strict=True):
        assert np.array(picture)[48, 64] / 255 == pytest.approx(demo.COLOURS[name], abs=0.1)
