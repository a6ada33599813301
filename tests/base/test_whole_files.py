"""Drafts of files that are being written: a living process's stay, and a dead one's go."""

import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.base.writing import Kind, whole_file

WORDS = Kind.starting_with("a word", rb"[a-z]+")
WRITER = """
import pathlib, sys
from comfyui_h3.h3.base.writing import whole_file
with whole_file(pathlib.Path(sys.argv[1])) as file:
    print("writing", flush=True)
    sys.stdin.read()
"""


def write(path):
    with whole_file(path, WORDS) as file:
        file.write(b"whole")
    return sorted(found.suffix for found in path.parent.iterdir())


def test_another_processes_draft_stays_until_that_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "a.mp4"], **pipes) as writer:
        assert writer.stdout.readline()
        assert write(tmp_path / "b.png") == [".lock", ".part", ".png"]
        writer.kill()
    assert write(tmp_path / "b.png") == [".png"]


def test_our_own_draft_stays_while_we_write_another_file(tmp_path):
    with whole_file(tmp_path / "a.mp4"):
        assert write(tmp_path / "b.png") == [".lock", ".part", ".png"]
    assert write(tmp_path / "b.png") == [".mp4", ".png"]


def test_the_lock_of_a_process_that_was_killed_after_renaming_goes_too(tmp_path):
    (tmp_path / ".h3-0123456789ab.lock").touch()
    assert write(tmp_path / "b.png") == [".png"]


@pytest.fixture
def scanner(monkeypatch):
    """Holds every draft for as many seconds as it is told, as on Windows, by a clock that only sleep moves."""
    left = [0.0]

    def refusing(change):
        def changed(path, *arguments, **options):
            if path.suffix == ".part" and left[0] > 0:
                raise PermissionError(13, "The file is being used by another process")
            return change(path, *arguments, **options)

        return changed

    def hold(seconds):
        left[0] = seconds

    for name in "replace", "rename", "unlink":
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    monkeypatch.setattr("time.sleep", lambda seconds: hold(left[0] - seconds))
    return hold


@pytest.mark.parametrize("is_precious", [True, False])
def test_a_draft_that_a_scanner_holds_for_a_moment_gets_its_name(tmp_path, scanner, is_precious):
    (tmp_path / "a.mp4").write_bytes(b"older")
    scanner(3)
    with whole_file(tmp_path / "a.mp4", WORDS, is_precious) as file:
        file.write(b"whole")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.mp4": b"whole"}


@pytest.mark.parametrize(("seconds", "suffix"), [(8, ".mp4"), (60, ".part")])
def test_a_finished_draft_that_stays_held_is_named_and_kept(tmp_path, scanner, seconds, suffix):
    scanner(seconds)
    with pytest.raises(H3Error) as caught:
        write(tmp_path / "a.mp4")
    (kept,) = tmp_path.iterdir()
    assert kept.suffix == suffix and f"The result is in {kept}." in str(caught.value)
    scanner(0)
    write(tmp_path / "b.png")
    assert kept.read_bytes() == b"whole"


def test_ctrl_c_while_waiting_for_a_scanner_keeps_the_finished_file(tmp_path, scanner, monkeypatch):
    def interrupt(seconds):
        scanner(0)
        raise KeyboardInterrupt

    scanner(1)
    monkeypatch.setattr("time.sleep", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "a.mp4")
    assert [(path.suffix, path.read_bytes()) for path in tmp_path.iterdir()] == [(".mp4", b"whole")]


def test_an_unfinished_draft_that_a_scanner_holds_goes_and_the_cause_is_not_hidden(tmp_path, scanner):
    scanner(1)
    with pytest.raises(H3Error, match="the cause"), whole_file(tmp_path / "a.mp4"):
        raise H3Error("the cause")
    assert list(tmp_path.iterdir()) == []
