"""H3 Loader with the files that users hold."""

import shutil

import pytest
import torch

from comfyui_h3.h3.weights.kinds import Layout
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.tiny import write_tiny
from comfyui_h3.harness.graphs import clip_graph, node, saving_video
from support import model_files as files
from support.compare import assert_matches
from support.loras import random_lora, write_lora
from support.model_files import SINGLE_FILES
from support.renders import command_line_latents, server_latents

REF2VA = files.REFERENCE_DIT.partition("/")[2]


@pytest.fixture(scope="module")
def models(server, tmp_path_factory):
    """Reached by the server through its extra_model_paths.yaml."""
    folder = files.write_default_set(tmp_path_factory.mktemp("默认 set") / "models")
    shutil.copytree(folder, server.extra_models, dirs_exist_ok=True)
    write_tiny(server.base / "models/diffusers/original", layout=Layout.ORIGINAL)
    return folder


def test_the_default_quantised_set_gives_the_command_lines_latents(server, models, tmp_path):
    ours = server_latents(server, clip_graph(loader=SINGLE_FILES, **saving_video()))
    assert_matches(ours, command_line_latents(models, tmp_path), 1e-4, server_latents(server, clip_graph()))


def test_a_lora_gives_the_command_lines_latents(server, models, tmp_path):
    path = server.base / "models/loras/minimax_h3_fl2v_turbo_4step_v1.0_768p.safetensors"
    path.parent.mkdir(exist_ok=True)
    write_lora(path, random_lora(open_dit(models / files.DIT).build(torch.float32), only="mlp"))
    lora = node("H3PackLora", model=["loader", 0], lora_name=path.name, strength=0.8)
    graph = clip_graph(loader=SINGLE_FILES, lora=lora, sampler={"model": ["lora", 0], "steps": 0})
    assert server.watch(graph).steps() == [1, 2, 3, 4]
    expected = command_line_latents(models, tmp_path, lora=f"{path}:0.8", steps=None)
    without = server_latents(server, clip_graph(loader=SINGLE_FILES, sampler={"steps": 4}))
    assert_matches(server_latents(server, graph), expected, 1e-4, without)


def test_the_original_layout_gives_the_same_clip(server, models):
    def latents(partition):
        loader = {"diffusion_model": f"diffusers/original/{partition}/transformer"}
        return server_latents(server, clip_graph(loader=loader, sampler={"allow_hybrid": True}))

    assert_matches(latents("FL2VA"), server_latents(server, clip_graph()), 1e-4, latents("Ref2VA"))


@pytest.mark.parametrize("loader", ["loader", "stock"])
def test_the_wrong_partition_is_refused_unless_it_is_a_hybrid(server, models, loader):
    def graph(**settings):
        return clip_graph(
            loader=SINGLE_FILES | {"diffusion_model": REF2VA},
            stock=node("UNETLoader", unet_name=REF2VA, weight_dtype="default"),
            sampler={"model": [loader, 0], "steps": 1, **settings},
        )

    run = server.attempt(graph())
    assert "needs FL2VA" in run.error
    assert not run.steps() and not run.steps("text") and "text" not in run.executed
    assert "as a hybrid" in server.run(graph(allow_hybrid=True)).notes("sampler")


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("h3_cut.safetensors", lambda whole: whole[:-100], "truncated"),
        ("h3_pointer.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("h3_page.safetensors", lambda _: b"<!DOCTYPE html><html></html>", "web page"),
        ("h3_q4.gguf", lambda _: b"GGUF\x03\0\0\0" + b"\xff" * 64, "damaged header"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(server, models, name, spoil, words):
    (server.extra_models / "diffusion_models" / name).write_bytes(spoil((models / files.DIT).read_bytes()))
    error = server.attempt(clip_graph(loader=SINGLE_FILES | {"diffusion_model": name})).error
    assert name in error and words in error


def test_each_list_offers_only_its_own_kind(server, models):
    offered = server.get("object_info/H3PackLoader")["H3PackLoader"]["input"]["required"]
    assert SINGLE_FILES["video_vae"] in offered["video_vae"][1]["options"]
    assert SINGLE_FILES["audio_vae"] not in offered["video_vae"][1]["options"]


def test_a_part_left_at_none_says_so_when_it_is_used(server, models):
    loader = SINGLE_FILES | {"diffusion_model": "none"}
    assert "diffusion_model is none" in server.attempt(clip_graph(loader=loader)).error
    stock = node("UNETLoader", unet_name=SINGLE_FILES["diffusion_model"], weight_dtype="default")
    server.run(clip_graph(loader=loader, stock=stock, sampler={"model": ["stock", 0], "steps": 1}))


def test_references_on_fl2va_are_refused_before_the_text_encoder_through_patches_and_a_refine(server, models):
    graph = clip_graph(
        loader=SINGLE_FILES,
        image=node("LoadImage", image="subject.png"),
        reference=node("H3PackReference", shot=["shot", 0], image=["image", 0], size="match", start_time=0),
        text={"shot": ["reference", 0], "prompt": "<Picture 1> is never encoded."},
        patched=node("ModelComputeDtype", model=["loader", 0], dtype="default"),
        sampler={"model": ["patched", 0]},
        probe={"value": ["refine", 1]},
    )
    inputs = {"clip": ["loader", 1], "vae": ["loader", 2], "audio_vae": ["loader", 3], "scale": 2}
    graph["refine"] = node("H3PackRefine", samples=["sampler", 0], positive=["conditioning", 0], **inputs)
    run = server.attempt(graph)
    assert "needs Ref2VA" in run.error and "text" not in run.executed
