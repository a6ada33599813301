"""Whatever happens to a batch, every clip that it finished stays in its folder, and no user's file changes.

Only the public API is used, and faults are made in the file system's calls.
"""

import errno
import json
import os
import random
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from comfyui_h3 import H3Error, H3Pipeline

STILL = {"width": 32, "height": 32, "num_frames": 5, "steps": 1, "callback": lambda event: None}
SEEDS = range(6)  # each gives another clip


class Killed(BaseException):
    """Ends the run, after which nothing reaches the disk."""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def pipe(tiny, tmp_path_factory):
    return H3Pipeline.from_pretrained(tiny, state_dir=tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module")
def stills(pipe, tmp_path_factory):
    path = tmp_path_factory.mktemp("stills") / "still.png"
    made = [Path(pipe.generate("Kite.", seed=s, **STILL).save(path)["output"]).read_bytes() for s in SEEDS]
    assert len(set(made)) == len(SEEDS)
    return made


def run(pipe, seeds, **keywords):
    rows = [seed if isinstance(seed, dict) else {"seed": seed} for seed in seeds]
    return pipe.batch(rows, "out", **{"prompt": "Kite.", "format": "png"} | STILL | keywords)


def contents(pattern="**/*"):
    return [path.read_bytes() for path in sorted(Path("out").glob(pattern)) if path.is_file()]


@contextmanager
def faulty_disk(fault=None, after=0):
    """Lets `after` changes in the batch's folder through, and then brings a fault. Yields what was finished."""
    finished, left = set(), [after]

    def change(needs_room):
        left[0] -= 1
        if fault == "kill" and left[0] < 0:
            raise Killed
        if fault == "interrupt" and left[0] == -1:
            raise KeyboardInterrupt
        if fault == "full" and left[0] < 0 and needs_room:
            raise OSError(errno.ENOSPC, "No space left on device")
        if fault == "held" and left[0] == -1 and not needs_room:
            raise OSError(errno.EBUSY, "Device or resource busy")

    def replace(source, target, real=Path.replace):
        if not source.absolute().is_relative_to(Path("out").absolute()):
            return real(source, target)
        change(needs_room=False)
        real(source, target)
        if target.suffix in (".png", ".h3latent"):
            finished.add(target.read_bytes())
        return target

    def fsync(descriptor):
        change(needs_room=True)

    def unless_killed(real):
        return lambda *given, **named: None if fault == "kill" and left[0] < 0 else real(*given, **named)

    with pytest.MonkeyPatch.context() as patch, suppress(Killed, KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        patch.setattr(os, "fsync", fsync)
        patch.setattr(Path, "unlink", unless_killed(Path.unlink))
        patch.setattr(shutil, "rmtree", unless_killed(shutil.rmtree))
        yield finished


def edit_list(seeds, chance):
    kind, place = chance.choice(["add", "add", "remove", "change", "shuffle"]), chance.randrange(len(seeds))
    if kind == "add" and len(seeds) < 4:
        seeds.insert(place, chance.choice(SEEDS))
    elif kind == "remove" and len(seeds) > 1:
        del seeds[place]
    elif kind == "shuffle":
        chance.shuffle(seeds)
    else:
        seeds[place] = chance.choice(SEEDS)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 16))])
def test_random_edits_interrupts_kills_and_full_disks_lose_nothing(pipe, stills, seed):
    chance, seeds, finished, theirs = random.Random(seed), [0, 1, 2], set(), {}
    Path("out/latents").mkdir(parents=True)
    for turn in range(14):
        edit_list(seeds, chance)
        if chance.random() < 0.25:  # the user saves a file, perhaps a retouched clip over its original
            path = Path("out", chance.choice(["clip_001.png", "clip_003.png", "clip_results.csv", "a.png"]))
            if path.exists():
                finished.discard(path.read_bytes())
            theirs[path] = f"mine {turn}".encode()
            path.write_bytes(theirs[path])
        fault = chance.choice([None, "interrupt", "kill", "full", "held"])
        with faulty_disk(fault, chance.randrange(25)) as new, suppress(H3Error):
            run(pipe, seeds, save_latents=chance.choice([None, "out/latents"]))
        finished |= new
        assert finished <= set(contents()), f"turn {turn}, {fault}"
        assert {path: path.read_bytes() for path in theirs} == theirs
        if chance.random() < 0.6:  # and moves theirs away, as the message says
            while theirs:
                theirs.popitem()[0].unlink()
    for path in theirs:
        path.unlink()
    assert [clip.output.read_bytes() for clip in run(pipe, seeds)] == [stills[seed] for seed in seeds]
    assert len(finished) > len(seeds) and finished <= set(contents())


def test_three_lists_of_one_name_keep_every_clip_and_its_latents(pipe, stills):
    for seed in range(3):
        run(pipe, [seed], callback=(events := []).append)
    assert contents("*.png") == [stills[2]] and set(contents(".h3batch/replaced/*.png")) == set(stills[:2])
    assert {pipe.load(path).settings["seed"] for path in Path("out").rglob("*.h3latent")} == {0, 1, 2}
    assert str(Path("out/.h3batch/replaced")) in events[-1].text


def test_a_deleted_top_row_is_kept_and_comes_back_with_its_row(pipe, stills):
    for seeds in [0, 1, 2], [1, 2], [2]:
        run(pipe, seeds)
    assert contents("*.png") == [stills[2]] and set(contents(".h3batch/replaced/*.png")) == set(stills[:2])
    assert [clip.status for clip in run(pipe, [1, 2, 0])] == ["unchanged"] * 3
    assert contents("**/*.png") == [stills[1], stills[2], stills[0]]


def test_ctrl_c_while_files_are_renamed_leaves_each_under_its_old_or_new_name(pipe, stills):
    seeds = [0, 1, 2]
    run(pipe, seeds)
    for after in range(16):
        old, seeds = seeds, [*seeds[1:], seeds[0]]
        with faulty_disk("interrupt", after):
            run(pipe, seeds)
        assert contents("*.png") in ([stills[seed] for seed in order] for order in (old, seeds))
        assert [clip.status for clip in run(pipe, seeds)] == ["unchanged"] * 3


def test_an_earlier_output_that_a_row_reads_is_not_renamed_away(pipe, stills):
    run(pipe, [0, 1, 2])
    clips = run(pipe, [2, {"first_frame": "out/clip_003.png"}])
    assert [clip.status for clip in clips] == ["rewritten", "made"]
    assert contents("*.png")[::2] == [stills[2]] * 2


def test_a_clip_whose_name_a_player_holds_is_kept_and_gets_it_in_the_next_run(pipe, stills, monkeypatch):
    def held(source, target, real=Path.replace):
        if source == Path("out/clip_001.png").absolute():
            raise OSError(errno.EBUSY, "Device or resource busy")
        return real(source, target)

    run(pipe, [0])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", held)
        (clip,) = run(pipe, [1])
    assert Path(clip.error.partition("The result is in ")[2][:-1]).read_bytes() == stills[1]
    assert contents("*.png") == [stills[0]]
    assert run(pipe, [1])[0].status == "unchanged" and contents("*.png") == [stills[1]]


@pytest.mark.parametrize(("held", "status"), [(".h3latent", "rewritten"), (".part", "made")])
def test_latents_that_a_scanner_holds_stay_where_the_error_says(pipe, monkeypatch, held, status):
    def holding(source, target, real=Path.replace):
        if source.suffix == held and source.parent.name == "scratch":
            raise OSError(errno.EBUSY, "Device or resource busy")
        return real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", holding)
        (clip,) = run(pipe, [3])
    latents = Path(clip.error.partition("The result is in ")[2][:-1]).read_bytes()
    assert run(pipe, [3])[0].status == status and latents in contents()


def test_older_latents_on_another_drive_are_kept_there(pipe, monkeypatch):
    def across(source, target, real=Path.replace):
        if ("drive" in source.parts) != ("drive" in target.parts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return real(source, target)

    monkeypatch.setattr(Path, "replace", across)
    for seed in 0, 1:
        assert run(pipe, [seed], save_latents="drive")[0].status == "made"
    found = Path("drive/.h3batch/replaced/clip_001.h3latent"), Path("drive/clip_001.h3latent")
    assert [pipe.load(path).settings["seed"] for path in found] == [0, 1]


def test_the_record_is_written_whole_as_often_for_six_rows_as_for_one(pipe, monkeypatch):
    def counted(source, target, real=Path.replace):
        names.append(target.name)
        return real(source, target)

    monkeypatch.setattr(Path, "replace", counted)
    for seeds in [0], SEEDS:
        names = []
        run(pipe, seeds)
        assert names.count("record.json") == 2 and not Path("out/.h3batch/journal.jsonl").exists()


@pytest.mark.parametrize("damage", [lambda text: text.replace("clip_001", "\\u0000"), lambda text: text + "\0"])
def test_a_nul_in_the_record_is_named_as_damage(pipe, damage):
    run(pipe, [0])
    record = Path("out/.h3batch/record.json")
    assert json.loads(record.read_bytes())["files"]
    record.write_text(damage(record.read_text()))
    with pytest.raises(H3Error, match=r"record\.json.* is damaged"):
        run(pipe, [0])
