"""The estimates against the peaks at the released model's sizes, on the meta device."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Condition
from comfyui_h3.h3.diffusion.packing import condition_rows
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models import working_memory
from comfyui_h3.h3.models.dit.network import DiT, Text
from comfyui_h3.h3.models.runtime import PreparedModule, Runtime
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.models.working_memory import sampling_bytes
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.harness import production
from comfyui_h3.harness.meter import measure

SMALL = Canvas(512, 288)


def meta(*size, **options):
    return torch.empty(size, device="meta", **options)


REFERENCES = [Condition(meta(1, 24, 1, 128, 128)), Condition(meta(1, 24, 37, 48, 84), meta(1, 32, 2, 207))]


def assert_close_above(estimate, work):
    assert 1 <= estimate / measure(work).peak_bytes <= 1.3


@pytest.mark.parametrize("references", [[], REFERENCES], ids=["alone", "references"])
@pytest.mark.parametrize(
    ("canvas", "frames"),
    [*((production.CANVAS, frames) for frames in (5, 22, 124, 362)), (SMALL, 5), (SMALL, 39)],
    ids=str,
)
def test_sampling(canvas, frames, references):
    with torch.device("meta"):
        dit = DiT(replace(production.DIT, depth=1), dtype=torch.bfloat16)
    shape, runtime = ClipShape(canvas, frames), Runtime()
    latents, (states, tags) = production.meta_inputs(shape)
    rows = len(tags) + condition_rows(references) + shape.rows
    assert_close_above(
        sampling_bytes(dit.config, rows, 2, len(tags)),
        lambda: dit(
            latents, Sigmas(0.9, 0.7), Text(dit.refine_text(states, runtime), tags), references, runtime
        ),
    )


def test_refining_a_long_prompt():
    """As that of a few large reference pictures, beside a small clip."""
    with torch.device("meta"):
        dit = DiT(replace(production.DIT, depth=1), dtype=torch.bfloat16)
    states = production.meta_inputs(text_rows=30_000)[1].states

    def hosted(layer, like):
        return nullcontext(PreparedModule(layer))

    chunked, whole = (measure(partial(dit.refine_text, states, Runtime(chunk_rows=n))) for n in (2048, 10**6))
    assert chunked.peak_bytes < whole.peak_bytes / 2
    estimate = sampling_bytes(dit.config, len(states) + 300, 2, len(states))
    assert_close_above(estimate, lambda: dit.refine_text(states.clone(), Runtime(prepare=hosted)))


@pytest.mark.parametrize(
    ("canvas", "dtype"),
    [(production.CANVAS, torch.float16), (SMALL, torch.float16), (SMALL, torch.float32)],
    ids=str,
)
def test_decoding(canvas, dtype):
    decoder = replace(production.VIDEO_VAE.decoder, depth=1)
    with torch.device("meta"):
        vae = VideoVae(replace(production.VIDEO_VAE, decoder=decoder), dtype=dtype)
    latent = meta(*ClipShape(canvas, 39).video_latent)
    assert_close_above(
        working_memory.video_decode_bytes(decoder, canvas.height, canvas.width, dtype.itemsize),
        lambda: sum(1 for _ in decode_frames(vae.decode_window, latent)),
    )


@pytest.mark.parametrize("frames", [1, 22])
def test_encoding_pictures(frames):
    with torch.device("meta"):
        vae = VideoVae(production.VIDEO_VAE)
    levels = meta(frames, 256, 256, 3, dtype=torch.uint8)
    assert_close_above(
        working_memory.video_encode_bytes(vae.config.encoder, frames),
        lambda: vae.posterior(levels, levels.device),
    )


def test_encoding_sound():
    with torch.device("meta"):
        vae = AudioVae(production.AUDIO_VAE)
    assert_close_above(working_memory.audio_bytes(vae.config, 207), lambda: vae.encode(meta(2, 207 * 800)))
