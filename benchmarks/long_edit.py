"""What a retake of two seconds costs in a one-minute and in a ten-minute 1080p file at 30 fps. Linux only.

Each figure is from a fresh process, and covers the whole edit on the tiny model, from opening the source to
the written file. The canvas is small, since what the model takes would be the same for both files and hide a
difference. The picture is plain, so that encoding ten minutes takes only minutes.
"""

import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.weights.tiny import write_tiny

from .long_reference import repeat
from .resident_memory import in_fresh_process, rise_during

MOST_MEMORY_RATIO = 1.5
_RATE, _SAMPLE_RATE = 30, 48_000
_LOOP_SECONDS, _FLASH_SECOND = 8, 2  # `repeat` takes a loop of this length


def write_loop(path: Path) -> None:
    """Dark and silent, but for one white frame and a click with it."""
    dark, white = (
        av.VideoFrame.from_ndarray(np.full((1080, 1920, 3), level, np.uint8)).reformat(format="yuv420p")
        for level in (40, 255)
    )
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", _RATE, {"preset": "ultrafast", "g": "60"}, width=1920, height=1080)
        audio = file.add_stream("aac", _SAMPLE_RATE)
        for index in range(_LOOP_SECONDS * _RATE):
            frame = white if index == _FLASH_SECOND * _RATE else dark
            frame.pts = index
            file.mux(video.encode(frame))
        samples = np.zeros((2, _LOOP_SECONDS * _SAMPLE_RATE), np.float32)
        samples[:, _FLASH_SECOND * _SAMPLE_RATE] = 0.9
        sound = av.AudioFrame.from_ndarray(samples, "fltp")
        sound.sample_rate, sound.pts = _SAMPLE_RATE, 0
        file.mux([*video.encode(None), *audio.encode(sound), *audio.encode(None)])


def measure(model: Path, source: Path, output: Path, start: float) -> tuple[float, float]:
    torch.set_num_threads(1)
    pipe = H3Pipeline.from_pretrained(model, device="cpu", resume=False)

    def edit() -> None:
        small = {"width": 128, "height": 64, "steps": 1, "callback": lambda event: None}
        pipe.edit(source, "A kite.", start=start, end=start + 2, **small).save(output)

    cpu = time.process_time()
    return 1024 * rise_during(edit), time.process_time() - cpu


def timing(path: Path, seconds: int) -> tuple[float, ...]:
    """Its frames, each stream's length, and the times of its last flash and last click."""
    last = seconds - (seconds - 1) % _LOOP_SECONDS - 1
    with av.open(path) as file:
        video, audio = file.streams.video[0], file.streams.audio[0]
        lengths = video.frames, *(float(stream.duration * stream.time_base) for stream in (video, audio))
        file.seek(last * av.time_base)
        flash = max((frame.to_ndarray()[0, 0], frame.time) for frame in file.decode(video))[1]
        file.seek(last * av.time_base)
        heard = [
            (np.abs(frame.to_ndarray()[0]), frame.time) for frame in file.decode(audio) if frame.time >= last
        ]
    samples, begins = max(heard, key=lambda piece: piece[0].max())
    return *lengths, flash, begins + samples.argmax() / _SAMPLE_RATE


def main() -> None:
    rises = []
    print(
        "| Source | Memory, MB | CPU time, s | Frames | Picture, s | Sound, s | Last flash, s | Last click, s |"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tiny(folder / "tiny")
        write_loop(folder / "loop.mp4")
        for seconds in 60, 600:
            source, output = folder / f"{seconds}.mp4", folder / "edited.mp4"
            repeat(folder / "loop.mp4", source, seconds)
            rise, cpu = in_fresh_process(measure, folder / "tiny", source, output, seconds / 2)
            pairs = zip(timing(source, seconds), timing(output, seconds), strict=True)
            cells = " | ".join(f"{before:.7g} → {after:.7g}" for before, after in pairs)
            print(f"| {seconds} s | {rise:.0f} | {cpu:.0f} | {cells} |", flush=True)
            rises.append(rise)
    print(f"Memory ratio: {rises[1] / rises[0]:.2f}; the target is at most {MOST_MEMORY_RATIO}.")


if __name__ == "__main__":
    main()
