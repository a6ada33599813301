"""What the demo model has learned, judged from the MP4 files that it writes."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from comfyui_h3 import Clip, H3Pipeline, finetune
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import COLOURS, DIRECTIONS, FRAMES, HEIGHT, STEPS, WIDTH, DemoScene
from comfyui_h3.tools.demo_model.scenes import SCENES

from .demo_judge import Sighting, agreement, watch

SHORT = 39  # frames
FINETUNING = {"iterations": 400, "learning_rate": 2e-3, "guidance": 1}  # the demo model was never distilled
WITH_NOVELTY = COLOURS | {demo_clips.WORD: demo_clips.COLOUR}


def quiet(event: object) -> None:
    pass


class Studio:
    def __init__(self, model: Path, scratch: Path, loras: Sequence[Path] = ()) -> None:
        self._pipe, self._file = (
            H3Pipeline.from_pretrained(model, loras=loras, resume=False),
            scratch / "clip.mp4",
        )

    def make(self, prompt: str, seed: int, frames: int, **keywords: object) -> Clip:
        size = {"width": WIDTH, "height": HEIGHT, "num_frames": frames, "allow_untrained_length": True}
        return self._pipe.generate(prompt, steps=STEPS, seed=seed, callback=quiet, **size, **keywords)

    def watch(self, clip: Clip) -> Sighting:
        clip.save(self._file)
        return watch(self._file)


class Following(NamedTuple):
    """The share of the clips that has each thing right."""

    colour: float
    motion: float
    both: float
    shape: float
    smooth: float  # without a jump

    @classmethod
    def of(cls, seen: Sequence[Sighting], scenes: Sequence[DemoScene]) -> "Following":
        pairs = list(zip(seen, scenes, strict=True))
        colours = [each.colour(WITH_NOVELTY) == scene.colour for each, scene in pairs]
        motions = [each.direction == scene.direction for each, scene in pairs]
        shapes = [each.shape == scene.shape for each, scene in pairs]
        return cls(
            fmean(colours),
            fmean(motions),
            fmean(map(min, colours, motions)),
            fmean(shapes),
            fmean(each.is_smooth for each in seen),
        )

    @classmethod
    def shuffled(cls, seen: Sequence[Sighting], scenes: Sequence[DemoScene], times: int = 20) -> "Following":
        order = random.Random(0)
        return cls(*np.mean([cls.of(seen, order.sample(scenes, len(scenes))) for _ in range(times)], axis=0))

    def __str__(self) -> str:
        return ", ".join(f"{name} {share:.0%}" for name, share in self._asdict().items())


def spread_scenes(count: int) -> list[DemoScene]:
    """Any four in a row have every direction, and any 32 every scene."""
    return [SCENES[11 * index % len(SCENES)] for index in range(count)]


def from_prompts(
    studio: Studio, scenes: Sequence[DemoScene], frames: int = FRAMES
) -> tuple[list[Sighting], int]:
    """What each clip shows, and how many had a health warning. Training drew no seed this small."""
    seen, warned = [], 0
    for seed, scene in enumerate(scenes, start=1000):
        seen.append(studio.watch(clip := studio.make(scene.prompt(), seed, frames)))
        warned += bool(clip.health.warnings)
    return seen, warned


def mismatched_sound(seen: Sequence[Sighting]) -> tuple[float, float]:
    """The control for `agreement`: each picture under other clips' sound."""
    pairs = ((one, other) for one in seen for other in seen if one is not other)
    return agreement([one._replace(pitches=other.pitches, pans=other.pans) for one, other in pairs])


def start_errors(studio: Studio, count: int, with_keyframe: bool = True) -> list[float]:
    """Pixels from where a first frame has the object to where the clip starts."""
    errors = []
    for seed, scene in enumerate(spread_scenes(count)):
        start = 0.15 + 0.7 * torch.rand(1, 2, generator=torch.Generator().manual_seed(seed))
        first = demo_clips.draw(COLOURS[scene.colour], scene.shape, start)[0] if with_keyframe else None
        seen = studio.watch(studio.make(scene.prompt(), seed, 22, first_frame=first))
        errors.append(float(np.linalg.norm(seen.centres[0] - demo_clips.centres(start)[0].numpy())))
    return errors


def join_steps(studio: Studio, count: int) -> list[tuple[float, float, bool]]:
    """For each extension: the object's step at the join, that at a cut instead, and whether it goes on."""
    results = []
    for seed, scene in enumerate(spread_scenes(count)):
        first = studio.make(scene.prompt(), seed, SHORT)
        film = studio.watch(studio.make(scene.prompt(), seed + count, SHORT + 17, previous=first))
        cut = np.linalg.norm(film.centres[SHORT - 1] - film.centres[0])  # to the start of the same clip
        results.append(
            (float(film.steps[SHORT - 1]), float(cut), film.part(SHORT - 1).direction == scene.direction)
        )
    return results


def novelty_share(studio: Studio, count: int, frames: int = SHORT) -> float:
    """Of clips whose prompt has the new word, those that show the new thing."""
    prompts = (demo_clips.caption(list(DIRECTIONS)[seed % len(DIRECTIONS)]) for seed in range(count))
    seen = (studio.watch(studio.make(prompt, seed, frames)) for seed, prompt in enumerate(prompts, start=2000))
    return fmean(each.colour(WITH_NOVELTY) == demo_clips.WORD for each in seen)


def learn_novelty(model: Path, scratch: Path, callback: Callable = quiet, **settings: object) -> Path:
    data, settings = demo_clips.write_novel_clips(scratch / "clips"), FINETUNING | settings
    return finetune(model, data, scratch / "run", callback=callback, **settings).lora
