"""A full-size rehearsal: ComfyUI's default set of files takes a prompt through one step to a small still.

The files are sparse, so every weight is zero and no disk is read. Sizes and arithmetic are the real ones.
Memory is the process's resident set, sampled from outside.

The files are the pruned int8 DiT, the nvfp4 text encoder and the int8 video VAE. On a CPU, every quantised
weight is dequantised for each use. The command line streams the blocks that do not fit in RAM. ComfyUI's first
stage also maps the DiT and loads the VAEs, and its figures include mapped pages of the DiT's file.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from PIL import Image

from comfyui_h3.harness.graphs import clip_graph, node
from comfyui_h3.harness.server import start_server
from comfyui_h3.harness.sparse_files import write_default_set

PROMPT = "A kite over a windy beach. <d>[English] Hold on!</d>"
WIDTH, HEIGHT = 128, 96

_SAMPLE_SECONDS = 0.02
# What the command line prints as each stage begins. The first bar appears after one of Qwen's 50 layers.
_COMMAND_STAGES = {
    "Reading the prompt": "text encoder",
    "Reading the prompt: 100%": "load the DiT, refine the text",
    "Sampling": "one step",
    "Sampling: 100%": "load the VAE, decode",
}
# The stage that follows each node.
_NODE_STAGES = {"loader": "text encoder", "text": "load the DiT, one step", "sampler": "decode"}


@dataclass
class Stage:
    name: str
    seconds: float = 0
    cpu_seconds: float = 0
    peak_bytes: int = 0

    def __str__(self) -> str:
        return f"| {self.name} | {self.seconds:.0f} | {self.cpu_seconds:.0f} | {self.peak_bytes / 2**30:.2f} |"


class StageMeter:
    """Watches another process while it is entered. Call `begin` as the process starts each stage."""

    def __init__(self, pid: int, first: str) -> None:
        self.stages = [Stage(first)]
        self._process, self._done = psutil.Process(pid), threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "StageMeter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def begin(self, name: str) -> None:
        self.stages.append(Stage(name))

    def _watch(self) -> None:
        with suppress(psutil.NoSuchProcess):
            before = self._clocks()
            while not self._done.wait(_SAMPLE_SECONDS):
                stage, now = self.stages[-1], self._clocks()
                stage.seconds += now[0] - before[0]
                stage.cpu_seconds += now[1] - before[1]
                stage.peak_bytes = max(stage.peak_bytes, self._process.memory_info().rss)
                before = now

    def _clocks(self) -> tuple[float, float]:
        return time.monotonic(), sum(self._process.cpu_times()[:2])


def from_command_line(models: Path, shared: Path, still: Path) -> list[Stage]:
    command = [sys.executable, "-m", "comfyui_h3", "generate", f"--model={models}", f"--output={still}"]
    command += [f"--tokenizer={shared / 'tokenizer'}", f"--prompt={PROMPT}", "--steps=1", "--no-resume"]
    command += [f"--width={WIDTH}", f"--height={HEIGHT}"]
    ahead, printed = list(_COMMAND_STAGES), ""
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, cwd=models) as process,
        StageMeter(process.pid, "start, check the files") as meter,
    ):
        while chunk := process.stderr.read1():
            sys.stderr.buffer.write(chunk)
            sys.stderr.flush()
            printed += chunk.decode(errors="replace")
            while ahead and ahead[0] in printed:
                meter.begin(_COMMAND_STAGES[ahead.pop(0)])
    if process.returncode or ahead:
        raise SystemExit(
            f"The command ended with {process.returncode}, in the stage '{meter.stages[-1].name}'."
        )
    return meter.stages


def in_comfyui(models: Path, shared: Path, still: Path) -> list[Stage]:
    def named(folder: str, part: str = "h3") -> str:
        return next((models / folder).glob(f"*{part}*.safetensors")).name

    graph = clip_graph(
        loader={
            "diffusion_model": named("diffusion_models"),
            "text_encoder": named("text_encoders"),
            "video_vae": named("vae", "video"),
            "audio_vae": named("vae", "audio"),
        },
        shot={"width": WIDTH, "height": HEIGHT, "num_frames": 5},
        text={"prompt": PROMPT},
        sampler={"steps": 1},
        probe=None,
        decode=node("H3PackDecodeImage", samples=["sampler", 0], vae=["loader", 2], frame=0),
        save=node("SaveImage", images=["decode", 0], filename_prefix="still"),
    )
    ahead = dict(_NODE_STAGES)

    def on_event(event: dict) -> None:
        if event["type"] == "executed" and event["data"]["node"] in ahead:
            meter.begin(ahead.pop(event["data"]["node"]))

    with (
        start_server(models.parent) as server,
        StageMeter(server.process.pid, "check and map the files, load the VAEs") as meter,
    ):
        shutil.copy(server.saved(server.run(graph, on_event=on_event, patience=None), "save"), still)
    return meter.stages


# Each renders PROMPT from a `models` folder to the given PNG, and returns what it measured.
RUNNERS: dict[str, Callable[[Path, Path, Path], list[Stage]]] = {
    "command-line": from_command_line,
    "comfyui": in_comfyui,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "shared"
    parser.add_argument(
        "--shared", type=Path, default=default, help="holds checkpoints/manifests/ and tokenizer/"
    )
    parser.add_argument("--only", choices=RUNNERS)
    options = parser.parse_args()
    if not (options.shared / "checkpoints/manifests").is_dir():
        parser.error(f"the real files' manifests are not in {options.shared}")

    memory = psutil.virtual_memory()
    print(f"{WIDTH}×{HEIGHT}, one step; {memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free")
    with tempfile.TemporaryDirectory() as folder:
        models = Path(folder, "models")
        write_default_set(options.shared, models)
        for name in [options.only] if options.only else RUNNERS:
            still = Path(folder, f"{name}.png")
            stages = RUNNERS[name](models, options.shared.resolve(), still)
            with Image.open(still) as image:
                assert image.size == (WIDTH, HEIGHT)
            print(f"\n| {name} | Seconds | CPU seconds | Peak GiB |\n|---|---|---|---|")
            for stage in stages:
                print(stage)


if __name__ == "__main__":
    main()
