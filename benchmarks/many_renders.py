"""Whether a ComfyUI server grows: fifty renders of 512×288×124 on the tiny checkpoint, with --cache-classic.

Each has one step, and a new prompt and seed. Resident memory is compared with that after the fifth.
"""

import tempfile
from pathlib import Path

import psutil

from comfyui_h3.harness.graphs import clip_graph, saving_video
from comfyui_h3.harness.server import start_server

RENDERS, SETTLED = 50, 5
TARGET_GROWTH = 0.05


def resident_bytes() -> list[int]:
    """After each render. Each has a prompt and a seed of its own, so every stage runs."""
    sizes = []
    with tempfile.TemporaryDirectory() as base, start_server(Path(base), "--cache-classic") as server:
        for number in range(RENDERS):
            graph = clip_graph(
                shot={"width": 512, "height": 288, "num_frames": 124},
                text={"prompt": f"Kite number {number}."},
                sampler={"seed": number, "steps": 1},
                probe=None,
                **saving_video(),
            )
            server.run(graph)
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
            print(f"{number + 1}: {sizes[-1] / 2**20:.0f} MiB", flush=True)
    return sizes


def main() -> None:
    sizes = resident_bytes()
    last, most = (size / sizes[SETTLED - 1] - 1 for size in (sizes[-1], max(sizes[SETTLED:])))
    print(f"Since render {SETTLED}: {last:+.1%} at the end, {most:+.1%} at most; target {TARGET_GROWTH:.0%}.")


if __name__ == "__main__":
    main()
