"""A film as a timeline, read back by OpenTimelineIO's own library and by ffmpeg. The decoders are stand-ins."""

import json
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.film import Film, Segment, settings_of_clips
from comfyui_h3.h3.media.footage import Footage
from comfyui_h3.h3.media.sound import Recording, resampled
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.pipeline.deliver.outputs import check_outputs
from comfyui_h3.harness.films import random_film, random_latents
from support.ffprobe import ffmpeg, ffprobe, frames, samples
from support.stand_in_vaes import delivered, draw
from support.timelines import played, read_timeline

SONG = (np.random.default_rng(0).integers(-(2**21), 2**21, (2, 32 * 48_000)) / 2**23).astype(np.float32)


def shot(frames, seed, **segment):
    return Segment(random_latents(32, 32, frames, seed), **segment)


def song(seconds, **details):
    own = SONG[:, : round(seconds * 48_000)]
    return Soundtrack(resampled(own, 48_000, 32_000), own=Recording(own, 48_000), **details)


# A shot with spare frames, one of two clips, and one whose overlap repeats a clip that is gone.
SHOTS = shot(22, 0, spare=10), shot(22, 1), shot(22, 2, overlap=5, spare=9), shot(22, 3, overlap=5, is_cut=True)
FILM = Film(SHOTS, settings=settings_of_clips([{"prompt": f"Clip {number}."} for number in range(1, 5)]))


@pytest.mark.slow
def test_five_shots_of_six_seconds_under_a_song(tmp_path):
    film = Film(tuple(shot(158, seed, spare=14) for seed in range(5)), song(32))
    delivered(film, path := tmp_path / "my 片.otio")
    delivered(film, flat := tmp_path / "flat.mov")
    timeline = read_timeline(path)
    (picture,), (sound,) = timeline.video_tracks(), timeline.audio_tracks()
    assert [clip.range_in_parent().start_time.to_seconds() for clip in picture] == [0, 6, 12, 18, 24]
    assert [clip.available_range().duration.value for clip in picture] == [158] * 5
    assert (timeline.global_start_time.to_timecode(), timeline.duration().to_seconds()) == ("01:00:00:00", 30)
    # Resolve finds a file beside the timeline by its bare name, and by its clip's.
    names = [*(f"my 片_shot{number:03}.mov" for number in range(1, 6)), "my 片_song.wav"]
    assert [(clip.name, clip.media_reference.target_url) for clip in (*picture, *sound)] == [
        *zip(names, names, strict=True)
    ]
    shown, heard = played(path)
    assert np.array_equal(shown, frames(flat)) and np.array_equal(heard, samples(flat))
    assert np.array_equal(samples(tmp_path / names[-1]), SONG)
    # A shot's own file has its place in the song, through its handle.
    assert np.array_equal(samples(tmp_path / names[1]), SONG[:, 6 * 48_000 :][:, : 158 * 2000])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("soundtrack", "options"),
    [
        (None, {"match_color": True}),
        (song(0.9, start=12, is_padded=False), {"loudness": -9, "trim_to": 2.25}),
        (song(4), {"fps": 30, "size": "48x36"}),
    ],
    ids=["the model's sound", "a line between it", "another size and rate"],
)
def test_the_shots_end_to_end_are_the_flat_film(tmp_path, soundtrack, options):
    film = replace(FILM, soundtrack=soundtrack)
    delivered(film, path := tmp_path / "a.otio", **options)
    delivered(film, flat := tmp_path / "flat.mov", **options)
    (shown, heard), whole = played(path), frames(flat).astype(int)
    assert np.array_equal(heard, samples(flat))
    # Motion is estimated from the frames before too, which in the last shot are its handle.
    same = 52 if "fps" in options else len(whole)
    assert np.array_equal(shown[:same], whole[:same])
    assert np.abs(shown - whole)[same - 1 :].mean() < 1 < np.abs(whole[1:] - whole[:-1]).mean()


@pytest.mark.slow
def test_the_handles_are_the_frames_and_the_sound_that_the_film_leaves_out(tmp_path):
    delivered(FILM, path := tmp_path / "a.otio")
    timeline = read_timeline(path)
    clips = timeline.video_tracks()[0]
    ranges = [(clip.source_range.start_time.value, clip.duration().value) for clip in clips]
    assert ranges == [(0, 12), (0, 30), (5, 17)]
    for number, segment in (1, SHOTS[0]), (3, SHOTS[3]):
        delivered(Film((Segment(segment.latents),)), alone := tmp_path / "alone.mov")
        file = tmp_path / f"a_shot{number:03}.mov"
        assert np.array_equal(frames(file), frames(alone))
        own, whole = samples(file)[:, :29_000], samples(alone)[:, :29_000]
        assert (own != whole).any(0).sum() < 500  # the fades at its cuts, which do not click
        assert np.abs(np.diff(own)).max() < 2 * np.abs(np.diff(whole)).max()
        assert json.loads(ffprobe(file)["format"]["tags"]["h3pack"]) == {
            "prompt": f"Clip {number + number // 3}."
        }


@pytest.mark.slow
def test_an_edited_video_is_one_shot_at_its_own_timecode(tmp_path):
    made = (
        "-f",
        "lavfi",
        "-i",
        "testsrc=64x32:r=30000/1001:d=1.001",
        "-f",
        "lavfi",
        "-i",
        "sine=d=1.001:r=48000",
    )
    ffmpeg(
        *made,
        "-c:v",
        "prores_ks",
        "-c:a",
        "pcm_s24le",
        "-timecode",
        "01:01:00;02",
        source := tmp_path / "s.mov",
    )
    footage = Footage(read_media(source, "It"), Fraction(1001, 1000), (64, 32), Fraction(0))
    delivered(replace(random_film(), footage=footage), path := tmp_path / "a.otio")
    timeline = read_timeline(path)
    ((clip,),) = timeline.video_tracks()
    assert clip.available_range().start_time.to_timecode() == "01:01:00;02"
    shown, heard = played(path)
    assert np.array_equal(shown, frames(source)) and np.array_equal(heard, samples(source))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_an_older_set_moves_aside_whole_and_a_failure_leaves_it(tmp_path):
    delivered(replace(FILM, soundtrack=song(1)), path := tmp_path / "a.otio")
    older, windows = contents(tmp_path), [draw(SHOTS[0].latents.video)]
    with pytest.raises(IndexError):  # in the second shot
        delivered(FILM, path, lambda latent: windows.pop())
    assert contents(tmp_path) == older and len(list(tmp_path.iterdir())) == 5
    check_outputs(path)
    assert "h3-replaced" in delivered(random_film(), path)
    assert contents(tmp_path).keys() == {"a.otio", "a_shot001.mov"}
    assert contents(tmp_path / "h3-replaced") == older


def test_a_file_of_the_users_in_the_way_is_refused(tmp_path):
    path = tmp_path / "a.otio"
    for name, words in (
        ("a_shot002.mov", "did not write"),
        ("a_song.wav", "did not write"),
        (path.name, "not a timeline"),
    ):
        (tmp_path / name).write_bytes(b"RIFF....WAVE")
        with pytest.raises(H3Error, match=words):
            check_outputs(path)
        (tmp_path / name).unlink()
    delivered(random_film(), path)
    with pytest.raises(H3Error, match="another file of this request"):
        check_outputs(path, inputs=[tmp_path / "a_shot001.mov"])
