"""Whether decoding ten chained clips takes more memory than one: 1344×768, tiny VAEs. Linux only.

Each clip has 124 frames. The method is that of `decode_memory`, from when the latents are loaded.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from comfyui_h3.h3.diffusion.geometry import DEFAULT_OVERLAP
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.delivery import save_film_as
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.h3.request.request import Delivery
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.tiny import write_tiny
from comfyui_h3.harness import production
from comfyui_h3.harness.films import random_latents

from .resident_memory import rise_gib

TARGET_GROWTH = 0.1


def _decoding(folder: Path, clips: int) -> Callable[[], object]:
    canvas, parts = production.CANVAS, CheckpointFolder(folder / "tiny")
    latents = (
        random_latents(canvas.width, canvas.height, production.CLIP.frames, seed) for seed in range(clips)
    )
    film = Film(tuple(Segment(clip, DEFAULT_OVERLAP if index else 0) for index, clip in enumerate(latents)))
    context = Context(torch.device("cpu"), torch.float32)
    video, audio = parts.video_vae(), parts.audio_vae()
    return partial(save_film_as, context, Playback(film), video, lambda: audio, folder / "film.mp4", Delivery())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder, "tiny"))
        one, ten = (rise_gib(f"{clips} clips", partial(_decoding, Path(folder), clips)) for clips in (1, 10))
    print(
        f"One clip {one:.2f} GiB, ten {ten:.2f} GiB: {ten / one - 1:+.1%}; target within {TARGET_GROWTH:.0%}."
    )


if __name__ == "__main__":
    main()
