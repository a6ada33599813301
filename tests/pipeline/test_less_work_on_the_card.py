"""Low resolution first and drafts with ComfyUI's default files at their full size, on the simulated card."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.diffusion.geometry import ClipShape
from comfyui_h3.h3.models.dit.block import Block
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.pipeline.sample import low_res
from comfyui_h3.h3.pipeline.sample.dit_loading import LoadedDiT
from comfyui_h3.harness import production, render_flops
from comfyui_h3.harness.contenders import block_flops
from comfyui_h3.harness.render_flops import DIT, DIT_ATTENTION, UPSCALER, VIDEO_VAE
from comfyui_h3.harness.simulated_cuda import simulated_card
from support.compare import told
from support.kitchen import needs_newest

pytestmark = [
    pytest.mark.slow,
    needs_newest,
    pytest.mark.skipif(
        sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
    ),
]
GB = 10**9


def test_low_resolution_first_and_a_finished_draft_take_their_share_of_the_flops(shared, tmp_path):
    flops = render_flops.full_size_flops(shared, tmp_path, variants=False)
    counts = render_flops.less_work_counts(flops)
    low, finished = (count for count in counts if count.limit)
    assert low.is_met and finished.is_met, counts

    # The count holds every block of every step, and besides little more than the LoRA.
    for name, shape, steps in (
        ("full", production.CLIP, 8),
        ("draft", ClipShape(production.CANVAS.halved(), production.CLIP.frames), 8),
        ("finish", production.CLIP, 3),
    ):
        blocks = steps * production.DIT.depth * block_flops(production.DIT, shape.rows + production.TEXT_ROWS)
        assert blocks < flops[name][DIT] + flops[name][DIT_ATTENTION] < 1.06 * blocks
    assert flops["low"][UPSCALER] == flops["finish"][UPSCALER] > 0
    assert flops["low"][VIDEO_VAE] == flops["full"][VIDEO_VAE] > flops["draft"][VIDEO_VAE] > 0

    ways = {"full": {"steps": 8}, "low": {"steps": 8, "low_res_steps": 6}, "draft": {"preset": "draft"}}
    with simulated_card():
        dry_run = render_flops.open_full_size(shared, tmp_path).dry_run
        for name, options in ways.items():
            forecast = dry_run.generate(render_flops.PROMPT, attention="exact", **options)
            assert forecast.tflop == pytest.approx(flops[name].total() / 1e12, rel=0.05)


@pytest.fixture
def small_card_render(shared, tmp_path, monkeypatch):
    """Gives a function that takes a step at each size. It skips Qwen, and blocks of a shape seen before."""
    render_flops.write_full_size(shared, tmp_path)
    monkeypatch.setattr(memory, "_free_ram", lambda: 40 * GB)
    states = torch.zeros(production.TEXT_ROWS, production.DIT.text_dim)
    monkeypatch.setattr(TextEncoder, "encode_group", lambda *_, **__: [states])
    load, forward = LoadedDiT.__init__, Block.forward

    def render(gigabytes):
        seen, shapes = SimpleNamespace(loads=[], held=[], said=[], sparse_rows=set()), set()

        def counted_load(*given):
            load(*given)
            seen.loads.append(card.live_bytes)

        def first_of_its_shape(block, stream, *rest, **options):
            lengths, before = tuple(map(len, stream)), card.tally.calls["sol_attn"]
            if lengths not in shapes:
                shapes.add(lengths)
                stream = forward(block, stream, *rest, **options)
            if card.tally.calls["sol_attn"] > before:
                seen.sparse_rows.add(sum(lengths))
            return stream

        def watch(event):
            if event.kind != "progress":
                seen.said.append(event.text)
            elif event.text in ("Sampling", "Enlarging"):
                seen.held.append((event.text, card.live_bytes))

        monkeypatch.setattr(LoadedDiT, "__init__", counted_load)
        monkeypatch.setattr(Block, "forward", first_of_its_shape)
        with simulated_card(gigabytes) as card:
            pipe = render_flops.open_full_size(shared, tmp_path, keep_models=False)
            options = {"attention": "sparse", "lora_mode": "exact"}  # merging takes this card a minute
            pipe.generate(render_flops.PROMPT, steps=2, low_res_steps=1, **options, callback=watch)
        return seen

    return render


@pytest.mark.parametrize("gigabytes", [12, 16])
def test_the_dit_loads_once_and_stays_on_a_small_card_for_both_sizes(small_card_render, gigabytes):
    seen = small_card_render(gigabytes)
    (weights,) = seen.loads
    assert weights > gigabytes * GB / 3 and {stage for stage, _ in seen.held} == {"Sampling", "Enlarging"}
    assert min(size for _, size in seen.held) >= weights and not told(seen.said, "low-memory")
    assert not told(seen.said, "no room for more")
    assert seen.sparse_rows == {production.CLIP.rows + production.TEXT_ROWS}


def test_the_large_steps_would_lack_room_if_the_small_ones_left_none(small_card_render, monkeypatch):
    monkeypatch.setattr(low_res, "replace", lambda value, later_rows=0, **changes: replace(value, **changes))
    assert told(small_card_render(16).said, "In use: ", "no room for more")
