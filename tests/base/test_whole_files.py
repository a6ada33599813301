"""Drafts of files that are being written: a living process's stay, and a dead one's go."""

import subprocess
import sys

from comfyui_h3.h3.base.files import whole_file

WRITER = """
import pathlib, sys
from comfyui_h3.h3.base.files import whole_file
with whole_file(pathlib.Path(sys.argv[1])) as file:
    print("writing", flush=True)
    sys.stdin.read()
"""


def write(path):
    with whole_file(path) as file:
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
