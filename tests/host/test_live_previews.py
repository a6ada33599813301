"""H3 Sampler's forecast, status and previews as a client gets them, and taeh3 against ComfyUI's own layers."""

import itertools
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.models.vae.tiny_decoder import TinyDecoder
from comfyui_h3.h3.pipeline.sample.preview import decoded_frames
from comfyui_h3.harness.films import noise
from comfyui_h3.harness.graphs import PROMPT, clip_graph, node
from support.compare import assert_matches, told
from support.renders import SMALL_CLIP

CPU = torch.device("cpu")
FROM_CANVAS = {"extra_pnginfo": {"workflow": {"nodes": []}}}
SEEDS = itertools.count(4000)


def randomised(network):
    for seed, weight in enumerate(network.parameters()):
        weight.data = noise(*weight.shape, seed=seed) * (
            1.2 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1
        )
    return network


def flat_decoder(upsamplings=4):
    """Kijai's layout, but narrow."""
    from comfy.taesd.taesd import Block, Clamp, conv

    layers = [Clamp(), conv(24, 12), nn.ReLU(), Block(12, 12), Block(12, 8)]
    for _ in range(upsamplings):
        layers += [nn.Upsample(scale_factor=2), conv(8, 8, bias=False), Block(8, 8)]
    return randomised(nn.Sequential(*layers, conv(8, 3)))


@torch.no_grad()
def test_the_flat_decoder_matches_comfyuis_layers(comfyui):
    theirs, video = flat_decoder(), noise(1, 24, 2, 2, 3)
    ours = TinyDecoder(theirs.state_dict(), CPU, torch.float32)
    frames, control = (torch.stack(list(ours.frames(each))) for each in (video, -video))
    assert_matches(frames, theirs(video[0].transpose(0, 1)), 1e-3, control)


@torch.no_grad()
def test_the_temporal_decoder_matches_comfyuis(comfyui):
    from comfy.taesd.taehv import TAEHV

    # This ComfyUI builds taeh3's layout only for Wan's 48 channels.
    theirs, video = randomised(TAEHV(48)), noise(1, 48, 3, 2, 3)
    ours = TinyDecoder(theirs.state_dict(), CPU, torch.float32)
    alone = torch.stack([next(ours.frames(latent)) for latent in video.split(1, dim=2)])
    expected = theirs.decode(video)[0, :, ::4].transpose(0, 1)
    assert_matches(torch.stack(list(ours.frames(video))), expected, 1e-3, control=alone)


@torch.no_grad()
def test_a_large_clip_gives_small_frames_and_another_models_decoder_is_refused(comfyui):
    decoder = TinyDecoder(flat_decoder().state_dict(), CPU, torch.float32)
    assert [frame.size for frame in decoded_frames(decoder, noise(1, 24, 1, 90, 160))] == [(352, 196)]
    with pytest.raises(ValueError, match="not H3's"):
        decoded_frames(TinyDecoder(flat_decoder(3).state_dict(), CPU, torch.float32), noise(1, 24, 1, 2, 2))


def last_preview(run):
    return Image.open(BytesIO(b64decode(run.of_type("h3pack.preview")[-1]["webp"])))


def test_the_canvas_gets_taeh3s_picture_and_a_damaged_file_costs_only_that(server, comfyui):
    (folder := server.base / "models/vae_approx").mkdir(exist_ok=True)
    network, path = flat_decoder(), folder / "taeh3.safetensors"
    save_file(network.state_dict(), path)
    try:
        run = server.run(clip_graph(sampler={"seed": next(SEEDS)}), **FROM_CANVAS)
        path.write_bytes(path.read_bytes()[:-100])
        damaged = server.run(clip_graph(sampler={"seed": next(SEEDS)}), **FROM_CANVAS)
    finally:
        path.unlink()
    with torch.no_grad():
        expected = network(server.probed(run, "probe")["video"][:, :, 0])[0].movedim(0, -1).clamp(0, 1) * 255
    preview = last_preview(run)
    assert preview.n_frames == 7 and np.abs(np.array(preview.convert("RGB")) - expected.numpy()).max() < 2
    assert last_preview(damaged).size == (6, 4)
    assert told(damaged.outputs["sampler"]["notes"], "taeh3.safetensors is damaged")


@pytest.mark.usefixtures("stock_dit")
@pytest.mark.parametrize("model", ["loader", "stock"])
def test_the_forecast_comes_first_and_the_steps_count_over_both_sizes(server, tiny, model):
    stock = node("UNETLoader", unet_name="stock.safetensors", weight_dtype="default")
    options = {"seed": next(SEEDS), "low_res_steps": 2, "upscaler": "none"}
    run = server.run(clip_graph(stock=stock, sampler=options | {"model": [model, 0]}))
    said = [each for each in run.of_type("h3pack.notes") if each["node"] == "sampler"]
    statuses = [each for each in said if (each["status"] or "").startswith("Step")]
    assert list(dict.fromkeys(each["status"][:11] for each in statuses)) == [
        f"Step {n} of 3" for n in (1, 2, 3)
    ]
    assert statuses[-1]["status"].endswith(" left.")
    rows = H3Pipeline.from_pretrained(tiny).dry_run.generate(PROMPT, **SMALL_CLIP).rows
    assert told(statuses[0]["notes"], f"Forecast: {rows} rows", "It fits")
    assert not run.previews and not run.of_type("h3pack.preview")  # a script asked for none
    again = server.run(clip_graph(stock=stock, sampler={"seed": next(SEEDS), "model": [model, 0]}))
    assert told(again.outputs["sampler"]["notes"], "Forecast: ", "takes about")
