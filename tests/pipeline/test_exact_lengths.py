"""Shots of an exact length: where they cut in the written file, and that later work keeps those cuts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.diffusion.geometry import FPS, ClipShape, latent_at
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.pixels import LUMA
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.h3.pipeline.placements.extension import place_shots
from comfyui_h3.h3.pipeline.placements.new import segment_of
from comfyui_h3.h3.pipeline.placements.seams import Seams
from comfyui_h3.h3.pipeline.placements.timeline import Timeline
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.weights.demo import DEMO_MODEL
from comfyui_h3.harness.demo_judge import LARGEST_STEP, watch
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import hiss, write_sound
from comfyui_h3.harness.pictures import picture
from support import ffprobe
from support.compare import distance, told
from support.stand_in_vaes import delivered

QUIET = {"steps": 1, "callback": lambda event: None}
SMALL = {"width": 32, "height": 32, "allow_untrained_length": True, **QUIET}


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


@pytest.fixture
def seen(monkeypatch):
    """The conditions of each forward. A clip takes one."""
    forwards, forward = [], DiT.forward
    monkeypatch.setattr(DiT, "forward", lambda *given: forwards.append(given[4]) or forward(*given))
    return forwards


def placed(lengths, overlap, **shot):
    return place_shots(
        [(plan_shot(width=32, height=32, exact_seconds=each, **shot), overlap) for each in lengths]
    )


def clock(shot):
    """Latents that hold the film's frame at which each of them starts."""
    video, audio = Latents.empty(shot.shape)
    first = shot.placement.start - shot.placement.overlap
    for frame in reversed(range(shot.shape.frames)):
        video[:, :, latent_at(frame)] = first + frame
    return Latents(video, audio + first + torch.arange(audio.shape[-1]) * FPS / 40)


def lengths_of(clip):
    return [each["frames"] for each in clip.clips]


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [0, 22])
def test_five_shots_of_six_seconds_under_a_song(pipe, tmp_path, monkeypatch, overlap):
    song = write_sound(tmp_path / "song.wav", hiss(32 * 48_000), 48_000, "pcm_s24le")
    heard = []
    # Each latent becomes its first samples, so that the film shows where in the song each shot was made.
    monkeypatch.setattr(
        AudioVae,
        "encode",
        lambda vae, sound: heard.append(sound) or sound.view(2, -1, 800)[..., :32].permute(2, 0, 1)[None],
    )
    rows = [{"prompt": f"Shot {n}.", "trim_to": 6, "seed": n, "overlap": overlap} for n in range(5)]
    size = {"width": 32, "height": 32, **QUIET}
    pipe.batch(rows, tmp_path / "a.mov", soundtrack=song, save_latents=tmp_path / "film", **size)
    assert np.array_equal(ffprobe.samples(tmp_path / "a.mov"), ffprobe.samples(song)[:, : 30 * 48_000])
    assert [float(each["duration"]) for each in ffprobe.ffprobe(tmp_path / "a.mov")["streams"]] == [30, 30]

    film, frames = pipe.load(tmp_path / "film"), ffprobe.frames(tmp_path / "a.mov") @ np.array(LUMA)
    model_rate = np.frombuffer(
        ffprobe.ffmpeg("-i", song, "-ar", 32_000, "-af", "aformat=flt", "-f", "f32le", "-"), "<f4"
    )
    assert len(frames) == 720 and len(heard) == 5
    for number, segment in enumerate(film._film.segments):
        alone = replace(film._film, segments=(replace(segment, overlap=0, spare=0),), soundtrack=None)
        own = np.stack(list(film._with(alone).frames()))[segment.overlap :] @ np.array(LUMA)
        shown = frames[144 * number :][:144]
        assert 3 * np.abs(shown - own[:144]).mean() < np.abs(shown[1:] - own[:143]).mean()
        first = round((6 * number - segment.overlap / 24) * 32_000)
        assert np.abs(heard[number][0, :192_000].numpy() - model_rate[::2][first:][:192_000]).max() < 1e-3

    by_hand = pipe.generate("Shot 0.", soundtrack=song, exact_seconds=6, **size)
    join = {"overlap": overlap} if overlap else {"cut": True}
    for number in range(1, 5):
        by_hand = pipe.extend(by_hand, f"Shot {number}.", exact_seconds=6, seed=number, **join, **size)
    assert by_hand.clips == film.clips and [clip["start"] for clip in film.clips] == [0, 6, 12, 18, 24]
    assert distance(*([each.latents for each in clip._film.segments] for clip in (by_hand, film))) == 0


def test_five_shots_cut_at_their_seconds_in_the_file(tmp_path):
    def grey(latent):
        return torch.full((22, 32, 32, 3), float(latent.mean()))

    shots = placed([6] * 5, 0)
    greys = [Latents(*(each + n / 5 for each in Latents.empty(shot.shape))) for n, shot in enumerate(shots)]
    delivered(Film(tuple(map(segment_of, shots, greys))), tmp_path / "a.mp4", grey)
    levels = ffprobe.frames(tmp_path / "a.mp4").mean((1, 2, 3))
    times = [float(packet["pts_time"]) for packet in ffprobe.packets(tmp_path / "a.mp4")]
    assert [times[cut + 1] for cut in np.flatnonzero(np.diff(levels) > 20)] == [6, 12, 18, 24] and len(
        times
    ) == 720


@pytest.mark.parametrize("overlap", [5, 22, 39])
def test_a_continuation_repeats_the_frames_at_its_own_place_whatever_the_lengths(overlap):
    for frames in [1, 4, 5, 6, 21, 22, 23, 48, *range(135, 152)]:
        shots = placed([frames / FPS, 2, 6], overlap)
        film = Film(tuple(segment_of(shot, clock(shot)) for shot in shots))
        assert [*film.starts, film.frames] == [0, frames, frames + 48, frames + 192]
        for index in 1, 2:
            seams, own = Seams.at(film, index), film.segments[index].latents
            ending = seams.ending_of(film.segments[index - 1].latents)
            assert seams == replace(Seams.of(shots[index]), tail=seams.tail) and film.segments[index].continues
            assert torch.equal(ending.video, own.video[:, :, : latent_at(seams.head)])
            assert (ending.audio - own.audio[..., : ending.audio.shape[-1]]).abs().max() < 0.41  # of a frame


def test_roundings_do_not_add_up_also_across_a_saved_film(pipe, tmp_path):
    shots = placed([2.4] * 30, 0)  # a bar at 100 beats a minute is 57.6 frames
    assert [shot.film_frames for shot in shots] == [round(57.6 * bar) for bar in range(1, 31)]
    pipe.generate("A pier.", exact_seconds=0.4, **SMALL).save_latents(tmp_path / "film")
    assert lengths_of(pipe.extend(tmp_path / "film", "A tram.", cut=True, exact_seconds=0.4, **SMALL)) == [
        10,
        9,
    ]


@pytest.mark.slow
def test_a_last_frame_and_a_guide_from_the_end_count_from_the_last_frame_shown(pipe, seen):
    media = {"last_frame": picture(32, 32), "guides": [(picture(32, 32), -3)]}
    clip = pipe.generate("A pier.", exact_seconds=0.5, **media, **SMALL)
    pipe.refine(clip, scale=1, **media, **QUIET)
    assert [[each.frame for each in conditions] for conditions in seen] == [[11, 9]] * 2
    assert told(clip.notes, "lasts 0.500 s: 12 of the 22 frames")


@pytest.fixture
def chain(pipe, tmp_path):
    """Three clips of 1.25, 1 and 0.5 s, of which the second continues the first."""
    segments = [(56, 0, 26), (39, 13, 2), (22, 0, 10)]
    film = Film(
        tuple(Segment(random_latents(32, 32, n, n), overlap, spare=spare) for n, overlap, spare in segments),
        settings={"prompt": "A roof.", "earlier": [{"prompt": "A pier."}, {"prompt": "A tram."}]},
    )
    save_film(film, tmp_path / "chain")
    return pipe.load(tmp_path / "chain")


def videos(clip):
    return [segment.latents.video for segment in clip._film.segments]


def test_a_redone_clip_keeps_its_length_and_what_its_neighbours_share(pipe, chain):
    first, second = (pipe.redo(chain, number, **QUIET) for number in (1, 2))
    assert lengths_of(first) == lengths_of(second) == lengths_of(chain) == [30, 24, 12]
    is_same = (videos(first)[0] == videos(chain)[0]).movedim(2, 0).flatten(1).all(1)
    assert is_same.tolist() == [False] * 5 + [True] * 12
    assert torch.equal(videos(second)[1][:, :, :7], videos(chain)[0][:, :, 5:12])


@pytest.mark.slow
def test_a_redone_clip_takes_another_length_where_the_next_allows_it(pipe, chain):
    assert lengths_of(pipe.redo(chain, 2, exact_seconds=1.5, **SMALL)) == [30, 36, 12]
    assert lengths_of(pipe.redo(chain, 3, num_frames=22, **SMALL)) == [30, 24, 22]
    longer = pipe.redo(chain, 1, exact_seconds=1.958, **SMALL)
    assert lengths_of(longer) == [47, 24, 12]
    assert torch.equal(videos(longer)[0][:, :, 10:], videos(chain)[0][:, :, 5:])
    with pytest.raises(H3Error, match=r"17 frames at a time\. Use 1\.250 or 1\.958 s"):
        pipe.redo(chain, 1, exact_seconds=1.5, **SMALL)


@pytest.mark.slow
def test_refining_editing_and_rearranging_keep_the_lengths(pipe, chain, seen, tmp_path):
    refined = pipe.refine(chain, scale=1, **QUIET)
    assert (
        lengths_of(refined) == [30, 24, 12]
        and distance(seen[1][0].video, videos(refined)[0][:, :, 5:12]) < 0.01
    )
    edited = pipe.edit(chain, "Rain.", start=1.5, end=2, num_frames=56, **SMALL)
    assert lengths_of(edited) == [30, 24, 12] and told(edited.notes, "covers 1.42 to 2.12 s")
    assert torch.equal(videos(edited)[0][:, :, 10:15], videos(edited)[1][:, :, 5:10])
    assert not torch.equal(videos(edited)[1], videos(chain)[1])
    assert lengths_of(chain.without_clip(1).joined(chain.only_clip(1))) == [24, 12, 30]
    health = chain.save(tmp_path / "a.mp4")["health"]
    assert [each["frames"] for each in health["segments"]] == [30, 24, 12]
    with pytest.raises(H3Error, match="An edit is as long as its source"):
        pipe.edit(chain, "Rain.", exact_seconds=1, **SMALL)
    with pytest.raises(H3Error, match="loop the video"):
        pipe.edit(chain.first_clips(2), "Rain.", loop=True, **SMALL)


def test_an_edit_sees_the_next_clip_and_not_the_spare_frames(chain):
    one, two = videos(chain)[:2]
    window = Timeline(Film(chain._film.segments[:2])).take(0, ClipShape(chain._film.canvas, 56))
    assert torch.equal(window.video, torch.cat([one[:, :, :12], two[:, :, 7:]], dim=2))


def test_colours_are_matched_on_the_frames_that_are_shared(chain, tmp_path):
    one, two = chain._film.segments[:2]
    video = two.latents.video.clone()
    video[:, :, :7] = one.latents.video[:, :, 5:12] - 0.4
    film = Film((one, replace(two, latents=two.latents._replace(video=video))))
    assert "brightness +10.2 levels" in delivered(film, tmp_path / "a.mp4", match_color=True)


def test_only_a_film_that_earlier_releases_would_play_wrongly_has_the_new_version(chain, tmp_path):
    whole = Film((Segment(random_latents()),))
    for film, version in (whole, "2"), (chain._film, "3"):
        save_film(film, tmp_path / "film")
        with safe_open(tmp_path / "film", "pt") as file:
            assert file.metadata()["format_version"] == version
        assert load_film(tmp_path / "film").frames == film.frames


@pytest.mark.slow
def test_a_batch_samples_again_only_the_clips_that_a_length_changes(pipe, tmp_path):
    def run(first, second, **keywords):
        rows = [
            {"prompt": "Kite.", "trim_to": first, "frames": 39},
            {"prompt": "Boat.", "exact_seconds": second},
        ]
        clips = pipe.batch(rows, tmp_path / "film.wav", overlap=5, **SMALL, **keywords)
        return [clip.status for clip in clips], ffprobe.samples(tmp_path / "film.wav").shape[1] / 32_000

    assert run(1.5, 0.5) == (["made", "made"], 2)
    assert run(1.5, 0.25) == (["rewritten", "rewritten"], 1.75)
    assert run(1.5, 0.25, trim_to=1.625) == (["rewritten", "rewritten"], 1.625)
    assert run(19 / 24, 0.25)[0] == ["unchanged", "made"]  # a whole group earlier, with the same overlap
    with pytest.raises(H3Error, match="both set its length"):
        pipe.batch([{"prompt": "Kite.", "trim_to": 1, "exact_seconds": 1}], tmp_path / "other.wav", **SMALL)


def test_lengths_that_cannot_be_made_are_refused():
    with pytest.raises(H3Error, match=r"Shot 2 .* gives 14\.25 s after an overlap of 20 frames"):
        placed([15, 15], 22)
    for seconds in 0, -1, float("nan"), 61:
        with pytest.raises(H3Error, match="out of range"):
            placed([seconds], 0)
    assert [shot.shape.frames for shot in placed([2, 6], 22)] == [107, 158]


@pytest.mark.slow
def test_on_the_demo_model_a_continuation_goes_on_from_the_last_frame_shown(tmp_path, monkeypatch):
    pipe = H3Pipeline.from_pretrained(DEMO_MODEL, resume=False)
    size = {"width": 96, "height": 64, "steps": 8, "exact_seconds": 2, "callback": lambda event: None}
    first = pipe.generate("A red ball moves right.", **size)

    def step():
        pipe.extend(first, "A red ball moves right.", seed=1, **size).save(tmp_path / "a.mkv")
        return watch(tmp_path / "a.mkv").steps[47]

    at_join, ending_of = step(), Seams.ending_of
    monkeypatch.setattr(Seams, "ending_of", lambda seams, before: ending_of(replace(seams, unshared=0), before))
    control = step()
    print(f"Step at the join: {at_join:.2f} px; from the last frame made: {control:.2f}")
    assert at_join <= LARGEST_STEP < control
