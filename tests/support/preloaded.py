"""What the fork server of `forking` does once for all its processes: the imports and caches of a first run."""

import gc
import tempfile

import torch
import torch.distributed.fsdp

import comfyui_h3.h3.training.grpo.run  # noqa: F401

from .command import h3

torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    h3("tiny", folder)
    # A still, because the threads that FFmpeg would start do not survive a fork.
    size = "--width=32", "--height=32", "--frames=5", "--steps=1"
    h3("generate", f"--model={folder}", "--prompt=A.", *size, "--no-resume", f"--output={folder}/a.png")
gc.freeze()  # else every collection between two stages walks all that was imported
