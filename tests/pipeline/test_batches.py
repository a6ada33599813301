"""A list of shots to a folder or a film: what is loaded, what is made again, and what is left alone."""

import csv
import gc
import json
import shutil
import threading
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import save_file

from comfyui_h3 import Cancelled, Clip, H3Error, H3Pipeline
from comfyui_h3.h3.base.identity import digest
from comfyui_h3.h3.cli import main
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.pipeline import network_cache
from comfyui_h3.h3.pipeline.batch.ledger import Ledger
from comfyui_h3.h3.pipeline.encode import prompts
from comfyui_h3.h3.pipeline.sample.local_engine import LocalEngine
from comfyui_h3.h3.weights.parts import AudioVaePart, DiTPart, VideoVaePart
from comfyui_h3.harness.media_files import tone, write_sound
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.interface import KEPT
from support.loras import random_lora, write_lora
from support.networks import dit

SMALL = {"width": 64, "height": 32, "num_frames": 5, "steps": 1, "allow_untrained_length": True}
FLAGS = "--width=64", "--height=32", "--frames=5", "--steps=1", "--allow-untrained-length", "--no-resume"
_STATES = {}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def work(monkeypatch):
    """Counts the loads and the runs of each network. The tests share their few prompts' states, for speed."""
    counts = Counter()

    def encode_group(encoder, group, *given, real=TextEncoder.encode_group):
        counts["prompts"] += len(group)
        new = {digest(shown): shown for shown in group if digest(shown) not in _STATES}
        if new:
            _STATES.update(zip(new, real(encoder, list(new.values()), *given), strict=True))
        return [_STATES[digest(shown)].clone() for shown in group]

    monkeypatch.setattr(TextEncoder, "encode_group", encode_group)

    def count(kind, method, name):
        def counted(*given, real=getattr(kind, method), **named):  # noqa: B008
            counts[name + (f" without {half}" if (half := named.get("without")) else "")] += 1
            return real(*given, **named)

        monkeypatch.setattr(kind, method, counted)

    for kind, name in (DiTPart, "DiT"), (VideoVaePart, "video"), (AudioVaePart, "audio"):
        count(kind, "load", name)
    count(LocalEngine, "run", "sampled")
    return counts


@pytest.fixture
def pipe(tiny):
    """With no store, so that only the batch's own record can spare any work."""
    return H3Pipeline.from_pretrained(tiny, resume=False)


def batch(pipe, shots, output="out", **keywords):
    return pipe.batch(shots, output, **{"callback": lambda event: None} | SMALL | keywords)


def statuses(clips):
    return [clip.status for clip in clips]


def files(folder="out", pattern="*.mp4"):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).glob(pattern))}


def table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_twenty_rows_read_the_dits_weights_once_and_an_edit_makes_one_clip(tiny, work, monkeypatch):
    def counted(path, *given, real=Path.open, **named):
        work["reads"] += path.parent.name == "transformer"  # each tensor that is read opens its file
        return real(path, *given, **named)

    monkeypatch.setattr(Path, "open", counted)
    command = "batch", "a.txt", "--model", tiny, "-o", "out", "--format=png", *FLAGS
    Path("a.txt").write_text("Kite.")
    h3(*command[:5], "one", *command[6:])
    for_one = work["reads"]
    work.clear()
    Path("a.txt").write_text("\n".join(f"Kite {number}." for number in range(20)))
    h3(*command)
    assert work["reads"] == for_one > 20 and (work["DiT"], work["sampled"]) == (1, 20)
    before = files(pattern="*.png")
    work.clear()
    Path("a.txt").write_text(Path("a.txt").read_text().replace("Kite 7.", "Boat."))
    assert Counter(clip["status"] for clip in h3(*command)["clips"]) == {"made": 1, "unchanged": 19}
    assert work["sampled"] == 1 and [
        name for name, data in files(pattern="*.png").items() if data != before[name]
    ] == ["a_008.png"]


def test_each_network_loads_once_where_no_two_fit_and_the_clips_are_those_of_generate(pipe, work, monkeypatch):
    monkeypatch.setattr(network_cache, "free_bytes", lambda device: 0)
    monkeypatch.setattr(network_cache, "ram_budget", lambda device: 0)
    rows = [{"prompt": "Boat.", "seed": n, "first_frame": picture(64, 32, n)} for n in range(2)]
    clips = batch(pipe, rows, format="png", save_latents="latents")
    once = {"video without decoder": 1, "DiT": 1, "video without encoder": 1}
    assert work == once | {"prompts": 2, "sampled": 2} and statuses(clips) == ["made"] * 2
    work.clear()
    for number, row in enumerate(rows, start=1):
        (alone := pipe.generate(**row, **SMALL, callback=print)).save("alone.png")
        assert all(map(torch.equal, alone.latents, pipe.load(f"latents/clip_00{number}.h3latent").latents))
        assert Path("alone.png").read_bytes() == Path(f"out/clip_00{number}.png").read_bytes()
    assert work["DiT"] == 2  # the control: one render after another has to load it again


@pytest.mark.slow
def test_the_last_row_finds_no_more_tensors_or_pictures_alive_than_the_third(pipe, monkeypatch):
    monkeypatch.setattr(prompts, "MOST_PROMPTS", 1)  # which wait together for the text encoder
    picture(64, 32).save("a.png")
    alive = {}

    def count():
        gc.collect()
        found = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor | Image.Image)]
        # transformers remembers its last ten colour means.
        return sum(getattr(each, "shape", None) != (3,) for each in found)

    def callback(event):
        if " clip " in event.text:
            alive.setdefault(event.text.partition(" clip ")[0], []).append(count())

    batch(
        pipe, [f"Boat {number}." for number in range(6)], first_frame="a.png", format="png", callback=callback
    )
    assert len(alive) == 4 and all(counts[2] >= counts[5] for counts in alive.values()), alive
    before, _held = count(), pipe.load(next(Path("out/.h3batch").glob("*.h3latent")))
    assert count() > before  # the control: one clip that is kept would show


def test_a_second_run_makes_only_what_changed(tiny, work):
    model = shutil.copytree(tiny, Path("model"))
    pipe = H3Pipeline.from_pretrained(model, resume=False)
    picture(64, 32).save("a.png")
    rows = ["Kite.", {"prompt": "Boat.", "first_frame": "a.png"}]

    def run(**keywords):
        work.clear()
        found = statuses(batch(pipe, rows, format="png", **keywords))
        assert work["sampled"] == found.count("made")
        return found

    assert run() == ["made", "made"]
    picture(64, 32).save("a.png")
    assert run(seed=0, fit="auto", reference_size="max") == ["unchanged", "unchanged"] and not work
    assert run(fit="pad") == ["unchanged", "made"]
    picture(64, 32, seed=1).save("a.png")
    assert run() == ["unchanged", "made"]
    rows[0] = {"prompt": "Kite.", "steps": 2}
    assert run() == ["made", "unchanged"]
    kite, boat = files(pattern="*.png").values()
    Path("out/clip_001.png").unlink()
    assert run() == ["rewritten", "unchanged"]
    rows.reverse()
    assert run() == ["unchanged", "unchanged"] and list(files(pattern="*.png").values()) == [boat, kite]
    del rows[1]
    with next(model.glob("transformer/*.safetensors")).open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(bytes(4))
    assert run() == ["made"] and Path("out/clip_002.png").read_bytes() == kite
    assert boat in files("out/.h3batch/replaced", "clip_001*.png").values()
    assert len(files("out/.h3batch", "*.h3latent")) == 1
    assert len(files("out/.h3batch/replaced", "*.h3latent")) == 5


@pytest.mark.parametrize("output", ["out", "film.mp4"])
def test_a_file_that_is_left_or_renamed_keeps_its_health_warnings(pipe, work, monkeypatch, output):
    def warns(clip, *given, real=Clip.save, **named):
        return real(clip, *given, **named) | {"health": {"warnings": [f"Clip {next(numbers)} is black."]}}

    def run(rows):
        clips = batch(pipe, rows, output, callback=events.append)
        return statuses(clips), [[note for note in clip.notes if "is black" in note] for clip in clips]

    numbers, events = iter([1, 2]), []
    monkeypatch.setattr(Clip, "save", warns)
    first, second = ["Warning: Clip 1 is black."], ["Warning: Clip 2 is black."]
    warnings = [first, second] if output == "out" else [[], first]
    assert run(["Kite.", "Boat."]) == (["made"] * 2, warnings)
    assert run(["Kite.", "Boat."]) == (["unchanged"] * 2, warnings)
    assert sum(first[0] in event.text for event in events) == 1
    if output == "out":
        assert run(["Boat.", "Kite."]) == (["unchanged"] * 2, [second, first])
        assert second[0] in table("out/clip_results.csv")[0]["notes"]


@pytest.mark.slow
def test_rows_for_the_two_dits_are_sorted_and_a_changed_embedding_counts(models, work):
    Path("embeddings").mkdir()
    pipe = H3Pipeline.from_pretrained(models, embeddings="embeddings", resume=False)
    width = pipe._components.text_encoder().encoder.width
    save_file({"tokens": torch.ones(2, width)}, "embeddings/fire.safetensors")
    rows = ["Kite.", {"prompt": "<Picture 1>", "reference": picture(64, 32)}, "embedding:fire"]
    assert statuses(batch(pipe, rows, format="png")) == ["made"] * 3 and work["DiT"] == 2
    save_file({"tokens": -torch.ones(2, width)}, "embeddings/fire.safetensors")
    assert statuses(batch(pipe, rows, format="png")) == ["unchanged", "unchanged", "made"]


def test_every_fault_is_named_by_its_line_before_anything_is_made(tiny, work, capsys):
    Path("a.csv").write_text(
        "My shots;\nPrompt;Frames;First frame;Name\nKite.;;;a\nKite.;130\n\n<Picture 1>\nKite.;;gone.png\n"
        "Kite.;x\n;22\nBoat.;;;A.mp4\nKite.;;;;5"
    )
    assert main(["batch", "a.csv", "--model", str(tiny), "-o", "out", *FLAGS]) == 2
    _, *faults = capsys.readouterr().err.partition("h3: The list has 7 faults")[2].splitlines()
    expected = {
        4: "124",
        6: "<Picture 1>",
        7: "gone.png",
        8: "whole",
        9: "no prompt",
        10: "line 3",
        11: "5 cells",
    }
    for fault, (line, words) in zip(faults, expected.items(), strict=True):
        assert fault.startswith(f"a.csv, line {line}: ") and words in fault
    assert not work and not Path("out").exists()


def test_a_failed_row_costs_no_other_and_is_made_by_the_next_run(tiny, work, monkeypatch, capsys):
    run = LocalEngine.run

    def failing(engine, job, *given):
        if job.sampler.seed == 2:
            raise RuntimeError("A kernel failed")
        return run(engine, job, *given)

    Path("a.txt").write_text("=1+1 风筝", encoding="utf-8")
    command = ["batch", "a.txt", "--model", str(tiny), "-o", "out", "--seeds", "1-3", *FLAGS]
    with monkeypatch.context() as patch:
        patch.setattr(LocalEngine, "run", failing)
        assert main([*command, "--json"]) == 2
    out, err = capsys.readouterr()
    assert [clip["status"] for clip in json.loads(out)["clips"]] == ["made", "failed", "made"]
    assert err.splitlines()[-1] == "a.txt, line 1, seed 2: RuntimeError: A kernel failed"
    assert [(row["status"], row["prompt"]) for row in table("out/a_results.csv")][1] == ("failed", "'=1+1 风筝")
    assert work["prompts"] == 1 and list(files()) == ["a_001_seed1.mp4", "a_001_seed3.mp4"]
    with Image.open("out/a_001_seeds.png") as sheet:
        height_of_two = sheet.height
    assert [clip["status"] for clip in h3(*command)["clips"]] == ["unchanged", "made", "unchanged"]

    with Image.open("out/a_001_seeds.png") as sheet:
        strip = sheet.height - height_of_two
        for row, seed in enumerate((1, 2, 3)):
            with av.open(f"out/a_001_seed{seed}.mp4") as clip:
                last = [frame.to_image() for frame in clip.decode(video=0)][-1]
            shown = sheet.crop((sheet.width - 326, 30 + row * strip, sheet.width - 6, 190 + row * strip))
            assert shown.tobytes() == last.resize(shown.size).tobytes()


def test_numpys_numbers_are_the_same_request_as_pythons(pipe, work):
    given = {"seed": np.int64(3), "crf": np.int8(20), "trim_to": np.float32(0.125), "match_color": np.True_}
    assert statuses(batch(pipe, ["Kite."], format="png", **given)) == ["made"]
    plain = {name: value.item() for name, value in given.items()}
    assert statuses(batch(pipe, ["Kite."], format="png", **plain)) == ["unchanged"]


def test_a_file_that_it_did_not_write_is_never_replaced(pipe, work):
    Path("out").mkdir()
    for name in "clip_001.png", "clip_results.csv":
        Path("out", name).write_text("mine")
    with pytest.raises(H3Error, match=r"Row 1: .*clip_001.png would be replaced"):
        batch(pipe, ["Kite."], format="png")
    events = []
    batch(pipe, [{"prompt": "Kite.", "name": "kite.png"}], callback=events.append)
    assert any("clip_results.csv would be replaced" in event.text for event in events)
    assert Path("out/clip_results.csv").read_text() == Path("out/clip_001.png").read_text() == "mine"
    Path("b.csv").write_text("prompt,name\nBoat.,kite.png")
    with pytest.raises(H3Error, match=r"another batch \(clip\) wrote it"):
        batch(pipe, "b.csv")
    with pytest.raises(H3Error, match="a row reads it"):
        batch(pipe, [{"prompt": "Boat.", "name": "kite.png", "first_frame": "out/kite.png"}])
    picture(64, 32).save("out/kite.png")  # retouched
    with pytest.raises(H3Error, match="did not write it as it is now"):
        batch(pipe, [{"prompt": "Boat.", "name": "kite.png"}])
    with FileLock("out/.h3batch/lock"), pytest.raises(H3Error, match="Another batch is writing"):
        batch(pipe, [{"prompt": "Boat.", "name": "boat.png"}])
    assert work["sampled"] == 1


@pytest.mark.parametrize("stop", [Cancelled, ValueError])
def test_a_stopped_batch_goes_on_from_its_finished_clips(pipe, work, stop):
    def callback(event):
        if event.text.startswith("Sampling clip 2"):
            if stop is ValueError:
                raise stop
            pipe.cancel()

    with pytest.raises(stop):
        batch(pipe, ["Kite.", "Boat."], format="png", callback=callback)
    assert statuses(batch(pipe, ["Kite.", "Boat."], format="png")) == ["rewritten", "made"]
    assert work["sampled"] == 2


def test_events_name_their_row_and_seed_and_carry_a_preview_if_asked(pipe):
    Path("a.txt").write_text("Kite.\n\nBoat.")
    batch(pipe, "a.txt", seeds="4,5", format="png", previews=True, callback=(events := []).append)
    steps = [event for event in events if event.text == "Sampling" and event.done]
    assert [(event.row, event.seed) for event in steps] == [(1, 4), (1, 5), (3, 4), (3, 5)]
    assert {(event.preview.shape, event.preview.dtype.name) for event in steps} == {((2, 4, 3), "uint8")}
    assert [event.row for event in events if event.text.startswith("Wrote")] == [1, 1, 3, 3]
    assert events[-1].text.startswith("Clips: ") and events[-1].row is None


def test_a_lora_that_is_overwritten_while_the_batch_runs_stops_its_sampling(tiny, work):
    lora = write_lora(Path("lora.safetensors"), random_lora(dit(tiny)))

    def overwrite(event):
        if event.text.startswith("Sampling clip 2"):
            write_lora(lora, random_lora(dit(tiny), seed=1))

    clips = batch(H3Pipeline.from_pretrained(tiny, loras=[lora]), ["Kite.", "Boat."], callback=overwrite)
    assert "LoRA changed" in clips[1].error and work["sampled"] == 1


def test_a_batchs_own_cancel_stops_it_between_its_stages(pipe, work):
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        batch(
            pipe,
            ["Kite."],
            cancel=cancel,
            callback=lambda event: "Decoding clip" in event.text and cancel.set(),
        )
    assert not files() and statuses(batch(pipe, ["Kite."])) == ["rewritten"]


@pytest.mark.slow
def test_a_film_is_that_of_extend_and_an_edit_samples_one_clip(pipe, work):
    write_sound(Path("song.wav"), tone(4))
    shared = SMALL | {"num_frames": 22, "soundtrack": "song.wav", "callback": lambda event: None}
    rows = ["Kite.", {"prompt": "Boat.", "overlap": 5}, {"prompt": "Gull.", "overlap": 5}, "Pier."]

    def run():
        work.clear()
        found = statuses(pipe.batch(rows, "film.wav", save_latents="film.h3latent", **shared))
        return found, pipe.load("film.h3latent")._film

    def same(one, other):
        return [all(map(torch.equal, a.latents, b.latents)) for a, b in zip(one.segments, other.segments)]  # noqa: B905

    found, first = run()
    by_hand = pipe.generate("Kite.", **shared)
    for prompt, join in ("Boat.", {"overlap": 5}), ("Gull.", {"overlap": 5}), ("Pier.", {"cut": True}):
        by_hand = pipe.extend(by_hand, prompt, **join, **shared)
    assert same(first, by_hand._film) == [True] * 4 and pipe.load("film.h3latent").clips == by_hand.clips
    by_hand.save("by_hand.wav")
    assert Path("by_hand.wav").read_bytes() == Path("film.wav").read_bytes()
    assert run()[0] == ["unchanged"] * 4 and not work

    rows[1] = {"prompt": "Ship.", "overlap": 5}
    found, second = run()
    assert found == ["unchanged", "made", "unchanged", "unchanged"] and work["sampled"] == 1
    assert same(first, second) == [True, False, True, True]
    assert same(second, pipe.redo(by_hand, 2, "Ship.", **shared)._film) == [True] * 4

    # The last clip now lies under another part of the song.
    rows[2] |= {"frames": 39}
    assert run()[0] == ["unchanged", "unchanged", "made", "made"]


@pytest.mark.slow
def test_a_film_with_a_failed_clip_is_not_written_and_keeps_the_others(pipe, work, monkeypatch):
    rows = [{"seed": 1}, {"seed": 2, "overlap": 5}, {"seed": 3}]
    run = LocalEngine.run

    def failing(engine, job, *given):
        if job.sampler.seed == 1:
            raise H3Error("It went wrong.")
        return run(engine, job, *given)

    with monkeypatch.context() as patch:
        patch.setattr(LocalEngine, "run", failing)
        clips = batch(pipe, rows, "film.mp4", prompt="Kite.", num_frames=22)
    assert statuses(clips) == ["failed", "failed", "made"] and "clip before, which failed" in clips[1].error
    assert not Path("film.mp4").exists()
    clips = batch(pipe, rows, "film.mp4", prompt="Kite.", num_frames=22, trim_to=2.5)
    assert statuses(clips) == ["made", "made", "unchanged"]
    with av.open("film.mp4") as film:
        assert film.streams.video[0].frames == 60


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "film.avi"], "Name a folder"),
        (["-o", "film.mp4", "--seeds", "1,2"], "one seed for each clip"),
        (["-o", "film.mp4", "--trim-to", "9"], "Cannot trim to 9 s"),
        (["-o", "out", "--overlap", "5"], "only a film can"),
        (["-o", "a.txt"], "Name a folder"),
        (["-o", "shot_%02d.mov"], "Name a folder"),
        (["-o", "same.mp4", "--save-latents", "same.mp4"], "cannot both be"),
        (["-o", "same.mp4", "--save-latents", "x/../SAME.mp4"], "cannot both be"),
    ],
)
def test_a_wrong_output_is_refused_before_any_work(tiny, work, capsys, flags, words):
    Path("a.txt").write_text("Kite.")
    assert main(["batch", "a.txt", "--model", str(tiny), *FLAGS, *flags]) == 2
    assert words in capsys.readouterr().err and not work


def test_the_record_of_version_1_is_read_and_a_later_one_is_refused(tiny):
    shutil.copytree(KEPT / "batch_v1", "out")
    ledger, record = Ledger(Path("out"), "a"), json.loads(Path("out/.h3batch/record.json").read_bytes())
    assert ledger.is_current(Path("out/a_001.png"), record["files"][0]["key"])
    assert ledger.latents_of(record["lists"]["a"][0]).settings["prompt"] == "A kite."
    Path("out/.h3batch/record.json").write_text('{"format_version": 2}')
    Path("a.txt").write_text("Kite.")
    assert "from a later H3 Pack" in refusal("batch", "a.txt", "--model", tiny, "-o", "out", *FLAGS)
