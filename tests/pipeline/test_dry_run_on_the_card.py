"""A dry run's memory against the peaks of ComfyUI's default files at their full size, on the simulated card."""

import sys
from collections import deque

import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.models.dit.block import Block
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.models.vae.video_decoder import DecoderBlock
from comfyui_h3.h3.pipeline.sample import tuning
from comfyui_h3.h3.weights.tensor_files import StoredTensor
from comfyui_h3.harness import production, render_flops
from comfyui_h3.harness.simulated_cuda import simulated_card
from support.kitchen import needs_newest

pytestmark = [
    pytest.mark.slow,
    needs_newest,
    pytest.mark.skipif(
        sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
    ),
]
REQUEST = {"prompt": render_flops.PROMPT, "steps": 1, "attention": "exact", "callback": lambda event: None}


@pytest.fixture(scope="module")
def full_size(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-size")
    render_flops.write_full_size(shared, folder)
    return folder


@pytest.fixture
def short_cuts(monkeypatch):
    """Skips Qwen, and all but the first block of a stack. No room goes to wider chunks, which are optional."""
    monkeypatch.setattr(memory, "_free_ram", lambda: 40 * 10**9)
    states = torch.zeros(production.TEXT_ROWS, production.DIT.text_dim)
    monkeypatch.setattr(TextEncoder, "encode_group", lambda *_, **__: [states])
    monkeypatch.setattr(tuning, "can_tune", lambda device: False)
    firsts = {}
    for owner in Block, DecoderBlock:

        def forward(block, x, *rest, whole=owner.forward, **options):
            is_first = firsts.setdefault((type(block), sum(map(len, x))), id(block)) == id(block)
            return whole(block, x, *rest, **options) if is_first else x

        monkeypatch.setattr(owner, "forward", forward)


@pytest.mark.parametrize(
    ("options", "figure"),
    [
        ({"low_memory": True, "num_frames": 39, "allow_untrained_length": True}, "memory_gb"),
        ({"low_memory": True, "num_frames": 362}, "memory_gb"),
        ({}, "full_memory_gb"),
    ],
    ids=["decoding decides", "sampling decides", "all weights loaded"],
)
def test_its_memory_is_the_peak_of_the_render(shared, full_size, short_cuts, options, figure):
    with simulated_card() as card:
        pipe = render_flops.open_full_size(shared, full_size, keep_models=False)
        forecast = pipe.dry_run.generate(**REQUEST | options)
        clip = pipe.generate(**REQUEST | options)
        if clip.num_frames == 39:  # a longer clip's decoding takes no more
            deque(clip.frames(), maxlen=0)
        assert getattr(forecast, figure) == pytest.approx(card.tally.peak_bytes / 1e9, rel=0.15)


def test_it_reads_no_weights_and_says_what_a_small_card_could_make(shared, full_size, monkeypatch):
    with simulated_card(4.2), monkeypatch.context() as patch:
        sizes, read = [], StoredTensor.read
        patch.setattr(StoredTensor, "read", lambda stored: sizes.append(stored.size) or read(stored))
        dry_run = render_flops.open_full_size(shared, full_size).dry_run
        assert dry_run.generate(**REQUEST).fits
        forecast = dry_run.generate(**REQUEST, num_frames=362)
        assert not forecast.fits and len(forecast.would_fit) == 2
        assert all(dry_run.generate(**REQUEST | size).fits for size in forecast.would_fit)
    assert sum(sizes) < 1e6  # of 35 GB: the layers' formats, and the table that tells FL2VA from Ref2VA
