"""The user's own sound in written files, as ffmpeg reads them: its samples, its start, and its joins."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Error, H3Pipeline, Trim
from comfyui_h3.h3.media import film_clips
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.sound import track_from_array
from comfyui_h3.h3.media.soundtrack import Soundtrack, lay
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.pipeline.deliver import decoding
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.weights.demo import DEMO_MODEL
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import footage, hiss, tone, write_sound, write_video
from support import ffprobe
from support.command import h3, refusal
from support.compare import told
from support.stand_in_vaes import delivered, play, sound_in

SMALL = {"width": 32, "height": 32, "num_frames": 22, "allow_untrained_length": True, "steps": 1}
QUIET = SMALL | {"callback": lambda event: None}
FLAGS = "--width=32", "--height=32", "--frames=22", "--allow-untrained-length", "--steps=1"


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


def song_file(folder, rate=48_000, channels=2, seconds=2, name="song.wav"):
    """Noise of 24 bits, which no resampler leaves as it is."""
    return write_sound(folder / name, hiss(round(seconds * rate))[:channels], rate, "pcm_s24le")


def heard(path):
    return ffprobe.samples(path), int(ffprobe.streams(path, "audio")[0]["sample_rate"])


def sound_of(samples, rate):
    return plan_shot(soundtrack=track_from_array(samples, rate, "It")).sound


def bend(sound):
    return np.abs(np.diff(sound, 2)).max()


@pytest.mark.parametrize(
    ("rate", "channels"), [(48_000, 2), (44_100, 1), pytest.param(16_000, 2, marks=pytest.mark.slow)]
)
def test_a_song_comes_back_sample_for_sample_also_from_a_saved_film(pipe, tmp_path, rate, channels):
    song = song_file(tmp_path, rate, channels, seconds=1)
    own = np.broadcast_to(ffprobe.samples(song), (2, rate))[:, : round(22 * rate / 24)]
    clip = pipe.generate("A singer.", soundtrack=song, **QUIET)
    assert clip.sample_rate == rate and np.array_equal(clip.sound, own) and not told(clip.notes, "resampled")
    clip.save_latents(tmp_path / "film")
    pipe.load(tmp_path / "film").save(tmp_path / "a.mov")
    sound, written_rate = heard(tmp_path / "a.mov")
    assert written_rate == rate and np.array_equal(sound, own)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.flac"])
def test_every_format_keeps_a_tone_that_the_model_cannot_hear(tmp_path, name):
    high = tone(1, 48_000, (18_000, 18_000))
    soundtrack = lay(None, sound_of(high, 48_000), 0)
    notes = delivered(Film((Segment(random_latents(32, 32)),), soundtrack), tmp_path / name)
    sound, rate = heard(tmp_path / name)
    assert rate == 48_000 and "resampled" not in notes
    assert np.abs(sound - high[:, : sound.shape[1]])[:, 4000:40_000].max() < 0.03
    assert np.abs(soundtrack.samples[:, 4000:28_000]).max() < 0.01


def test_a_rate_that_the_format_lacks_is_told(tmp_path):
    film = Film((Segment(random_latents(32, 32, 5)),), lay(None, sound_of(tone(1, 44_100), 44_100), 0))
    assert "from 44.1 to 48 kHz, for a .webm" in delivered(film, tmp_path / "a.webm")


@pytest.mark.slow
def test_an_edit_has_the_songs_own_samples_and_makes_what_follows_a_short_one(pipe, tmp_path):
    video = write_video(tmp_path / "v.mp4", footage(22, 32, 32), sound=tone(0.9))
    save_film(Film((Segment(random_latents(32, 32)),)), tmp_path / "film")
    song = song_file(tmp_path, seconds=0.4)
    for source, pads in (video, False), (video, True), (tmp_path / "film", False):
        clip = pipe.edit(source, "A singer.", soundtrack=song, pad_soundtrack=pads, **QUIET)
        clip.save(tmp_path / "a.wav")
        sound, rate = heard(tmp_path / "a.wav")
        assert rate == clip.sample_rate == 48_000 and np.abs(clip.sound.clip(-1, 1) - sound).max() < 1e-6
        assert np.array_equal(sound[:, :19_200], ffprobe.samples(song))
        assert sound[:, 24_000:].any() != pads


@pytest.mark.parametrize("fps", [24, 30])
@pytest.mark.slow
def test_an_extended_video_plays_the_song_at_its_own_speed_for_an_exact_length(pipe, tmp_path, fps):
    frames, song = footage(fps, 32, 32), song_file(tmp_path)
    video = write_video(tmp_path / "v.mp4", frames, fps, sound=tone(1, 48_000), sound_rate=48_000)
    clip = pipe.extend(video, "A singer.", soundtrack=song, overlap=5, exact_seconds=0.5, **QUIET)
    clip.save(tmp_path / "a.mov")
    assert int(ffprobe.streams(tmp_path / "a.mov", "video")[0]["nb_frames"]) == 1.5 * fps
    new, own = ffprobe.samples(tmp_path / "a.mov")[:, 48_000:], ffprobe.samples(song)[:, :24_000]
    assert new.shape == own.shape and np.abs(new - own).max() <= 2**-23
    clip.save_latents(tmp_path / "film")
    assert load_film(tmp_path / "film").sample_rate == (48_000 if fps == 24 else 32_000)


@pytest.mark.parametrize(("rate", "channels"), [(32_000, 2), (48_000, 1)], ids=["a lower rate", "mono"])
@pytest.mark.slow
def test_a_song_after_a_video_with_a_lesser_sound_keeps_its_own_samples(pipe, tmp_path, rate, channels):
    own, song = {"sound": tone(1, rate)[:channels], "sound_rate": rate}, song_file(tmp_path)
    video = write_video(tmp_path / "v.mov", footage(24, 32, 32), **own, sound_codec="pcm_s24le")
    clip = pipe.extend(video, "A singer.", soundtrack=song, overlap=5, **QUIET)
    clip.save(tmp_path / "a.mov")
    sound, written_rate = heard(tmp_path / "a.mov")
    assert written_rate == clip.sample_rate == 48_000 and told(clip.notes, "becomes 48 kHz stereo")
    assert np.abs(sound[:, 48_000:] - ffprobe.samples(song)[:, :34_000]).max() <= 2**-23
    assert np.abs(sound - tone(2, 48_000)[:channels, :82_000])[:, 1000:44_000].max() < 0.001


@pytest.mark.slow
def test_a_soundtrack_takes_a_start_time_in_python_as_a_flag_and_as_a_column(pipe, tiny, tmp_path):
    song = song_file(tmp_path, seconds=3)
    clip = pipe.generate("A singer.", soundtrack=Trim(song, 1.5), **QUIET)
    clip.save(tmp_path / "trim.wav")
    command = "generate", "--prompt=A singer.", f"--model={tiny}", *FLAGS, "-o", tmp_path / "flag.wav"
    h3(*command, "--soundtrack", song, "--soundtrack-start=1.5")
    (tmp_path / "a.csv").write_text("prompt,soundtrack_start,output\nA singer.,1.5,column.wav")
    pipe.batch(tmp_path / "a.csv", tmp_path, soundtrack=song, **QUIET)
    for name in "trim", "flag", "column":
        assert np.array_equal(
            ffprobe.samples(tmp_path / f"{name}.wav"), ffprobe.samples(song)[:, 72_000:116_000]
        )
    assert not torch.equal(
        clip.latents.audio, pipe.generate("A singer.", soundtrack=song, **QUIET).latents.audio
    )
    assert "no soundtrack" in refusal(*command, "--soundtrack-start=1")
    with pytest.raises(H3Error, match=r"lasts 3\.00 s, so a start at 4 s is past its end"):
        pipe.generate("A singer.", soundtrack=Trim(song, 4), **QUIET)


def test_a_line_is_held_while_the_rest_is_made_in_the_same_pass(pipe, tmp_path, monkeypatch):
    line, seen, forward = song_file(tmp_path, seconds=0.31), [], DiT.forward
    monkeypatch.setattr(DiT, "forward", lambda *given: seen.append(given[1].audio.clone()) or forward(*given))
    clip = pipe.generate("Two talk.", soundtrack=line, **QUIET | {"steps": 2})
    is_held = (seen[0] == seen[1]).all(2).all(1)[0]
    assert len(seen) == 2 and is_held.tolist() == [True] * 13 + [False] * 24
    clip.save_latents(tmp_path / "film")
    again = pipe.redo(tmp_path / "film", 1, seed=1, steps=1, callback=lambda event: None)
    padded = pipe.generate("Two talk.", soundtrack=line, pad_soundtrack=True, **QUIET)
    rests = []
    for each in clip, again, padded:
        each.save(tmp_path / "a.wav")
        sound = ffprobe.samples(tmp_path / "a.wav")
        assert np.array_equal(sound[:, :14_880], ffprobe.samples(line))
        rests.append(sound[:, 14_880:])
    assert min(rests[0].std(), (rests[0] - rests[1]).std()) > 0.01 and not rests[2].any()
    assert told(clip.notes, "The model makes the rest") and told(padded.notes, "The rest is silent")


@pytest.mark.slow
def test_a_batch_makes_the_rest_after_each_rows_line_and_samples_again_only_what_padding_changes(
    pipe, tmp_path
):
    lines = [song_file(tmp_path, seconds=seconds, name=f"{seconds}.wav") for seconds in (1, 0.3)]
    rows = [{"prompt": "Two talk.", "soundtrack": str(line)} for line in lines]

    def run(**keywords):
        clips = pipe.batch(rows, tmp_path / "film.wav", **QUIET, **keywords)
        return [clip.status for clip in clips], ffprobe.samples(tmp_path / "film.wav")

    _, sound = run()
    assert np.array_equal(sound[:, 44_000:58_400], ffprobe.samples(lines[1])) and sound[:, 60_000:].std() > 0.01
    statuses, sound = run(pad_soundtrack=True)
    assert statuses == ["unchanged", "made"] and not sound[:, 58_400:].any()


@pytest.mark.slow
def test_the_demo_model_goes_on_after_a_line_with_a_tone_of_its_own(tmp_path):
    pipe, line = H3Pipeline.from_pretrained(DEMO_MODEL, resume=False), tone(1, 48_000, (600, 600))
    size = {"width": 96, "height": 64, "num_frames": 107, "steps": 8, "callback": lambda event: None}
    pipe.generate("A red ball moves right.", soundtrack=(line, 48_000), **size).save(tmp_path / "a.wav")
    rest = ffprobe.samples(tmp_path / "a.wav")[:, 60_000:204_000]
    power = np.sort(np.abs(np.fft.rfft(rest.sum(0).reshape(-1, 2000) * np.hanning(2000))) ** 2)
    print(f"RMS {rest.std():.3f}, and {power[:, -8:].sum() / power.sum():.0%} of it in one tone")
    assert rest.std() > 0.05 and power[:, -8:].sum() > 0.8 * power.sum()


@pytest.mark.parametrize(
    ("fps", "seconds"), [(24, 1), (25, 1), (24, 0.985)], ids=["24", "25", "sound ends early"]
)
@pytest.mark.slow
def test_an_extended_video_does_not_click(pipe, tmp_path, monkeypatch, fps, seconds):
    own = {"sound": tone(seconds, 48_000, (113, 171)), "sound_rate": 48_000, "sound_codec": "pcm_s24le"}
    video = write_video(tmp_path / "v.mov", footage(fps, 32, 32), fps, **own)
    clip = pipe.extend(video, "It goes on.", overlap=5, **QUIET)
    monkeypatch.setattr(AudioVae, "decode", lambda vae, latent: play(latent))

    def bends():
        clip.save(tmp_path / "a.wav")
        sound = ffprobe.samples(tmp_path / "a.wav")
        return bend(sound[:, 44_000:50_000]), bend(sound[:, 50_000:70_000])

    at_join, elsewhere = bends()
    monkeypatch.setattr(decoding, "_fade_to", lambda sound, lead: None)
    control, _ = bends()
    print(f"Second difference: {at_join:.5f} at the join, {elsewhere:.5f} after it, {control:.3f} with no fade")
    assert at_join < 2 * elsewhere and control > 50 * elsewhere


JOINS = {
    # The overlap of the second of two clips, and the seconds of sound that each is given.
    "continuation": (5, None, None),
    "into a song": (5, None, 2),
    "cut into a song": (0, None, 2),
    "after a line": (5, 0.31, None),
    "after a line and a cut": (0, 0.31, None),
    "two lines": (5, 0.31, 0.21),
    "two songs": (5, 2, 2),
    "two songs and a cut": (0, 2, 2),
}


@pytest.mark.parametrize("frames", [22, 56])  # their sound's latents end after and before the picture
@pytest.mark.parametrize("name", JOINS)
def test_no_join_clicks_and_each_sound_starts_with_its_own_samples(tmp_path, name, frames):
    overlap, *lengths = JOINS[name]
    soundtrack, given = None, {}
    for start, seconds, pitch in zip((0, frames), lengths, (113, 157), strict=True):
        if seconds:
            given[start] = tone(seconds * frames / 22 + 0.002, 48_000, (pitch, pitch))[:, 96:]  # from a crest
            soundtrack = lay(soundtrack, sound_of(given[start], 48_000), start, not overlap)
    latents = [random_latents(32, 32, frames, seed) for seed in (0, 1)]
    save_film(Film((Segment(latents[0]), Segment(latents[1], overlap)), soundtrack), tmp_path / "film")
    delivered(load_film(tmp_path / "film"), tmp_path / "a.wav")
    sound, _ = sound_in(tmp_path / "a.wav")
    assert bend(sound[:, 1000:-1000]) < 0.002  # a step would be 0.2 or more
    assert min(part.max() for part in np.array_split(np.abs(sound[0]), 100)) > 0.05  # nor is any part silent
    for start, own in given.items():
        assert np.abs(sound[:, start * 2000 :][:, :10_000] - own[:, :10_000]).max() <= 2**-23


def test_a_song_that_was_cut_into_pieces_plays_as_one_and_a_loop_of_it_does_not_click(tmp_path):
    song = tone(2, 48_000, (113, 157))
    pieces = lay(None, sound_of(song[:, :44_000], 48_000), 0)
    pieces = lay(pieces, sound_of(song[:, 44_000:], 48_000), 22, is_cut=True)
    assert np.array_equal(pieces.recording.samples, song)
    film = Film((Segment(random_latents(32, 32), 5),), lay(None, sound_of(song, 48_000), 0))
    for loops in True, False:
        delivered(replace(film, loops=loops), tmp_path / "a.wav")
        assert (bend(np.tile(ffprobe.samples(tmp_path / "a.wav"), 2)) < 0.002) == loops


def test_films_with_lines_of_their_own_keep_them_when_joined_or_taken_apart(tmp_path):
    lines, notes = {44_100: tone(0.3, 44_100), 48_000: hiss(9000)}, []
    one, other = (
        Film((Segment(random_latents(32, 32)),), lay(None, sound_of(line, rate), 0))
        for rate, line in lines.items()
    )
    both = film_clips.joined(one, other, None, notes.append)
    assert notes == ["A film has one sample rate, so its 44.1 kHz soundtrack is resampled to 48 kHz."]
    for film, start in (both, 44_000), (film_clips.only(both, 2, notes.append), 0):
        delivered(film, tmp_path / "a.wav")
        sound = ffprobe.samples(tmp_path / "a.wav")
        assert np.abs(sound[:, start : start + 9000] - lines[48_000]).max() <= 2**-23
        assert sound[:, start + 10_000 :].std() > 0.2
    assert np.abs(both.soundtrack.played(0, 6) - tone(0.25, 48_000))[:, 100:].max() < 0.001


def test_a_film_of_an_earlier_release_gets_its_own_samples_when_the_song_is_given_again():
    sound = sound_of(hiss(48_000), 48_000)
    old = Soundtrack(sound.samples, 0, lay(None, sound, 0).source)
    assert (lay(old, None, 5).rate, lay(old, sound, 5).rate) == (32_000, 48_000)
    assert np.array_equal(lay(old, sound, 5).played(0, 24), hiss(48_000))
