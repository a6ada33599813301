"""What an edit costs in a one-minute and in a ten-minute file at 30 fps. Linux only.

Each figure is the rise in peak resident memory of a fresh process, on the tiny model, from opening the source
to the written file. Name tasks as arguments to run only those.

- `retake`: two seconds of a 1080p file. The canvas is small, since what the model takes would be the same for
  both files and hide a difference. The picture is plain, so that encoding ten minutes takes only minutes.
- `widen`: all of a file of tiny frames. The networks only give tensors of the right shapes.
- `widen_latents`: the same on a canvas of 1344×768, so that the latents have their real size. They are encoded,
  sampled and read for decoding, but no picture of that size is drawn.
- `bridge`: two files of tiny frames.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import torch

from comfyui_h3 import Clip, H3Pipeline
from comfyui_h3.h3.diffusion.geometry import CELL, Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.media.margins import Margins
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.request.edit import EditSource
from comfyui_h3.h3.weights.tiny import write_tiny

from .long_reference import repeat
from .resident_memory import in_fresh_process, rise_during

MOST_MEMORY_RATIO = 1.5
_RATE, _SAMPLE_RATE = 30, 48_000
_LOOP_SECONDS, _FLASH_SECOND = 8, 2  # `repeat` takes a loop of this length
_QUICK = {"steps": 1, "callback": lambda event: None}


def write_loop(path: Path, width: int = 1920, height: int = 1080) -> None:
    """Dark and silent, but for one white frame and a click with it."""
    dark, white = (
        av.VideoFrame.from_ndarray(np.full((height, width, 3), level, np.uint8)).reformat(format="yuv420p")
        for level in (40, 255)
    )
    with av.open(path, "w") as file:
        video = file.add_stream(
            "libx264", _RATE, {"preset": "ultrafast", "g": "60"}, width=width, height=height
        )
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


def retake(pipe: H3Pipeline, source: Path, seconds: int) -> Clip:
    return pipe.edit(source, "A kite.", start=seconds / 2, end=seconds / 2 + 2, width=128, height=64, **_QUICK)


def _stand_in_for_networks(decode: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Leaves the stand-ins in place, since decoding follows and the process then ends."""

    def encode(vae: VideoVae, frames: torch.Tensor, *_: object) -> torch.Tensor:
        return torch.ones(ClipShape(Canvas(frames.shape[2], frames.shape[1]), len(frames)).video_latent)

    patch("gc.collect", partial(gc.collect, 1)).start()  # full ones, for each window, would take most time
    patch.object(VideoVae, "encode", encode).start()
    patch.object(AudioVae, "encode", lambda vae, sound: torch.ones(1, 32, 2, sound.shape[1] // 800)).start()
    patch.object(DiT, "forward", lambda dit, latents, *_: Latents(*map(torch.ones_like, latents))).start()
    patch("comfyui_h3.h3.pipeline.deliver.delivery.frame_decoder", lambda *_: decode).start()


def widen(pipe: H3Pipeline, source: Path, seconds: int) -> Clip:
    _stand_in_for_networks(
        lambda latent: torch.full((22, CELL * latent.shape[3], CELL * latent.shape[4], 3), 0.5)
    )
    return pipe.edit(source, "A kite.", widen="3:1", **_QUICK)


def widen_latents(pipe: H3Pipeline, source: Path, seconds: int) -> Clip:
    _stand_in_for_networks(lambda latent: latent.mean().sigmoid().repeat(22, 32, 32, 3))
    patch.object(EditSource, "pictures", lambda *_: ()).start()
    patch("comfyui_h3.h3.media.footage.resized", lambda pixels, size: pixels).start()
    patch.object(Margins, "around", lambda margins, *_: np.zeros((*margins.size[::-1], 3), np.uint8)).start()
    return pipe.edit(source, "A kite.", widen="7:4", width=1344, height=768, **_QUICK)


def bridge(pipe: H3Pipeline, source: Path, seconds: int) -> Clip:
    return pipe.bridge(source, source, "A kite.", seconds=2, **_QUICK)


_SIZES = {retake: (1920, 1080), widen: (32, 32), widen_latents: (32, 32), bridge: (32, 32)}


def measure(
    task: Callable[..., Clip], model: Path, source: Path, output: Path, seconds: int
) -> tuple[float, float]:
    torch.set_num_threads(1)
    pipe = H3Pipeline.from_pretrained(model, device="cpu", resume=False)
    cpu = time.process_time()
    return 1024 * rise_during(lambda: task(pipe, source, seconds).save(output)), time.process_time() - cpu


def timing(path: Path, seconds: int, later: int = 0) -> tuple[float, ...]:
    """Its frames, each stream's length, and the times of its last flash and last click."""
    last = later + seconds - (seconds - 1) % _LOOP_SECONDS - 1
    with av.open(path) as file:
        video, audio = file.streams.video[0], file.streams.audio[0]
        lengths = video.frames, *(float(stream.duration * stream.time_base) for stream in (video, audio))
        file.seek(last * av.time_base)
        flash = max((frame.to_ndarray()[0, frame.width // 2], frame.time) for frame in file.decode(video))[1]
        file.seek(last * av.time_base)
        heard = [
            (np.abs(frame.to_ndarray()[0]), frame.time) for frame in file.decode(audio) if frame.time >= last
        ]
    samples, begins = max(heard, key=lambda piece: piece[0].max())
    return *lengths, flash, begins + samples.argmax() / _SAMPLE_RATE


def compare(task: Callable[..., Clip], folder: Path) -> None:
    """Prints a row for each length. A bridge's last flash and click are those of its second clip."""
    rises = []
    write_loop(folder / "loop.mp4", *_SIZES[task])
    for seconds in 60, 600:
        source, output = folder / f"{seconds}.mp4", folder / "edited.mp4"
        repeat(folder / "loop.mp4", source, seconds)
        rise, cpu = in_fresh_process(measure, task, folder / "tiny", source, output, seconds)
        later = seconds + 2 if task is bridge else 0
        pairs = zip(timing(source, seconds), timing(output, seconds, later), strict=True)
        cells = " | ".join(f"{before:.7g} → {after:.7g}" for before, after in pairs)
        print(f"| {task.__name__}, {seconds} s | {rise:.0f} | {cpu:.0f} | {cells} |", flush=True)
        rises.append(rise)
    print(f"Memory ratio: {rises[1] / rises[0]:.2f}; the target is at most {MOST_MEMORY_RATIO}.")


def main() -> None:
    print(
        "| Source | Memory, MB | CPU time, s | Frames | Picture, s | Sound, s | Last flash, s | Last click, s |"
    )
    with tempfile.TemporaryDirectory() as name:
        write_tiny(Path(name) / "tiny")
        for task in _SIZES:
            if task.__name__ in sys.argv[1:] or not sys.argv[1:]:
                compare(task, Path(name))


if __name__ == "__main__":
    main()
