"""A command in a child process, from a copy of the pack that is not installed and has an awkward name."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from comfyui_h3.h3.cli import child
from comfyui_h3.h3.errors import H3Error
from support.ranks import has_ended

PACK = Path(child.__file__).parents[2]
PROBE = '''"""A command for these tests."""
import os, sys, time

def add_flags(parser):
    parser.add_argument("act")

def run(options, console):
    print("unfinished", end="", flush=True)
    console.note("风筝\\n🪁")
    console.watch("Waiting")(os.getpid(), 1)
    if options.act == "crash":
        print("last words", file=sys.stderr, flush=True)
        os._exit(3)
    time.sleep(120 * (options.act == "wait"))
    return {"file": __file__, "path": sys.path}
'''
PARENT = """
import sys
from comfyui_h3.h3.cli import child
child.__file__ = sys.argv[1]
for kind, value in child.run_in_child(["probe", "wait"]):
    if kind == "progress":
        print(value[0], flush=True)
"""


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom_nodes") / "H3-Pack v1.0 (é)"
    shutil.copytree(PACK / "h3", folder / "h3", ignore=shutil.ignore_patterns("commands"))
    shutil.copy(PACK / "__init__.py", folder)
    (commands := folder / "h3" / "cli" / "commands").mkdir()
    (commands / "__init__.py").touch()
    (commands / "probe.py").write_text(PROBE, encoding="utf-8")
    return folder


@pytest.fixture(autouse=True)
def _from_the_copy(pack, monkeypatch):
    monkeypatch.setattr(child, "__file__", str(pack / "h3" / "cli" / "child.py"))
    monkeypatch.chdir(pack)


def test_it_runs_the_packs_own_code_and_leaves_the_path_alone(pack):
    events = dict(child.run_in_child(["probe", "return"]))
    assert (events["note"], events["log"]) == ("风筝\n🪁", "unfinished")
    assert events["progress"][0] != os.getpid()
    assert Path(events["result"]["file"]).is_relative_to(pack)
    assert not any(Path(entry).resolve().is_relative_to(pack.parent) for entry in events["result"]["path"])


def test_a_refusal_and_a_crash_both_reach_the_parent():
    with pytest.raises(H3Error, match=r"^the following arguments are required: act"):
        list(child.run_in_child(["probe"]))
    with pytest.raises(H3Error, match=r"status 3.*\n(.*\n)*last words"):
        list(child.run_in_child(["probe", "crash"]))


def test_a_quiet_child_can_be_ended():
    events = child.run_in_child(["probe", "wait"])
    process = psutil.Process(next(value[0] for kind, value in events if kind == "progress"))
    assert next(events) == ("tick", None) and not has_ended(process.pid)
    events.close()
    assert has_ended(process.pid)


def test_it_ends_when_its_parent_is_killed(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, child.__file__], stdout=subprocess.PIPE, cwd=tmp_path
    ) as parent:
        process = psutil.Process(int(parent.stdout.readline()))
        assert not has_ended(process.pid)
        parent.kill()
        deadline = time.monotonic() + 60
        while not has_ended(process.pid) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert has_ended(process.pid)
