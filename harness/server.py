"""A real ComfyUI server on loopback, with the pack in its `custom_nodes`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import websocket
from safetensors.torch import load_file

from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.formats import settings_tags
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film

from .films import random_latents
from .media_files import footage, tone, write_sound, write_video
from .peers import find_comfyui
from .pictures import picture

PACK = Path(__file__).resolve().parents[1]
PATIENCE = 600
_EXTRA_MODELS = "更多 models"


def write_inputs(folder):
    """The files that the example workflows name."""
    picture(150, 90, seed=1).save(folder / "first_frame.png")
    picture(120, 100, seed=2).save(folder / "last_frame.png")
    picture(90, 120, seed=3).save(folder / "subject.png")
    picture(150, 90, seed=4).save(folder / "middle_frame.png")
    write_video(folder / "motion.mp4", footage(30), 30, sound=tone(1))
    write_video(folder / "clip.mp4", footage(22), sound=tone(22 / 24))
    task = {"kind": "generate", "width": 96, "height": 64, "num_frames": 22, "allow_untrained_length": True}
    settings = {"prompt": "A kite over a beach.", "seed": 7, "steps": 2, "task": task}
    with_settings = {
        "prepare": lambda stream: stream.container.metadata.update(settings_tags(settings)),
        "options": {"movflags": "use_metadata_tags"},
    }
    write_video(folder / "made_clip.mp4", footage(22), **with_settings)
    painted = picture(96, 64, seed=5).convert("RGBA")
    painted.paste((0, 0, 0, 0), (40, 8, 72, 24))  # the mask editor saves a mask as transparency
    painted.save(folder / "painted_frame.png")
    write_sound(folder / "voice.wav", tone(2, 44_100, [220]), 44_100, "pcm_s16le")
    save_film(
        Film(tuple(Segment(random_latents(96, 64, seed=seed)) for seed in (0, 1))), folder / "film.h3latent"
    )


@dataclass
class Run:
    """What the server said while it ran one prompt."""

    events: list = field(default_factory=list)
    previews: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)

    def of_type(self, kind):
        return [event["data"] for event in self.events if event["type"] == kind]

    @property
    def error(self):
        return "".join(error["exception_message"] for error in self.of_type("execution_error"))

    @property
    def executed(self):
        return {event["node"] for event in self.of_type("executed")}

    def steps(self, node="sampler"):
        return [event["value"] for event in self.of_type("progress") if event["node"] == node]

    def notes(self, node):
        return "\n".join(self.outputs[node]["notes"])


@dataclass
class Server:
    base: Path
    address: str
    process: subprocess.Popen
    said: set = field(default_factory=set)  # every note and refusal of ours that a client was sent

    @property
    def extra_models(self):
        """A second models folder, named in an extra_model_paths.yaml."""
        return self.base / _EXTRA_MODELS

    def get(self, path):
        with _LOCAL.open(f"http://{self.address}/{path}", timeout=PATIENCE) as answer:
            return json.load(answer)

    def post(self, path, body):
        request = urllib.request.Request(f"http://{self.address}/{path}", json.dumps(body).encode())
        with _LOCAL.open(request, timeout=PATIENCE) as answer:
            return json.loads(answer.read() or "null")

    def attempt(self, prompt, on_event=lambda event: None, patience=PATIENCE, **extra_data):
        client, run = uuid.uuid4().hex, Run()
        url = f"ws://{self.address}/ws?clientId={client}"
        with closing(websocket.create_connection(url, patience, http_no_proxy=["127.0.0.1"])) as messages:
            queued = self.post("prompt", {"prompt": prompt, "client_id": client, "extra_data": extra_data})
            assert not queued["node_errors"]
            while True:
                message = messages.recv()
                if isinstance(message, bytes):
                    run.previews.append(message)
                    continue
                run.events.append(event := json.loads(message))
                on_event(event)
                is_ours = event["data"].get("prompt_id") == queued["prompt_id"]
                if is_ours and event["type"] == "executing" and event["data"]["node"] is None:
                    break
        run.outputs = self.get(f"history/{queued['prompt_id']}")[queued["prompt_id"]]["outputs"]
        self._keep_messages(run)
        return run

    def _keep_messages(self, run):
        for output in *run.outputs.values(), *run.of_type("h3pack.notes"):
            self.said.update(filter(None, [*output.get("notes", ()), output.get("status")]))
        for error in run.of_type("execution_error"):
            if ".h3." in error["exception_type"]:
                self.said.add(error["exception_message"].strip())

    def watch(self, prompt, on_event=lambda event: None):
        """With previews, because without them the host reports at most ten steps a second."""
        return self.attempt(prompt, on_event, preview_method="latent2rgb")

    def run(self, prompt, **options):
        run = self.attempt(prompt, **options)
        assert run.of_type("execution_success"), run.of_type("execution_error")
        return run

    def refusal(self, prompt):
        """Why the server would not even queue this prompt."""
        try:
            self.post("prompt", {"prompt": prompt})
        except urllib.error.HTTPError as error:
            faults = [fault for node in json.load(error)["node_errors"].values() for fault in node["errors"]]
            own = [fault["details"] for fault in faults if fault["type"] == "custom_validation_failed"]
            self.said.update(details.partition(" - ")[2] for details in own)
            return "\n".join(f"{fault['message']}: {fault['details']}" for fault in faults)
        raise AssertionError("the prompt was queued")

    def saved(self, run, node):
        """The file that a save node wrote."""
        (entry,) = run.outputs[node]["images"]
        return self.base / entry["type"] / entry["subfolder"] / entry["filename"]

    def probed(self, run, node):
        """The tensors that reached a `Probe` node."""
        return load_file(run.outputs[node]["file"][0])


_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def start_server(base, *flags):
    host = find_comfyui()
    for name in "custom_nodes", "input", "models/diffusers", "user":
        (base / name).mkdir(parents=True, exist_ok=True)
    _install_pack(base / "custom_nodes" / "ComfyUI-H3-Pack")
    shutil.copy(Path(__file__).with_name("probe.py"), base / "custom_nodes")
    write_inputs(base / "input")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, host / "main.py", "--cpu", "--disable-api-nodes", f"--port={port}", *flags]
    command += [f"--base-directory={base}", "--database-url=sqlite:///:memory:"]
    extra = {"base_path": _EXTRA_MODELS} | {name: name for name in ("diffusion_models", "text_encoders", "vae")}
    (base / "extra_model_paths.yaml").write_text(json.dumps({"extra": extra}))
    command += [f"--extra-model-paths-config={base / 'extra_model_paths.yaml'}"]
    with (base / "log.txt").open("ab") as log:
        process = subprocess.Popen(
            command, cwd=host, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
    try:
        server = Server(base, f"127.0.0.1:{port}", process)
        _wait_for(server)
        yield server
    finally:
        process.kill()
        process.wait()


def _install_pack(folder):
    if folder.exists():
        return
    if sys.platform == "win32":  # where a link needs a privilege
        shutil.copytree(PACK, folder, ignore=shutil.ignore_patterns(".*", "tests", "build"))
    else:
        folder.symlink_to(PACK)


def _wait_for(server):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline and server.process.poll() is None:
        try:
            return server.get("system_stats")
        except OSError:
            time.sleep(0.2)
    raise AssertionError((server.base / "log.txt").read_text(encoding="utf-8", errors="replace"))
