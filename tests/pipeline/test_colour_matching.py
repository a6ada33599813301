"""Colour matching: it takes out drift, and nothing else."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.h3.pipeline.vaes import frame_decoder
from comfyui_h3.h3.weights.demo import DEMO_MODEL, HEIGHT, STEPS, WIDTH
from comfyui_h3.harness.films import noise, random_latents
from support.stand_in_vaes import draw


def chain(clips=7, dims_by=0):
    """Clips of 39 frames that repeat the 22 before them exactly. The scene itself may grow dim."""
    latents = 7 + 5 * clips
    video = noise(1, 24, latents, 2, 4) - dims_by * torch.linspace(0, 1, latents)[:, None, None]
    parts = (random_latents(frames=39)._replace(video=video[:, :, 5 * n : 5 * n + 12]) for n in range(clips))
    return Film(tuple(Segment(part, 22 if number else 0) for number, part in enumerate(parts)))


def drifted(film, gain=1.06, lift=0.1):
    """Each continuation has more contrast and saturation than the one before, and is brighter."""
    videos = (each.latents.video * gain**number + lift * number for number, each in enumerate(film.segments))
    pairs = zip(film.segments, videos, strict=True)
    return replace(film, segments=tuple(replace(s, latents=s.latents._replace(video=v)) for s, v in pairs))


def seen(film, start=0, **playing):
    """In levels, with the notes."""
    notes = []
    return 255 * Playback(film, **playing).images(draw, start, note=notes.append).numpy(), "\n".join(notes)


def error(one, other):
    return float(np.sqrt(np.mean(np.square(np.subtract(one, other, dtype=np.float32)))))


def test_it_removes_a_drift_and_says_so():
    clean, (plain, silence) = seen(chain(dims_by=2))[0], seen(film := drifted(chain(dims_by=2)))
    matched, notes = seen(film, match_color=True)
    assert error(matched[-17:], clean[-17:]) < 0.3 and error(plain[-17:], clean[-17:]) > 5
    assert "corrects 6 of 7 clips" in notes and "Clip 7: contrast -29%, saturation -29%" in notes
    assert not silence and "match_color" not in Playback(film).settings
    assert Playback(film, match_color=True).settings["match_color"] is True
    assert np.array_equal(seen(film, -20, match_color=True)[0], matched[-20:])


def test_drifts_too_small_to_correct_add_up():
    matched, notes = seen(drifted(chain(), 1, 0.015), match_color=True)
    assert "corrects 4 of 7" in notes and error(matched[-17:], seen(chain())[0][-17:]) < 0.01


def test_a_scene_that_grows_dim_is_left_as_it_is():
    plain, (matched, notes) = seen(film := chain(dims_by=3))[0], seen(film, match_color=True)
    assert np.array_equal(plain, matched) and "corrects 0 of 7" in notes
    assert plain[:17].mean() - plain[-17:].mean() > 50


def test_it_never_reaches_across_a_cut():
    first, second, third, fourth = drifted(chain(4)).segments
    film = Film((first, second, replace(third, is_cut=True), fourth))
    changes = np.abs(seen(film, match_color=True)[0] - seen(film)[0]).mean((1, 2, 3))
    by_clip = [part.mean() for part in np.split(changes, film.starts[1:])]
    assert by_clip[0] == by_clip[2] == 0 and by_clip[1] > 2 and by_clip[3] == pytest.approx(by_clip[1], rel=0.3)


@pytest.mark.parametrize(
    "video", [noise(1, 24, 12, 2, 4, seed=9) + 2, torch.full((1, 24, 12, 2, 4), torch.nan)]
)
def test_a_clip_that_does_not_repeat_the_one_before_is_left(video):
    first, second = chain(2).segments
    film = Film((first, replace(second, latents=second.latents._replace(video=video))))
    matched, notes = seen(film, match_color=True)
    assert np.array_equal(matched, seen(film)[0]) and "Clip 2 does not repeat" in notes


def test_a_flat_join_tells_nothing_of_contrast():
    first, second = (each.latents.video.clone() for each in chain(2).segments)
    first[:, :, -7:], second[:, :, :7] = 0.05 * first[:, :, -7:] - 4, 0.1 * second[:, :, :7] - 3.8
    latents = (random_latents(frames=39)._replace(video=video) for video in (first, second))
    film = Film((Segment(next(latents)), Segment(next(latents), 22)))
    assert "contrast +0%, saturation +0%, brightness -5" in seen(film, match_color=True)[1]


@pytest.mark.slow
def test_on_the_demo_model_over_six_continuations():
    """The drift is planted in the decoder's pixels, since it draws only its own background and colours."""
    pipe, prompt = H3Pipeline.from_pretrained(DEMO_MODEL, resume=False), "A red ball moves right."
    size = {"width": WIDTH, "height": HEIGHT, "num_frames": 39, "allow_untrained_length": True, "steps": STEPS}
    clip = pipe.generate(prompt, **size)
    for seed in range(1, 7):
        clip = pipe.extend(clip, prompt, seed=seed, **size)
    first, last = (np.stack(list(clip.frames(*part))).std((0, 1, 2)) for part in ((0, 39), (-39,)))
    assert last == pytest.approx(first, abs=1)  # in levels: this chain has no drift of its own
    film, components = clip._film, clip._components
    decode, decoded = frame_decoder(components.context, components.video_vae()), {}
    numbers = {each.latents.video.untyped_storage().data_ptr(): n for n, each in enumerate(film.segments)}

    def last_clip(drift, match_color):
        def drifting(latent):
            if (key := latent.numpy().tobytes()) not in decoded:
                with torch.no_grad():
                    decoded[key] = 0.1 + 0.6 * decode(latent).clamp(0, 1)  # so that the drift never clips
            pixels, steps = decoded[key], drift * numbers[latent.untyped_storage().data_ptr()]
            grey = pixels.mean(-1, keepdim=True)
            return 0.3 + 1.02**steps * (grey - 0.3) + 1.03**steps * (pixels - grey) + 0.012 * steps

        return 255 * Playback(film, match_color=match_color).images(drifting, -17).numpy()

    clean, kept, plain, matched = (last_clip(drift, matches) for drift in (0, 1) for matches in (False, True))
    print(
        f"The last clip's error in levels: {error(plain, clean):.2f}, and {error(matched, clean):.2f} matched"
    )
    assert np.array_equal(kept, clean)
    assert error(matched, clean) < error(plain, clean) / 5
