"""A first day with the pack: install it, render from a phone's files, and edit the phone's video."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import phone
from support.command import h3

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phone")
    phone.write_phone_files(folder)
    return folder


def test_a_clip_is_made_from_a_photo_a_video_and_a_song(tiny, files, tmp_path):
    h3(*phone.generate_arguments(tiny, files), "-o", tmp_path / "clip.mp4")
    phone.assert_is_the_clip(tmp_path / "clip.mp4")


def test_the_video_is_edited(tiny, files, tmp_path):
    h3(*phone.edit_arguments(tiny, files), "-o", tmp_path / "edit.mp4")
    phone.assert_is_the_edit(tmp_path / "edit.mp4")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git") or not (ROOT / ".git").exists(), reason="needs git, and a clone")
def test_the_last_commit_does_both_once_it_is_installed_from_its_git_url(files, tmp_path):
    """It runs on this environment's libraries."""
    site = tmp_path / "site"

    def run(*command):
        paths = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
        environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert ended.returncode == 0, ended.stderr.decode(errors="replace")
        return ended.stdout.decode(errors="replace").strip()

    offline = "--no-deps", "--no-build-isolation", "--no-index"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, f"git+{ROOT.as_uri()}")
    assert (
        run(sys.executable, "-c", f"import comfyui_h3; print(comfyui_h3.__file__.startswith({str(site)!r}))")
        == "True"
    )
    (command,) = site.glob("*/h3.exe" if os.name == "nt" else "bin/h3")
    run(command, "tiny", "model")
    run(command, *phone.generate_arguments("model", files), "-o", "clip.mp4")
    phone.assert_is_the_clip(tmp_path / "clip.mp4")
    run(command, *phone.edit_arguments("model", files), "-o", "edit.mp4")
    phone.assert_is_the_edit(tmp_path / "edit.mp4")
