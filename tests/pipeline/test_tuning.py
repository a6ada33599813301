"""The first step times the chunkings that give the same bits, and the fastest is used and remembered."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_h3.h3.models import runtime
from comfyui_h3.h3.models.dit import block as dit_block
from comfyui_h3.h3.models.dit.chunking import chunks_by_role, rechunked
from comfyui_h3.h3.pipeline.sample import local_engine, spills, tuning
from comfyui_h3.h3.pipeline.store import Store
from support import ranks
from support.command import h3
from support.compare import assert_matches, distance, told
from support.forking import KILLED
from support.killing import run_until
from support.networks import CPU
from support.renders import saved_latents
from support.stage_runs import sampled
from support.tuning import (
    MIDDLE,
    SIZES,
    USUAL,
    WHOLE,
    plant_timings,
    use_quick_kernels,
    whole_is_fastest,
    write_racer,
)

pytestmark = pytest.mark.kitchen


@pytest.fixture(scope="module")
def racer(tmp_path_factory):
    return write_racer(tmp_path_factory.mktemp("racer"))


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    use_quick_kernels(monkeypatch)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "state", print)


@pytest.fixture
def runs(monkeypatch):
    """The heads in a group, for each run of one of the DiT's own blocks."""
    seen, forward = [], dit_block.Block.forward

    def spy(block, stream, chunks, own, *rest):
        seen.extend([own.group_heads] if rest else [])
        return forward(block, stream, chunks, own, *rest)

    monkeypatch.setattr(dit_block.Block, "forward", spy)
    return seen


def untuned(monkeypatch, *given, **options):
    with monkeypatch.context() as patcher:
        patcher.setattr(tuning, "can_tune", lambda device: False)
        return sampled(*given, **options)[0]


@pytest.mark.parametrize(
    ("fastest", "lora_mode"),
    [
        (WHOLE, "exact"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(MIDDLE, "merged"), (USUAL, "exact")]),
    ],
)
def test_the_fastest_is_used_named_and_remembered(racer, store, runs, monkeypatch, fastest, lora_mode):
    (dit, lora), timed = racer, plant_timings(monkeypatch, fastest)
    first, said = sampled(dit, [lora], lora_mode=lora_mode, store=store)
    assert len(set(timed)) == 4 and runs[-2:] == [fastest] * 2
    assert len(runs) == 3 * SIZES["depth"] + 3  # one more for each wider chunking
    assert told(said, "In use:", f"and {fastest} heads at a time (the fastest of 4 that were timed)")

    timed.clear(), runs.clear()
    other, said = sampled(dit, [lora], lora_mode=lora_mode, store=store, seed=1, tokens=7)
    assert not timed and runs.count(fastest) == 3 * SIZES["depth"]
    assert told(said, "In use:", f"and {fastest} heads at a time (the best, as found before)")
    assert_matches(first, untuned(monkeypatch, dit, [lora], lora_mode=lora_mode), 0, other)


def test_a_short_run_tries_only_the_widest_unless_a_longer_one_tried_all(racer, store, runs, monkeypatch):
    (dit, _), timed = racer, plant_timings(monkeypatch, MIDDLE)
    sampled(dit, store=store, steps=1)
    assert len(runs) == SIZES["depth"] + 1 and {chunking.group_heads for chunking in timed} == {USUAL, WHOLE}

    assert told(sampled(dit, store=store, seed=1)[1], f"{MIDDLE} heads at a time (the fastest of 4")
    assert told(sampled(dit, store=store, seed=2, steps=1)[1], f"{MIDDLE} heads at a time (the best, as found")


def test_other_work_is_timed_anew(racer, store, monkeypatch):
    (dit, lora), timed = racer, plant_timings(monkeypatch, WHOLE)
    sampled(dit, store=store)
    timed.clear()
    sampled(dit, [lora], store=store)
    assert len(set(timed)) == 4


@pytest.mark.parametrize("fault", ["last bit", "memory"])
@pytest.mark.parametrize(
    "is_remembered", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["new", "remembered"]
)
def test_a_chunking_with_other_bits_or_no_room_never_counts(racer, store, monkeypatch, fault, is_remembered):
    (dit, _), timed = racer, plant_timings(monkeypatch, WHOLE)
    expected, positioned = untuned(monkeypatch, dit), dit_block._positioned
    if is_remembered:
        sampled(dit, store=store, seed=1)
        timed.clear()

    def faulty(raw, *rest):
        query, key = positioned(raw, *rest)
        if query.shape[1] == WHOLE and fault == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return [query * (1 + 2e-7) if query.shape[1] == WHOLE else query, key]

    monkeypatch.setattr(dit_block, "_positioned", faulty)
    latents, said = sampled(dit, store=store)
    assert distance(latents, expected) == 0 and not told(said, "low-memory")
    assert all(chunking.group_heads < WHOLE for chunking in timed)
    if is_remembered:
        assert told(said, "no room for more" if fault == "memory" else "did not give the same bits")
    else:
        assert told(said, f"{MIDDLE} heads at a time (the fastest of 3")
        timed.clear()
        sampled(dit, store=store, seed=1, steps=1)
        assert bool(timed) == (fault == "memory")  # which may pass


def test_a_chunking_that_spills_is_given_up_before_any_weights_are(racer, store, runs, monkeypatch):
    (dit, _), timed = racer, plant_timings(monkeypatch, WHOLE)
    monkeypatch.setattr(spills, "can_spill", lambda device: True)
    monkeypatch.setattr(spills, "excess_bytes", lambda device: 10**9 if runs[-1] == WHOLE else 0)
    latents, said = sampled(dit, store=store)
    assert told(said, "smaller chunks") and told(said, "6 of 6 blocks resident", f"{MIDDLE} heads at a time")
    timed.clear()
    assert told(sampled(dit, store=store, seed=1, steps=1)[1], f"{MIDDLE} heads at a time") and not timed
    assert distance(latents, untuned(monkeypatch, dit)) == 0


def test_only_what_fits_the_free_memory_is_tried(racer, runs, monkeypatch):
    plant_timings(monkeypatch, WHOLE)
    monkeypatch.setattr(local_engine, "working_room", lambda *_: 0)
    assert told(sampled(racer[0])[1], "8 heads at a time (no room for more)")
    assert runs == [USUAL] * 3 * SIZES["depth"]


def test_blocks_that_differ_are_not_compared(racer, runs, monkeypatch, tmp_path):
    (dit, lora), timed = racer, plant_timings(monkeypatch, WHOLE)
    partial = {name: tensor for name, tensor in load_file(lora).items() if "blocks.0." not in name}
    save_file(partial, tmp_path / "partial.safetensors")
    assert told(sampled(dit, [tmp_path / "partial.safetensors"])[1], "its blocks differ")
    assert not timed and set(runs) == {USUAL}


def test_low_memory_mode_tries_nothing_and_gives_the_same_bits(racer, monkeypatch):
    timed = plant_timings(monkeypatch, WHOLE)
    monkeypatch.setattr(runtime, "SHORT_CHUNK", 32)  # a CPU's float products round fewer rows differently
    spared, _ = sampled(racer[0], low_memory=True, steps=1, tokens=240)
    assert not timed and distance(spared, untuned(monkeypatch, racer[0], steps=1, tokens=240)) == 0


@pytest.mark.parametrize("sizes", [(400, 900), (900, 400), (500, 10**5), (10**5, 100)])
def test_which_rows_have_one_role_does_not_depend_on_the_chunks(sizes):
    roles = torch.tensor([0] * 3 + [1] * 4 + [2] * 30 + [3, 4] * 10 + [5] * 12 + [6] * 2).repeat_interleave(100)
    first, second = (chunks_by_role(roles, size, CPU) for size in sizes)
    for chunks, size in (first, sizes[0]), (rechunked(first, sizes[1]), sizes[1]):
        lengths = [chunk.rows.stop - chunk.rows.start for chunk in chunks]
        each = [torch.as_tensor(chunk.role).expand(n) for chunk, n in zip(chunks, lengths, strict=True)]
        gathered = sum(n for chunk, n in zip(chunks, lengths, strict=True) if not isinstance(chunk.role, int))
        assert torch.equal(torch.cat(each), roles) and max(lengths) <= size and gathered == 700 + 2000
    assert [chunk.rows for chunk in rechunked(first, sizes[1])] == [chunk.rows for chunk in second]


@pytest.mark.slow
@pytest.mark.forks
def test_killed_under_one_chunking_it_resumes_under_another_to_the_same_bits(
    tiny, racer, runs, tmp_path, monkeypatch
):
    def request(folder):
        flags = f"--dit={racer[0]}", f"--lora={racer[1]}", "--steps=6"
        return ranks.request(tiny, tmp_path / folder, *flags)

    assert run_until(None, request("whole"), tmp_path / "log", whole_is_fastest) == 0
    moments = (tmp_path / "log").read_text().splitlines()
    in_fifth_step = [number for number, name in enumerate(moments) if name == "DiT"][4] + 3
    assert run_until(in_fifth_step, request("killed"), tmp_path / "log", whole_is_fastest) == KILLED

    plant_timings(monkeypatch, WHOLE)
    monkeypatch.setattr(local_engine, "working_room", lambda *_: 0)  # another program has taken the room
    assert told(h3(*request("killed"))["notes"], "Resuming after step 4 of 6") and set(runs) == {USUAL}
    assert distance(*(saved_latents(tmp_path / folder / "latents") for folder in ("killed", "whole"))) == 0
