"""`--attention` on the command line. On a CPU, sparse attention is comfy-kitchen's own reference."""

from functools import partial

import av
import pytest
import torch

from comfyui_h3.h3.diffusion.packing import Clock, Tag
from comfyui_h3.h3.models.attention import approximate
from comfyui_h3.h3.models.dit import network
from comfyui_h3.h3.pipeline.sample import fast_paths
from comfyui_h3.harness.pictures import picture
from support import ranks
from support.command import h3, refusal
from support.compare import assert_matches, distance, told
from support.forking import KILLED
from support.killing import run_until
from support.kitchen import needs_newest, sparse_from_the_first_row
from support.renders import saved_latents
from support.wide import write_wide, write_wide_lora

pytestmark = pytest.mark.kitchen
SHORT = "--width=256", "--height=192", "--frames=39", "--steps=3"  # 576 rows of picture
LONG = "--width=768", "--height=512", "--frames=107"  # 12,288


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("wide") / "dit.safetensors", heads=2)


@pytest.fixture
def command(tiny, wide, tmp_path):
    def arguments(*flags, folder=tmp_path, output="clip.png", model=wide):
        given = [f"--dit={model}", *SHORT, "--allow-untrained-length", "--attention=sparse", *flags]
        return ranks.request(tiny, folder, *given, output=output)

    return arguments


@pytest.fixture
def render(command, tmp_path, tmp_path_factory, monkeypatch):
    """With sparse attention for short clips too."""
    monkeypatch.setattr(fast_paths, "FEWEST_SPARSE_ROWS", 0)

    def latents(*flags):
        h3(*command(*flags, f"--state-dir={tmp_path_factory.mktemp('state')}"))
        return saved_latents(tmp_path / "latents")

    return latents


@pytest.fixture
def seen(monkeypatch):
    """The calls of the sparse kernel, its trial aside, each with the roles of its sequence's rows."""
    comfy_kitchen, calls, roles = pytest.importorskip("comfy_kitchen"), [], []
    kernel, pack = comfy_kitchen.sol_attn, network.pack

    def spy(*parts, **options):
        calls.extend((partial(kernel, *parts[:2], **options), each) for each in roles[-1:])
        return kernel(*parts, **options)

    monkeypatch.setattr(comfy_kitchen, "sol_attn", spy)
    monkeypatch.setattr(network, "pack", lambda *given: roles.append((packed := pack(*given)).roles) or packed)
    return calls


def blocks_read(attend, rows):
    """[queries, blocks of keys], from the kernel's own output.

    Each block's values are ±1 in a channel of its own. Of a skipped one only the sum is seen: 0.
    """
    row = torch.arange(rows - rows % 2)
    values = torch.zeros(rows, 128 * -(-rows // (64 * 128)))
    values[row, row // 64] = 1 - 2.0 * (row % 2)
    read = torch.cat(
        [attend(part[None, :, None].contiguous())[0, :, 0] != 0 for part in values.split(128, 1)], 1
    )
    return read[:, : len(row) // 64]


def assert_only_picture_is_skipped(attend, roles, most_read):
    read, is_picture = blocks_read(attend, len(roles)), roles == Clock.VIDEO * len(Tag) + Tag.VIDEO
    is_picture[: (~is_picture).nonzero().max()] = False  # a reference's tokens in the prompt have that role too
    protected_blocks = ((~is_picture).nonzero()[:, 0] // 64).unique()
    is_sound = roles == Clock.AUDIO * len(Tag) + Tag.AUDIO
    # One entry in many thousands cancels by chance, so a block of queries is judged as a whole.
    by_block = torch.stack([part.any(0) for part in read.split(64)])
    assert by_block[:, protected_blocks].all() and by_block[(is_sound.nonzero()[:, 0] // 64).unique()].all()
    skipped = ~by_block[len(protected_blocks) :, len(protected_blocks) :]
    print(
        *("".join(".#"[read] for read in line) for line in by_block.tolist()), sep="\n"
    )  # with -s, or on failure
    assert 1 - most_read < skipped.float().mean() < 1 and not skipped.diagonal().any()


@needs_newest
def test_it_skips_blocks_of_picture_and_never_the_prompt_a_reference_or_sound(render, seen, tmp_path):
    picture(128, 128).save(tmp_path / "face.png")
    render("--reference", tmp_path / "face.png", "--reference-size=match", "--prompt=<Picture 1> flies a kite.")
    assert len(seen) == 2 * 2 * 2  # two heads of two blocks, in the two steps after the first
    for attend, roles in seen:
        assert (roles // len(Tag) == Clock.VISUAL_CONDITION).any()
        assert_only_picture_is_skipped(attend, roles, most_read=0.7)


@needs_newest
@pytest.mark.slow
def test_a_clip_long_enough_for_it_is_sparse_as_it_stands(command, seen, tmp_path):
    model = write_wide(tmp_path / "one head fl2va.safetensors", heads=1, depth=1)
    result = h3(*command(*LONG, "--steps=2", model=model, output="clip.mp4"))
    assert result["attention"] == h3("check", result["output"])["settings"]["attention"] == "sparse"
    assert [note for note in result["notes"] if "bare line" not in note] == []
    with av.open(result["output"]) as file:
        assert sum(1 for _ in file.decode(video=0)) == 107
    (call,) = seen
    assert_only_picture_is_skipped(*call, most_read=0.25)


@needs_newest
def test_with_every_block_kept_it_gives_the_exact_clip(render, monkeypatch):
    sparse, exact = render(), render("--attention=exact")
    monkeypatch.setattr(approximate, "THRESHOLD", -1e4)
    assert_matches(render(), exact, 1e-4, control=sparse)


@needs_newest
def test_it_works_with_a_lora_in_low_memory_mode(render, tmp_path):
    lora = f"--lora={write_wide_lora(tmp_path / 'lora.safetensors', heads=2)}"
    sparse = render(lora)
    assert_matches(render(lora, "--low-memory"), sparse, 1e-4, control=render())
    assert distance(render(lora, "--attention=exact"), sparse) > 0.01


@needs_newest
@pytest.mark.slow
@pytest.mark.forks
def test_two_ranks_give_one_ranks_sparse_clip(render, command, tmp_path):
    alone, exact = render(), render("--attention=exact")
    assert ranks.on_ranks([command()] * 2, sparse_from_the_first_row)["attention"] == "sparse"
    assert_matches(saved_latents(tmp_path / "latents"), alone, 1e-4, control=exact)
    assert "--attention" in ranks.refusal_on_ranks([command(), command("--attention=exact")])


@needs_newest
@pytest.mark.slow
@pytest.mark.forks
def test_a_killed_sparse_render_resumes_to_the_same_bits(render, command, seen, tmp_path):
    unbroken, log = render("--steps=4", "--solver=adams"), tmp_path / "log"
    flags = "--steps=4", "--solver=adams"
    assert run_until(None, command(*flags, folder=tmp_path / "whole"), log, sparse_from_the_first_row) == 0
    last_forward = max(index for index, moment in enumerate(log.read_text().splitlines()) if moment == "DiT")
    assert run_until(last_forward + 1, command(*flags), log, sparse_from_the_first_row) == KILLED
    seen.clear()
    assert told(h3(*command(*flags))["notes"], "Resuming after step 3") and len(seen) == 2 * 2
    assert distance(saved_latents(tmp_path / "latents"), unbroken) == 0
    assert not told(h3(*command(*flags, "--attention=exact"))["notes"], "sampled before")


@needs_newest
@pytest.mark.parametrize(("steps", "dense"), [(4, 1), (5, 1), (8, 2), (20, 4)])
def test_the_first_fifth_of_the_schedule_stays_dense(render, seen, steps, dense):
    render(f"--steps={steps}", "--width=64", "--height=32")
    assert len(seen) == 2 * 2 * (steps - dense)


@pytest.mark.parametrize(
    ("flags", "fewest_rows", "reason"),
    [
        ([], 12_288, "pays from 12,288 rows"),
        (["--steps=1"], 0, "stays dense"),
        (["--dit={tiny}/transformer"], 0, "heads of 128 channels, and this model's have 32"),
        ([], 0, "on a CPU it takes up to 100 rows"),
        (["--attention=int8"], 0, "needs an NVIDIA or AMD card"),
    ],
)
def test_a_mode_that_cannot_run_gives_way_and_says_why(
    render, command, tiny, tmp_path, monkeypatch, flags, fewest_rows, reason
):
    flags = [flag.format(tiny=tiny) for flag in (*flags, "--width=64")]
    exact = render(*flags, "--attention=exact")
    monkeypatch.setattr(fast_paths, "FEWEST_SPARSE_ROWS", fewest_rows)
    monkeypatch.setattr(approximate, "_MOST_REFERENCE_ROWS", 100)
    result = h3(*command(*flags))
    assert told(result["notes"], "attention is off", reason) and told(result["notes"], "Exact attention takes")
    assert result["attention"] == "exact" and distance(saved_latents(tmp_path / "latents"), exact) == 0


@pytest.mark.parametrize("kernel", [None, lambda query, key, value, **_: value], ids=["absent", "wrong"])
def test_a_comfy_kitchen_without_a_sound_kernel_is_named(render, command, kernel, monkeypatch):
    monkeypatch.setattr(approximate.kitchen, "_verdicts", {})
    if approximate.kitchen.version() and kernel:
        monkeypatch.setattr("comfy_kitchen.sol_attn", kernel, raising=False)
    elif approximate.kitchen.version():
        monkeypatch.delattr("comfy_kitchen.sol_attn", raising=False)
    result = h3(*command("--width=64"))
    assert result["attention"] == "exact" and told(result["notes"], "Sparse attention is off: comfy-kitchen")


def test_merging_that_cannot_run_says_so_only_if_it_was_asked_for(command, tmp_path):
    lora = f"--lora={write_wide_lora(tmp_path / 'lora.safetensors', heads=2)}"
    for mode in "auto", "merged":
        result = h3(*command(lora, "--width=64", f"--lora-mode={mode}"))
        assert result["lora_mode"] == "exact" and told(result["notes"], "not merged") == (mode == "merged")


def test_a_wrong_size_of_ram_is_refused(command):
    assert "--weight-ram is -1" in refusal(*command("--weight-ram=-1"))
