"""Many prompts share one read of the text encoder, and its weights stay in RAM where there is room."""

import gc
import threading
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3 import Cancelled, H3Error, H3Pipeline
from comfyui_h3.h3.models.quant.quantised import Quantised
from comfyui_h3.h3.models.text_encoder import kept_weights
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.models.text_encoder.kept_weights import KeptWeights
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.encode import prompts as encode_stage
from comfyui_h3.h3.pipeline.encode import prompts as prompt_queue
from comfyui_h3.h3.pipeline.encode.prompts import encoding_prompts
from comfyui_h3.h3.pipeline.store import Store
from comfyui_h3.h3.request.labels import ShownVideo
from comfyui_h3.h3.training.grpo import run
from comfyui_h3.h3.weights import tensor_files
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.parts import DiTPart
from comfyui_h3.h3.weights.tensor_files import StoredTensor, open_file
from comfyui_h3.harness.pictures import picture
from comfyui_h3.harness.random_qwen import TOY_WIDTH, RandomWeights, prompts, random_encoder, with_picture
from support.command import h3
from support.training import finetune_arguments, train_arguments, write_clips, write_rows

CPU, GB = torch.device("cpu"), 10**9
SMALL = {"width": 64, "height": 32, "num_frames": 5, "steps": 1, "allow_untrained_length": True}
QUIET = SMALL | {"callback": lambda event: None}


class Reads(Counter):
    """The bytes that were read from the text encoder's file, by their place in it."""

    def __init__(self):
        super().__init__()
        self.times = Counter()  # that each tensor of the layers was read

    @property
    def passes(self):
        return max(self.times.values(), default=0)

    def forget(self):
        self.clear()
        self.times.clear()


@pytest.fixture
def reads(monkeypatch):
    counts, real = Reads(), StoredTensor._read_into

    def counted(stored, room, piece):
        size = real(stored, room, piece)
        if stored.path.parent.name == "text_encoder":
            counts[stored.offset + piece.start] += size
            counts.times[stored.name] += ".layers." in stored.name
        return size

    monkeypatch.setattr(StoredTensor, "_read_into", counted)
    return counts


@pytest.fixture
def spare(monkeypatch):
    """A machine with `spare["RAM"]` bytes free, less what is kept."""
    machine, made, real = {"RAM": 64 * GB}, weakref.WeakSet(), KeptWeights.__init__
    monkeypatch.setattr(KeptWeights, "__init__", lambda kept, *given: real(kept, *given) or made.add(kept))
    machine["kept"] = lambda: sum(kept.nbytes for kept in list(made))
    monkeypatch.setattr(kept_weights, "spare_ram", lambda: machine["RAM"] - machine["kept"]())
    return machine


@pytest.fixture
def groups(monkeypatch):
    sizes, real = [], TextEncoder.encode_group

    def counted(encoder, group, *given):
        sizes.append(len(group))
        return real(encoder, group, *given)

    monkeypatch.setattr(TextEncoder, "encode_group", counted)
    return sizes


@pytest.fixture(scope="module")
def part(tiny):
    return CheckpointFolder(tiny).text_encoder()


def queued(part, shown, context=None, **options):
    texts = {}
    with encoding_prompts(context or Context(CPU, torch.float32), part) as queue:
        for index, each in enumerate(shown):
            queue.add(each, partial(texts.__setitem__, index), **options)
    return {index: texts[index].states for index in sorted(texts)}


def kites(part, count):
    return [part.processor.process(f"Kite {number}.") for number in range(count)]


def failing(monkeypatch, fails, error):
    def encode_group(encoder, group, *given, real=TextEncoder.encode_group):
        if fails(group):
            raise error
        return real(encoder, group, *given)

    monkeypatch.setattr(TextEncoder, "encode_group", encode_group)


@pytest.mark.slow
def test_twenty_prompts_read_the_file_once_with_no_spare_ram_and_each_gives_its_own_bits(part, reads, spare):
    spare["RAM"] = 0
    video = ShownVideo([picture(64, 32, seed=seed) for seed in range(4)], [0, 0.5, 1, 1.5])
    media = [], [picture(64, 64)], [video], [picture(32, 64, seed=1), video], []
    shown = [part.processor.process("A kite" + "!" * number, media[number % 5]) for number in range(20)]
    shown[4].embedded[1] = torch.ones(2, part.encoder.width)
    together = queued(part, shown)
    size = sum(path.stat().st_size for path in part.weights.files.paths)
    assert 0.8 * size < reads.total() <= size and reads.passes == 1
    reads.forget()
    for index, each in enumerate(shown):
        assert torch.equal(together[index], part.encoder.encode(each, CPU, torch.float32))
    assert reads.total() > 15 * size


def test_a_group_dequantises_each_matrix_once_and_keeps_each_prompts_bits(monkeypatch):
    encoder, calls, real = random_encoder(TOY_WIDTH, 2, RandomWeights()), [], Quantised.dequantise
    monkeypatch.setattr(Quantised, "dequantise", lambda *given: calls.append(1) or real(*given))
    group = [*prompts(3, 12), with_picture(*prompts(1, 5))]
    steps = []
    together = encoder.encode_group(group, CPU, torch.bfloat16, lambda *step: steps.append(step))
    assert len(calls) == 2 * 7 and steps == [(done, 10) for done in range(1, 11)]
    for states, shown in zip(together, group, strict=True):
        assert torch.equal(states, encoder.encode(shown, CPU, torch.bfloat16))


@pytest.mark.parametrize(("ram", "passes"), [(0, 3), (GB, 1)])
def test_a_long_list_goes_in_groups_which_share_the_weights_where_there_is_room(
    part, reads, groups, spare, monkeypatch, ram, passes
):
    spare["RAM"] = ram
    monkeypatch.setattr(prompt_queue, "MOST_PROMPTS", 2)
    assert len(queued(part, kites(part, 5))) == 5
    assert groups == [2, 2, 1] and reads.passes == passes and spare["kept"]() == 0


@pytest.mark.parametrize("short_of", ["device", "RAM"])
def test_a_group_is_no_larger_than_the_memory(part, groups, monkeypatch, short_of):
    shown = kites(part, 3)
    if short_of == "device":
        room = part.encoder.group_bytes(shown[:2], CPU, torch.float32) + encode_stage.SPARE_BYTES
        monkeypatch.setattr(encode_stage, "free_bytes", lambda device: room)
    else:
        monkeypatch.setattr(prompt_queue, "_MOST_RAM", 2 * part.encoder.waiting_bytes(shown[0], torch.float32))
    queued(part, shown)
    assert groups == [2, 1]


def test_cached_and_repeated_prompts_are_not_encoded(part, groups, tmp_path):
    context, notes = Context(CPU, torch.float32, store=Store(tmp_path, print)), []
    first, second, third = kites(part, 3)
    before = queued(part, [first], context)
    after = queued(part, [second, first, third, second], context, note=notes.append)
    assert groups == [1, 2] and len(notes) == 1
    assert torch.equal(after[1], before[0]) and torch.equal(after[0], after[3])
    assert not torch.equal(after[0], after[2])


def test_a_group_that_runs_out_of_memory_is_halved(part, groups, monkeypatch):
    failing(monkeypatch, lambda group: len(group) > 2, torch.OutOfMemoryError("CUDA out of memory."))
    assert len(queued(part, kites(part, 4))) == 4 and groups == [2, 2]
    failing(monkeypatch, bool, torch.OutOfMemoryError("CUDA out of memory."))
    with pytest.raises(torch.OutOfMemoryError):
        queued(part, kites(part, 2))


@pytest.mark.parametrize("error", [RuntimeError("Stop."), Cancelled()])
def test_a_cancel_stops_a_group_at_once(part, groups, error):
    def stop(done, total):
        raise error

    with pytest.raises(type(error)):
        queued(part, kites(part, 3), Context(CPU, torch.float32, watch=lambda stage: stop))
    assert groups == [3]


def test_a_batch_reads_the_weights_once_and_a_bad_row_spoils_no_other(tiny, reads, tmp_path, monkeypatch):
    pipe = H3Pipeline.from_pretrained(tiny, keep_models=False, resume=False)
    pipe.batch(["A kite.", "A boat.", "Rain."], tmp_path / "a", format="png", **QUIET)
    assert reads.passes == 1
    failing(monkeypatch, lambda group: any(len(shown.ids) == 4 for shown in group), H3Error("It is bad."))
    clips = pipe.batch(["A kite.", "Bad.", "Rain."], tmp_path / "b", format="png", **QUIET)
    assert [clip.error for clip in clips] == [None, "It is bad.", None]
    assert (tmp_path / "a" / clips[2].output.name).read_bytes() == clips[2].output.read_bytes()


@pytest.mark.slow
def test_refining_a_film_reads_the_weights_once(tiny, reads, groups):
    pipe = H3Pipeline.from_pretrained(tiny, keep_models=False, resume=False)
    film = pipe.extend(pipe.generate("A kite.", **QUIET), "A boat.", cut=True, **QUIET)
    assert reads.passes == 2
    reads.forget()
    pipe.refine(film, steps=1, callback=QUIET["callback"])
    assert reads.passes == 1 and groups[-1] == 2


@pytest.mark.slow
def test_fine_tuning_reads_the_weights_once(tiny, reads, groups, spare, tmp_path):
    spare["RAM"] = 0
    h3(*finetune_arguments(tiny, write_clips(tmp_path / "clips"), tmp_path / "run"))
    assert reads.passes == 1 and groups == [3]  # two captions, and the empty prompt


@pytest.mark.slow
@pytest.mark.parametrize(("ahead", "expected"), [(64, [3]), (2, [2, 1])])
def test_reward_training_reads_its_prompts_ahead(tiny, groups, tmp_path, monkeypatch, ahead, expected):
    monkeypatch.setattr(run, "_ROWS_AHEAD", ahead)
    rows = write_rows(tmp_path / "rows.jsonl", *({"prompt": f"Kite {number}."} for number in range(3)))
    h3(*train_arguments(tiny, rows, tmp_path / "run", "--iterations=3"))
    assert groups == expected


def test_a_pipeline_keeps_the_weights_between_calls_until_it_is_unloaded(tiny, reads, spare):
    pipe = H3Pipeline.from_pretrained(tiny, resume=False)
    pipe.generate("A kite.", **QUIET)
    from_ram = pipe.generate("A boat.", **QUIET)
    assert reads.passes == 1 and spare["kept"]() > 0
    pipe.unload()
    assert spare["kept"]() == 0
    from_file = pipe.generate("A boat.", **QUIET)
    assert reads.passes == 2 and torch.equal(from_ram.latents.video, from_file.latents.video)


def test_the_weights_give_way_before_the_dit_loads(tiny, spare, monkeypatch):
    pipe, at_load, load = H3Pipeline.from_pretrained(tiny, resume=False), [], DiTPart.load
    monkeypatch.setattr(DiTPart, "load", lambda *given: at_load.append(spare["kept"]()) or load(*given))
    pipe.generate("A kite.", **QUIET)
    pipe.unload()
    spare["RAM"] = at_load[0]  # room for the text encoder, and nothing beside it
    pipe.generate("A kite.", **QUIET)
    assert at_load[1] < at_load[0] / 2


def test_weight_ram_bounds_what_is_kept(tiny, reads, spare):
    pipe, most = H3Pipeline.from_pretrained(tiny, resume=False, weight_ram=0.0001), []
    for prompt in "A kite.", "A boat.":
        pipe.generate(prompt, **SMALL, callback=lambda event: most.append(spare["kept"]()))
    assert max(most) <= 100_000 and reads.passes == 2


def test_the_command_line_keeps_nothing(tiny, spare, monkeypatch, tmp_path):
    fetched = []
    monkeypatch.setattr(KeptWeights, "over", lambda kept, source: fetched.append(source) or source)
    flags = "--model", tiny, "--steps=1", "--no-resume", "--prompt=A kite."
    size = "--width=64", "--height=32", "--frames=5", "--allow-untrained-length"
    h3("generate", *flags, *size, "-o", tmp_path / "a.png", "--save-latents", tmp_path / "a.h3latent")
    h3("refine", tmp_path / "a.h3latent", *flags, "-o", tmp_path / "b.png")
    assert fetched == []


def test_the_weights_give_way_to_another_program_and_go_with_their_owner(part, spare, monkeypatch):
    monkeypatch.setattr(kept_weights, "_WATCH_SECONDS", 0.01)
    trimmed, others = threading.Event(), set(threading.enumerate())
    monkeypatch.setattr(kept_weights, "trim_heap", trimmed.set)
    kept, (shown,) = KeptWeights(), kites(part, 1)
    expected = part.encoder.encode(shown, CPU, torch.float32, kept=kept)
    whole = kept.nbytes
    spare["RAM"] = whole // 2
    assert trimmed.wait(60) and 0.4 * whole < kept.nbytes <= whole // 2
    assert torch.equal(part.encoder.encode(shown, CPU, torch.float32, kept=kept), expected)

    (watcher,) = (each for each in set(threading.enumerate()) - others if each.name == "h3-kept-weights")
    del kept
    for _ in range(600):  # the watcher may be looking at this moment
        gc.collect()
        watcher.join(0.1)
        if not watcher.is_alive():
            break
    assert not watcher.is_alive() and spare["kept"]() == 0


def test_another_files_weights_are_not_served(spare):
    class Other(RandomWeights):
        def plain(self, name):
            return 2 * super().plain(name)

    first, second = (random_encoder(TOY_WIDTH, 1, weights) for weights in (RandomWeights(), Other()))
    kept, (shown,) = KeptWeights(), prompts(1, 4)
    before, after = (encoder.encode(shown, CPU, torch.float32, kept=kept) for encoder in (first, second))
    assert torch.equal(after, second.encode(shown, CPU, torch.float32)) and not torch.equal(after, before)


def test_a_large_tensor_is_read_in_pieces_by_other_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_PIECE_BYTES", 1000)
    threads, real = [], StoredTensor._read_into
    monkeypatch.setattr(
        StoredTensor, "_read_into", lambda *given: threads.append(threading.current_thread()) or real(*given)
    )
    save_file({"a": (values := torch.randn(7, 331))}, path := tmp_path / "a.safetensors")
    stored = open_file(path).tensors["a"]
    assert torch.equal(stored.read(), values)
    assert len(threads) == 4 and threading.current_thread() not in threads
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(H3Error, match="cut short"):
        stored.read()
