"""FastH3: its attention against a plain calculation, what is set for the user, and its work on a card."""

import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import ClipShape
from comfyui_h3.h3.diffusion.latents import Condition, Latents
from comfyui_h3.h3.diffusion.packing import Tag, Tiles, pack
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.attention import vsa
from comfyui_h3.h3.models.dit.block import Chunk, Modulation, Rows
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.h3.pipeline.sample import fast_paths
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.local_engine import plan, sample
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.kinds import Kind
from comfyui_h3.h3.weights.lora.stack import LoraStack
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.partition import check_partition
from comfyui_h3.h3.weights.residency import forward_bytes
from comfyui_h3.harness import production
from comfyui_h3.harness.films import noise
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.sparse_files import read_manifest, write_sparse
from support import model_files as files
from support import ranks
from support.command import h3
from support.compare import assert_matches, distance, told
from support.distilled import GATE, fast_h3_lora, offset_heads, plain_tiles, plain_vsa, with_gates
from support.kitchen import needs_newest, sparse_from_the_first_row, use_kernels
from support.networks import CPU
from support.renders import saved_latents
from support.wide import write_wide

pytestmark = pytest.mark.kitchen
V2 = "fastvideo_fasth3_8step_v2_pruned_int8_convrot.safetensors"
OMNIREF = "fasth3_omniref_8step_pruned_int8_convrot.safetensors"
TOLERANCE = 1e-4
GRID, SEGMENTS = (7, 9, 14), [70, 6, 12, 74]  # of text, a reference's sound and picture, and the sound


@pytest.fixture(scope="module")
def v2(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("fast") / V2, with_gates, heads=2)


class WithoutResidual(Rows):
    def residual(self, index, modulation):
        return None


def attended(attn, x, **settings):
    latents = Latents(torch.zeros(1, 24, 7, 18, 28), torch.zeros(1, 32, 2, 37))
    reference = Condition(torch.zeros(1, 24, 2, 4, 6), torch.zeros(1, 32, 2, 3))
    tiles = Tiles.of(pack(torch.full((70,), Tag.TEXT), [reference], latents), latents.video.shape)
    runtime = vsa.with_vsa(Runtime(chunk_rows=300, **settings), tiles)
    chunks = [Chunk(rows, 0) for rows in runtime.chunks(0, len(x))]
    rows = WithoutResidual([x[chunk.rows] for chunk in chunks], chunks, runtime)
    with torch.no_grad():
        return torch.cat(attn(rows, Modulation(torch.nn.Tanh(), None, None, None), None).stream)


@needs_newest
def test_the_attention_is_the_published_one(v2):
    def plain(segments=SEGMENTS, grid=GRID, gated=1, kept=0.1):
        q, k, v = attn.qkv_proj(x.tanh()).view(len(x), 3, 2, 128).unbind(1)
        gate = gated * attn.to_gate_compress(x.tanh()).view_as(v)
        found = plain_vsa(attn.q_norm(q), attn.k_norm(k), v, gate, *plain_tiles(segments, grid), kept)
        return attn.out_proj(found.flatten(1))

    attn, x = open_dit(v2).load(CPU, torch.float32).blocks[0].attn, noise(1044, 256)
    ours, expected = attended(attn, x), plain()
    for fault in {"gated": 0}, {"kept": 0.2}, {"grid": (7, 14, 9)}, {"segments": [70, 18, 74]}:
        assert_matches(ours, expected, TOLERANCE, control=plain(**fault))
    assert distance(attended(attn, x, group_heads=2, low_memory=True), expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes", "metadata", "release", "shift", "partition"),
    [
        (V2, [], {}, "v2", 10, "fl2va"),
        (OMNIREF, [], {}, "OmniRef", 12, "ref2va"),
        ("fasth3_4step_preview_v1.safetensors", [], {}, "Preview", 12, "fl2va"),
        ("renamed.safetensors", [], {}, "v2", 10, None),
        ("renamed.safetensors", [], {"source": "transformer_ref"}, "OmniRef", 12, "ref2va"),
        ("renamed.safetensors", [offset_heads(32)], {}, "OmniRef", 12, None),
    ],
)
def test_the_releases_are_told_apart(models, tmp_path, name, changes, metadata, release, shift, partition):
    part = open_dit(files.rewrite(models / files.DIT, tmp_path / name, with_gates, *changes, metadata=metadata))
    known = part.partition.known
    assert (part.fast_h3.name, part.shifts, known and known.value) == (
        f"FastH3 {release}",
        (shift, 3),
        partition,
    )


def test_the_guard_the_choice_of_a_file_and_training(models, tmp_path):
    folder = tmp_path / "models/diffusion_models"
    v2, omniref = (files.rewrite(models / files.DIT, folder / name, with_gates) for name in (V2, OMNIREF))
    with pytest.raises(H3Error, match="needs Ref2VA"):
        check_partition(open_dit(v2).partition, has_references=True)
    assert told(check_partition(open_dit(omniref).partition, has_references=False), "works without")
    usual, checkpoint = (
        files.rewrite(models / files.DIT, folder.parent / files.DIT),
        CheckpointFolder(folder.parent),
    )
    assert [checkpoint.dit(references).weights.path for references in (False, True)] == [usual, omniref]
    with pytest.raises(H3Error, match=r"FastH3 v2.*Train on an FL2VA"):
        Networks.open(CheckpointFolder(models, {Kind.DIT: v2}), has_references=False)


@pytest.fixture
def command(tiny, v2, tmp_path):
    def arguments(*flags):
        size = "--width=192", "--height=160", "--frames=22", "--allow-untrained-length"
        words = ranks.request(tiny, tmp_path, f"--dit={v2}", *size)
        return [
            *(word for word in words if not word.startswith(("--steps", "--state-dir"))),
            "--no-resume",
            *flags,
        ]

    return arguments


@pytest.fixture
def render(command, tmp_path, monkeypatch):
    """The latents, the notes and the stored settings, with VSA for short clips too."""
    monkeypatch.setattr(fast_paths, "FEWEST_SPARSE_ROWS", 0)

    def run(*flags):
        notes = h3(*command(*flags))["notes"]
        return saved_latents(tmp_path / "latents"), notes, load_film(tmp_path / "latents").settings

    return run


def test_its_sampling_is_set_for_the_user_and_dense_attention_can_be_forced(render, tmp_path):
    (own, notes, settings), (dense, forced, stored) = render(), render("--attention=dense")
    assert (settings["steps"], settings["shifts"], stored["attention"]) == (8, [10, 3], "dense")
    assert told(notes, "FastH3 v2, made for 8 steps with shifts 10 / 3") and told(
        forced, "Dense exact", "as asked"
    )
    if kitchen.lacking("sol_attn"):
        assert told(
            notes, "own sparse attention is off", "comfy-kitchen", "Dense exact attention takes its place"
        )
        assert settings["attention"] == "dense" and distance(own, dense) == 0
    else:
        assert told(notes, "that it was trained for", "to dense") and settings["attention"] == "vsa"
        assert distance(own, dense) > 0.01


@needs_newest
def test_each_release_starts_it_at_its_own_step_and_never_runs_plain_sparse_attention(v2, monkeypatch):
    def chosen(part, attention="sparse", frames=124):
        job = job_of(
            ClipShape(replace(production.CANVAS, width=768, height=448), frames),
            SamplerSettings(8, shifts=part.shifts, attention=attention),
            32,
        )
        paths = plan(Context(CPU, torch.float32, note=notes.append), part, job, LoraStack())
        assert not any(map(paths.attend, job.start.schedule))
        return sum(map(paths.uses_vsa, job.start.schedule))

    notes, omniref = [], open_dit(write_wide(v2.with_name(OMNIREF), with_gates, heads=2))
    monkeypatch.setattr(fast_paths, "vsa_obstacle", lambda *_: None)
    assert [chosen(open_dit(v2)), chosen(omniref, "exact"), chosen(omniref, "int8")] == [6, 8, 0]
    assert chosen(omniref, frames=39) == 0 and told(notes, "is off", "12,288 rows", "Dense exact")


@pytest.mark.parametrize("format", [files.int8, files.w4a8, files.fp8], ids=lambda format: format.__name__)
@needs_newest
def test_quantised_gates_give_what_their_values_give(format, tmp_path):
    part, x = open_dit(write_wide(tmp_path / V2, with_gates, format, heads=2)), noise(1044, 256)
    assert part.weights.format(f"blocks.0.{GATE}.weight")
    streamed = part.load(CPU, torch.float32, streamed=[f"blocks.0.{GATE}"]).blocks[0].attn
    attn = part.load(CPU, torch.float32).blocks[0].attn
    attn.to_gate_compress = torch.nn.Linear(256, 256, bias=False)
    control = attended(attn, x)
    attn.to_gate_compress.weight.data = part.weights.plain(f"blocks.0.{GATE}.weight")
    assert_matches(attended(streamed, x), attended(attn, x), TOLERANCE, control)


@needs_newest
def test_int8_gates_run_on_the_kernels_with_a_lora_beside_them_or_merged(render, tmp_path, monkeypatch):
    lora = {f"blocks.0.{GATE}.lora_{side}.weight": noise(256, 256, seed=ord(side)) / 8 for side in "AB"}
    save_file(lora, tmp_path / "gate.safetensors")
    plain = f"--dit={write_wide(tmp_path / OMNIREF, with_gates, files.int8, heads=2)}", "--steps=1"
    flags = *plain, f"--lora={tmp_path / 'gate.safetensors'}"
    expected, without = render(*flags)[0][0], render(*plain)[0][0]
    calls = use_kernels(monkeypatch)
    for mode in "exact", "merged":
        (video, _), _, settings = render(*flags, f"--lora-mode={mode}")
        assert settings["lora_mode"] == mode and calls["product"]
        assert (video - expected).norm() < 0.2 * (without - expected).norm()


@needs_newest
@pytest.mark.slow
@pytest.mark.forks
def test_two_ranks_give_one_ranks_clip(render, command, tmp_path):
    flags = f"--dit={write_wide(tmp_path / OMNIREF, with_gates, offset_heads(4))}", "--steps=2"
    alone, dense = render(*flags)[0], render(*flags, "--attention=dense")[0]
    assert ranks.on_ranks([command(*flags)] * 2, sparse_from_the_first_row)["attention"] == "vsa"
    assert_matches(saved_latents(tmp_path / "latents"), alone, TOLERANCE, control=dense)


@pytest.fixture
def as_lora(tmp_path):
    """Flags for a base model with FastH3's LoRA, and for the checkpoint that the two stand for."""

    def flags(sparse, *changes):
        base = write_wide(tmp_path / "base.safetensors", heads=2)
        tensors, metadata, weights = fast_h3_lora(open_dit(base).load(CPU, torch.float32), sparse)
        save_file(tensors, lora := tmp_path / "adapter_model.safetensors", metadata)
        whole = write_wide(tmp_path / "fasth3_4step.safetensors", lambda stored: stored | weights, heads=2)
        base = write_wide(tmp_path / "changed.safetensors", *changes, heads=2)
        return (f"--dit={base}", f"--lora={lora}"), (f"--dit={whole}", "--steps=4")

    return flags


@needs_newest
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_its_lora_on_the_base_model_gives_the_checkpoints_clip(render, as_lora, sparse):
    with_lora, whole = as_lora(sparse)
    latents, notes, settings = render(*with_lora)
    control = render(*with_lora, "--attention=dense") if sparse else render(with_lora[0], "--steps=4")
    assert_matches(latents, render(*whole)[0], TOLERANCE, control[0])
    assert (settings["steps"], settings["attention"]) == (4, "vsa" if sparse else "exact")
    assert told(notes, "is FastH3 Preview, made for 4 steps") and not told(notes, "no alpha")


@needs_newest
@pytest.mark.slow
@pytest.mark.forks
def test_a_loras_gates_run_on_two_ranks_and_beside_merged_int8(render, command, as_lora, tmp_path, monkeypatch):
    flags = *as_lora(True)[0], "--steps=1"
    alone, dense = render(*flags)[0], render(*flags, "--attention=dense")[0]
    ranks.on_ranks([command(*flags)] * 2, sparse_from_the_first_row)
    assert_matches(saved_latents(tmp_path / "latents"), alone, TOLERANCE, control=dense)
    flags = *as_lora(True, files.int8)[0], "--steps=1"
    use_kernels(monkeypatch)
    (video, _), _, settings = render(*flags, "--lora-mode=merged")
    assert settings["lora_mode"] == "merged" and (video - alone[0]).norm() < 0.3 * (dense[0] - alone[0]).norm()


def job_of(shape, sampler, text_width=5120):
    text = Text(torch.zeros(production.TEXT_ROWS, text_width), torch.full((production.TEXT_ROWS,), Tag.TEXT))
    return Job(sampler, text, [], Latents.empty(shape))


def full_width(shared, path, kind):
    """Two blocks of the usual DiT, with gates like their other matrices, and OmniRef's 32 heads."""
    manifest = read_manifest(shared, f"dit_comfy_pruned_{kind}")
    manifest = {
        name: entry
        for name, entry in manifest.items()
        if not name.startswith("blocks.") or name.split(".")[1] in "01"
    }
    for name, (dtype, shape) in list(manifest.items()):
        if name.startswith("blocks.") and ".qkv_proj." in name:
            gate = shape if name.endswith("comfy_quant") else [shape[0] // 3, *shape[1:]]
            manifest[name.replace("qkv_proj", "to_gate_compress")] = dtype, gate
        elif name.startswith(("final_layer.video_out", "final_layer.audio_out")):
            manifest[name] = dtype, [32 * shape[0], *shape[1:]]
    write_sparse(manifest, path)
    return open_dit(path)


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)
@pytest.mark.parametrize(
    ("kind", "low_memory", "budget", "most_kib"),
    [
        ("int8_convrot", False, 0, None),
        pytest.param("int8_convrot", False, 10**10, 48, marks=pytest.mark.slow),
        pytest.param("int8_convrot", True, 10**10, 36, marks=pytest.mark.slow),
        pytest.param("bf16", False, 10**10, 48, marks=pytest.mark.slow),
        pytest.param("bf16", True, 10**10, 36, marks=pytest.mark.slow),
    ],
)
def test_a_step_at_full_width_on_a_card(shared, tmp_path, kind, low_memory, budget, most_kib):
    shape = production.CLIP if most_kib else ClipShape(production.CANVAS, 39)
    part, job = full_width(shared, tmp_path / OMNIREF, kind), job_of(shape, SamplerSettings(1))
    said, tallies = [], []

    def watch(stage):
        return lambda *_: tallies.append(card.count()) if stage == "Sampling" else None

    with simulated_card(12) as card:
        context = Context(
            CUDA,
            torch.bfloat16,
            watch,
            said.append,
            log=said.append,
            weight_budget=budget,
        )
        job = replace(job, sampler=replace(job.sampler, low_memory=low_memory))
        sample(context, part, job, paths=plan(context, part, job, LoraStack()))
        if not budget:  # a dense step passes over the gates that were fetched for it
            sample(context, part, job)
        assert kitchen.failed_trials() == []
        estimate = forward_bytes(part, job.rows, CUDA, torch.bfloat16, production.TEXT_ROWS)
    tally = tallies[0]
    print(f"{tally.peak_bytes / job.rows / 1024:.1f} KiB a row")  # with -s, or on failure
    if kitchen.lacking("sol_attn"):
        assert told(said, "own sparse attention is off") and tally.calls["sdpa"] == 2 * (7 + low_memory)
        return
    assert told(said, "In use", "VSA in 1 of 1 steps") and tally.calls["sol_attn"] == 2 * (14 + low_memory)
    assert tally.peak_bytes <= (estimate if most_kib is None else most_kib * 1024 * job.rows)
    if not budget:
        assert tally.hidden_bytes >= 2 * 5376 * (5 * 7168 + 3 * 14336) > 20 * tally.exposed_bytes
