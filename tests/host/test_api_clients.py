"""The two clients of docs/api.md, as the page prints them, on a real server."""

import json
import os
import re
import subprocess
import sys

import av
import pytest

from comfyui_h3.harness.pictures import picture
from support.examples import EXAMPLES, api_form, shrunk

PAGE = (EXAMPLES.parent / "docs" / "api.md").read_text(encoding="utf-8")


def python(*arguments, **environment):
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONUTF8": "1"} | environment
    return subprocess.run(command, env=environment, cwd=EXAMPLES.parent, capture_output=True, encoding="utf-8")


@pytest.fixture
def client(server, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "client.py").write_text(code, encoding="utf-8")
    photo = picture(200, 120, seed=11)
    photo.putalpha(128)
    photo.save(tmp_path / "我的 photo.png")

    def run(**shot):
        graph = shrunk(api_form("tiny"))
        graph["2"]["inputs"] |= {"num_frames": 22, "allow_untrained_length": True} | shot
        (tmp_path / "graph.json").write_text(json.dumps(graph), encoding="utf-8")
        files = (tmp_path / name for name in ("graph.json", "我的 photo.png", "clip.mp4"))
        return python(tmp_path / "client.py", f"http://{server.address}", *files)

    return run


def test_the_client_uploads_a_keyframe_follows_the_run_and_fetches_the_clip(client, tmp_path):
    result = client()
    assert result.returncode == 0, result.stderr
    for words in "H3PackSampler: 2/2", "from 200×120 to 128×96", "filled with white":
        assert words in result.stdout
    with av.open(tmp_path / "clip.mp4") as file:
        assert len(list(file.decode(video=0))) == 22 and file.streams.audio


@pytest.mark.parametrize(
    ("mistake", "words"), [({"num_frames": 120}, "107"), ({"width": 100}, "96")], ids=["queueing", "running"]
)
def test_the_client_passes_a_refusal_on(client, tmp_path, mistake, words):
    result = client(**mistake)
    assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "clip.mp4").exists()


@pytest.mark.slow
def test_comfy_run(server, tmp_path):
    (command,) = re.findall(r"^comfy (run .*)", PAGE, re.MULTILINE)
    arguments = command.replace("8188", server.address.partition(":")[2]).split()
    offline = {"DO_NOT_TRACK": "1", "COMFY_CLI_NO_REMOTE_REFRESH": "1", "NO_PROXY": "127.0.0.1"}
    result = python("-m", "comfy_cli", "--json", "--skip-prompt", *arguments, **offline)
    assert result.returncode == 0, result.stdout + result.stderr
    name = re.search(r"H3_tiny_\d+_\.mp4", result.stdout)[0]
    assert (server.base / "output" / "video" / name).stat().st_size
