"""The int8 decoder's attention is int8 for a render whose own was approximate, and exact otherwise."""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.media.film import EDIT, SOURCE, settings_of_clips
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.pipeline import vaes
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.h3.pipeline.vaes import frame_decoder, was_approximate
from comfyui_h3.h3.weights.opening import open_video_vae
from comfyui_h3.harness.films import random_film
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.sparse_files import read_manifest, write_sparse
from support.command import h3
from support.compare import told
from support.decoder_attention import approximate_render, counted_attention
from support.ranks import on_ranks, request

EXACT, INT8 = {"attention": "exact"}, {"attention": "int8"}


def film_of(*records):
    film = random_film()
    return replace(film, segments=film.segments * len(records), settings=settings_of_clips(records))


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([INT8], True),
        ([{"attention": "sparse"}, {"attention": "vsa"}], True),
        ([EXACT | {"sparse_attention_node": "vsa"}], True),
        ([EXACT], False),
        ([{"attention": "dense"}], False),
        ([{}], False),
        ([INT8, {}], False),  # the second is another sampler's
        ([{"seed": 1}, INT8], False),
        ([EXACT, INT8], False),
        ([INT8, EXACT], False),
        ([{"attention": ["int8"]}], False),
    ],
)
def test_a_film_is_approximate_if_all_its_clips_are(records, expected):
    assert was_approximate(film_of(*records)) == expected


def test_the_users_own_video_does_not_count():
    over_a_video = SimpleNamespace(footage=object(), clip_settings=[{}, INT8], settings=INT8)
    assert was_approximate(over_a_video) and not was_approximate(film_of({}, INT8))


def test_an_exact_edit_keeps_a_film_of_approximate_clips_exact():
    film = film_of(INT8, INT8)
    edits = [replace(film, settings=own | {EDIT: {SOURCE: film.settings}}) for own in (EXACT, INT8)]
    assert [was_approximate(edit) for edit in edits] == [False, True]


@pytest.mark.kitchen
@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs CUDA and sparse files")
@pytest.mark.parametrize(
    ("ending", "blocks", "is_approximate", "capability", "expected"),
    [
        ("int8_convrot", "transformer_blocks", True, (8, 9), True),
        ("int8_convrot", "blocks", True, (8, 9), True),  # Sol-H3-VAE
        ("int8_convrot", "transformer_blocks", False, (8, 9), False),
        ("int8_convrot", "transformer_blocks", True, (7, 0), False),
        ("fp16", "transformer_blocks", True, (8, 9), False),
    ],
)
def test_which_kernel_a_card_takes(shared, tmp_path, ending, blocks, is_approximate, capability, expected):
    manifest = {
        name.replace("transformer_blocks", blocks): entry
        for name, entry in read_manifest(shared, f"video_vae_comfy_{ending}").items()
        if "transformer_blocks" not in name or name.split(".")[2] == "0"
    }
    write_sparse(manifest, path := tmp_path / "vae.safetensors")
    notes = []
    with simulated_card(capability=capability) as card:
        context = Context(CUDA, torch.bfloat16, note=notes.append)
        decode = frame_decoder(context, open_video_vae(path), is_approximate)
        for _ in range(2):  # the first has the trials
            tally = card.count()
            next(decode_frames(decode, torch.zeros(1, 24, 7, 8, 8)))
        assert kitchen.failed_trials() == []
    is_int8 = expected and kitchen.version() is not None
    assert bool(tally.calls["sage_sdpa"]) == told(notes, "decoder's attention is int8") == is_int8
    assert bool(tally.calls["sdpa"]) == (not is_int8 or blocks == "blocks")  # whose summaries stay exact


@pytest.mark.parametrize("way", ["save", "still", "frames", "health", "command"])
def test_every_way_of_decoding_follows_the_films_settings(tiny, tmp_path, way, monkeypatch):
    def is_attended(settings):
        save_film(film_of(settings), latents := tmp_path / "latents.safetensors")
        clip, output = H3Pipeline.from_pretrained(tiny).load(latents), tmp_path / settings["attention"]
        {
            "save": lambda: clip.save(output.with_suffix(".mp4")),
            "still": lambda: clip.save(output.with_suffix(".png")),
            "frames": lambda: next(clip.frames()),
            "health": lambda: clip.health,
            "command": lambda: h3("decode", latents, f"--model={tiny}", f"--output={output}.mp4"),
        }[way]()
        return (tmp_path / "attended").exists()

    monkeypatch.setattr(vaes, "decoder_attention", counted_attention(tmp_path / "attended"))
    assert [is_attended(EXACT), is_attended(INT8)] == [False, True]


def test_a_batch_follows_them(tiny, tmp_path, monkeypatch):
    (rows := tmp_path / "rows.txt").write_text("A kite.\n")
    approximate_render(tmp_path, 0, monkeypatch)
    size = "--width=64", "--height=32", "--frames=5", "--steps=1", "--allow-untrained-length"
    h3("batch", rows, f"--model={tiny}", f"--output={tmp_path / 'clips'}", *size, "--no-resume")
    assert (tmp_path / "attended0").exists()


@pytest.mark.forks
@pytest.mark.slow
def test_every_rank_follows_them(tiny, tmp_path):
    length = "--width=32", "--frames=39", "--allow-untrained-length", "--steps=1"
    on_ranks([request(tiny, tmp_path, *length, output="a.mp4")] * 2, partial(approximate_render, tmp_path))
    assert [(tmp_path / f"attended{rank}").read_text() for rank in range(2)] == ["xx", "xx"]  # a window each
