"""Embeddings on the canvas: with our CLIP and a stock one, under our node and the stock ones."""

import shutil

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.graphs import clip_graph, node
from comfyui_h3.harness.pictures import as_frames, picture
from support.compare import assert_matches
from support.embeddings import write_embedding
from support.networks import CPU
from support.renders import command_line_latents, server_latents
from support.stages import call
from support.stock_objects import stock_clip


@pytest.fixture
def folder(comfyui):
    yield comfyui / "models/embeddings"
    shutil.rmtree(comfyui / "models/embeddings", ignore_errors=True)


def states(clip, prompt, **media):
    shot = call("shot.NewShot", width=96, height=64, num_frames=5, **media)[0]
    return call("conditioning.TextEncode", clip=clip, shot=shot, prompt=prompt)[0][0][0]


def test_our_clip_under_our_node_and_the_stock_one(folder, tiny):
    from nodes import CLIPTextEncode

    from comfyui_h3.nodes.host.clip import load_clip

    write_embedding(folder / "fire.safetensors")
    part = CheckpointFolder(tiny, embedding_folders=(folder,)).text_encoder()
    expected = part.encoder.encode(part.processor.process("A embedding:fire kite."), CPU, torch.float32)[None]
    clip = load_clip(CheckpointFolder(tiny).text_encoder())
    ours = states(clip, "A embedding:fire kite.")
    stock = CLIPTextEncode().encode(clip, "A embedding:fire kite.")[0][0][0]
    write_embedding(folder / "fire.safetensors", seed=1)
    other = states(clip, "A embedding:fire kite.")
    assert_matches((ours, stock), (expected, expected), 0, control=(other, other))
    with pytest.raises(H3Error, match="These are: fire"):
        CLIPTextEncode().encode(clip, "embedding:ice")


@pytest.mark.parametrize("has_picture", [False, True])
def test_a_stock_clip_gets_the_embedding_from_our_node(folder, has_picture):
    """An embedding made of the vectors of some words must give what those words give."""
    from safetensors.torch import save_file

    clip, media = stock_clip(), {"first_frame": as_frames(picture(96, 64))} if has_picture else {}
    clip.tokenizer.qwen3vl_32b.embedding_size = 32
    table = clip.cond_stage_model.qwen3vl_32b.transformer.get_input_embeddings().weight
    folder.mkdir(parents=True, exist_ok=True)
    for name in "red", "blue":
        ids = [token for token, _ in clip.tokenize(f"A {name} ")["qwen3vl_32b"][0]]
        save_file({"qwen3vl_32b": table[ids[:-1]].detach().clone()}, folder / f"{name}.safetensors")
    assert_matches(
        states(clip, "embedding:red , flying", **media),
        states(clip, "A red, flying", **media),
        1e-6,
        control=states(clip, "embedding:blue , flying", **media),
    )


def test_our_clip_takes_the_calls_of_newer_stock_nodes(comfyui, tiny):
    from comfyui_h3.nodes.host.clip import load_clip

    part = CheckpointFolder(tiny).text_encoder()
    clip, images = load_clip(part), [as_frames(picture(96, 64))]
    for options, label in ({}, "<Picture 1>: "), ({"picture_label": "Picture %d: "}, "Picture 1: "):
        (tokens,), expected = (
            clip.tokenize("A.", images=images, **options).values(),
            part.processor.text_ids(label),
        )
        assert tokens.ids[: len(expected)].tolist() == expected
    assert clip.load_model() is clip.patcher
    with pytest.raises(H3Error, match="Load CLIP"):
        clip.get_sd()


def test_an_unknown_name_is_refused_before_the_loader_runs(folder):
    from comfyui_h3.nodes.conditioning import TextEncode

    write_embedding(folder / "fire.safetensors")
    shot = call("shot.NewShot")[0]
    assert TextEncode.check_lazy_status(None, shot, "embedding:fire") == ["clip"]
    with pytest.raises(H3Error, match="These are: fire"):
        TextEncode.check_lazy_status(None, shot, "embedding:ice")


def test_a_changed_file_runs_the_node_again(folder):
    from comfyui_h3.nodes.conditioning import TextEncode

    def fingerprints():
        prompts = "embedding:fire", None, "A kite."  # a linked prompt is None
        return [TextEncode.fingerprint_inputs(clip=None, shot=None, prompt=prompt) for prompt in prompts]

    write_embedding(folder / "fire.safetensors")
    before = fingerprints()
    assert fingerprints() == before
    write_embedding(folder / "fire.safetensors", tokens=4)
    assert [now == was for now, was in zip(fingerprints(), before, strict=True)] == [False, False, True]


@pytest.mark.slow
def test_the_server_follows_the_file_and_equals_the_command_line(server, tiny, tmp_path):
    folder, prompt = server.base / "models/embeddings", "A embedding:fire kite."
    linked = clip_graph(words=node("PrimitiveString", value=prompt), text={"prompt": ["words", 0]})
    for seed, graph in enumerate([clip_graph(text={"prompt": prompt}), linked]):
        write_embedding(folder / "fire.safetensors", seed=seed)
        before = server_latents(server, graph)
        write_embedding(folder / "fire.safetensors", seed=seed + 2)
        expected = command_line_latents(tiny, tmp_path, prompt=prompt, embeddings=folder)
        assert_matches(server_latents(server, graph), expected, 1e-4, control=before)
