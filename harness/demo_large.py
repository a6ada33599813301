"""What the demo model makes on its large canvas: a draft's finish, and low resolution first."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from comfyui_h3 import Clip, H3Pipeline
from comfyui_h3.h3.diffusion.geometry import SAMPLE_RATE, VIDEO_CHANNELS
from comfyui_h3.h3.models.vae.video import VIDEO_STATISTICS
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import (
    CANVAS,
    COLOURS,
    DEMO_UPSCALER,
    FRAMES,
    LARGE_CANVAS,
    LARGE_SCALE,
    LARGE_STEPS,
    LOW_RES_STEPS,
    STEPS,
    DemoScene,
)

from .demo_checks import SHORT, quiet, spread_scenes
from .demo_judge import Sighting, sight

FARTHEST = 3  # pixels of the small canvas that a finish may lie from its draft
_FIRST_SEED = 3000  # neither training nor the choice of its settings saw these


class Finished(NamedTuple):
    """A finished clip beside its draft, whose frames were enlarged with Lanczos."""

    draft: Sighting
    finish: Sighting

    @property
    def keeps_looks(self) -> bool:
        looks = [(each.colour(), each.shape) for each in self]
        return looks[0] == looks[1] and self.finish.colour() is not None

    @property
    def distances(self) -> np.ndarray:
        return np.linalg.norm(self.finish.centres - self.draft.centres, axis=1)

    @property
    def keeps_path(self) -> bool:
        """In every frame."""
        return bool(self.distances.max() <= FARTHEST)

    @property
    def is_sharper(self) -> bool:
        return bool(np.median(self.finish.edges) < np.median(self.draft.edges))


def cases(count: int) -> Iterator[tuple[int, DemoScene]]:
    return enumerate(spread_scenes(count), start=_FIRST_SEED)


def seen(clip: Clip) -> Sighting:
    """Judges a clip's frames at the large canvas's size, so that edges of either canvas compare."""
    size = LARGE_CANVAS.width, LARGE_CANVAS.height
    frames = [Image.fromarray(frame).resize(size, Image.Resampling.LANCZOS) for frame in clip.frames()]
    return sight(np.stack(frames), clip.sound)


def finishes(pipe: H3Pipeline, seed: int, scene: DemoScene, ways: Sequence[dict]) -> list[Finished]:
    """One draft, refined with each of these sets of keywords."""
    size = {"width": CANVAS.width, "height": CANVAS.height, "num_frames": FRAMES}
    draft = pipe.generate(scene.prompt(), steps=STEPS, seed=seed, callback=quiet, **size)
    clips = (pipe.refine(draft, scale=LARGE_SCALE, seed=seed, callback=quiet, **way) for way in ways)
    before = seen(draft)
    return [Finished(before, seen(clip)) for clip in clips]


def large(pipe: H3Pipeline, seed: int, scene: DemoScene, frames: int = FRAMES, **keywords: object) -> Clip:
    size = {"width": LARGE_CANVAS.width, "height": LARGE_CANVAS.height, "num_frames": frames}
    return pipe.generate(
        scene.prompt(),
        steps=LARGE_STEPS,
        seed=seed,
        callback=quiet,
        allow_untrained_length=True,
        **size,
        **keywords,
    )


def empty_upscaler(scratch: Path) -> Path:
    """Writes the control for the lift: the demo's upscaler, changed to give an empty latent for any clip."""
    tensors = {name: tensor.float() for name, tensor in load_file(DEMO_UPSCALER).items()}
    tensors["conv_out.weight"].zero_()
    tensors["conv_out.bias"] = VIDEO_STATISTICS.normalise(torch.zeros(1, VIDEO_CHANNELS))[0]
    save_file(tensors, path := scratch / "empty_upscaler.safetensors")
    return path


def conditioned(pipe: H3Pipeline, seed: int, scene: DemoScene) -> tuple[float, float, float]:
    """With low resolution first: the pixels off a first frame, off a soundtrack, and at a join."""
    start = 0.3 + 0.4 * torch.rand(2, generator=torch.Generator().manual_seed(seed))
    path = demo_clips.straight_path(start, scene.direction, SHORT)
    centres, keywords = demo_clips.centres(path).numpy(), {"low_res_steps": LOW_RES_STEPS}
    picture = demo_clips.draw(COLOURS[scene.colour], scene.shape, path[:1], LARGE_SCALE)[0]
    keyed = large(pipe, seed, scene, SHORT, first_frame=picture, **keywords)
    heard = large(pipe, seed, scene, SHORT, soundtrack=(demo_clips.play(path), SAMPLE_RATE), **keywords)
    film = seen(large(pipe, seed + 1, scene, SHORT, previous=keyed, **keywords))
    return (
        float(np.linalg.norm(film.centres[0] - centres[0])),
        float(np.linalg.norm(seen(heard).centres - centres, axis=1).mean()),
        float(film.steps[SHORT - 1]),
    )
