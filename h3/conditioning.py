"""A shot's media as the conditions that the DiT sees."""

from collections.abc import Callable

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from .latents import Condition
from .shot import Shot

# [frames, height, width, 3] in 0 to 1, to a normalised latent.
EncodeFrames = Callable[[Tensor], Tensor]


def as_frames(image: Image) -> Tensor:
    return torch.from_numpy(np.array(image))[None] / 255


def encode_conditions(shot: Shot, encode_frames: EncodeFrames) -> list[Condition]:
    return [Condition(encode_frames(as_frames(image)), frame=frame) for frame, image in shot.keyframes.items()]
