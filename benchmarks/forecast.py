"""Checks a dry run's time estimate against real renders on the CPU, and times dry runs at full size.

One render of `harness/scaled_model.py` times the device, in an empty state folder. Each other size is then
forecast from that render alone, and made and saved by a new pipeline. All run on one thread, after a small
untimed render that imports the libraries. On a busy machine, `--cpu-time` counts CPU time throughout.

The full-size dry runs open ComfyUI's default files, which are sparse, with the turbo LoRA and the upscaler.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.harness import render_flops, scaled_model
from comfyui_h3.harness.media_files import counting, tone, write_video

MOST_ERROR, MOST_SECONDS = 0.25, 5
TIMED = {"width": 512, "height": 288, "num_frames": 22, "steps": 3}
OTHERS = [
    {"width": 768, "height": 448, "num_frames": 22, "steps": 3},
    {"width": 384, "height": 256, "num_frames": 39, "steps": 4, "low_res_steps": 2},
]
_SHARED = Path(__file__).resolve().parents[2] / "shared"
_REQUEST = {"prompt": scaled_model.PROMPT, "allow_untrained_length": True, "callback": lambda event: None}


def render_seconds(folder: Path, state: Path, size: dict[str, int]) -> float:
    begun = time.perf_counter()
    pipe = H3Pipeline.from_pretrained(folder / "models", state_dir=state, device="cpu")
    pipe.generate(**_REQUEST, **size).save(folder / "clip.mp4")
    return time.perf_counter() - begun


def estimates(folder: Path) -> list[tuple[str, float, float]]:
    """Returns each other size with its forecast seconds and its real ones."""
    scaled_model.write_scaled(folder / "models")
    render_seconds(folder, folder / "warm-up", {"width": 64, "height": 64, "num_frames": 5, "steps": 1})
    render_seconds(folder, folder / "timed", TIMED)
    pipe = H3Pipeline.from_pretrained(folder / "models", state_dir=folder / "timed", device="cpu")
    found = []
    for size in OTHERS:
        seconds = pipe.dry_run.generate(**_REQUEST, **size).seconds
        found.append((str(size), seconds, render_seconds(folder, folder / "other", size)))
        shutil.rmtree(folder / "other")
    return found


def dry_run_seconds(folder: Path) -> dict[str, float]:
    """Returns how long each of some full-size dry runs takes, with the opening of the files."""
    models = folder / "full-size"
    render_flops.write_full_size(_SHARED, models)
    video = folder / "video.mp4"
    write_video(video, counting(24 * 60, 320, 180), sound=tone(60))
    quiet = {"prompt": render_flops.PROMPT, "callback": lambda event: None}
    requests = {
        "A clip with the fast preset": lambda dry_run: dry_run.generate(preset="fast", **quiet),
        "Restyling a minute of video at 1344×768": lambda dry_run: dry_run.edit(
            video, denoise=0.5, width=1344, height=768, **quiet
        ),
        "A batch of 20 clips": lambda dry_run: dry_run.batch(
            [f"A kite, no. {number}." for number in range(20)], folder / "clips", callback=quiet["callback"]
        ),
    }
    seconds = {}
    for name, request in requests.items():
        begun = time.perf_counter()
        options = {
            "loras": [render_flops.TURBO],
            "tokenizer": _SHARED / "tokenizer",
            "state_dir": folder / "none",
        }
        request(H3Pipeline.from_pretrained(models, device="cpu", **options).dry_run)
        seconds[name] = time.perf_counter() - begun
    return seconds


def report() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        print("| Size | Forecast, s | Real, s | Error | Result |\n| --- | --- | --- | --- | --- |")
        for size, forecast, real in estimates(Path(name)):
            error = forecast / real - 1
            result = "met" if abs(error) <= MOST_ERROR else "**missed**"
            print(f"| {size} | {forecast:.1f} | {real:.1f} | {error:+.0%} | {result} |", flush=True)
        if _SHARED.is_dir():
            print("\n| Dry run | Seconds | Result |\n| --- | --- | --- |")
            for request, seconds in dry_run_seconds(Path(name)).items():
                print(f"| {request} | {seconds:.1f} | {'met' if seconds < MOST_SECONDS else '**missed**'} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    if parser.parse_args().cpu_time:
        time.perf_counter = time.process_time  # which the pack's own timings then read too
    report()


if __name__ == "__main__":
    main()
