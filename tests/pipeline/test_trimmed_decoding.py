"""A trim decodes only what it keeps, and keeps the same samples. The decoders count what they are given."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.media.files import to_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.footage import Footage
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.pipeline.deliver.decoding import film_sound
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import tone
from support import networks
from support.compare import assert_matches
from support.stand_in_vaes import delivered, draw, play


def chain(clips):
    later = (Segment(random_latents(frames=39, seed=seed), 22) for seed in range(1, clips))
    return Film((Segment(random_latents()), *later))


def over_video(film, seconds, origin, **placing):
    video = to_media((np.zeros((30 * seconds, 32, 64, 3), np.uint8), 30), "It")
    return replace(
        film,
        footage=Footage(video, Fraction(seconds), (64, 32), Fraction(origin), sounds=((0, 99),), **placing),
    )


def counting(decode, lengths):
    return lambda *given: lengths.append(given[-1].shape[-1]) or decode(*given)


CUTS = Film(tuple(Segment(random_latents(seed=seed)) for seed in range(3)))
FILMS = {
    "chain": chain(3),
    "cuts": CUTS,
    "soundtrack": replace(CUTS, soundtrack=Soundtrack(tone(2), 44)),
    "loop": Film(chain(4).segments[1:], loops=True),
    "extension": over_video(chain(3), 1, Fraction(2, 24), extends=True),
}


@pytest.mark.parametrize("name", FILMS)
def test_every_trim_keeps_the_samples_of_the_whole(name):
    film = FILMS[name]
    whole, untrimmed = film_sound(play, film, print), Playback(film)
    for frames in range(1, untrimmed.num_frames + 1):
        played = Playback(film, float(frames / untrimmed.rate))
        assert torch.equal(played.sound(played.own_sound(play, print)), played.sound(whole))


def test_sixty_clips_decode_as_much_sound_as_six(tiny, tmp_path, monkeypatch):
    lengths, pipe = [], H3Pipeline.from_pretrained(tiny)
    monkeypatch.setattr(AudioVae, "decode", counting(lambda vae, latent: play(latent), lengths))
    for clips in 6, 60:
        save_film(chain(clips), tmp_path / f"{clips}")
        pipe.load(tmp_path / f"{clips}").save(tmp_path / f"{clips}.wav", trim_to=0.5)
    assert lengths == [37, 37]  # the first clip's latents, each time


def test_a_trim_matches_and_judges_only_the_clips_that_it_keeps(tmp_path):
    def windows(clips):
        decoded = []
        notes = delivered(
            chain(clips), tmp_path / f"{clips}.mp4", counting(draw, decoded), trim_to=1.5, match_color=True
        )
        return len(decoded), notes.splitlines()[1:]

    assert windows(60) == windows(2)


def test_a_trimmed_edit_decodes_little_more_than_it_keeps(tiny):
    film, vae, lengths = over_video(chain(5), 5, 1), networks.audio_vae(tiny), []
    whole = film_sound(vae.decode, film, print)
    for seconds in 0.5, 1.5:
        played = Playback(film, seconds)
        sound = played.sound(played.own_sound(counting(vae.decode, lengths), print))
        assert sound.shape[1] == seconds * 32_000
    assert_matches(sound, played.sound(whole), 1e-5, played.sound(whole.roll(1, 1)))
    assert lengths == [22 + 36]  # none before the edit; then half a second and a frame, with their context
