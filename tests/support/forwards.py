"""Watching what the DiT is shown at each forward, and what it answers."""

from contextlib import contextmanager
from typing import NamedTuple

import torch

from comfyui_h3.h3.models.dit.network import DiT


class Forward(NamedTuple):
    latents: tuple
    sigmas: tuple
    conditions: list
    masks: tuple
    velocity: tuple

    @property
    def size(self):
        return self.latents.video.shape[-1] * 16, self.latents.video.shape[-2] * 16


@contextmanager
def watching_forwards():
    """Gives a list that gains each forward of any DiT in this process."""
    seen = []

    def watch(layer, inputs, velocity):
        if isinstance(layer, DiT):
            seen.append(Forward(inputs[0], inputs[1], list(inputs[3]), inputs[5], velocity))

    with torch.nn.modules.module.register_module_forward_hook(watch):
        yield seen
