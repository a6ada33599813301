"""H3-Image on a real server: against the command line, with stock nodes, and what it refuses."""

import shutil

import numpy as np
import pytest
from PIL import Image

from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.harness.graphs import FROM_FOLDER, PROMPT, clip_graph, node, saving_video
from comfyui_h3.harness.pictures import picture, saved
from support import h3_image
from support.command import h3
from support.compare import assert_matches

FOLDER = "diffusers/MiniMax-H3-Image"
DIT = f"{FOLDER}/transformer_diffusers"


@pytest.fixture(scope="module")
def folder(server, tiny, tmp_path_factory):
    copy = shutil.copytree(h3_image.folder_in(tiny, tmp_path_factory), server.base / "models" / FOLDER)
    yield copy
    shutil.rmtree(copy)


def picture_graph(shot=None, sampler=None, loader=None, **changes):
    """A draft, which is sampled at its own small size."""
    return clip_graph(
        loader={"diffusion_model": DIT} | (loader or {}),
        shot={"picture": True, "preset": "draft"} | (shot or {}),
        sampler={"steps": 0, "attention": "exact"} | (sampler or {}),
        **changes,
    )


def export(format):
    vaes = {"vae": ["loader", 2], "audio_vae": ["loader", 3]}
    return node("H3PackExport", samples=["sampler", 0], **vaes, filename_prefix="picture", format=format)


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def latent_of(server, graph):
    (latent,) = server.probed(server.run(graph), "probe").values()
    return latent


@pytest.mark.slow
@pytest.mark.parametrize("is_edit", [False, True], ids=["at the least area", "a draft with a reference"])
def test_the_canvas_gives_the_command_lines_picture(server, folder, tmp_path, is_edit):
    changes = {"shot": {"preset": "none"}}
    flags = ["--prompt", PROMPT, "--width", 96, "--height", 64, "--seed", 7, "--attention", "exact"]
    if is_edit:
        flags += ["--preset", "draft", "--reference", saved(picture(64, 64), server.base / "input/square.png")]
        changes = {
            "load": node("LoadImage", image="square.png"),
            "reference": node(
                "H3PackReference", shot=["shot", 0], size="match", start_time=0, image=["load", 0]
            ),
            "text": {"shot": ["reference", 0]},
        }
    changes["decode"] = node("H3PackDecodeImage", samples=["sampler", 0], vae=["loader", 2], frame=0)
    changes["save"] = node("SaveImage", images=["decode", 0], filename_prefix="picture")
    run = server.run(picture_graph(**changes, export=export("png (numbered frames)")))
    h3("generate", "--model", folder, *flags, "--save-latents", tmp_path / "latents", "-o", tmp_path / "a.png")
    latent, expected = server.probed(run, "probe")["video"], load_film(tmp_path / "latents").latents.video
    assert ("scaled to 96×64" in run.notes("text")) == (latent.shape[3:] != (4, 6)) == (not is_edit)
    assert_matches(latent, expected, 1e-4, latent.flip(-1))
    for name in "save", "export":
        ours = pixels(server.saved(run, name))
        assert_matches(ours, pixels(tmp_path / "a.png"), 1, 255 - ours)
    assert h3("check", server.saved(run, "export"))["settings"]["prompt"] == PROMPT


def test_the_stock_sampler_and_vae_decode_take_our_objects(server, folder):
    def stock(steps):
        inputs = {"model": ["loader", 0], "positive": ["conditioning", 0], "negative": ["conditioning", 0]}
        inputs |= {"latent_image": ["conditioning", 1], "sampler_name": "euler", "scheduler": "simple"}
        return picture_graph(**saving) | {
            "sampler": node("KSampler", **inputs, seed=7, steps=steps, cfg=1, denoise=1)
        }

    saving = {
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["loader", 2]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="stock"),
        "export": export("jpg (still)"),
    }
    ours = server.run(picture_graph(**saving))
    assert pixels(server.saved(ours, "save")).shape == pixels(server.saved(ours, "export")).shape == (64, 96, 3)
    # With no references, its noise for a seed is ours too.
    (expected,) = server.probed(ours, "probe").values()
    assert_matches(latent_of(server, stock(6)), expected, 1e-4, latent_of(server, stock(3)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shot": {"picture": False}}, "set picture on H3 Shot"),
        (
            {"loader": {"diffusion_model": clip_graph()["loader"]["inputs"]["diffusion_model"]}},
            "needs H3-Image",
        ),
        ({"sampler": {"steps": 8}}, "6 fixed steps"),
        ({**saving_video(), "probe": None}, "not for a .mp4"),
    ],
    ids=["frames", "h3", "steps", "video"],
)
def test_a_wrong_graph_is_refused_before_the_prompt_is_encoded(server, folder, changes, words):
    run = server.attempt(picture_graph(**changes, text={"prompt": "Never encoded."}))
    assert words in run.error and "text" not in run.executed


def test_another_loaders_picture_model_is_refused_before_the_prompt_is_encoded(
    server, folder, tmp_path_factory
):
    (file := server.base / "models" / h3_image.DIT).parent.mkdir(exist_ok=True)
    shutil.copy(h3_image.both_in(tmp_path_factory) / h3_image.DIT, file)
    try:
        stock = node("UNETLoader", unet_name=file.name, weight_dtype="default")
        graph = picture_graph(stock=stock, sampler={"model": ["stock", 0]}, text={"prompt": "Never encoded."})
        run = server.attempt(graph)
        assert "as H3 Loader's diffusion_model" in run.error and not {"text", "stock"} & set(run.executed)
    finally:
        file.unlink()


def test_the_loader_lists_h3s_files_first_and_refuses_a_mix(server, folder, tiny):
    other = shutil.copytree(tiny / "vae", server.base / "models/diffusers/Other-H3/vae")
    try:
        inputs = server.get("object_info/H3PackLoader")["H3PackLoader"]["input"]["required"]
        names = inputs["video_vae"][1]["options"]
        assert (
            names.index("diffusers/Other-H3/vae")
            < names.index(f"{FOLDER}/vae_diffusers")
            < names.index(FROM_FOLDER)
        )
        run = server.attempt(picture_graph(loader={"video_vae": "diffusers/Other-H3/vae"}))
        assert "belongs to H3's video model" in run.error
    finally:
        shutil.rmtree(other.parent)
