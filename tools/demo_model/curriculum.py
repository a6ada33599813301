"""The demo model's training examples: the world's clips, with each kind of thing that a user can give."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from comfyui_h3.h3.diffusion.geometry import (
    FPS,
    GROUP_FRAMES,
    PATCH,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    frames_in,
)
from comfyui_h3.h3.diffusion.latents import Condition, Latents, Masks
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.request.qwen_inputs import QwenProcessor
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.training.finetune.flow_matching import Example
from comfyui_h3.h3.weights.demo import COLOURS, DIRECTIONS, HEIGHT, SHAPES, WIDTH, DemoScene
from comfyui_h3.h3.weights.embeddings import Embeddings

from .latent_space import audio_latent, video_latent
from .scenes import PHRASINGS, SCENES, is_held_out
from .vocabulary import PICTURE_SETTINGS, Vocabulary
from .wandering import wandering

Item = TypeVar("Item")
_TRAINED = [scene for scene in SCENES if not is_held_out(scene)]
_MOST_STRAY_TOKENS = 24
_DRAFT_WANDERING = 0.15  # as a noise level: a draft strays from a straight path by a few pixels


class Prompts:
    """The tokens and states of the demo's prompts. Its text encoder gives a token one state in any context."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: Path) -> None:
        processor = QwenProcessor(tokenizer, Embeddings(), PICTURE_SETTINGS)
        picture = Image.new("RGB", (WIDTH, HEIGHT))
        self.tokens = lru_cache(None)(lambda prompt, pictures: processor.process(prompt, [picture] * pictures))
        self.states, self.meaningless_ids = vocabulary.states().float(), vocabulary.meaningless_ids


class Lesson:
    """One random training example for the demo, of `scene` along `path`, with a method for each task."""

    def __init__(self, prompts: Prompts, frames: int, generator: np.random.Generator, scale: int = 1) -> None:
        self._prompts, self._frames, self._generator = prompts, frames, generator
        self.scale = scale
        self._shape = ClipShape(Canvas(scale * WIDTH, scale * HEIGHT), frames)
        self.scene = self._pick(_TRAINED)
        # Where a clip is told where the object is, that can be anywhere.
        start = self._anywhere() if self._chance(0.6) else demo_clips.start_of(self.scene.direction, generator)
        self.path = demo_clips.straight_path(start, self.scene.direction, frames)

    def example(self, text_weight: float) -> Example:
        tasks: dict[Callable[[], Example], float] = {
            self.text: text_weight,
            self.keyframes: 3,
            self.held_stream: 3,
        }
        if self._frames > STILL_FRAMES:
            tasks |= {self.guide: 1.5, self.extension: 3, self.retake: 3, self.inpainting: 1}
        weights = np.array(list(tasks.values()))
        return list(tasks)[self._generator.choice(len(tasks), p=weights / weights.sum())]()

    def text(self) -> Example:
        direction = self.scene.direction
        self.path = demo_clips.straight_path(
            demo_clips.start_of(direction, self._generator), direction, self._frames
        )
        return Example(self._latents(), self._text(is_empty=self._chance(0.04)))

    def keyframes(self) -> Example:
        last = self._frames - 1
        frames = self._pick([(0,), (0,), (0,), (last,), (0, last)])
        pictures = [Condition(self._video(self.path[frame : frame + 1]), frame=frame) for frame in frames]
        return Example(self._latents(), self._text(len(frames)), pictures)

    def guide(self) -> Example:
        """Builds an example with a guide at any frame: a picture, a sound, or a short clip, maybe silent."""
        length = self._pick([1, 1, STILL_FRAMES, STILL_FRAMES + GROUP_FRAMES])
        frame = int(self._generator.integers(self._frames - length + 1))
        part = self.path[frame : frame + length]
        has_picture, has_sound = (True, False) if length == 1 else self._pick([(1, 1), (1, 0), (0, 1)])
        guide = Condition(
            self._video(part) if has_picture else None, audio_latent(part) if has_sound else None, frame
        )
        return Example(self._latents(), self._text(), [guide])

    def extension(self) -> Example:
        """Builds an example that continues from the end of an earlier clip, which may have gone another way."""
        is_long = self._frames > STILL_FRAMES + GROUP_FRAMES and self._chance(0.75)
        overlap = STILL_FRAMES + GROUP_FRAMES if is_long else STILL_FRAMES
        direction = self.scene.direction
        earlier = self._pick(list(DIRECTIONS)) if self._chance(0.4) else direction
        before = demo_clips.straight_path(self._anywhere(), earlier, overlap)
        after = demo_clips.straight_path(before[-1], direction, self._frames - overlap + 1)
        self.path = torch.cat([before, after[1:]])
        ending = Condition(self._video(before), audio_latent(before) if self._chance(0.85) else None, 0)
        return Example(self._latents(), self._text(), [ending])

    def held_stream(self) -> Example:
        """Builds an example that makes only the sound, only the picture, or only a part of the sound."""
        video, audio = self._masks(0)
        first, stop = sorted(self._generator.choice(audio.shape[-1] + 1, 2, replace=False))
        part = audio.clone()
        part[..., first:stop] = 1
        options = [Masks(video, None), Masks(None, audio)] * 2 + [Masks(video, part), Masks(None, part)]
        return Example(self._latents(), self._text(), masks=self._pick(options))

    def retake(self) -> Example:
        """Builds an example that remakes a range of time, and joins held ends that differ, as in a loop."""
        video, audio = self._masks(0)
        latents = video.shape[2]
        step = 5 if latents > 7 and self._chance(0.7) else 1  # edits are widened to the VAE's groups
        first, stop = sorted(self._generator.choice([*range(0, latents, step), latents], 2, replace=False))
        begin, end = frames_in(first), frames_in(stop)
        if first and stop < latents and end - begin >= GROUP_FRAMES and self._chance(0.35):
            rest = demo_clips.straight_path(self._anywhere(), self.scene.direction, self._frames - end)
            glide = torch.linspace(0, 1, end - begin + 2)[1:-1, None]
            self.path = torch.cat([self.path[:begin], self.path[begin - 1].lerp(rest[0], glide), rest])
        video[:, :, first:stop] = 1
        if self._chance(0.8):
            audio[..., round(begin * 40 / FPS) : round(end * 40 / FPS)] = 1
        return self._edit(Masks(video, audio))

    def inpainting(self) -> Example:
        video, audio = self._masks(0)
        rows, columns = (
            slice(*sorted(PATCH * self._generator.choice(side // PATCH + 1, 2, replace=False)))
            for side in video.shape[3:]
        )
        video[..., rows, columns] = 1
        return self._edit(Masks(video, audio if self._chance(0.6) else None))

    def finish(self) -> Example:
        """Builds an example of a draft's finish, which keeps to the picture's uneven path, not the sound's."""
        heard, self.path = (wandering(self.path, _DRAFT_WANDERING, self._generator) for _ in range(2))
        latents = Latents(self._video(self.path), audio_latent(heard))
        return Example(latents, self._text(), masks=Masks(None, self._masks(0)[1]))

    def mistake(self, path: Tensor) -> Latents:
        """Returns the change in the clip's latents if the object, or most of it, takes another path."""
        share, (video, audio) = self._generator.uniform(0.6, 1), self._latents()
        return Latents(share * (self._video(path) - video), share * (audio_latent(path) - audio))

    def outline(self) -> Tensor:
        """Returns the difference between the video latents of a ball and of a box on the same path."""
        colour = COLOURS[self.scene.colour]
        ball, box = (video_latent(colour, shape, self.path, self.scale) for shape in SHAPES)
        return ball - box

    def _edit(self, masks: Masks) -> Example:
        """Builds a masked example. The prompt describes what is generated; held parts may differ in colour."""
        assert masks.video is not None
        video, audio = self._latents()
        if self._chance(0.6):
            colours = [scene.colour for scene in _TRAINED if scene[1:] == self.scene[1:]]
            held = video_latent(COLOURS[self._pick(colours)], self.scene.shape, self.path, self.scale)
            video = torch.lerp(held, video, masks.video)
        return Example(Latents(video, audio), self._text(), masks=masks)

    def _text(self, pictures: int = 0, is_empty: bool = False) -> Text:
        """Encodes the scene's prompt, at times with stray tokens, so the model learns to skip unknown words."""
        phrasing = PHRASINGS[0] if self._chance(0.4) else self._pick(PHRASINGS)
        tokens = self._prompts.tokens(" " if is_empty else self.scene.prompt(phrasing), pictures)
        ids, tags = tokens.ids.tolist(), tokens.tags.tolist()
        if not is_empty and self._chance(0.25):
            for _ in range(self._generator.integers(1, _MOST_STRAY_TOKENS)):
                at = self._generator.integers(len(ids) + 1)
                ids.insert(at, self._pick(self._prompts.meaningless_ids))
                tags.insert(at, int(Tag.TEXT))
        return Text(self._prompts.states[ids], torch.tensor(tags))

    def _masks(self, value: float) -> tuple[Tensor, Tensor]:
        video, audio = self._shape.video_latent, self._shape.audio_latent
        return torch.full((1, 1, *video[2:]), float(value)), torch.full((1, 1, *audio[2:]), float(value))

    def _latents(self) -> Latents:
        return Latents(self._video(self.path), audio_latent(self.path))

    def _video(self, path: Tensor) -> Tensor:
        scene: DemoScene = self.scene
        return video_latent(COLOURS[scene.colour], scene.shape, path, self.scale)

    def _anywhere(self) -> Tensor:
        return torch.from_numpy(self._generator.random(2)).float()

    def _chance(self, probability: float) -> bool:
        return bool(self._generator.random() < probability)

    def _pick(self, options: Sequence[Item]) -> Item:
        return options[int(self._generator.integers(len(options)))]
