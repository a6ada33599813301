"""`like`: a clip made again from the settings in its file."""

import json
import shutil
from dataclasses import replace

import pytest

from comfyui_h3 import H3Error, H3Pipeline, Trim
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.h3.pipeline.remake.record import media_digest
from comfyui_h3.h3.pipeline.sample.local_engine import LocalEngine
from comfyui_h3.h3.weights.parts import DiTPart
from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.compare import CONTROL_MARGIN, LEAST_TOLERANCE, distance, told
from support.interface import KEPT
from support.loras import random_lora, write_lora
from support.networks import dit
from support.upscalers import write_upscaler

QUIET = {"callback": lambda event: None}
SHORT = {"num_frames": 22, "allow_untrained_length": True, "steps": 1, **QUIET}
NO_LENGTH = {"num_frames": None}
SMALL = {"width": 32, "height": 32, **SHORT}
PROMPT = "<Picture 3> dances to <Audio 1>."
FAR = CONTROL_MARGIN * LEAST_TOLERANCE


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    """A folder with a finished clip of keyframes, references, a guide and a LoRA, and all that made it."""
    folder = tmp_path_factory.mktemp("project")
    (media := folder / "素材").mkdir()
    for seed, name in enumerate(["first", "last", "face", "other"]):
        picture(64, 32, seed).save(media / f"{name}.png")
    write_sound(media / "voice.wav", tone(1.5))
    write_video(media / "clip.mp4", footage(39, 32, 32), sound=tone(39 / 24))
    write_lora(folder / "style.safetensors", random_lora(dit(tiny)))
    write_upscaler(folder / "upscaler.safetensors")
    given = {
        "first_frame": media / "first.png",
        "last_frame": media / "last.png",
        "references": [media / "face.png", Trim(media / "voice.wav", 0.5)],
        "guides": [(media / "other.png", 3)],
        "reference_size": "max",
        **QUIET,
    }
    pipe = H3Pipeline.from_pretrained(tiny, loras=[(folder / "style.safetensors", 0.7)], resume=False)
    draft = pipe.generate(PROMPT, width=64, height=32, num_frames=5, steps=2, solver="adams", seed=5, **given)
    clip = pipe.refine(draft, scale=2, steps=1, seed=6, upscaler=folder / "upscaler.safetensors", **given)
    clip.save(folder / "clip.mp4", fps=30)
    clip.save_latents(folder / "clip.h3latent")
    return folder


def streams(film):
    return [stream for segment in film.segments for stream in segment.latents]


def assert_made_again(pipe, clip, path):
    clip.save(path) if path.suffix else clip.save_latents(path)
    again = pipe.generate(like=path, **QUIET)
    assert distance(streams(again._film), streams(clip._film)) == 0
    assert told(again.notes, "bit for bit") and again.num_frames == clip.num_frames


def test_the_command_makes_a_finished_clip_again_from_its_video_alone(tiny, project, tmp_path, monkeypatch):
    moved = shutil.copytree(project, tmp_path / "moved")
    outputs = "-o", tmp_path / "again.mp4", "--save-latents", tmp_path / "again"
    result = h3("generate", "--model", tiny, "--no-resume", "--like", moved / "clip.mp4", *outputs)
    assert distance(load_film(tmp_path / "again").latents, load_film(project / "clip.h3latent").latents) == 0
    assert told(result["notes"], "bit for bit") and not told(result["notes"], "Warning", "made with")
    assert (result["fps"], result["loras"]) == (30, [["style.safetensors", 0.7]])
    monkeypatch.delattr(LocalEngine, "run")
    for own in moved / "素材/face.png", moved / "clip.mp4":
        assert "would overwrite" in refusal(
            "generate", "--model", tiny, "--like", moved / "clip.mp4", "-o", own
        )


def test_the_settings_name_every_file_by_its_digest_and_no_folder(project, tiny):
    settings = load_film(project / "clip.h3latent").settings
    for each in settings, settings["refine"]["source"]:
        assert [entry["file"] for entry in each["media"]] == [
            *("first.png", "last.png", "other.png", "face.png", "voice.wav")
        ]
        assert {"dit", "text_encoder", "video_vae", "audio_vae", "lora"} <= {e["role"] for e in each["weights"]}
        digests = [entry["digest"] for entry in each["media"] + each["weights"]]
        assert len(set(digests)) == len(digests) and each["pack_version"].startswith("0.")
    assert not any(
        name in json.dumps(settings, ensure_ascii=False) for name in ("素材", project.name, tiny.name)
    )


def test_what_is_given_wins_even_at_its_default_and_the_finish_follows(tiny, pipe, project, tmp_path):
    like, old = project / "clip.h3latent", load_film(project / "clip.h3latent")
    other = pipe.generate(like=like, seed=0, reference_size="match", upscaler="none", **QUIET)
    assert (other.settings["media"][3]["size"], other.settings["upscaler"]) == ("match", "none")
    assert other.settings["refine"]["source"]["seed"] == 0
    assert distance(other.latents.video, old.latents.video) > FAR and not told(other.notes, "The latents")
    changes = "--seed=0", "--width=32", f"--prompt=Now {PROMPT}", "--first-frame", project / "素材/other.png"
    result = h3("generate", "--model", tiny, "--like", like, *changes, "-o", tmp_path / "other.png")
    draft = result["refine"]["source"]
    assert (draft["seed"], result["width"], result["prompt"]) == (0, 64, f"Now {PROMPT}")
    assert [each["media"][0]["file"] for each in (draft, result)] == ["other.png"] * 2


def test_all_that_is_missing_is_named_before_any_sampling(tiny, pipe, project, tmp_path, monkeypatch):
    moved = shutil.copytree(project, tmp_path / "moved")
    (moved / "素材/first.png").rename(tmp_path / "renamed.png")
    shutil.copy(moved / "素材/other.png", moved / "素材/face.png")
    with monkeypatch.context() as patched:
        patched.delattr(LocalEngine, "run")
        with pytest.raises(H3Error, match=r"(?s)first\.png as the first frame.*face\.png has other content"):
            pipe.generate(like=moved / "clip.mp4", **QUIET)
        (moved / "style.safetensors").rename(tmp_path / "mine.safetensors")
        with pytest.raises(H3Error, match=r"LoRAs, which are not at hand: style\.safetensors"):
            pipe.generate(like=moved / "clip.mp4", **QUIET)
    given = {"first_frame": tmp_path / "renamed.png", "references": [project / "素材/face.png"]}
    with_lora = H3Pipeline.from_pretrained(tiny, loras=[(tmp_path / "mine.safetensors", 0.7)], resume=False)
    assert told(with_lora.generate(like=moved / "clip.mp4", **given, **QUIET).notes, "bit for bit")


def test_media_from_memory_must_be_given_again_and_other_weights_are_named(pipe, tmp_path):
    clip = pipe.generate("A kite.", first_frame=picture(32, 32), **SMALL | {"num_frames": 5})
    settings = clip.settings
    settings["weights"][0]["digest"] = "0" * 16
    save_film(replace(clip._film, settings=settings), tmp_path / "clip")
    with pytest.raises(H3Error, match="the first frame that came from no file"):
        pipe.generate(like=tmp_path / "clip", **QUIET)
    again = pipe.generate(like=tmp_path / "clip", first_frame=picture(32, 32), **QUIET)
    assert distance(again.latents, clip.latents) == 0
    assert told(again.notes, "Warning", "transformer here has other content")


@pytest.mark.slow
def test_a_film_is_made_again_through_every_kind_of_pass(pipe, project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    song = {"soundtrack": "素材/voice.wav", "soundtrack_start": 0.1}
    film = pipe.generate("One.", exact_seconds=1.5, **song, **SMALL)
    film = pipe.extend(film, "Two.", overlap=5, seed=1, **song, **SHORT | {"num_frames": 39})
    for seed in 2, 3:
        film = pipe.redo(film, 2, "Again.", seed=seed, steps=1, **QUIET)
    film = pipe.redo(film, 1, seed=4, denoise=0.5, steps=1, **QUIET)
    film = pipe.extend(film, "Three.", cut=True, seed=5, **SHORT)
    film = pipe.edit(film, "Rain.", end=0.5, seed=6, **SHORT)
    film = pipe.bridge(
        film, pipe.generate("Last.", **SMALL), "Between.", overlap=5, seconds=0.5, **SHORT | NO_LENGTH
    )
    assert_made_again(pipe, film, tmp_path / "film.mp4")
    assert_made_again(pipe, pipe.refine(film, scale=2, steps=1, **QUIET), tmp_path / "finished")
    for part in film.only_clip(2), film.with_clip(1, pipe.generate("New.", **SMALL)):
        with pytest.raises(H3Error, match="rests on a clip that they do not describe"):
            assert_made_again(pipe, part, tmp_path / "part")


def test_redoing_keeps_no_discarded_prompt_and_grows_the_settings_evenly(pipe, tmp_path):
    clip = pipe.generate("A secret.", first_frame=picture(32, 32), **SMALL | {"num_frames": 5})
    clip = pipe.redo(clip, 1, "Clean.", drop_media=True, steps=1, **QUIET)
    assert "secret" not in json.dumps(clip.settings)
    assert_made_again(pipe, clip, tmp_path / "clip")
    sizes = []
    for _ in range(3):
        clip = pipe.redo(clip, 1, denoise=0.5, steps=1, **QUIET)
        sizes.append(len(json.dumps(clip.settings)))
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0]


@pytest.mark.slow
def test_a_style_lora_keeps_the_steps_and_a_films_passes_load_their_model_once(
    tiny, pipe, project, tmp_path, monkeypatch
):
    styled = H3Pipeline.from_pretrained(tiny, loras=[project / "style.safetensors"], resume=False)
    pipe.generate("One.", solver="adams", **SMALL).save_latents(tmp_path / "plain")
    settings = styled.generate(like=tmp_path / "plain", **QUIET).settings
    assert (settings["steps"], settings["solver"], len(settings["loras"])) == (1, "adams", 1)

    styled.extend(styled.generate("One.", **SMALL), "Two.", overlap=5, **SHORT).save_latents(tmp_path / "film")
    loads, load = [], DiTPart.load
    monkeypatch.setattr(DiTPart, "load", lambda *given, **more: loads.append(1) or load(*given, **more))
    monkeypatch.chdir(project)
    assert told(pipe.generate(like=tmp_path / "film", **QUIET).notes, "bit for bit") and len(loads) == 1


def test_a_small_change_to_a_long_file_changes_its_digest(tmp_path):
    (tmp_path / "a").write_bytes(bytes(1 << 22))
    (tmp_path / "b").write_bytes(bytes(3_000_000) + b"1" + bytes((1 << 22) - 3_000_001))
    assert media_digest(tmp_path / "a") != media_digest(tmp_path / "b")


ON_A_VIDEO = {
    "edit": lambda pipe, video: pipe.edit(video, "Rain.", start=0.8, mask="mask.png", **SHORT),
    "widen": lambda pipe, video: pipe.edit(video, "Wide.", widen="4:1", **SHORT),
    "extend": lambda pipe, video: pipe.extend(video, "On.", overlap=5, **SMALL),
    "bridge": lambda pipe, video: pipe.bridge(video, video, "Round.", overlap=5, **SHORT),
    "refine": lambda pipe, video: pipe.refine(video, "Sharp.", scale=2, steps=1, **QUIET),
    "low_res": lambda pipe, _: pipe.generate("Go.", **SHORT | {"steps": 3}, width=64, low_res_steps=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("work", ON_A_VIDEO)
def test_other_work_is_made_again(pipe, project, work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(32, 32).convert("L").point(lambda level: 255).save("mask.png")
    video = shutil.copy(project / "素材/clip.mp4", tmp_path)
    assert_made_again(pipe, ON_A_VIDEO[work](pipe, video), tmp_path / "result.mp4")


def test_a_dry_run_counts_every_pass(tiny, pipe, project):
    whole = pipe.dry_run.generate(like=project / "clip.mp4", **QUIET)
    media = {"references": [project / "素材/face.png"], "drop_media": True}
    finish = pipe.dry_run.refine(project / "clip.h3latent", "<Picture 1>", scale=1, steps=1, **media, **QUIET)
    larger = pipe.dry_run.generate(like=project / "clip.mp4", steps=4, **QUIET)
    assert whole.rows == larger.rows > finish.rows and whole.tflop < larger.tflop


@pytest.mark.slow
def test_a_batchs_film_is_made_again(pipe, tmp_path):
    rows = ["One.", {"prompt": "Two.", "overlap": 5}, "Three."]
    pipe.batch(rows, tmp_path / "film.mp4", save_latents=tmp_path / "film", **SMALL)
    again = pipe.generate(like=tmp_path / "film.mp4", **QUIET)
    assert distance(streams(again._film), streams(load_film(tmp_path / "film"))) == 0


def test_the_first_releases_files_are_read_as_far_as_they_go(pipe):
    film = pipe.generate(like=KEPT / "film_v1.h3latent", **QUIET)
    assert [(clip["prompt"], clip["seed"]) for clip in film.clips] == [("A kite.", 0), ("A kite. 风筝", 7)]
    assert (film.width, film.height, film.num_frames) == (64, 32, 22) and told(film.notes, "earlier release")
    last = pipe.generate(like=KEPT / "clip_v1.mp4", width=32, height=32, num_frames=5, **QUIET)
    assert (last.settings["seed"], last.settings["steps"]) == (7, 2) and told(last.notes, "only the last")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"task": 3}, "damaged"),
        ({"media": [{"role": "reference"}]}, "came from no file"),
        ({"media": [{"role": "first_frame", "file": "../素材/first.png", "digest": ""}]}, "had first.png as"),
        ({"weights": [None]}, "damaged"),
        ({"seed": "x"}, "whole number"),
        ({"denoise": 0.5}, "another pack"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(pipe, project, tmp_path, damage, message):
    film = load_film(project / "clip.h3latent")
    plain = film.settings["refine"]["source"] | {"media": [], "weights": [], "loras": []}
    save_film(replace(film, settings=plain | damage), tmp_path / "damaged")
    with pytest.raises(H3Error, match=message):
        pipe.generate(like=tmp_path / "damaged", **QUIET)


def test_a_file_without_settings_and_a_command_without_a_prompt_are_refused(tiny, project, tmp_path):
    command = "generate", "--model", tiny, "-o", tmp_path / "out.mp4"
    for name in "clip.mp4", "face.png", "voice.wav":
        assert "holds no settings" in refusal(*command, "--like", project / "素材" / name)
    assert "--prompt" in refusal(*command)
