"""Makes a small picture of each clip in a latents file, without H3's VAE and without reading the whole film."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ...diffusion.geometry import GROUP_FRAMES, latent_at
from ...media.film import Film, Segment
from ...weights import demo
from ...weights.opening import open_video_vae
from ...weights.tensor_files import StoredTensor
from .decoding import to_levels
from .latent_file import load_outline

_DEMO_NAMES = None, "transformer"  # what a film can record as the demo's `model`


@torch.no_grad()
def thumbnails(path: Path, colours: Tensor) -> tuple[Film, list[Image.Image]]:
    """Returns a film's outline, and a frame near the middle of each clip, with a pixel for each latent cell.

    `colours` is the [channels + 1, 3] matrix from one of H3's cells to its colour, in 0 to 1. The demo model's
    cells are few and mean other colours, so its own small VAE decodes them.
    """
    film, videos = load_outline(path)
    is_demo = film.canvas in (demo.CANVAS, demo.LARGE_CANVAS) and film.settings.get("model") in _DEMO_NAMES
    vae = (
        open_video_vae(demo.DEMO_MODEL / "vae").load(torch.device("cpu"), without="encoder")
        if is_demo
        else None
    )
    pictures = []
    for segment, video in zip(film.segments, videos, strict=True):
        latent = _read_latent(video, latent_at(_shown_frame(segment))).nan_to_num()
        if vae is None:
            pixels = latent.movedim(0, -1) @ colours[:-1] + colours[-1]
        else:
            pixels = vae.decode_still(latent[None, :, None])
        pictures.append(Image.fromarray(to_levels(pixels.clamp(0, 1)).numpy()))
    return film, pictures


def _shown_frame(segment: Segment) -> int:
    """Picks a frame that the film shows: if it can, a group's first, which has a latent to itself."""
    shown = range(segment.overlap, segment.overlap + segment.new_frames)
    middle = shown[len(shown) // 2]
    firsts = (frame for frame in shown if frame % GROUP_FRAMES == 0)
    return min(firsts, key=lambda frame: abs(frame - middle), default=middle)


def _read_latent(video: StoredTensor, index: int) -> Tensor:
    """Reads one moment of a stored video latent, as [channels, height, width]."""
    clip = video.row(0)
    return torch.stack([clip.row(channel).row(index).read() for channel in range(clip.shape[0])]).float()
