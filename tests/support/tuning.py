"""The tuner on a CPU, with planted timings, for a small int8 DiT that has enough blocks and heads to race."""

import pytest
import torch

from comfyui_h3.h3.models import runtime
from comfyui_h3.h3.pipeline.sample import tuning

from . import model_files as files
from .kitchen import use_kernels
from .wide import write_wide, write_wide_lora

SIZES = {"heads": 20, "depth": 6}
USUAL, MIDDLE, WHOLE = 8, 12, 20  # the heads in a group. Two chunkings have the usual number


def write_racer(folder):
    """The DiT's file and a LoRA's."""
    dit = write_wide(folder / "dit.safetensors", files.int8, **SIZES)
    return dit, write_wide_lora(folder / "lora.safetensors", **SIZES)


def use_quick_kernels(monkeypatch):
    """A CPU's int8 product is slow. float32 holds the sums of such narrow layers exactly."""
    use_kernels(monkeypatch)
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.float() @ b.float()).int())


def plant_timings(monkeypatch, fastest_heads):
    """Gives the list of the chunkings that get timed, a block each."""
    timed = []

    def planted(run, stream, chunking):
        timed.append(chunking)
        # The first block of each is held up, as by weights that came late.
        seconds = 1 + abs(chunking.group_heads - fastest_heads) + chunking.chunk_rows / 1000
        late = 100 * chunking.group_heads / USUAL if timed.count(chunking) == 1 else 0
        return run(stream, chunking), lambda: seconds + late

    monkeypatch.setattr(tuning, "timed", planted)
    monkeypatch.setattr(tuning, "can_tune", lambda device: True)
    monkeypatch.setattr(tuning, "STEPS_PER_TRY", 1)  # so that three steps try all three
    monkeypatch.setattr(runtime, "SHORT_CHUNK", 4)
    return timed


def whole_is_fastest():
    """Sets up a process of its own."""
    monkeypatch = pytest.MonkeyPatch()
    use_quick_kernels(monkeypatch)
    plant_timings(monkeypatch, WHOLE)
