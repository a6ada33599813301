"""One model gives one clip, whichever layout holds it and however much of it fits the device."""

import shutil
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import av
import pytest
import torch
from einops import rearrange
from safetensors.torch import load_file

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.sampling import denoise, draw_noise
from comfyui_h3.h3.diffusion.schedule import SamplerSettings, sigma_schedule
from comfyui_h3.h3.models.dit import network
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.runtime import Runtime, prepare_resident
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import LocalEngine, sample
from comfyui_h3.h3.weights import residency, tiny_model
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.harness.pictures import picture
from support import model_files as files
from support.command import h3, refusal
from support.compare import assert_matches, distance
from support.model_files import int8, pruned, rewrite, single_file_tensors
from support.networks import CPU

SHAPE = ClipShape(Canvas(64, 32), 5)
TEXT = Text(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)), torch.full((4,), Tag.TEXT))
STEPS = 3


def sampled(part, wrap_hold=lambda prepare, dit: prepare, **context):
    job = Job(SamplerSettings(STEPS, shifts=part.shifts), TEXT, [], Latents.empty(SHAPE))
    own_runtime = LocalEngine._runtime

    def wrapped(engine, dit, low_memory):
        runtime = own_runtime(engine, dit, low_memory)
        return replace(runtime, prepare=wrap_hold(runtime.prepare, dit))

    with patch.object(LocalEngine, "_runtime", wrapped):
        return sample(Context(CPU, torch.float32, **context), part, job)


@torch.no_grad()
def sampled_whole(part, wrap_hold=lambda prepare, dit: prepare):
    """With every weight loaded, and no tables."""
    dit = part.load(CPU, torch.float32)
    runtime = Runtime(prepare=wrap_hold(prepare_resident, dit))
    text, noise = Text(dit.refine_text(TEXT.states, runtime), TEXT.tags), draw_noise(0, SHAPE, [])[1]
    return denoise(lambda *given: dit(*given, text, [], runtime), noise, sigma_schedule(STEPS, part.shifts))


def test_every_layout_and_a_mix_give_the_same_clip(tiny, original, models, tmp_path):
    def clip(*flags):
        request = ["--prompt=A kite.", "--width=64", "--height=32", "--frames=5", "--steps=2"]
        outputs = ["-o", tmp_path / "clip.mp4", "--save-latents", tmp_path / "clip.safetensors"]
        h3("generate", *request, "--first-frame", tmp_path / "first.png", *outputs, *flags)
        latents = load_file(tmp_path / "clip.safetensors")
        with av.open(tmp_path / "clip.mp4") as file:  # its streams, since its metadata names the model's file
            return [latents["video"].clone(), latents["audio"].clone()], [
                bytes(packet) for packet in file.demux()
            ]

    picture(64, 32).save(tmp_path / "first.png")
    (latents, movie), (misread, _) = clip("--model", tiny), clip("--model", original, "--qkv-order=stacked")
    mix = [tiny, "--dit", original / "FL2VA/transformer", "--text-encoder", models / files.QWEN]
    mix += ["--video-vae", original / "Ref2VA/video_vae/source/model.safetensors"]
    for flags in [original], [models], [*mix, "--audio-vae", models / files.AUDIO_VAE]:
        other_latents, other_movie = clip("--model", *flags)
        assert_matches(other_latents, latents, 1e-6, control=misread)
        assert other_movie == movie


def test_the_original_layout_keeps_each_heads_rows_together(original, models):
    name, block = "blocks.1.attn.qkv_proj.weight", tiny_model.DIT.block
    shards = {
        key: t
        for path in original.glob("FL2VA/transformer/*.safetensors")
        for key, t in load_file(path).items()
    }
    per_head = shards[name].view(block.heads, 3, block.head_dim, -1)
    stacked = load_file(models / files.DIT)[name].view(3, block.heads, block.head_dim, -1)
    assert torch.equal(per_head.transpose(0, 1), stacked)


def test_the_default_set_renders_from_a_models_folder(tmp_path):
    models = files.write_default_set(tmp_path / "模型 é" / "models")
    flags = ["--model", models, "--prompt=A kite.\nWind.", "--width=64", "--height=32", "--steps=1"]
    assert h3("generate", *flags, "-o", tmp_path / "still.png")["notes"] == []
    found = [(part["kind"], part["quantisation"]) for part in h3("inspect", models)["parts"]]
    assert found == [
        *[("dit", "int8_convrot")] * 2,
        ("text_encoder", "nvfp4"),
        ("video_vae", "int8_convrot"),
        ("audio_vae", None),
    ]


def test_a_per_head_single_file_needs_the_override(models, tmp_path):
    def per_head(tensors):
        fused = [name for name in tensors if name.endswith(("qkv_proj.weight", "qkv_proj.weight_scale"))]
        pattern, size = "(part head d) n -> (head part d) n", tiny_model.DIT.block.head_dim
        return tensors | {name: rearrange(tensors[name], pattern, part=3, d=size) for name in fused}

    stacked = rewrite(models / files.DIT, tmp_path / "stacked.safetensors", pruned, int8)
    path = rewrite(stacked, tmp_path / "converted.safetensors", per_head)
    assert_matches(
        sampled(open_dit(path, "per-head")), sampled(open_dit(stacked)), 1e-6, sampled(open_dit(path))
    )


def test_a_prefix_and_quantisation_described_in_the_header(models, tmp_path):
    plain = rewrite(models / files.DIT, tmp_path / "plain.safetensors", pruned, int8)
    tensors, prefix = files.read(plain)[0], "model.diffusion_model."
    markers = {name: bytes(t.tolist()).decode() for name, t in tensors.items() if name.endswith(".comfy_quant")}
    layers = ", ".join(
        f'"{prefix}{name.removesuffix(".comfy_quant")}": {text}' for name, text in markers.items()
    )
    prefixed = {prefix + name: tensor for name, tensor in tensors.items() if name not in markers}
    header = {"_quantization_metadata": f'{{"layers": {{{layers}}}}}'}
    part = open_dit(rewrite(plain, tmp_path / "other.safetensors", lambda _: prefixed, metadata=header))
    state = single_file_tensors(part, lambda stored: prefixed[stored.name])
    assert state.keys() == tensors.keys()
    assert all(torch.equal(state[name], tensor) for name, tensor in tensors.items())
    assert state["blocks.0.attn.qkv_proj.weight"] is tensors["blocks.0.attn.qkv_proj.weight"]


@pytest.mark.parametrize("changes", [[], [int8], [pruned, int8]], ids=["plain", "int8", "pruned-int8"])
def test_streaming_and_tables_change_no_bit(models, tmp_path, changes):
    part, notes = open_dit(rewrite(models / files.DIT, tmp_path / "dit.safetensors", *changes)), []
    whole = sampled_whole(part)
    assert distance(sampled(part, note=notes.append), whole) == 0
    assert notes == []
    assert distance(sampled(part, note=notes.append, weight_budget=0), whole) == 0
    assert "2 of its 2 blocks" in notes[0]


def test_blocks_stream_by_themselves_when_memory_is_short(models, monkeypatch):
    def resident_bytes(free):
        monkeypatch.setattr(residency, "free_bytes", lambda device: free)
        loaded = []
        sampled(part, lambda prepare, dit: loaded.append(dit) or prepare, note=notes.append)
        return sum(tensor.nbytes for tensor in loaded[0].state_dict().values())

    part, notes = open_dit(models / files.DIT), []
    roomy = resident_bytes(1 << 40)
    work = (1 << 40) - residency.weight_budget(part, SHAPE.rows + len(TEXT.tags), CPU, torch.float32, 4)
    assert roomy // 2 < resident_bytes(work + roomy - 1) < roomy
    assert len(notes) == 1 and "1 of its 2 blocks" in notes[0]


@pytest.mark.parametrize(("most_levels", "holds"), [(STEPS, 1), (STEPS - 1, 2)])
def test_the_times_weights_are_held_once_and_a_wrapper_folds_into_the_tables(
    tiny, monkeypatch, most_levels, holds
):
    def halving(prepare, dit):
        names = {layer: name for name, layer in dit.named_modules() if name.endswith(timed)}
        weights.append([tensor for name, tensor in dit.state_dict().items() if "adaln" in name])

        @contextmanager
        def wrapped(layer, like):
            with prepare(layer, like) as held:
                counts.update([names[layer]] if layer in names else [])
                yield (lambda x: held(x) / 2) if layer in names else held

        return wrapped

    timed = "adaln_proj.linear", "time_embedder.proj_in", "time_embedder.proj_out"
    monkeypatch.setattr(network, "_MOST_LEVELS", most_levels)
    part, counts, weights = CheckpointFolder(tiny).dit(), Counter(), []
    ours = sampled(part, halving)
    assert (list(counts.values()), weights) == ([holds] * 5, [[]])
    assert_matches(ours, sampled_whole(part, halving), 1e-6, control=sampled(part))


def test_tiny_never_mixes_two_layouts_in_a_folder(models, tmp_path):
    shutil.copyfile(models / "RANDOM_WEIGHTS.txt", tmp_path / "RANDOM_WEIGHTS.txt")
    assert "already holds other files" in refusal("tiny", tmp_path, "--layout=original")
    assert h3("tiny", tmp_path, "--layout=comfy")["layout"] == "comfy"
    assert all(
        (tmp_path / name).read_bytes() == (models / name).read_bytes() for name in (files.DIT, files.QWEN)
    )
