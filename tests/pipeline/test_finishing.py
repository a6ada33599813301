"""From a draft to a finished clip: the presets, Refine with the upscaler, any video, and the open 2K stage."""

import shutil

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Error, H3Pipeline, Trim
from comfyui_h3.h3.diffusion.geometry import Canvas
from comfyui_h3.h3.diffusion.schedule import Recipe
from comfyui_h3.h3.pipeline.placements.finish import Finish
from comfyui_h3.h3.pipeline.sample.settling import settle
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.parts import DiTPart
from comfyui_h3.h3.weights.upscaler import open_upscaler
from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture, saved
from support import ffprobe
from support.compare import assert_matches, distance, told
from support.forwards import watching_forwards
from support.loras import random_lora, write_lora
from support.networks import dit
from support.upscalers import UPSCALER, write_upscaler

DRAFT = {"width": 64, "height": 32, "num_frames": 22, "allow_untrained_length": True, "steps": 1}
CPU = torch.device("cpu")
EIGHT, PIKA = Recipe("turbo", 8), Recipe("Pika", 6, (1, 0.75, 0.5, 0.25, 0.1, 0.04, 0), solver="renoise")


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("upscaled") / "model")
    write_upscaler(folder / UPSCALER)
    return folder


@pytest.fixture(scope="module")
def pipe(folder):
    return H3Pipeline.from_pretrained(folder, resume=False)


@pytest.fixture(scope="module")
def two_k(folder):
    lora = write_lora(folder.parent / "open_h3_regenerate_2k_lora.safetensors", random_lora(dit(folder)))
    return H3Pipeline.from_pretrained(folder, loras=[lora], resume=False)


@pytest.fixture(scope="module")
def draft(pipe):
    return pipe.generate("A kite.", **DRAFT, preset="draft")


def noised(clean, sigma, seed=0):
    return torch.lerp(clean, torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed)), sigma)


def upscaled(folder, video, cells=(4, 8)):
    return open_upscaler(folder / UPSCALER).load(CPU, torch.float32)(video, cells)


@pytest.mark.parametrize(
    ("preset", "options", "recipe", "has_upscaler", "expected"),
    [
        (None, {}, EIGHT, True, ("1344×768", 8, "euler", None, "exact")),
        ("draft", {}, EIGHT, True, ("672×384", 8, "euler", None, "int8")),
        ("draft", {}, Recipe(), True, ("672×384", 11, "adams", None, "int8")),
        ("draft", {"steps": 9, "attention": "exact"}, Recipe(), True, ("672×384", 9, "euler", None, "exact")),
        ("draft", {"solver": "adams"}, Recipe(), True, ("672×384", 11, "adams", None, "int8")),
        ("fast", {}, EIGHT, True, ("1344×768", 8, "euler", 6, "sparse")),
        ("fast", {}, EIGHT, False, ("1344×768", 8, "euler", None, "sparse")),
        ("fast", {"low_res_steps": 0}, EIGHT, True, ("1344×768", 8, "euler", None, "sparse")),
        ("fast", {}, Recipe(), True, ("1344×768", 20, "euler", 15, "sparse")),
        ("fast", {}, Recipe("turbo", 4), True, ("1344×768", 4, "euler", 2, "sparse")),
        ("fast", {}, PIKA, True, ("1344×768", 6, "renoise", 3, "sparse")),
    ],
)
def test_a_preset_chooses_only_what_is_open_and_says_so(preset, options, recipe, has_upscaler, expected):
    notes, shot = [], plan_shot(preset=preset)
    chosen = settle(options, recipe, shot, has_upscaler, True, notes.append)
    canvas = str(shot.shape.canvas)
    assert (canvas, chosen.steps, chosen.solver, chosen.low_res_steps, chosen.attention) == expected
    merged = "LoRAs exact" if expected[-1] == "exact" else "LoRAs merged"
    assert told(notes, f"The {preset} preset", canvas, f"{chosen.steps} ", chosen.attention, merged) == bool(
        preset
    )
    assert told(notes, "latent_upscale_models") == (not has_upscaler)


def test_a_draft_is_finished_at_twice_the_sides_from_the_upscalers_latent_in_few_steps(pipe, folder, draft):
    with watching_forwards() as seen:
        clip = pipe.refine(draft)
    assert [each.size for each in seen] == [(128, 64)] * 4 and seen[0].sigmas.video == pytest.approx(0.75)
    with watching_forwards() as pixels:
        pipe.refine(draft, upscaler="none", steps=1)
    expected = noised(upscaled(folder, draft.latents.video), 0.75)
    assert_matches(seen[0].latents.video, expected, 1e-5, control=pixels[0].latents.video)
    assert distance(clip.latents.audio, draft.latents.audio) == 0
    assert told(clip.notes, "64×32 is enlarged to 128×64 by upscaler.safetensors")
    assert told(clip.notes, "4 steps at a denoise of 0.2")
    assert (clip.settings["upscaler"], clip.settings["refine"]["source"]) == (
        "upscaler.safetensors",
        draft.settings,
    )


def test_a_draft_and_its_finish_share_one_load_of_the_model(folder, monkeypatch):
    pipe, loads, load = H3Pipeline.from_pretrained(folder, resume=False), [], DiTPart.load
    monkeypatch.setattr(DiTPart, "load", lambda *given: loads.append(1) or load(*given))
    pipe.refine(pipe.generate("A kite.", **DRAFT, preset="draft"), steps=1)
    assert len(loads) == 1


def test_a_size_takes_the_place_of_the_scale(pipe, draft):
    clip = pipe.refine(draft, width=192, steps=1)
    assert (clip.width, clip.height) == (192, 96) and not told(clip.notes, "the picture gets")
    assert told(
        pipe.refine(draft, width=96, height=32, steps=1).notes, "96×32 has another shape", "50.0% wider"
    )
    for keywords, words in [
        ({"width": 128, "scale": 2}, "Give one"),
        ({"width": 100}, "96 or 128"),
        ({"width": 32}, "smaller than the source's 64×32"),
        ({"width": 320}, "1 to 4 times"),
        ({"preset": "draft"}, "makes none"),
    ]:
        with pytest.raises(H3Error, match=words):
            pipe.refine(draft, **keywords)


def test_each_clip_of_a_film_goes_on_from_the_finished_clip_before(pipe, draft):
    film = pipe.extend(draft, "Rain.", overlap=5, **DRAFT)
    with watching_forwards() as seen:
        finished = pipe.refine(film, steps=1)
    assert [clip["join"] for clip in finished.clips] == [None, "continuation"] and finished.width == 128
    assert distance(seen[1].conditions[0].video, finished.first_clips(1).latents.video[:, :, -2:]) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("upscaler", ["auto", "none"])
def test_any_video_keeps_its_rate_length_and_sound(pipe, tmp_path, upscaler):
    write_video(tmp_path / "a.mp4", footage(20, 70, 36), 25, sound=tone(0.8))
    with pytest.raises(H3Error, match="Give a prompt"):
        pipe.refine(tmp_path / "a.mp4")
    with watching_forwards() as seen:
        clip = pipe.refine(tmp_path / "a.mp4", "A kite.", scale=2, steps=1, upscaler=upscaler)
    assert (clip.width, clip.height, clip.fps, clip.num_frames) == (140, 72, 25, 20)
    assert seen[0].size == (128, 64) and seen[0].sigmas.video == pytest.approx(0.75)
    assert not seen[0].masks.audio.any() and told(clip.notes, "through pixels") == (upscaler == "none")
    clip.save(tmp_path / "b.mp4")
    again = pipe.edit(tmp_path / "b.mp4", "A kite.", keep="sound", **DRAFT)
    assert (again.width, again.height, again.fps, again.num_frames) == (140, 72, 25, 20)
    assert np.abs(again.sound - clip.sound).max() < 1e-4 < clip.sound.std() / 100


@pytest.mark.slow
def test_a_video_keeps_its_timecode_and_the_very_samples_of_each_track(pipe, tmp_path):
    source, result = tmp_path / "a.mov", tmp_path / "b.mov"
    inputs = "testsrc2=s=64x32:r=50:d=0.4", "sine=300:r=48000:d=0.4", "sine=500:r=48000:d=0.4"
    options = "-map 0 -map 1 -map 2 -pix_fmt yuv420p -c:a pcm_s16le -timecode 01:02:03:04"
    ffprobe.ffmpeg(*(part for each in inputs for part in ("-f", "lavfi", "-i", each)), *options.split(), source)
    clip = pipe.refine(source, "A kite.", width=96, height=64, steps=1)
    clip.save(result)
    assert "no sound" not in "".join(clip.health.lines())
    (stream,) = ffprobe.streams(result, "video")
    assert (stream["width"], stream["height"], stream["avg_frame_rate"]) == (96, 64, "50/1")
    assert (stream["nb_frames"], stream["tags"]["timecode"]) == ("20", "01:02:03:04")
    for track in 0, 1:
        assert np.array_equal(ffprobe.samples(result, track), ffprobe.samples(source, track))
    assert told(clip.notes, "one frame in 2, and those between are interpolated")
    assert told(clip.notes, "96×64 at 50 fps, with its own sound") and told(clip.notes, "25.0% narrower")


@pytest.mark.slow
def test_a_video_is_on_record_as_refined_and_is_told_what_it_lacks(pipe, tmp_path):
    draft = pipe.generate("A kite.", **DRAFT, first_frame=picture(64, 32))
    draft.save(tmp_path / "a.mp4")
    clip = pipe.refine(tmp_path / "a.mp4", scale=2, steps=1)
    assert clip.settings["upscaler"] == "upscaler.safetensors"
    assert clip.settings["refine"]["source"] == draft.settings
    assert "edit" not in clip.settings and told(clip.notes, "refined without", "a first frame")


@pytest.mark.slow
@pytest.mark.parametrize("work", ["bridge", "edit", "widen"])
def test_a_result_over_footage_is_refined_as_a_video_and_with_a_prompt_for_all_of_it(pipe, tmp_path, work):
    video = write_video(tmp_path / "a.mp4", footage(22, 64, 32))
    small = {"allow_untrained_length": True, "steps": 1}
    if work == "bridge":
        clip = pipe.bridge(video, video, "Rain.", seconds=0.2, overlap=5, **small)
    else:
        asked = {"start": 0.7} if work == "edit" else {"widen": "3:1"}
        clip = pipe.edit(video, "Rain.", num_frames=22, **asked, **small)
    with pytest.raises(H3Error, match="Save the video, and refine that"):
        pipe.refine(clip)
    clip.save(path := tmp_path / "b.mp4")
    if work == "widen":  # whose prompt is for all of it
        clip.save_latents(tmp_path / "latents")
        with pytest.raises(H3Error, match="Refine the saved video instead"):
            pipe.refine(tmp_path / "latents")
        finished = pipe.refine(path, scale=1, steps=1)
        assert (finished.width, finished.num_frames, finished.settings["prompt"]) == (96, 22, "Rain.")
    else:
        with pytest.raises(H3Error, match="does not record one prompt for all of it"):
            pipe.refine(path)


def test_a_bridged_film_keeps_both_joins(pipe, draft):
    film = pipe.bridge(draft, draft, "Rain.", seconds=0.5, overlap=5, allow_untrained_length=True, steps=1)
    with watching_forwards() as seen:
        finished = pipe.refine(film, scale=2, steps=1)
    assert finished.clips == [clip | {"seed": number} for number, clip in enumerate(film.clips)]
    assert [[condition.frame for condition in each.conditions] for each in seen] == [[], [0], [0]]
    for before, each in zip(finished._film.segments, seen[1:], strict=False):
        shared = before.latents.video[:, :, -2:]
        assert_matches(each.conditions[0].video, shared, 0.01, control=before.latents.video[:, :, :2])


def test_a_video_of_ours_brings_its_prompt_and_asks_for_its_references(pipe, draft, tmp_path):
    draft.save(tmp_path / "a.mp4")
    clip = pipe.refine(tmp_path / "a.mp4", steps=1)
    assert (clip.width, clip.settings["prompt"]) == (128, "A kite.")
    pipe.generate("<Picture 1> flies.", **DRAFT, references=[picture(64, 32)]).save(tmp_path / "b.mp4")
    with pytest.raises(H3Error, match="give them again"):
        pipe.refine(tmp_path / "b.mp4")


def test_the_2k_stage_sees_no_media_and_hears_silence_and_the_sound_comes_back(pipe, two_k, folder):
    draft = pipe.generate("A kite.", **DRAFT, first_frame=picture(64, 32))
    film = pipe.extend(draft, "Rain.", overlap=5, **DRAFT)
    with watching_forwards() as seen:
        finished = two_k.refine(film, scale=2)
    assert [each.sigmas.video for each in seen] == pytest.approx([0.909375, 6 / 7, 2 / 3] * 2)
    silence = CheckpointFolder(folder).audio_vae().load(CPU).encode(torch.zeros(2, 37 * 800))
    for each in seen:
        assert not each.conditions and not each.masks.audio.any()
        assert_matches(each.latents.audio, silence, 1e-6, control=draft.latents.audio)
    assert distance(seen[0].latents.video, noised(upscaled(folder, draft.latents.video), 0.909375)) < 1e-5
    first = finished.first_clips(1).latents
    assert distance(finished.latents.video[:, :, :2], first.video[:, :, -2:]) == 0
    assert distance((first.audio, finished.latents.audio), (draft.latents.audio, film.latents.audio)) == 0


def test_the_2k_stage_hears_silence_under_a_video_too(two_k, folder, tmp_path):
    write_video(tmp_path / "a.mp4", footage(20, 64, 32), sound=tone(0.8))
    with watching_forwards() as seen:
        clip = two_k.refine(tmp_path / "a.mp4", "A kite.", scale=2, steps=2)
    assert [each.sigmas.video for each in seen] == pytest.approx([0.7, 0.494], abs=1e-3)
    sounds = seen[0].latents.audio
    silence = CheckpointFolder(folder).audio_vae().load(CPU).encode(torch.zeros(2, sounds.shape[-1] * 800))
    assert distance(sounds, silence) < 1e-6 and clip.sound.std() > 0.05


def test_the_2k_lora_outside_refine_says_that_it_keeps_the_old_picture(two_k, draft):
    assert told(two_k.redo(draft, 1, seed=3, steps=2).notes, "only finishes a clip", "denoise of 0.28")


def test_the_2k_stage_has_its_own_size_and_needs_the_upscaler(two_k, folder, draft):
    finish = Finish(upscaler=open_upscaler(folder / UPSCALER), is_2k=True)
    for own, expected in ((1344, 768), (2560, 1440)), ((384, 672), (1440, 2560)), ((768, 768), (1920, 1920)):
        assert finish.canvas(Canvas(*own), {}, print) == Canvas(*expected)
    with pytest.raises(H3Error, match="latent_upscale_models"):
        two_k.refine(draft, upscaler="none")
    with pytest.raises(H3Error, match="without keyframes"):
        two_k.refine(draft, scale=2, first_frame=picture(64, 32))


@pytest.mark.slow
def test_a_batchs_draft_is_finished_from_its_latents_with_its_prompt_and_media(pipe, tmp_path):
    face, song = saved(picture(64, 32), tmp_path / "face.png"), tmp_path / "song.wav"
    write_sound(song, tone(2), 32_000, "pcm_s16le")
    media = {"references": [face], "guides": [(face, 3)]}
    rows = ["Rain.", {"prompt": "<Picture 1> sings.", **media, "soundtrack": Trim(song, 0.5)}]
    made = pipe.batch(rows, tmp_path / "drafts", **DRAFT, preset="draft", seeds="4,5")
    draft = pipe.generate(**rows[1], **DRAFT, preset="draft", seed=5)
    finished, control = (pipe.refine(made[index].output, steps=1) for index in (3, 2))
    expected = pipe.refine(draft, steps=1, **media)
    assert_matches(finished.latents.video, expected.latents.video, 0, control=control.latents.video)
    assert np.array_equal(finished.sound, expected.sound) and finished.width == 128

    saved(picture(64, 32, seed=3), face)
    with pytest.raises(H3Error, match=r"face\.png, which has changed"):
        pipe.refine(made[3].output)
    bare = pipe.refine(made[3].output, steps=1, drop_media=True)
    assert told(bare.notes, "refined without") and np.array_equal(bare.sound, expected.sound)


@pytest.mark.slow
def test_a_batchs_draft_takes_a_typed_reference_size_and_tells_how_it_was_saved(pipe, tmp_path):
    row = {"prompt": "<Picture 1> sings.", "references": [saved(picture(256, 128), tmp_path / "face.png")]}
    (made,) = pipe.batch([row], tmp_path / "drafts", **DRAFT, trim_to=0.5)
    with watching_forwards() as seen:
        clips = [pipe.refine(made.output, scale=2, steps=1, reference_size=size) for size in ("match", "max")]
    assert [each.conditions[0].video.shape[-1] for each in seen] == [8, 16]
    assert not told(clips[1].notes, "is not used") and told(clips[1].notes, "was saved with trim_to 0.5")


def test_a_batchs_film_is_finished_with_its_joins_and_each_rows_own_media(pipe, tmp_path):
    face = saved(picture(64, 32), tmp_path / "face.png")
    rows = [{"prompt": "A kite.", "first_frame": face}, {"prompt": "Rain.", "overlap": 5}]
    rows.append({"prompt": "<Picture 1> waves.", "references": [face], "trim_to": 0.5})
    pipe.batch(rows, tmp_path / "film.mp4", **DRAFT)
    with watching_forwards() as seen:
        finished = pipe.refine(tmp_path / "film.mp4", scale=2, steps=1)
    assert [[condition.frame for condition in each.conditions] for each in seen] == [[0], [0], [None]]
    joins = [(clip["join"], clip["frames"]) for clip in finished.clips]
    assert joins == [(None, 22), ("continuation", 17), ("cut", 12)] and finished.width == 128


@pytest.mark.slow
def test_a_finish_without_the_drafts_lora_says_so(pipe, folder, tmp_path):
    lora = write_lora(tmp_path / "style.safetensors", random_lora(dit(folder)))
    styled = H3Pipeline.from_pretrained(folder, loras=[lora], resume=False)
    draft = styled.generate("A kite.", **DRAFT)
    draft.save(video := tmp_path / "a.mp4")
    for source in draft, video:
        notes = [each.refine(source, steps=1).notes for each in (pipe, styled)]
        assert [told(each, "made with style.safetensors") for each in notes] == [True, False]
