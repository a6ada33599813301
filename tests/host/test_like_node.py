"""Clips pass between the canvas and `like` by their files' settings."""

import shutil

import pytest

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.harness.graphs import node
from support.compare import distance, told
from support.examples import api_form, example_models, shrunk  # noqa: F401
from support.renders import SMALL_CLIP

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("example_models")]
QUIET = {"callback": lambda event: None}
TOLERANCE = 1e-4  # the canvas holds pictures as floats


def saving_latents(server, prompt, name):
    """Runs a template with H3 Save Latent in place of its own output."""
    (sampler,) = (key for key, each in prompt.items() if each["class_type"] == "H3PackSampler")
    prompt = {key: each for key, each in prompt.items() if each["class_type"] != "SaveVideo"}
    run = server.run(prompt | {"save": node("H3PackSaveLatent", samples=[sampler, 0], filename_prefix=name)})
    return run, next((server.base / "output").glob(f"{name}*.h3latent"))


def test_a_clip_from_the_canvas_is_made_again_with_its_media_from_the_input_folder(server, models):
    prompt = shrunk(api_form("references"))
    _, path = saving_latents(server, prompt, "from_the_canvas")
    film = load_film(path)
    assert all("digest" in entry for entry in film.settings["media"]) and film.settings["media"]
    assert {entry["role"] for entry in film.settings["weights"]} >= {"dit", "text_encoder", "video_vae"}
    for entry in film.settings["media"]:
        shutil.copy(server.base / "input" / entry["file"], path.parent)
    again = H3Pipeline.from_pretrained(models, resume=False).generate(like=path, **QUIET)
    assert distance(again.latents, film.latents) <= TOLERANCE and not told(again.notes, "other content")


def test_the_node_starts_from_a_clip_of_pythons_and_names_its_missing_media(server, models, tmp_path):
    inputs = server.base / "input"
    first = shutil.copy(inputs / "first_frame.png", inputs / "only_here.png")
    pipe = H3Pipeline.from_pretrained(models, resume=False)
    clip = pipe.generate("A kite.", first_frame=first, **SMALL_CLIP, **QUIET)
    clip.save(inputs / "from_python.mp4")
    prompt = api_form("like")
    prompt["8"]["inputs"]["file"] = "from_python.mp4"
    run, path = saving_latents(server, prompt, "like_pythons")
    assert distance(load_film(path).latents, clip.latents) <= TOLERANCE
    assert "Its model was" in run.notes("2") and "one bare line" in run.notes("3")

    first.unlink()
    prompt["8"]["inputs"]["file"] = shutil.copy(inputs / "from_python.mp4", inputs / "again.mp4").name
    assert "It had only_here.png as the first frame." in server.attempt(prompt).error
    for name in "from_python.mp4", "again.mp4":
        (inputs / name).unlink()
