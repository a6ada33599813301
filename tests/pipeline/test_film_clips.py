"""Taking a film apart and putting it together, with no model."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import samples_in
from comfyui_h3.h3.media import film_clips
from comfyui_h3.h3.media.film import Film, Segment, settings_of_clips
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.harness.films import random_film, random_latents
from comfyui_h3.harness.media_files import hiss
from support.command import h3, refusal
from support.compare import distance, told
from support.interface import KEPT

SONG = hiss(samples_in(200))


def film_of(*overlaps, song_from=None, name="Shot", **shape):
    """Clips of 39 frames. Each has its number in its prompt, and as its seed."""
    numbered = list(enumerate(overlaps, start=1))
    segments = tuple(Segment(random_latents(frames=39, seed=n, **shape), overlap) for n, overlap in numbered)
    settings = settings_of_clips([{"prompt": f"{name} {n}.", "seed": n} for n, _ in numbered])
    return Film(segments, None if song_from is None else Soundtrack(SONG, song_from), settings)


def summary(film):
    return [(clip["prompt"], clip["join"], clip["frames"]) for clip in film_clips.listing(film)]


@pytest.fixture
def clips(tmp_path):
    """Runs `h3 clips` on a film. Films among the flags are saved first."""

    def run(film, *flags):
        given = [film, *flags]
        for index, each in enumerate(given):
            if isinstance(each, Film):
                save_film(each, path := tmp_path / f"in{index}")
                given[index] = path
        notes = h3("clips", *given, "--save-latents", tmp_path / "out")["notes"]
        return load_film(tmp_path / "out"), notes

    return run


def test_the_listing(tmp_path, capsys):
    save_film(film_of(0, 22, 0, song_from=39), tmp_path / "film")
    _, second, third = h3("clips", tmp_path / "film")["clips"]
    times = {"start": 39 / 24, "seconds": 17 / 24, "frames": 17}
    assert second == {"number": 2, **times, "join": "continuation", "prompt": "Shot 2.", "seed": 2}
    assert film_clips.describe(load_film(tmp_path / "film"))[3:] == [
        "Clip 3: 2.33 to 3.96 s, a cut, seed 3. Shot 3.",
        "A soundtrack plays from 1.62 s on.",
    ]
    assert third["join"] == "cut"


def test_a_clip_that_is_taken_out_of_a_chain_leaves_a_cut_and_none_of_its_frames(clips):
    film = film_of(0, 22, 22, 5)
    result, notes = clips(film, "--remove=2")
    assert summary(result) == [("Shot 1.", None, 39), ("Shot 3.", "cut", 17), ("Shot 4.", "continuation", 34)]
    assert distance([s.latents for s in result.segments], [film.segments[n].latents for n in (0, 2, 3)]) == 0
    assert told(notes, "Clip 2", "follows a cut") and result.scenes == [range(1), range(1, 3)]


@pytest.mark.parametrize(
    ("flags", "order", "joins"),
    [
        (["--keep-first=2"], "S1 S2", "continuation"),
        (["--keep-only=2"], "S2", ""),
        (["--remove=1"], "S2 S3", "continuation"),
        (["--replace", 2, None], "S1 O1 O2 S3", "cut continuation cut"),
        (["--insert-before", 1, None], "O1 O2 S1 S2 S3", "continuation cut continuation continuation"),
        (
            ["--append", None, None],
            "S1 S2 S3 O1 O2 O1 O2",
            "continuation continuation" + " cut continuation" * 2,
        ),
    ],
)
def test_each_clip_keeps_its_latents_and_its_record(clips, flags, order, joins):
    other = film_of(5, 22, name="Other")
    result, _ = clips(film_of(0, 22, 5), *(other if flag is None else flag for flag in flags))
    listed = film_clips.listing(result)
    assert [f"{clip['prompt'][0]}{clip['seed']}" for clip in listed] == order.split()
    assert [clip["join"] for clip in listed[1:]] == joins.split()
    made = [random_latents(frames=39, seed=clip["seed"]) for clip in listed]
    assert distance([segment.latents for segment in result.segments], made) == 0


def test_the_soundtrack_plays_on_and_the_clips_that_moved_against_it_are_named(clips):
    film = film_of(0, 0, 0, 0, song_from=0)
    result, notes = clips(film, "--remove=2")
    assert np.array_equal(result.soundtrack.samples, SONG) and told(notes, "clips 2 and 3 were made against")
    alone, notes = clips(film, "--keep-only=3")
    assert np.array_equal(alone.soundtrack.samples, SONG[:, samples_in(78) :]) and not notes
    assert not clips(film, "--replace", 3, alone)[1] and not clips(film, "--keep-first=3")[1]
    assert told(clips(film, "--replace", 2, alone)[1], "clip 2 was made against")


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        (["--remove=1"], 39),
        (["--remove=3"], 78),
        (["--keep-first=2"], None),
        (["--keep-only=1"], None),
        (["--insert-before", 3, random_film()], 100),
        (["--replace", 3, random_film()], 78),
    ],
)
def test_a_soundtrack_that_starts_late_stays_with_its_first_clip(clips, flags, start):
    soundtrack = clips(film_of(0, 0, 0, 0, song_from=78), *flags)[0].soundtrack
    assert (soundtrack and soundtrack.start) == start


def test_another_films_soundtrack_is_taken_over_at_the_end_and_else_noted(clips):
    sung = film_of(0, song_from=0)
    result, notes = clips(film_of(0, 0), "--append", sung)
    assert result.soundtrack.start == 78 and not notes
    assert told(clips(film_of(0, 0), "--replace", 1, sung)[1], "clip 1", "audio VAE")


def test_a_loop_that_is_taken_apart_says_that_it_is_none(clips):
    result, notes = clips(KEPT / "loop_v2.h3latent", "--append", KEPT / "loop_v2.h3latent")
    assert not result.loops and told(notes, "was a loop")


@pytest.mark.parametrize(
    ("settings", "prompts"),
    [
        ({}, [None, None, None]),
        ({"prompt": "C", "earlier": [{}]}, [None, None, "C"]),  # a video in two pieces, extended
        ({"prompt": 3, "earlier": "damaged", "edit": []}, [None, None, None]),
        (
            {"prompt": "C", "earlier": [{"edit": {"source": {"prompt": "B", "earlier": [{"prompt": "A"}]}}}]},
            [*"ABC"],
        ),
    ],
)
def test_each_clips_prompt_is_found_in_any_settings(settings, prompts):
    film = Film(film_of(0, 5, 5).segments, settings=settings)
    assert [clip["prompt"] for clip in film_clips.listing(film)] == prompts


def test_mistakes_are_refused_and_write_nothing(tiny, tmp_path):
    save_film(film_of(0, 0), film := tmp_path / "film")
    save_film(film_of(0, width=96), wide := tmp_path / "wide")
    out = "--save-latents", tmp_path / "out"
    assert "has clips 1 to 2" in refusal("clips", film, "--remove=3", *out)
    assert "no clip 0" in refusal("clips", film, "--keep-first=0", *out)
    assert "only clip" in refusal("clips", wide, "--remove=1", *out)
    assert "is 96×32" in refusal("clips", film, "--append", wide, *out)
    assert "number first" in refusal("clips", film, "--replace", wide, 1, *out)
    assert "--save-latents" in refusal("clips", film, "--remove=1")
    assert not (tmp_path / "out").exists()
    before = Path(video := shutil.copy(KEPT / "clip_v1.mp4", tmp_path)).read_bytes()
    assert "not a latents file" in refusal("clips", video)
    assert "not a latents file" in refusal("clips", film, "--remove=1", "--save-latents", video)
    assert Path(video).read_bytes() == before
    for _ in range(2):  # any name will do where no video is lost
        h3("clips", film, "--remove=1", "--save-latents", tmp_path / "latents.mp4")
    weights = shutil.copy(KEPT / "lora_v1.safetensors", tmp_path)
    for target in film, weights:
        assert "overwrite" in refusal("clips", film, "--remove=1", "--save-latents", target)
    with pytest.raises(H3Error, match="whole number"):
        film_clips.first(film_of(0), 1.0, print)
