"""Times low resolution first against stock's 8 steps in one ComfyUI server, from prompt to saved file.

The model is `harness/scaled_model.py`. ComfyUI's loaders build only a full-size text encoder and VAEs, so
those are H3 Loader's in every render, and stock nodes call them. It runs on one thread, in float32, with no
LoRA and a nearly flat picture.

The DiT has 6 blocks, 448 wide, and the clip is 896×512 and 22 frames. Their calculated shares of the FLOPs,
with the real ones in brackets, are 58.5% (58.7) of a block for attention, 6.5% (6.0) of 8 steps for the decoder
and 0.08% (0.08) for the text encoder, and 0.6% (0.5) of low resolution first for the upscaler.
"""

import argparse
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from comfyui_h3.harness import scaled_model
from comfyui_h3.harness.graphs import clip_graph, node, saving_video
from comfyui_h3.harness.scaled_model import CLIP, FILES
from comfyui_h3.harness.server import Server, start_server

STOCK, FULL, LOW_RES = "Stock, 8 steps", "H3 Pack, 8 steps", "H3 Pack, low resolution first"
STEPS, LOW_RES_STEPS = 8, 6
MOST_OF_STOCK = 0.5
_FLAGS = [
    "--use-pytorch-cross-attention",  # as on a GPU. Stock's own choice for a CPU is slower
    "--cache-classic",
    # Leaves out the tests' node, which makes garbage collection cheaper than it is for users.
    "--disable-all-custom-nodes",
    "--whitelist-custom-nodes=ComfyUI-H3-Pack",
]
_QUIET_SECONDS = 0.5


class Timing(NamedTuple):
    wall: float
    cpu_by_node: Counter[str]

    @property
    def cpu(self) -> float:
        return self.cpu_by_node.total()


def graph_of(way: str, number: int, steps: int = STEPS, low_res_steps: int = LOW_RES_STEPS) -> dict:
    """Returns a render's graph. Its number is in its prompt and seed, so only the loaders are cached."""
    prompt = scaled_model.PROMPT.format(chr(ord("A") + number))
    size = {"width": CLIP.canvas.width, "height": CLIP.canvas.height}
    graph = clip_graph(
        loader=FILES,
        stock_loader=node("UNETLoader", unet_name=FILES["diffusion_model"], weight_dtype="default"),
        shot=size | {"num_frames": CLIP.frames},
        text={"prompt": prompt},
        sampler={"seed": number, "steps": steps, "low_res_steps": low_res_steps if way == LOW_RES else 0},
        probe=None,
        **saving_video(),
    )
    if way != STOCK:
        return graph
    model, vae = ["stock_loader", 0], ["loader", 2]
    return {name: graph[name] for name in ("loader", "stock_loader", "save")} | {
        "text": node(
            "MiniMaxH3ImageToVideo", clip=["loader", 1], vae=vae, prompt=prompt, **size, length=CLIP.frames
        ),
        "noise": node("RandomNoise", noise_seed=number),
        "guider": node("BasicGuider", model=model, conditioning=["text", 0]),
        "solver": node("KSamplerSelect", sampler_name="euler"),
        "sigmas": node("BasicScheduler", model=model, scheduler="simple", steps=steps, denoise=1.0),
        "sampler": node(
            "SamplerCustomAdvanced",
            noise=["noise", 0],
            guider=["guider", 0],
            sampler=["solver", 0],
            sigmas=["sigmas", 0],
            latent_image=["text", 1],
        ),
        "frames": node("VAEDecode", samples=["sampler", 0], vae=vae),
        "sound": node("VAEDecodeAudio", samples=["sampler", 0], vae=["loader", 3]),
        "decode": node("CreateVideo", images=["frames", 0], audio=["sound", 0], fps=24.0),
    }


def timed(server: Server, graph: dict) -> Timing:
    """Runs a graph on an idle server, and charges the server's CPU time to the node that was running."""
    process = psutil.Process(server.process.pid)

    def cpu_seconds() -> float:
        return sum(process.cpu_times()[:2])

    def on_event(event: dict) -> None:
        if event["type"] == "executing" and event["data"]["node"]:
            marks.append((event["data"]["node"], cpu_seconds(), time.perf_counter()))
        elif event["type"] == "execution_success":
            marks.append(("", cpu_seconds(), time.perf_counter()))

    before = None
    while before != cpu_seconds():  # the host collects its garbage after a render
        before = cpu_seconds()
        time.sleep(_QUIET_SECONDS)
    marks = [("queue", before, time.perf_counter())]
    if not server.saved(server.run(graph, on_event=on_event), "save").stat().st_size:
        raise RuntimeError("The render saved an empty file.")
    spent: Counter[str] = Counter()
    for (name, start, _), (_, stop, _) in pairwise(marks):
        spent[name] += stop - start
    return Timing(marks[-1][2] - marks[0][2], spent)


def figures(rounds: int) -> dict[str, list[Timing]]:
    """Warms each way with two steps, and then times all, with the order reversed from round to round."""
    timings: dict[str, list[Timing]] = {STOCK: [], LOW_RES: [], FULL: []}
    with tempfile.TemporaryDirectory() as folder:
        scaled_model.write_scaled(Path(folder, "models"))
        with start_server(Path(folder), *_FLAGS) as server:
            for number, way in enumerate([STOCK, LOW_RES]):  # the latter warms our full-size steps too
                server.run(graph_of(way, number, steps=2, low_res_steps=1))
            order = [way for turn in range(rounds) for way in list(timings)[:: -1 if turn % 2 else 1]]
            for number, way in enumerate(order, start=2):
                timing = timed(server, graph_of(way, number))
                timings[way].append(timing)
                nodes = ", ".join(
                    f"{name} {cpu:.2f}" for name, cpu in timing.cpu_by_node.items() if cpu >= 0.05
                )
                print(f"{way}: {timing.wall:.1f} s, and {timing.cpu:.1f} s of CPU ({nodes})", flush=True)
    return timings


def table(timings: dict[str, list[Timing]]) -> list[str]:
    lines = [f"| Median | {STOCK} | {FULL} | {LOW_RES} | Target | Result |", "| --- " * 6 + "|"]
    for title, clock in ("Seconds", "wall"), ("The server's CPU seconds", "cpu"):
        stock, full, low = (
            median(getattr(each, clock) for each in timings[way]) for way in (STOCK, FULL, LOW_RES)
        )
        cells = [f"{seconds:.1f} ({seconds / stock:.3f})" for seconds in (stock, full, low)]
        result = "met" if low <= MOST_OF_STOCK * stock else "**missed**"
        lines.append(f"| {title} | {' | '.join(cells)} | ≤ {MOST_OF_STOCK} | {result} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 9), help="default %(default)s")
    print(*table(figures(parser.parse_args().rounds)), sep="\n")


if __name__ == "__main__":
    main()
