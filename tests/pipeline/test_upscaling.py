"""The latent upscaler's arithmetic: against its author's code, and in slabs against the whole clip."""

import importlib.util
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3 import H3Error
from comfyui_h3.h3.diffusion.geometry import CELL, Canvas
from comfyui_h3.h3.models import upscaler_slabs
from comfyui_h3.h3.models.upscaler import UpscalerConfig
from comfyui_h3.h3.pipeline.encode.upscaling import check_factors, upscale
from comfyui_h3.h3.weights.upscaler import open_upscaler
from support.compare import assert_matches, distance
from support.upscalers import TINY_UPSCALER, upscaler_weights, write_upscaler

CPU = torch.device("cpu")
PUBLISHED_DEPTH = UpscalerConfig(width=64)
# Latent frames, and the canvas that 96×64 becomes. The author's code is inexact beyond 16 frames.
CASES = {
    "twice": (7, Canvas(192, 128)),
    "a still, 4×": (1, Canvas(384, 256)),
    "unequal fractions": (2, Canvas(160, 96)),
    "one side alone": (16, Canvas(128, 64)),
}
# What the author's node gave at commit 04f7159, as `some_of` picks it.
AUTHORS = {
    "twice": "1.86167 0.85842 -2.64429 -0.34743 0.85992 -0.42906 0.59433 -0.96709 -0.19941 1.14154",
    "a still, 4×": "1.36399 1.19238 -0.82377 -0.30075 -0.02437 -0.43181 0.33576 -0.56012 2.26739 1.11726",
    "unequal fractions": "1.02562 0.82445 -1.20168 -0.34164 0.74623 -0.26927 0.21662 -2.39405 1.35336 0.76065",
    "one side alone": "1.01196 0.28697 -1.19217 -0.4243 1.54999 -0.46739 0.34184 2.84917 0.53161 0.79377",
}


def latent(frames, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=(1, 24, frames, 4, 6)).astype(np.float32))


def some_of(video):
    return video.flatten()[np.linspace(0, video.numel() - 1, 10).astype(int)]


def stored(case):
    return torch.tensor([float(value) for value in AUTHORS[case].split()])


def ours(part, video, canvas, dtype=torch.float32, **more):
    return upscale(part, video, canvas, CPU, dtype, **more)


def whole(part, video, canvas, dtype=torch.float32):
    return part.load(CPU, dtype)(video.to(dtype), (canvas.height // CELL, canvas.width // CELL))


def opened(path, weights):
    save_file(weights, path)
    return open_upscaler(path)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return open_upscaler(write_upscaler(tmp_path_factory.mktemp("deep") / "up.safetensors", PUBLISHED_DEPTH))


@pytest.fixture(scope="module")
def deaf(tmp_path_factory):
    """The control: the same network, but that it is not told the factor."""
    weights = upscaler_weights(PUBLISHED_DEPTH) | {"embed.0.weight": torch.zeros(64, 1)}
    return opened(tmp_path_factory.mktemp("deaf") / "up.safetensors", weights)


@pytest.fixture
def part(tmp_path):
    return open_upscaler(write_upscaler(tmp_path / "up.safetensors"))


@pytest.fixture
def authors_node(deep, monkeypatch):
    if "UPSCALER_NODES_PATH" not in os.environ:
        pytest.skip("needs LBH-123-AI/Comfyui_Minimax_h3_latent_Upscaler, in UPSCALER_NODES_PATH")
    folders = SimpleNamespace(
        folder_names_and_paths={"latent_upscale_models"}, get_folder_paths=lambda _: [deep.weights.path.parent]
    )
    io = SimpleNamespace(ComfyNode=object, Schema=object, NodeOutput=dict)
    monkeypatch.setitem(sys.modules, "folder_paths", folders)
    monkeypatch.setitem(sys.modules, "comfy_api.latest", SimpleNamespace(ComfyExtension=object, io=io))
    path = Path(os.environ["UPSCALER_NODES_PATH"], "nodes/minimax_h3_latent_upscaler_3d.py")
    spec = importlib.util.spec_from_file_location("authors_upscaler", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def run(video, canvas):
        mode = {"mode": "target dimensions", "width": canvas.width, "height": canvas.height}
        arguments = {"samples": video}, deep.weights.path.name, mode, 32, "cpu", "fp32"
        return module.MinimaxH3LatentUpscaler3D.execute(*arguments)["samples"]

    return run


@pytest.mark.parametrize("case", CASES)
def test_it_matches_its_authors_node(authors_node, deep, deaf, case):
    frames, canvas = CASES[case]
    video = latent(frames)
    theirs = authors_node(video, canvas)
    assert_matches(ours(deep, video, canvas), theirs, 1e-4, ours(deaf, video, canvas))
    assert_matches(whole(deep, video, canvas), theirs, 1e-4, whole(deaf, video, canvas))
    assert distance(some_of(theirs), stored(case)) < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_its_authors_node_gave(deep, deaf, case):
    frames, canvas = CASES[case]
    result, control = (ours(each, latent(frames), canvas) for each in (deep, deaf))
    assert result.shape == (1, 24, frames, canvas.height // CELL, canvas.width // CELL)
    assert_matches(some_of(result), stored(case), 1e-4, some_of(control))


@pytest.mark.parametrize("slab_frames", [1, 16])
def test_107_frames_in_slabs_equal_the_whole_clip(part, monkeypatch, slab_frames):
    canvas = Canvas(128, 96)
    video = latent(107) * torch.linspace(0.5, 2, 107).view(-1, 1, 1)  # no slab has the clip's statistics
    monkeypatch.setattr(upscaler_slabs, "SLAB_CELLS", slab_frames * 8 * 6)
    expected = whole(part, video, canvas)
    # A piece with halos far wider than the network's reach, but with statistics of its own.
    piece = whole(part, video[:, :, :60], canvas)[:, :, :30]
    control = torch.cat([piece, expected[:, :, 30:]], dim=2)
    assert_matches(ours(part, video, canvas), expected, 1e-4, control)


def test_the_norms_stay_exact_where_the_mean_is_far_above_the_spread(tmp_path, monkeypatch):
    """A mean of squares in float32 would keep no digit of this variance."""
    weights = upscaler_weights() | {"conv_in.bias": torch.full((64,), 3000.0)}
    part, video, canvas = opened(tmp_path / "up.safetensors", weights), latent(7), Canvas(192, 128)
    monkeypatch.setattr(upscaler_slabs, "SLAB_CELLS", 1)
    assert distance(ours(part, video, canvas), whole(part, video, canvas, torch.float64)) < 1e-2


def test_bfloat16_is_no_further_from_float32_than_the_plain_network_in_it(part):
    video, canvas = latent(2), Canvas(128, 96)
    exact, result = ours(part, video, canvas), ours(part, video, canvas, torch.bfloat16)
    assert result.dtype == torch.float32
    assert 0 < (result - exact).norm() <= (whole(part, video, canvas, torch.bfloat16) - exact).norm()


@pytest.mark.parametrize("config", [replace(TINY_UPSCALER, temporal_kernel=k, width=32) for k in (0, 3)])
def test_other_sizes_are_read_from_the_file(tmp_path, config):
    part = open_upscaler(write_upscaler(tmp_path / "up.safetensors", config))
    arguments = part, latent(7), Canvas(192, 128)
    assert part.config == config and distance(ours(*arguments), whole(*arguments)) < 1e-4


def test_every_weight_learns_through_the_plain_forward(part):
    network = part.load(CPU, torch.float32).requires_grad_()
    network(torch.cat([latent(2), latent(2, seed=1)]), (6, 8)).square().mean().backward()
    assert [name for name, weight in network.named_parameters() if not weight.grad.any()] == []


def test_progress_comes_after_each_slab_of_each_layer_and_ends_at_its_total(part, monkeypatch):
    monkeypatch.setattr(upscaler_slabs, "SLAB_CELLS", 1)
    calls = []
    ours(part, latent(2), Canvas(192, 128), progress=lambda *call: calls.append(call))
    done, totals = zip(*calls, strict=True)
    assert len(calls) == 2 * 11 and list(done) == sorted(set(done)) and set(totals) == {done[-1]}


def test_the_same_size_is_left_alone_and_loads_nothing(part):
    part.weights.path.unlink()
    assert torch.equal(ours(part, latent(2), Canvas(96, 64)), latent(2))


@pytest.mark.parametrize("target", [Canvas(64, 128), Canvas(416, 64), Canvas(192, 288)])
def test_a_side_that_shrinks_or_grows_over_four_times_is_refused(target):
    with pytest.raises(H3Error, match=f"cannot turn 96×64 into {target}. Use a size from 96×64 to 384×256"):
        check_factors(Canvas(96, 64), target)


def test_weights_that_are_no_numbers_are_reported(tmp_path):
    weights = upscaler_weights() | {"norm_out.bias": torch.full((64,), torch.nan)}
    with pytest.raises(H3Error, match="damaged: download it again"):
        ours(opened(tmp_path / "up.safetensors", weights), latent(2), Canvas(128, 96))
