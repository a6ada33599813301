"""A bridge gives the first clip, a new part and the second clip, and changes neither of the two."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.diffusion.geometry import latent_at, samples_in
from comfyui_h3.h3.media.files import to_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.matching import at_rate, at_size
from comfyui_h3.h3.media.pictures import Fit
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.pipeline.deliver.decoding import film_frames, film_sound
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.harness.colour_files import write_coded
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import footage, hiss, tone, write_video
from support import ffprobe
from support.command import h3
from support.stand_in_vaes import delivered, draw, play

SMALL = {"allow_untrained_length": True, "overlap": 5, "steps": 1, "callback": lambda event: None}
RATE = 48_000


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


@pytest.fixture
def bridge(pipe):
    return lambda first, second, **keywords: pipe.bridge(first, second, "Rain.", **SMALL | keywords)


def lossless(path, frames, rate=25, hertz=(430, 670), sound_rate=RATE):
    sound = hertz and tone(len(frames) / rate, sound_rate, hertz)
    return write_video(path, frames, rate, codec="ffv1", sound=sound, sound_rate=sound_rate, sound_codec="flac")


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """12 and 9 frames of 64×32 at 25 fps, with sound at 48 kHz."""
    folder = tmp_path_factory.mktemp("videos")
    first = lossless(folder / "a.mkv", footage(12, 64, 32))
    return first, lossless(folder / "b.mkv", footage(9, 64, 32, 1), hertz=(310, 520))


@pytest.fixture
def saved(tmp_path):
    def save(seed, frames=39, soundtrack=None, width=64, **segment):
        segments = (Segment(random_latents(width, 32, frames, seed), **segment),)
        save_film(
            Film(segments, soundtrack, {"prompt": f"Clip {seed}."}), path := tmp_path / f"{seed}.h3latent"
        )
        return path

    return save


def sharpest(sound, *joins):
    """The largest second difference of a sound within 10 ms of each join, which a click makes large."""
    return max(np.abs(np.diff(sound[:, join - 480 : join + 480], 2)).max() for join in joins)


def test_the_file_is_a_then_the_length_asked_for_then_b(tiny, videos, tmp_path):
    flags = "--prompt=Rain.", "--seconds=0.4", "--overlap=5", "--allow-untrained-length", "--steps=1"
    result = h3("bridge", *videos, *flags, "--model", tiny, "-o", path := tmp_path / "both.mkv")
    frames, sound = ffprobe.frames(path, "yuv444p"), ffprobe.samples(path)
    assert (len(frames), sound.shape[1], result["frames"], result["prompt"]) == (31, 31 * 1920, 31, "Rain.")
    assert [round(25 * float(each["pts_time"]), 2) for each in ffprobe.packets(path)] == [*range(31)]
    for video, part in zip(videos, (slice(0, 12), slice(22, 31)), strict=True):
        assert np.array_equal(frames[part], ffprobe.frames(video, "yuv444p"))
        assert np.array_equal(sound[:, 1920 * part.start : 1920 * part.stop], ffprobe.samples(video))
    assert len({frame.tobytes() for frame in frames}) == 31


def test_neither_join_of_two_videos_clicks(bridge, videos, tmp_path, monkeypatch):
    film, found = bridge(*videos, seconds=0.4)._film, []
    for name in "eased", "control":
        delivered(film, tmp_path / f"{name}.wav")
        found.append(sharpest(ffprobe.samples(tmp_path / f"{name}.wav"), 12 * 1920, 22 * 1920))
        monkeypatch.setattr("comfyui_h3.h3.media.bridged.ease_into", lambda *_: None)
    assert found[0] < 0.005 and found[1] > 0.1  # the tones' own is 0.002


def test_a_second_video_of_another_size_and_rate_is_conformed_with_notes(bridge, videos, tmp_path):
    other = lossless(tmp_path / "other.mkv", footage(12, 48, 48), 30, sound_rate=44_100)
    clip = bridge(videos[0], other, seconds=0.2)
    delivered(clip._film, path := tmp_path / "both.mkv")
    assert (
        ffprobe.frames(path).shape == (12 + 5 + 10, 32, 64, 3) and ffprobe.samples(path).shape[1] == 27 * 1920
    )
    for words in (
        "cropped from 48×48 to the first clip's 64×32",
        "from 30 to the first clip's 25 fps",
        "44.1 kHz",
    ):
        assert words in "\n".join(clip.notes)


def test_a_converted_rate_keeps_motion_even():
    ramp = np.exp(-(((np.arange(96) - 20 - 5 * np.arange(7)[:, None]) / 8) ** 2)) * 255
    frames = np.broadcast_to(ramp.astype(np.uint8)[:, None, :, None], (7, 48, 96, 3))
    video = at_rate(to_media((frames, 24), "It"), Fraction(7, 24), Fraction(30))
    rows = [np.asarray(frame.load().image)[24, :, 0] for _, frame in video.picked_frames()]
    steps = np.diff([np.average(np.arange(96), weights=row) for row in rows[:8]])
    assert len(rows) == 9 and np.abs(steps - 4).max() < 1  # with repeats, they would be 0 and 5


def levels_of(video):
    return [round(np.asarray(frame.load().image).mean()) for _, frame in video.picked_frames()]


def test_a_second_video_at_almost_the_same_rate_keeps_its_own_frames(tmp_path):
    """Matroska rounds times to milliseconds, which must not make the choice of a frame waver."""
    levels = 16 * (np.arange(600, dtype=np.uint8) % 16)
    frames = np.broadcast_to(levels[:, None, None, None], (600, 16, 16, 3))
    source = write_video(tmp_path / "b.mkv", frames, 30, codec="ffv1", pixels="bgr0")
    video = at_rate(to_media(source, "It"), Fraction(20), Fraction(30_000, 1001))
    assert levels_of(video) == np.delete(levels, 501).tolist()


def test_a_frame_that_stands_for_long_does_not_melt_into_the_next(tmp_path):
    frames = np.broadcast_to(np.arange(0, 240, 10, np.uint8)[:, None, None, None], (24, 32, 32, 3))
    whole = write_video(tmp_path / "whole.mkv", frames, 24, codec="ffv1", pixels="bgr0")
    picked = "-vf", "select='lt(n,3)+gt(n,20)'", "-vsync", "vfr", "-c:v", "ffv1"
    ffprobe.ffmpeg("-i", whole, *picked, source := tmp_path / "screen.mkv")
    levels = levels_of(at_rate(to_media(source, "It"), Fraction(1), Fraction(30)))
    assert levels[3:27] == [20] * 24 and levels[-1] == 230


@pytest.mark.parametrize(("fit", "white"), [(Fit.PAD, slice(8, 40)), (Fit.CROP, slice(0, 48))])
def test_a_second_video_of_another_shape_is_padded_or_cropped(fit, white):
    video = at_size(to_media((np.full((2, 64, 64, 3), 255, np.uint8), 24), "It"), (48, 32), fit)
    wanted = np.zeros((32, 48, 3))
    wanted[:, white] = 255
    assert np.array_equal(next(video.picked_frames())[1].load().image, wanted)


@pytest.mark.parametrize("signal", [(9, 9, 16), (1, 1, 1)], ids=["HDR", "10-bit SDR"])
def test_a_second_video_keeps_its_highlights_and_depth_at_another_size_and_rate(bridge, tmp_path, signal):
    def written(name, height, rate):
        ramp = np.linspace(0.9, 0.92, height)[:, None, None] * np.ones((2 * height, 3))
        coded = write_coded(tmp_path / "coded.mp4", ramp, signal[0], signal, 10)
        timing = "-vf", f"loop=-1:1,setpts=N/{rate}/TB", "-r", rate, "-frames:v", 6
        ffprobe.ffmpeg("-i", coded, *timing, "-c:v", "ffv1", tmp_path / name)
        return tmp_path / name

    first, second = written("a.mkv", 32, 25), written("b.mkv", 64, 30)
    delivered(bridge(first, second, seconds=0.2)._film, path := tmp_path / "both.mkv")
    frames = ffprobe.frames(path, "rgb48le").astype(int)
    assert len(frames) == 16 and np.abs(frames[11:] - frames[0]).max() < 128  # half a level of 8 bits


@pytest.mark.parametrize("hertz", [None, (310, 520)], ids=["both silent", "the second has sound"])
def test_a_silent_video_stays_silent(bridge, tmp_path, hertz):
    first = lossless(tmp_path / "a.mkv", footage(3, 64, 32), hertz=None)
    second = lossless(tmp_path / "b.mkv", footage(3, 64, 32), hertz=hertz)
    delivered(bridge(first, second, seconds=0.2)._film, path := tmp_path / "both.mkv")
    assert len(ffprobe.streams(path, "audio")) == bool(hertz) and len(ffprobe.frames(path)) == 11
    if hertz:
        sound = ffprobe.samples(path)
        assert not sound[:, : 3 * 1920].any() and np.array_equal(sound[:, 8 * 1920 :], ffprobe.samples(second))


@pytest.mark.parametrize("is_first", [True, False], ids=["video, latents", "latents, video"])
def test_beside_latents_a_video_keeps_its_frames_and_gives_the_format(
    bridge, videos, saved, tmp_path, is_first
):
    pair = videos[0], saved(1, 22)
    clip = bridge(*(pair if is_first else pair[::-1]), seconds=0.5)
    delivered(clip._film, path := tmp_path / "both.mkv")
    frames, sound = ffprobe.frames(path, "yuv444p"), ffprobe.samples(path)
    first = 0 if is_first else len(frames) - 12
    assert len(frames) == clip.num_frames == 12 + round((12 + 22) * 25 / 24)
    assert np.array_equal(frames[first:][:12], ffprobe.frames(videos[0], "yuv444p"))
    assert np.array_equal(sound[:, 1920 * first :][:, : 12 * 1920], ffprobe.samples(videos[0]))
    with pytest.raises(H3Error, match="Save the video"):
        bridge(clip, videos[0])


@pytest.mark.parametrize(
    ("first", "second", "new"),
    [({}, {}, 12), ({"spare": 20}, {}, 15), ({}, {"overlap": 22}, 34)],
    ids=["plain", "after an exact length", "into a continuation"],
)
def test_two_films_keep_their_own_frames_and_samples(bridge, saved, first, second, new):
    paths = saved(1, **first), saved(2, **second)
    clip = bridge(*paths, seconds=0.3, overlap=22 if first else 5)
    film, (before, after) = clip._film, map(load_film, paths)
    assert [(each["frames"], each["prompt"]) for each in clip.clips] == [
        (before.frames, "Clip 1."),
        (new, "Rain."),
        (after.frames, "Clip 2."),
    ]
    frames, sound = torch.stack([*film_frames(draw, film)]), film_sound(play, film, print)
    for part, start in (before, 0), (after, film.starts[2]):
        assert torch.equal(frames[start:][: part.frames], torch.stack([*film_frames(draw, part)]))
        own = film_sound(play, part, print)[:, :-1]  # its place in the film may round to a sample less
        assert torch.equal(sound[:, samples_in(start) :][:, : own.shape[1]], own)
    assert sharpest(sound.numpy(), *map(samples_in, film.starts[1:])) < 0.005


@pytest.mark.slow
def test_a_bridged_film_is_saved_redone_refined_and_taken_apart(pipe, bridge, saved, tmp_path):
    def joins(film):
        """Whether the bridge has the first clip's last latents, and the second's first."""
        first, middle, second = (segment.latents.video[0, 0] for segment in film.segments)
        return torch.equal(middle[:7], first[-7:]), torch.equal(middle[-7:][:2], second[:2])

    bridge(saved(1), saved(2), seconds=0.5, overlap=22).save_latents(path := tmp_path / "three")
    film, small = load_film(path), {name: SMALL[name] for name in ("steps", "callback")}
    assert [segment.is_led for segment in film.segments] == [False, False, True]
    for number in 1, 2, 3:
        redone = pipe.redo(path, number, seed=9, **small)._film
        pairs = zip(film.segments, redone.segments, strict=True)
        assert [not torch.equal(old.latents.video, new.latents.video) for old, new in pairs] == [
            number == each for each in (1, 2, 3)
        ]
        assert joins(redone) == (True, True)
    refined = pipe.refine(path, scale=2, **small)
    assert (refined.width, [each["join"] for each in refined.clips]) == (128, [None, *["continuation"] * 2])
    apart = pipe.load(path).without_clip(2)
    assert [(each["frames"], each["join"]) for each in apart.clips] == [(39, None), (39, "cut")]


def test_each_film_keeps_its_soundtrack_and_the_model_makes_the_sound_between(bridge, saved):
    songs = hiss(samples_in(100), 1), hiss(samples_in(39), 2)
    clip = bridge(
        saved(1, soundtrack=Soundtrack(songs[0])), saved(2, soundtrack=Soundtrack(songs[1])), seconds=0.5
    )
    sound = film_sound(play, clip._film, print).numpy()
    assert np.array_equal(sound[:, : samples_in(39)], songs[0][:, : samples_in(39)])
    assert np.array_equal(sound[:, samples_in(51) :], songs[1])
    assert 0.2 < sound[:, samples_in(40) : samples_in(50)].std() < 0.3 < songs[0].std()
    assert any("soundtrack ends with that clip" in line for line in clip.notes)


def test_a_short_bridge_is_sampled_at_a_trained_length(bridge, saved):
    first, second = saved(1, 107), saved(2, 107)
    film = bridge(first, second, seconds=1, overlap=22, allow_untrained_length=False)._film
    middle = film.segments[1]
    assert (middle.overlap, middle.new_frames, middle.spare) == (39, 29, 39)
    assert torch.equal(middle.latents.video[:, :, -latent_at(39) :], film.latents.video[:, :, : latent_at(39)])


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"exact_seconds": 1}, r"Use 0\.500 or 1\.208 s"),
        ({"seconds": 15, "allow_untrained_length": False}, "too long"),
        ({"num_frames": 39, "overlap": 22}, "leaves nothing"),
        ({"overlap": 20}, "use 5 or 22"),
        ({"cut": True}, "Remove cut"),
        ({"soundtrack": (tone(1), 32_000)}, "Remove the soundtrack"),
        ({"last_frame": footage(1)[0]}, "Remove the first and the last frame"),
    ],
)
def test_a_bridge_that_cannot_be_made_is_refused(bridge, saved, keywords, words):
    with pytest.raises(H3Error, match=words):
        bridge(saved(1), saved(2), **keywords)


def test_clips_that_cannot_be_bridged_are_refused_by_name(bridge, saved, videos):
    for second, words in (
        (saved(2, width=128), "is 64×32, and the second is 128×32. Refine the smaller"),
        (footage(2, 32, 32), "Latents cannot change their shape"),
        (footage(1)[0], "The second clip is not a video or a latents file"),
    ):
        with pytest.raises(H3Error, match=words):
            bridge(saved(1), second)


def test_the_frames_of_two_prores_videos_are_copied(bridge, tmp_path):
    pair = [
        write_video(
            tmp_path / f"{seed}.mov", footage(4, 64, 32, seed), 25, codec="prores_ks", pixels="yuv422p10le"
        )
        for seed in (1, 2)
    ]
    bridge(*pair, seconds=0.2).save(path := tmp_path / "both.mov")
    first, second, both = ([each["data_hash"] for each in ffprobe.packets(file)] for file in (*pair, path))
    assert (both[:4], both[9:]) == (first, second)


def test_hdr_and_sdr_are_not_bridged(bridge, videos, tmp_path):
    hdr = write_coded(tmp_path / "hdr.mp4", np.full((32, 64, 3), 0.5), 9, (9, 9, 18), 10)
    with pytest.raises(H3Error, match="first clip is SDR, and the second is HDR"):
        bridge(videos[0], hdr)
