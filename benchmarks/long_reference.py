"""What five seconds of reference cost from a one-minute and from a ten-minute 1080p file. Linux only.

The part lies near each file's end. Each figure is the best of two fresh processes, and covers planning,
the frames that Qwen sees, the frames for the VAE and the sound. No frame is kept, since the 384 MB that
the VAE is given would be the same for both files and hide a difference.
"""

import tempfile
import time
from pathlib import Path

import av
import numpy as np

from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.request.media import Reference
from comfyui_h3.h3.request.shot import plan_shot

from .resident_memory import in_fresh_process, rise_during

TARGETS = {"memory growth, MB": 1.5, "CPU time, s": 2, "wall time, s": 2}
_RATE, _SAMPLE_RATE = 30, 48_000
_LOOP_SECONDS = 8  # 375 AAC packets exactly


def write_loop(path: Path) -> None:
    generator = np.random.default_rng(0)
    scene = generator.integers(0, 256, (27, 48, 3), np.uint8).repeat(40, axis=0).repeat(40, axis=1)
    with av.open(path, "w") as file:
        options = {"preset": "ultrafast", "g": str(2 * _RATE)}
        video = file.add_stream("libx264", _RATE, options, width=1920, height=1080)
        audio = file.add_stream("aac", _SAMPLE_RATE)
        for index in range(_LOOP_SECONDS * _RATE):
            file.mux(video.encode(av.VideoFrame.from_ndarray(np.roll(scene, 4 * index, axis=1))))
        samples = generator.uniform(-0.3, 0.3, (2, _LOOP_SECONDS * _SAMPLE_RATE)).astype(np.float32)
        sound = av.AudioFrame.from_ndarray(samples, "fltp")
        sound.sample_rate, sound.pts = _SAMPLE_RATE, 0
        file.mux([*video.encode(None), *audio.encode(sound), *audio.encode(None)])


def repeat(loop: Path, path: Path, seconds: int) -> None:
    """Copies the packets over and over, which takes no encoding."""
    with av.open(path, "w") as file:
        with av.open(loop) as source:
            streams = [file.add_stream_from_template(stream) for stream in source.streams]
        for offset in range(0, seconds, _LOOP_SECONDS):
            with av.open(loop) as source:
                for packet in source.demux():
                    if packet.pts is not None and 0 <= packet.pts * packet.time_base < seconds - offset:
                        shift = int(offset / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = streams[packet.stream.index]
                        file.mux(packet)


def measure(path: Path, start: float) -> tuple[float, float, float]:
    def conform() -> None:
        shot = plan_shot().with_references(Reference(read_media(path, "The video").trimmed(start)))
        (item,) = shot.media
        assert len(shot.shown()[1].frames) == 11
        assert (sum(1 for _ in item.visual.read()), len(item.sound)) == (124, 165_333)

    cpu, wall = time.process_time(), time.perf_counter()
    return 1024 * rise_during(conform), time.process_time() - cpu, time.perf_counter() - wall


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        loop, results = Path(folder) / "loop.mp4", []
        write_loop(loop)
        for seconds in 60, 600:
            repeat(loop, path := Path(folder) / f"{seconds}.mp4", seconds)
            results.append(np.min([in_fresh_process(measure, path, seconds - 9) for _ in range(2)], axis=0))
            print(f"{seconds} s: {path.stat().st_size / 1e6:.0f} MB")
    print("| | 1 minute | 10 minutes | ratio | target |\n|---|---|---|---|---|")
    for (name, target), short, long in zip(TARGETS.items(), *results, strict=True):
        print(f"| {name} | {short:.1f} | {long:.1f} | {long / short:.2f} | at most {target} |")


if __name__ == "__main__":
    main()
