"""A function in a child process, from a copy of the pack that is not installed and has an awkward name."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from comfyui_h3.h3.base.errors import H3Error
from comfyui_h3.h3.base.progress import Event
from comfyui_h3.h3.distributed import child
from support.ranks import has_ended

PACK = Path(child.__file__).parents[2]
PROBE = '''"""A function for these tests."""
import json, os, sys, time
from .base.errors import H3Error

def run(reporter, act):
    print("unfinished", end="", flush=True)
    reporter.note("风筝\\n🪁")
    reporter.watch("Waiting")(os.getpid(), 1)
    if act == "refuse":
        raise H3Error("Not so.")
    if act == "crash":
        print("last words", file=sys.stderr, flush=True)
        os._exit(3)
    time.sleep(120 if act == "wait" else 0)
    reporter.note(json.dumps([act, __file__, sys.path]))
'''
PARENT = """
import sys, types
from comfyui_h3.h3.distributed import child
child.__file__ = sys.argv[1]
probe = types.SimpleNamespace(__module__="comfyui_h3.h3.probe", __name__="run")
for event in child.run_in_child(child.Call(probe, "wait")):
    if event and event.kind == "progress":
        print(event.done, flush=True)
"""


def probe(act):
    """ComfyUI names the pack after its folder."""
    function = SimpleNamespace(__module__="/custom_nodes/a.h3.b/H3-Pack v1_x_0 (é).h3.probe", __name__="run")
    return child.run_in_child(child.Call(function, act))


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom_nodes") / "H3-Pack v1.0 (é)"
    shutil.copytree(PACK / "h3", folder / "h3")
    shutil.copy(PACK / "__init__.py", folder)
    (folder / "h3" / "probe.py").write_text(PROBE, encoding="utf-8")
    return folder


@pytest.fixture(autouse=True)
def _from_the_copy(pack, monkeypatch):
    monkeypatch.setattr(child, "__file__", str(pack / "h3" / "distributed" / "child.py"))
    monkeypatch.chdir(pack)


def test_it_runs_the_packs_own_code_and_leaves_the_path_alone(pack):
    log, note, progress, found = filter(None, probe(Path("我的 clips")))
    assert (log, note) == (Event("log", "unfinished"), Event("note", "风筝\n🪁"))
    assert progress.done != os.getpid()
    argument, file, path = json.loads(found.text)
    assert argument == "我的 clips" and Path(file).is_relative_to(pack)
    assert not any(Path(entry).resolve().is_relative_to(pack.parent) for entry in path)


def test_a_refusal_and_a_crash_both_reach_the_parent():
    with pytest.raises(H3Error, match=r"^Not so\.$"):
        list(probe("refuse"))
    with pytest.raises(H3Error, match=r"status 3.*\n(.*\n)*last words"):
        list(probe("crash"))


def test_a_quiet_child_can_be_ended():
    events = probe("wait")
    process = psutil.Process(next(event.done for event in events if event and event.kind == "progress"))
    assert next(events) is None and not has_ended(process.pid)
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
