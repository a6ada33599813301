"""Linear probes that ask the demo DiT's blocks where each row and the object are. Training alone uses them.

The velocity's loss rewards such knowledge only once all of it is there, so a small network is slow to find it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from comfyui_h3.h3.diffusion.geometry import FPS, SAMPLE_RATE, SAMPLES_PER_LATENT
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import FRAMES, WORDS, DemoScene

_WORDS = sum(map(len, WORDS.values()))
_SPACE_EXTENT = 32  # of the positions
_RIPPLE = 64  # pixels. A wave of the object's place changes faster than the place, and so asks for precision


class Probes(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.place = nn.Linear(width, 3)  # the row's own time, y and x
        self.words = nn.Linear(width, _WORDS)
        self.object = nn.Linear(width, 2)  # its x and y at the row's time
        self.ripples = nn.Linear(width, 4)
        self.scale = nn.Linear(width, 1)  # of the canvas, which only the rows' spacing tells
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def loss(
        self, streams: Sequence[Tensor], positions: Tensor, scene: DemoScene, path: Tensor, scale: int
    ) -> Tensor:
        """Returns the linear probes' loss on a clip's hidden states.

        `streams` are the clip's rows after each block. Their `positions` count time from its start.
        """
        frames = positions[:, 0] * FPS * SAMPLES_PER_LATENT / SAMPLE_RATE
        place = torch.column_stack([frames / FRAMES, positions[:, 1:] / _SPACE_EXTENT]) - 0.5
        said = torch.tensor([float(word in scene) for words in WORDS.values() for word in words])
        there = torch.column_stack(
            [torch.from_numpy(np.interp(frames, np.arange(len(path)), axis)).float() for axis in path.T]
        )
        phases = 2 * math.pi * demo_clips.centres(there) / _RIPPLE
        ripples = torch.cat([phases.cos(), phases.sin()], dim=1)
        return (
            2 * F.l1_loss(self.place(streams[0]), place)
            + 2 * F.binary_cross_entropy_with_logits(self.words(streams[1]), said.expand(len(place), -1))
            + 2 * F.l1_loss(self.object(streams[1]), there - 0.5)
            + 0.5 * F.l1_loss(self.ripples(streams[2]), ripples)
            + 0.5 * (self.scale(streams[1]) - math.log2(scale)).abs().mean()
        )
