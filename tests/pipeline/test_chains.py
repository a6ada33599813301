"""Extending clips, and the user's own soundtrack, on the command line."""

import av
import numpy as np
import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, samples_in
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.pictures import Fit
from comfyui_h3.h3.media.sound import track_from_array
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.pipeline.deliver.decoding import film_sound
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.h3.pipeline.placements import extension
from comfyui_h3.h3.pipeline.placements.extension import after_film, after_video
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.films import random_film, random_latents
from comfyui_h3.harness.graphs import command_line_flags
from comfyui_h3.harness.media_files import counting, footage, hiss, index_of, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.compare import assert_matches, distance

RATE = 32_000


def arguments(tiny, folder, name, previous=None, *flags, **changes):
    settings = {"width": 64, "height": 32, "frames": 39, "steps": 1} | changes
    command = ["generate"] if previous is None else ["extend", previous]
    outputs = [f"--output={folder / name}.mp4", f"--save-latents={folder / name}"]
    return [*command, f"--model={tiny}", *outputs, *command_line_flags(**settings), *flags]


@pytest.fixture
def make(tiny, tmp_path):
    def run(name, previous=None, *flags, **changes):
        notes = h3(*arguments(tiny, tmp_path, name, previous, *flags, **changes))["notes"]
        return load_film(tmp_path / name), "\n".join(notes)

    return run


@pytest.fixture
def seen(monkeypatch):
    """The latents, noise levels and conditions of each forward."""
    forwards, forward = [], DiT.forward
    monkeypatch.setattr(
        DiT, "forward", lambda *given: forwards.append((*given[1:3], given[4])) or forward(*given)
    )
    return forwards


@pytest.fixture
def first(tmp_path):
    save_film(random_film(frames=39), tmp_path / "first")
    return tmp_path / "first"


def played(path):
    with av.open(path) as file:
        frames = sum(1 for _ in file.decode(video=0))
    with av.open(path) as file:
        return frames, np.concatenate([piece.to_ndarray() for piece in file.decode(audio=0)], axis=1)


def assert_clicks_at(sound, places):
    for place in places:
        near = np.abs(sound[0, max(0, place - 600) : place + 600])
        assert near.max() > 0.2 and abs(max(0, place - 600) + near.argmax() - place) <= RATE // 1000


@pytest.mark.slow
def test_a_chain_of_ten_keeps_its_soundtrack_in_step_to_the_end(make, tiny, tmp_path):
    total = 22 + 9 * 17
    places = range(1000, samples_in(total), 7919)
    track = np.zeros((2, samples_in(total)), np.float32)
    track[:, places] = 0.9
    make("0", frames=22, soundtrack=write_sound(tmp_path / "clicks.wav", track))
    for number in range(1, 10):
        film, notes = make(str(number), tmp_path / str(number - 1), frames=22, overlap=5, seed=number)
    frames, sound = played(tmp_path / "9.mp4")
    assert (frames, len(film.segments), "soundtrack" in notes) == (total, 10, False)
    assert_clicks_at(sound, places)
    assert [settings["seed"] for settings in film.settings["earlier"]] == [7, *range(1, 9)]
    health = h3("decode", tmp_path / "9", "--model", tiny, "-o", tmp_path / "again.mp4")["health"]
    assert [segment["frames"] for segment in health["segments"]] == [22] + [17] * 9


def test_the_models_own_sound_does_not_drift_along_35_clips():
    def decode(latent):
        """A click at the start of the segment's 30th frame."""
        sound = torch.zeros(2, latent.shape[-1] * 800)
        sound[:, samples_in(30)] = 1
        return sound

    latents = random_latents(32, 32, frames=107)
    film = Film((Segment(latents), *[Segment(latents, overlap=22)] * 34))
    sound = film_sound(decode, film, print)
    assert sound.shape[1] == samples_in(107 + 34 * 85)
    assert_clicks_at(sound.numpy(), [samples_in(30 + number * 85) for number in range(35)])


def test_the_ending_guides_the_next_clip_straight_from_the_latent(make, first, seen, monkeypatch):
    for vae in VideoVae, AudioVae:
        monkeypatch.delattr(vae, "encode")
    before = load_film(first).latents
    film, _ = make("second", first)
    ((_, _, (guide,)),) = seen
    assert guide.frame == 0 and distance(guide.audio, before.audio[..., 28:]) == 0
    assert_matches(guide.video, before.video[:, :, 5:], 0.01, before.video[:, :, :7])
    assert (film.frames, film.segments[1].overlap) == (39 + 17, 22)


@pytest.mark.slow
def test_changing_the_third_clip_leaves_the_first_two_alone(make, first, tmp_path):
    two, _ = make("second", first)
    one_way, other_way = (make(prompt, tmp_path / "second", prompt=prompt)[0] for prompt in ("Rain.", "Snow."))
    for film in one_way, other_way:
        assert distance([s.latents for s in film.segments[:2]], [s.latents for s in two.segments]) == 0
    assert distance(one_way.latents, other_way.latents) > 0.1


@pytest.mark.slow
def test_extending_with_a_sound_reference(make, first, tmp_path, seen):
    voices = [write_sound(tmp_path / f"{seed}.wav", hiss(8000, seed)) for seed in (0, 1)]
    one, other = (make("second", first, reference=voice, prompt="<Audio 1> sings.")[0] for voice in voices)
    assert [condition.frame for condition in seen[0][2]] == [0, None]
    assert distance(one.latents, other.latents) > 0.005


def test_held_sound_is_shown_clean_at_every_step_and_steers_the_picture(make, tiny, tmp_path, seen):
    samples = hiss(65 * 800)
    film, _ = make("one", soundtrack=write_sound(tmp_path / "a.wav", samples), steps=3, solver="adams")
    clean = CheckpointFolder(tiny).audio_vae().load(torch.device("cpu")).encode(torch.from_numpy(samples))
    assert [distance(latents.audio, clean) for latents, *_ in seen] == [0] * 3
    assert distance(film.latents.audio, clean) == 0
    other, _ = make("two", soundtrack=write_sound(tmp_path / "b.wav", tone(2)), steps=3, solver="adams")
    assert distance(film.latents.video, other.latents.video) > 0.05
    heard = played(tmp_path / "two.mp4")[1][:, 2000:50_000]
    assert np.abs(heard - tone(2)[:, 2000:50_000]).max() < 0.02


@pytest.mark.slow
def test_a_soundtrack_can_begin_change_and_go_on_along_a_chain(make, first, tmp_path):
    one, two = hiss(RATE, 1), hiss(RATE, 2)
    make("b", first, soundtrack=write_sound(tmp_path / "one.wav", one))
    make("c", tmp_path / "b", soundtrack=write_sound(tmp_path / "two.wav", two))
    film, notes = make("d", tmp_path / "c", soundtrack=tmp_path / "two.wav")
    sound = film_sound(lambda latent: torch.full((2, RATE * 2), 0.5), film, print)
    a, b, c = samples_in(39), samples_in(56), samples_in(56) + RATE
    assert distance(sound[:, a:b], one[:, : b - a]) == distance(sound[:, b:c], two) == 0
    assert (sound[:, :a] == 0.5).all() and not sound[:, c:].any() and "The rest is silent" in notes

    alone, _ = make("e", tmp_path / "c", "--new-part-only")
    assert alone.frames == 17 and distance(film_sound(None, alone, print), sound[:, samples_in(73) :]) == 0
    after, _ = make("f", tmp_path / "e", "--new-part-only", soundtrack=tmp_path / "two.wav")
    assert not film_sound(None, after, print).any()  # it has ended, and does not start again


@pytest.mark.parametrize(
    ("seconds", "frames", "words"),
    [(1, 107, "silent"), (124 / 24, 124, None), (5.2, 141, "silent"), (20, 362, "4.92 s")],
)
def test_the_length_can_follow_the_sound(seconds, frames, words):
    track = track_from_array(hiss(round(seconds * RATE)), RATE, "It")
    shot = plan_shot(width=64, height=32, soundtrack=track, length_from_soundtrack=True)
    assert shot.shape.frames == frames and (words in shot.notes[0] if words else not shot.notes)
    if seconds == 20:
        film = Film((Segment(random_latents(frames=362)),), shot.soundtrack)
        following = plan_shot(length_from_soundtrack=True).placed(after_film(film, 22))
        assert following.shape.frames == 141


@pytest.mark.parametrize(("keep", "frames"), [([], 50 + 17), (["--new-part-only"], 17)])
def test_any_video_can_be_extended(make, tmp_path, seen, keep, frames):
    video = write_video(tmp_path / "v.mp4", footage(50, 48, 96), 30, sound=tone(2, 44_100), sound_rate=44_100)
    film, notes = make("longer", video, *keep, width=0, height=0, megapixels=0.002)
    assert (played(tmp_path / "longer.mp4")[0], film.canvas) == (frames, Canvas(32, 64))
    assert "at 30 fps, the model takes every frame" in notes and ("all of it is kept" in notes) == (not keep)
    (guide,) = seen[0][2]
    assert guide.video.shape[2] == 7 and guide.audio.shape[-1] == 37


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_long_video_is_taken_from_its_end_in_pieces(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(extension, "MAX_TRAINED_FRAMES", 39)
    monkeypatch.setattr(extension, "MAX_FRAMES", 90)
    path = write_video(
        tmp_path / f"v.{suffix}",
        counting(200, 64, 32),
        codec="ffv1" if suffix == "mkv" else "libx264rgb",
        pixels="bgr0",
    )
    pieces = after_video(read_media(path, "It"), 22).pieces(Canvas(64, 32), Fit.CROP)
    found = [[index_of(image) for image in piece.visual.read()] for piece in pieces]
    assert found == [list(range(110, 149)), list(range(144, 183)), list(range(178, 200))]


def test_what_does_not_fit_gets_a_note_or_a_refusal(make, tiny, first, tmp_path):
    def refused(previous, **changes):
        return refusal(*arguments(tiny, tmp_path, "no", previous, **changes))

    film, notes = make("other", first, width=96, height=64, frames=73, overlap=56)
    assert "64×32, as in the clip before, not 96×64" in notes and "overlap is that, not 56" in notes
    assert film.frames == 73
    picture(64, 32).save(tmp_path / "p.png")
    assert "use 22 or 39" in refused(first, overlap=30)
    assert "leaves nothing new" in refused(first, frames=22)
    assert "Remove the first frame" in refused(first, first_frame=tmp_path / "p.png")
    assert "--first-frame" in refused(tmp_path / "p.png")
    assert "too few" in refused(write_video(tmp_path / "short.mp4", footage(3)))
    assert "10 ms" in refused(None, soundtrack=write_sound(tmp_path / "blip.wav", hiss(320)))
