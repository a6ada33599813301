"""Films of several shots on the tiny model: cuts, redoing one clip, and refining them all."""

import av
import numpy as np
import pytest
import torch

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.diffusion.geometry import SAMPLE_RATE, Canvas, samples_in
from comfyui_h3.h3.media.film import Film, Segment, settings_of_clips
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.h3.pipeline.placements.finish import Finish
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import footage, hiss, write_video
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.compare import distance, told
from support.interface import KEPT

QUIET = {"steps": 1, "callback": lambda event: None}
SMALL = {"width": 64, "height": 32, "num_frames": 22, "allow_untrained_length": True, **QUIET}
SONG = hiss(4 * SAMPLE_RATE), SAMPLE_RATE


@pytest.fixture(scope="module")
def pipe(tiny, tmp_path_factory):
    return H3Pipeline.from_pretrained(tiny, state_dir=tmp_path_factory.mktemp("films"))


@pytest.fixture
def seen(monkeypatch):
    """The latents and the conditions of each forward. A clip takes one."""
    forwards, forward = [], DiT.forward
    monkeypatch.setattr(DiT, "forward", lambda *given: forwards.append((given[1], given[4])) or forward(*given))
    return forwards


def streams(clip):
    return [segment.latents for segment in clip._film.segments]


def changed(one, other):
    """The numbers of the clips that are not the same bits."""
    pairs = enumerate(zip(streams(one), streams(other), strict=True), start=1)
    return [n for n, (a, b) in pairs if not all(map(torch.equal, a, b))]


def cut_together(pipe, *prompts):
    film = pipe.generate(prompts[0], soundtrack=SONG, **SMALL)
    for seed, prompt in enumerate(prompts[1:], start=1):
        film = pipe.extend(film, prompt, cut=True, seed=seed, **SMALL)
    return film


def saved(folder, *overlaps, frames=56, prompts=True):
    segments = tuple(Segment(random_latents(frames=frames, seed=n), each) for n, each in enumerate(overlaps))
    records = [{"prompt": f"Shot {n}.", "seed": n} if prompts else {} for n in range(len(overlaps))]
    save_film(Film(segments, settings=settings_of_clips(records)), folder / "film")
    return folder / "film"


def test_a_new_prompt_between_cuts_samples_one_clip_also_from_the_saved_film_alone(pipe, tiny, tmp_path, seen):
    film = cut_together(pipe, "A pier.", "A tram.", "A market.", "A roof.")
    assert [conditions for _, conditions in seen] == [[]] * 4
    other = cut_together(pipe, "A pier.", "Snow falls.", "A market.", "A roof.")
    assert (len(seen), changed(film, other)) == (5, [2])

    film.save_latents(tmp_path / "film")
    flags = "--clip=2", "--prompt=Snow falls.", "--seed=1", "--steps=1", "--no-resume", f"--model={tiny}"
    h3("redo", tmp_path / "film", *flags, "-o", tmp_path / "a.wav", "--save-latents", tmp_path / "again")
    again = pipe.load(tmp_path / "again")
    assert (len(seen), changed(again, other), again.clips) == (6, [], other.clips)


def test_each_shot_is_made_against_its_own_part_of_the_song(pipe, tiny):
    film = cut_together(pipe, "A pier.", "A tram.", "A market.")
    vae = CheckpointFolder(tiny).audio_vae().load(torch.device("cpu"))
    parts = [torch.from_numpy(SONG[0][:, samples_in(at) : samples_in(at + 22)]) for at in (0, 22, 44)]
    heard = [vae.encode(torch.nn.functional.pad(part, (0, 37 * 800 - part.shape[1]))) for part in parts]
    assert distance([each.audio for each in streams(film)], heard) == 0 < distance(heard[1], heard[0]) - 0.1
    assert np.array_equal(film.sound, SONG[0][:, : samples_in(66)])


@pytest.mark.slow
def test_a_cut_takes_a_first_frame_and_follows_any_video(pipe, tiny, tmp_path, seen):
    video = write_video(tmp_path / "v.mp4", footage(25, 64, 32))
    picture(64, 32).save(tmp_path / "p.png")
    flags = "--prompt=Rain.", "--frames=22", "--allow-untrained-length", "--steps=1", f"--model={tiny}"
    command = "extend", video, *flags, "--megapixels=0.002", "-o", tmp_path / "a.mp4"
    assert h3(*command, "--cut", "--first-frame", tmp_path / "p.png")["frames"] == 47
    assert [condition.video.shape[2] for condition in seen[0][1]] == [1]
    assert "--cut" in refusal(*command, "--overlap=0")
    assert "nothing of" in refusal(*command, "--cut", "--new-part-only")
    with pytest.raises(H3Error, match="no sound as a reference"):
        pipe.extend(saved(tmp_path, 0), "<Audio 1>", cut=True, references=[SONG], **SMALL)


@pytest.mark.parametrize("frames", [None, 73], ids=["as long", "longer"])
def test_a_redone_clip_inside_a_continuation_holds_both_its_ends(pipe, tmp_path, seen, frames):
    film = pipe.load(saved(tmp_path, 0, 22, 5))
    result = pipe.redo(film, 2, "Rain.", num_frames=frames, allow_untrained_length=True, **QUIET)
    (before, old, _), (_, new, _) = streams(film), streams(result)
    assert (len(seen), changed(film, result), result.num_frames) == (
        1,
        [2],
        film.num_frames + 17 * bool(frames),
    )
    assert distance(new.video[:, :, :7], before.video[:, :, -7:]) == 0
    assert distance(new.audio[..., :36], before.audio[..., -36:]) == 0
    assert (
        distance([new.video[:, :, -2:], new.audio[..., -8:]], [old.video[:, :, -2:], old.audio[..., -8:]]) == 0
    )
    for stream, axis, free in (0, 2, slice(7, -2)), (1, 3, slice(37, -8)):
        made, given = (each[stream].movedim(axis, 0)[free].flatten(1) for each in (new, seen[0][0]))
        assert (made != given).any(1).all()
    assert [clip["prompt"] for clip in result.clips] == ["Shot 0.", "Rain.", "Shot 2."]
    assert told(result.notes, "start 0.71 s later") == bool(frames)


def test_a_redo_defaults_to_the_saved_prompt_and_can_vary_the_clip(pipe, tmp_path):
    film = pipe.load(saved(tmp_path, 0, 0, frames=22))
    anew, varied = (pipe.redo(film, 1, denoise=denoise, **QUIET) for denoise in (1, 0.01))
    assert anew.clips[0]["prompt"] == "Shot 0." and told(anew.notes, "may come out the same")
    near, far = (distance(streams(each)[0].video, streams(film)[0].video) for each in (varied, anew))
    assert 0 < 3 * near < far


def test_a_redone_loop_still_repeats_its_start_at_its_end(pipe, tmp_path):
    loop = pipe.edit(saved(tmp_path, 0, 5), "Rain.", loop=True, **SMALL | {"num_frames": 56})
    for number in 1, 2:
        first, last = streams(result := pipe.redo(loop, number, "Snow.", **QUIET))
        assert changed(loop, result) == [number] and result._film.loops
        assert distance(first.video[:, :, :2], last.video[:, :, -2:]) == 0


def test_what_cannot_be_redone_is_refused(pipe, tmp_path):
    def refused(film, number, prompt="Rain.", **keywords):
        with pytest.raises(H3Error) as error:
            pipe.redo(film, number, prompt, **QUIET | keywords)
        return str(error.value)

    film = saved(tmp_path, 0, 22, 22, frames=39, prompts=False)
    assert "leaves nothing" in refused(film, 2)
    assert "does not record the prompt" in refused(film, 1, None)
    assert "Remove the last frame" in refused(film, 1, last_frame=picture(64, 32))
    assert "Remove the first frame" in refused(film, 3, first_frame=picture(64, 32))
    assert "Remove the soundtrack" in refused(film, 3, soundtrack=SONG)
    assert "Keep the clip's length" in refused(film, 3, denoise=0.5, num_frames=107)
    assert "not a latents file" in refused(KEPT / "clip_v1.mp4", 1)


def test_an_edit_stays_between_two_cuts(pipe, tmp_path):
    film = pipe.load(saved(tmp_path, 0, 0, 22, 0))
    result = pipe.edit(film, "Rain.", start=2.33, end=3.04, **SMALL | {"num_frames": 56})
    old, new = streams(film)[1].video, streams(result)[1].video
    assert changed(film, result) == [2] and told(result.notes, "covers 2.33 to 3.04 s.")
    assert (old != new).movedim(2, 0).flatten(1).any(1).nonzero()[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert [clip["prompt"] for clip in result.clips] == [clip["prompt"] for clip in film.clips]
    with pytest.raises(H3Error, match=r"cut at 2\.33 s"):
        pipe.edit(film, "Rain.", start=2, end=3, **SMALL)
    with pytest.raises(H3Error, match="loop the video"):
        pipe.edit(film, "Rain.", loop=True, **SMALL)


@pytest.mark.slow
def test_a_whole_film_is_refined_clip_by_clip_with_its_sound_held(pipe, tiny, tmp_path, seen):
    film = pipe.load(path := saved(tmp_path, 0, 5, 0, frames=22))
    flags = "--scale=2", "--steps=1", f"--model={tiny}", "--save-latents", tmp_path / "larger"
    assert h3("refine", path, *flags, "-o", tmp_path / "a.mp4")["denoise"] == 0.2
    with av.open(tmp_path / "a.mp4") as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.width, stream.codec_context.height, stream.frames) == (128, 64, 61)
    larger = pipe.load(tmp_path / "larger")
    assert larger.clips == film.clips
    assert distance([each.audio for each in streams(larger)], [each.audio for each in streams(film)]) == 0
    assert [len(conditions) for _, conditions in seen] == [0, 1, 0]
    refined = streams(larger)[0].video
    assert distance(seen[1][1][0].video, refined[:, :, -2:]) < 0.01 < distance(seen[0][0].video, refined)


def test_refining_takes_a_films_media_again_and_says_what_is_missing(pipe, tmp_path, seen):
    segments = tuple(Segment(random_latents(32, 32, frames=22, seed=n), n * 5) for n in (0, 1))
    save_film(
        Film(segments, settings={"prompt": "Rain.", "earlier": [{"prompt": "<Picture 1>"}]}), tmp_path / "f"
    )
    media = {"guides": [(picture(32, 32), 30)], "last_frame": picture(32, 32)}
    result = pipe.refine(tmp_path / "f", scale=1, **media, **QUIET)
    assert [[condition.frame for condition in conditions] for _, conditions in seen] == [[], [0, 21, 13]]
    assert told(result.notes, "Clip 1 is refined without", "<Picture 1>")
    for film, keywords, words in [
        (tmp_path / "f", {"denoise": 1}, "throw away"),
        (tmp_path / "f", {"scale": 0.5}, "use 1 to 4"),
        (tmp_path / "f", {"guides": [(picture(96, 64), 39)]}, "0 to 38"),
        (saved(tmp_path, 0, prompts=False), {}, "Give a prompt"),
        (KEPT / "loop_v2.h3latent", {}, "loop the result"),
    ]:
        with pytest.raises(H3Error, match=words):
            pipe.refine(film, **keywords, **QUIET)


def test_a_scale_that_changes_the_shape_is_noted():
    notes = []
    assert Finish().canvas(Canvas(1344, 768), {}, notes.append) == Canvas(2016, 1152)
    assert not told(notes, "shape")
    assert Finish().canvas(Canvas(96, 64), {}, notes.append) == Canvas(128, 96)
    assert told(notes, "96×64 becomes 128×96", "11.1% narrower", "A scale of 2 keeps it")


def test_a_film_of_the_first_release_opens_extends_and_comes_apart(pipe):
    film, old = pipe.load(KEPT / "film_v1.h3latent"), load_film(KEPT / "film_v1.h3latent")
    longer = pipe.extend(film, "Rain.", overlap=5, **SMALL)
    assert [clip["join"] for clip in longer.clips] == [None, "continuation", "continuation"]
    assert [clip["prompt"] for clip in longer.clips[1:]] == [old.settings["prompt"], "Rain."]
    assert not changed(longer.first_clips(2), film) and longer.first_clips(2).num_frames == old.frames
    assert distance(streams(film.without_clip(1)), [old.latents]) == 0
    assert np.array_equal(film.only_clip(2).sound[:, :8000], old.soundtrack.samples)
    assert not changed(film.with_clip(2, film.only_clip(2)), film.first_clips(1).joined(film.only_clip(2)))
    assert changed(pipe.redo(film, 2, seed=1, **QUIET), film) == [2]
