"""Each format as a player and an editor find it, and trimming. The decoders are stand-ins."""

import json
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import samples_in
from comfyui_h3.h3.media.container import stated_end
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.formats import settings_text
from comfyui_h3.h3.media.sound import track_from_array
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.pipeline.deliver.decoding import film_frames, film_sound
from comfyui_h3.h3.pipeline.deliver.outputs import check_outputs, is_still
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.h3.pipeline.placements.extension import Extension
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import tone
from support.stand_in_vaes import delivered, draw, pictures_in, play, sound_in

SETTINGS = {"prompt": '风筝, "quoted"; a=b\n100%', "seed": 3}
FILM = Film((Segment(random_latents()), Segment(random_latents(frames=39, seed=1), 22)), settings=SETTINGS)
FRAMES = torch.stack(list(film_frames(draw, FILM))).numpy()
# The name and codec asked for; the picture's codec, profile and pixels; the sound's codec.
VIDEOS = [
    ("a.mp4", None, "h264", "High", "yuv420p", "aac"),
    ("a.mp4", "hevc", "hevc", "Main 10", "yuv420p10le", "aac"),
    ("a.MOV", None, "prores", "HQ", "yuv422p10le", "pcm_s24le"),
    ("a.mkv", None, "ffv1", None, "gbrp16le", "flac"),
    ("a.webm", None, "vp9", "Profile 0", "yuv420p", "opus"),
]


def flat(colour):
    return lambda latent: torch.tensor(colour, dtype=torch.float32).expand(22, 32, 64, 3).clone()


def planes_in(path):
    with av.open(path) as file:
        frame = next(file.decode(video=0))
    return [np.frombuffer(each, np.uint16).reshape(each.height, -1)[:, : each.width] for each in frame.planes]


@pytest.mark.parametrize(("name", "codec", "picture", "profile", "pixels", "sound"), VIDEOS)
def test_codecs_tags_lengths_and_contents(tmp_path, name, codec, picture, profile, pixels, sound):
    delivered(FILM, path := tmp_path / name, codec=codec, crf=10, trim_to=1.5)
    with av.open(path) as file:
        video, audio = file.streams
        frame = next(file.decode(video))  # ProRes has its tags in each frame too, and those win
        tags = video.codec_context
        assert (tags.codec.canonical_name, video.profile, tags.pix_fmt) == (picture, profile, pixels)
        assert (audio.codec_context.codec.canonical_name, video.guessed_rate) == (sound, 24)
        matrix_and_range = (0, 2) if picture == "ffv1" else (1, 1)
        assert (tags.color_primaries, tags.color_trc) == (1, 1)
        assert (tags.colorspace, frame.color_range) == matrix_and_range
        assert stated_end(video) == Fraction(3, 2)
        assert stated_end(audio) == Fraction(
            1508 if sound == "opus" else 1500, 1000
        )  # with its decoder's delay
        assert json.loads(settings_text(file.metadata)) == SETTINGS | {"trim_to": 1.5}
    shown, (heard, rate) = pictures_in(path) / 255, sound_in(path)
    assert (len(shown), heard.shape[1]) == (36, 1.5 * rate)
    assert np.abs(shown - FRAMES[:36]).mean() < 0.012 < 0.02 < np.abs(shown - FRAMES[1:37]).mean()
    own = film_sound(play, FILM, print).numpy()[:, :48_000:2]
    heard = heard[:, :: rate // 16_000]
    early, in_time, late = (np.abs(np.roll(heard, lag, axis=1) - own).mean() for lag in (-2, 0, 2))
    assert in_time < 0.01 < 0.02 < min(early, late)


def test_ffv1_and_numbered_frames_equal_the_decoders(tmp_path):
    delivered(FILM, tmp_path / "a.mkv")
    assert np.array_equal(pictures_in(tmp_path / "a.mkv", "gbrp16le"), np.rint(FRAMES * 65_535))
    delivered(FILM, tmp_path / "f_%04d.png")
    paths = sorted(tmp_path.glob("f_*"))
    assert [path.name for path in paths] == [f"f_{number:04}.png" for number in range(1, 40)]
    assert np.array_equal([np.array(Image.open(path)) for path in paths], np.rint(FRAMES * 255))
    with Image.open(paths[-1]) as last:
        assert json.loads(settings_text(last.info)) == SETTINGS
    assert b"cICP\x01\x01\x00\x01" in paths[0].read_bytes()


@pytest.mark.parametrize(("name", "codec"), [("a.mov", None), ("a.mp4", "hevc")])
def test_a_ramp_keeps_more_than_256_levels(tmp_path, name, codec):
    film = Film((Segment(random_latents(1024, 32, 5)),))
    ramp = torch.linspace(0, 1, 1024)[:, None].expand(22, 32, 1024, 3)

    def levels(pixels):
        delivered(film, tmp_path / name, lambda latent: pixels, codec, crf=1)
        return len(np.unique(planes_in(tmp_path / name)[0]))

    assert levels(ramp) > 700
    assert codec or levels((ramp * 63).round() / 63) < 256  # the codec's own ripple does not make them


# From the standard's coefficients.
@pytest.mark.parametrize(
    ("colour", "stored"),
    [((1, 1, 1), (940, 512, 512)), ((0, 0, 0), (64, 512, 512)), ((0, 1, 0), (691, 167, 105))],
)
def test_ten_bits_are_stored_at_the_standards_levels(tmp_path, colour, stored):
    delivered(FILM, tmp_path / "a.mov", flat(colour), trim_to=0.1)
    assert [plane.mean() for plane in planes_in(tmp_path / "a.mov")] == pytest.approx(stored, abs=1)


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s24le"), ("a.flac", "flac")])
def test_sound_alone_is_exact_and_decodes_no_picture(tmp_path, name, codec):
    delivered(FILM, tmp_path / name, decode=None)
    with av.open(tmp_path / name) as file:
        (stream,) = file.streams
        tags = stream.codec_context
        assert (tags.name, tags.rate, stream.duration) == (codec, 32_000, samples_in(39))
        assert json.loads(settings_text(file.metadata)) == SETTINGS
    assert np.abs(sound_in(tmp_path / name)[0] - film_sound(play, FILM, print).numpy()).max() <= 2**-23


def test_sound_above_full_scale_clips_and_does_not_wrap(tmp_path):
    loud = 8 * tone(2)
    delivered(replace(FILM, soundtrack=Soundtrack(loud)), tmp_path / "a.wav")
    assert np.abs(sound_in(tmp_path / "a.wav")[0] - loud.clip(-1, 1)[:, : samples_in(39)]).max() < 1e-6


def test_four_shots_last_exactly_30_seconds_in_both_streams(tmp_path):
    film = Film(tuple(Segment(random_latents(32, 32, 192, seed)) for seed in range(4)))
    notes = delivered(film, path := tmp_path / "a.mp4", trim_to=30)
    assert "from 32.000 to 30.000 s" in notes
    with av.open(path) as file:
        assert [(each.start_time, each.duration * each.time_base) for each in file.streams] == [(0, 30)] * 2
        assert (file.duration, file.streams.video[0].frames) == (30 * av.time_base, 720)
    assert sound_in(path)[0].shape[1] == 30 * 32_000  # though that is no whole number of AAC's packets


def test_trimming_decodes_no_more_than_it_keeps(tmp_path):
    windows = []
    delivered(FILM, tmp_path / "a.mkv", lambda latent: windows.append(1) or draw(latent), trim_to=0.5)
    assert len(windows) == 1


def test_a_length_off_the_frames_is_told_and_one_past_the_end_refused():
    assert "ends at 1.000 s" in Playback(FILM, 1.01).notes[-1]
    assert (Playback(FILM, 1.62).notes, Playback(FILM, 1.63).num_frames) == ([], 39)
    for seconds in 1.7, 0.01, 1e300:
        with pytest.raises(H3Error, match=r"lasts 1\.625 s"):
            Playback(FILM, seconds)


@pytest.mark.parametrize("frames", [22, 39, 56])  # their sound's latents end after, with and before the picture
def test_sound_does_not_click_at_a_cut(frames):
    def largest_step(sound):
        return float(sound.diff().abs().max())

    shots = [Segment(random_latents(frames=frames, seed=seed)) for seed in range(3)]
    film = Film((*shots, Segment(random_latents(frames=39, seed=3), 22, is_cut=True), shots[0]))
    film = replace(film, soundtrack=Soundtrack(np.full((2, 96_000), 0.4, np.float32), film.starts[-1]))
    sound, alone = film_sound(play, film, print), [film_sound(play, Film((shot,)), print) for shot in shots]
    smooth = largest_step(play(shots[0].latents.audio))
    assert largest_step(sound) < 1.1 * smooth and largest_step(torch.cat(alone, dim=1)) > 20 * smooth
    assert torch.equal(sound[:, : samples_in(frames) - 500], alone[0][:, :-500])


def test_a_soundtrack_plays_on_untouched_across_a_cut():
    film = Film((Segment(random_latents()),) * 2, Soundtrack(tone(2)))
    assert np.array_equal(film_sound(None, film, print), tone(2)[:, : samples_in(44)])


def test_shots_with_sounds_of_their_own_do_not_click_at_their_cut():
    def laid(overlap):
        tracks = (
            track_from_array(np.full((2, 64_000), level, np.float32), 32_000, "It") for level in (0.4, -0.4)
        )
        one, two = (plan_shot(frames=22, allow_untrained_length=True, soundtrack=track) for track in tracks)
        return two.placed(Extension.after(one, overlap)).soundtrack.samples

    cut, continued = laid(0), laid(5)
    assert np.abs(np.diff(cut)).max() < 0.005 and np.abs(np.diff(continued)).max() > 0.79
    assert np.abs(np.flatnonzero((cut != continued).any(0)) - samples_in(22)).max() <= 160


def test_a_failed_run_leaves_older_frames_as_they_were(tmp_path):
    delivered(FILM, pattern := tmp_path / "%d.png")
    before, windows = {path: path.read_bytes() for path in tmp_path.iterdir()}, [flat((1, 0, 0))(None)]
    with pytest.raises(IndexError):
        delivered(FILM, pattern, lambda latent: windows.pop())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_which_names_number_frames(tmp_path):
    assert not any(is_still(tmp_path / name) for name in ("f_%04d.png", "%d.PNG", "%05dx.png", "100%_%d_b.png"))
    assert all(is_still(tmp_path / name) for name in ("50%done.png", "my%20dog.png", "100%.png", "%d/a.png"))
    with pytest.raises(H3Error, match="more than one place"):
        check_outputs(tmp_path / "%d_%03d.png")
    (start := tmp_path / "f_0007.png").touch()
    check_outputs(tmp_path / "f_%03d.png", inputs=[start])
    with pytest.raises(H3Error, match=r"f_0007\.png would overwrite"):
        check_outputs(tmp_path / "f_%04d.png", inputs=[start])


def test_any_range_is_the_same_frames_and_one_too_large_is_refused(monkeypatch):
    played = Playback(FILM)
    for start, stop in (0, None), (15, 30), (-3, None), (22, -1):
        assert np.array_equal(played.images(draw, start, stop), FRAMES[start:stop])
    for start, stop in (39, None), (5, 5), (30, 40), (0, -40):
        with pytest.raises(H3Error, match="0 to 38"):
            played.images(None, start, stop)
    monkeypatch.setattr("comfyui_h3.h3.pipeline.deliver.playback.free_bytes", lambda device: 5 * 10**9)
    large = Film((Segment(random_latents(1344, 768)),) * 33)
    with pytest.raises(H3Error, match=r"726 frames of 1344×768 take 9\.0 GB.* 5\.0 GB are free.* at most 403"):
        Playback(large).images(None)
