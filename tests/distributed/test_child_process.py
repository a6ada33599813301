"""A function in a child process, from a copy of the pack that is not installed and has an awkward name."""

import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from comfyui_h3.h3.base.reporting import Cancelled, Event, H3Error, RankLost, stop_if_set
from comfyui_h3.h3.distributed import crew
from support.ranks import has_ended

PACK = Path(crew.__file__).parents[2]
PROBE = '''"""A function for these tests."""
import os, sys, time
from .base.reporting import H3Error

def run(reporter, message):
    act = message["act"]
    print("unfinished", end="", flush=True)
    os.write(1, b" and from a library\\n")
    reporter.note("风筝\\n🪁")
    reporter.watch("Waiting")(os.getpid(), 1)
    if act == "refuse":
        raise H3Error("Not so.")
    if act == "crash":
        print("last words", file=sys.stderr, flush=True)
        os._exit(3)
    time.sleep(120 if act == "wait" else 0.3)
    return message | {"file": __file__, "path": sys.path, "pid": os.getpid()}
'''
PARENT = """
import sys, types
from comfyui_h3.h3.distributed import crew
crew.__file__ = sys.argv[1]
probe = types.SimpleNamespace(__module__="comfyui_h3.h3.probe", __name__="run")
crew.Crew(probe, 1).run([{"act": "wait"}], lambda event: event.done and print(event.done, flush=True))
"""
# ComfyUI names the pack after its folder.
ANSWER = SimpleNamespace(__module__="/custom_nodes/a.h3.b/H3-Pack v1_x_0 (é).h3.probe", __name__="run")


def probe(act, tell=lambda event: None, **more):
    return crew.Crew(ANSWER, 1).run([{"act": act, **more}], tell)[0]


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom_nodes") / "H3-Pack v1.0 (é)"
    shutil.copytree(PACK / "h3", folder / "h3")
    shutil.copy(PACK / "__init__.py", folder)
    (folder / "h3" / "probe.py").write_text(PROBE, encoding="utf-8")
    return folder


@pytest.fixture(autouse=True)
def _from_the_copy(pack, monkeypatch):
    monkeypatch.setattr(crew, "__file__", str(pack / "h3" / "distributed" / "crew.py"))
    monkeypatch.chdir(pack)


def test_it_runs_the_packs_own_code_and_leaves_the_path_alone(pack):
    blob = bytes(range(256)) * 4096  # more than a pipe holds, with every line ending
    reply = probe(Path("我的 clips"), (events := []).append, blob=blob)
    log, note, progress = sorted(events)
    assert (log, note) == (Event("log", "unfinished and from a library"), Event("note", "风筝\n🪁"))
    assert progress.done == reply["pid"] != os.getpid() and reply["blob"] == blob
    assert reply["act"] == "我的 clips" and Path(reply["file"]).is_relative_to(pack)
    assert not any(Path(entry).resolve().is_relative_to(pack.parent) for entry in reply["path"])
    assert has_ended(reply["pid"])  # with its crew, which nothing holds any more


def test_a_refusal_and_a_crash_both_reach_the_parent():
    with pytest.raises(H3Error, match=r"^Not so\.$"):
        probe("refuse")
    with pytest.raises(H3Error, match=r"status 3.*\n(.*\n)*last words"):
        probe("crash")


def test_a_quiet_child_can_be_cancelled():
    events, cancel = [], threading.Event()

    def tell(event):
        if event.kind == "progress":
            events.append(event)
            threading.Timer(0.5, cancel.set).start()

    with pytest.raises(Cancelled):
        (ranks := crew.Crew(ANSWER, 1)).run([{"act": "wait"}], tell, lambda: stop_if_set(cancel))
    assert has_ended(events[0].done) and not ranks.is_running


def test_ranks_last_from_one_message_to_the_next_and_start_again_after_a_loss():
    def pids(*acts):
        return [reply["pid"] for reply in ranks.run([{"act": act} for act in acts], lambda event: None)]

    ranks = crew.Crew(ANSWER, 2)
    first = pids("", "")
    assert pids("", "") == first and len(set(first)) == 2
    with pytest.raises(RankLost, match=r"on rank 1\. .*status 3"):
        pids("wait", "crash")
    assert all(map(has_ended, first))
    (idle := psutil.Process(pids("", "")[0])).kill()
    while not has_ended(idle.pid):
        time.sleep(0.05)
    assert idle.pid not in pids("", "")


def test_it_ends_when_its_parent_is_killed(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, crew.__file__], stdout=subprocess.PIPE, cwd=tmp_path
    ) as parent:
        process = psutil.Process(int(parent.stdout.readline()))
        assert not has_ended(process.pid)
        parent.kill()
        deadline = time.monotonic() + 60
        while not has_ended(process.pid) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert has_ended(process.pid)
