"""A checkpoint's networks, loaded on the CPU."""

from functools import cache

import torch

from comfyui_h3.h3.weights.folders import CheckpointFolder

CPU = torch.device("cpu")


def dit(folder, dtype=torch.float32):
    return CheckpointFolder(folder).dit().load(CPU, dtype)


@cache
def video_vae(folder):
    return CheckpointFolder(folder).video_vae().load(CPU)


@cache
def audio_vae(folder):
    return CheckpointFolder(folder).audio_vae().load(CPU)
