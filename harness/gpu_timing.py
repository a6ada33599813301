"""What the GPU report's measurements share: their sizes, their clock and their deadline."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.models.dit.block import BlockConfig
from comfyui_h3.h3.models.dit.network import DiTConfig
from comfyui_h3.h3.models.upscaler import UpscalerConfig
from comfyui_h3.h3.models.vae.video import VideoVaeConfig
from comfyui_h3.h3.weights import tiny_model

from . import production

_ENOUGH_SECONDS = 1.5


@dataclass(frozen=True)
class Sizes:
    config: DiTConfig  # of one block
    depth: int  # of a whole step
    vae: VideoVaeConfig
    text_rows: int
    short: ClipShape  # for parity and for warming up
    clips: tuple[ClipShape, ...]
    caps: tuple[float, ...]  # GiB, of the cards to stand in for
    matrix: int
    repeats: int = 3
    upscaler: UpscalerConfig = field(default_factory=UpscalerConfig)


FULL = Sizes(
    replace(production.DIT, depth=1),
    production.DIT.depth,
    production.VIDEO_VAE,
    production.TEXT_ROWS,
    ClipShape(production.CANVAS, 5),
    (production.CLIP, production.LONG_CLIP),
    (12, 16),
    8192,
)
# Full widths, but few blocks and rows, since the simulated card takes its time over each call.
SHALLOW = replace(
    FULL,
    depth=3,
    vae=replace(FULL.vae, decoder=replace(FULL.vae.decoder, depth=1)),
    clips=(ClipShape(production.CANVAS, 39),),
    caps=(4,),
    repeats=1,
    upscaler=UpscalerConfig(in_blocks=1, out_blocks=1),
)
SMALL = Sizes(
    replace(tiny_model.DIT, depth=1, block=BlockConfig(width=256, heads=2, head_dim=128, mlp_width=256)),
    2,
    replace(tiny_model.VIDEO_VAE, decoder=replace(tiny_model.VIDEO_VAE.decoder, width=256, mlp_width=256)),
    8,
    production.SPECK,
    (ClipShape(Canvas(96, 64), 22),),
    (),
    128,
    upscaler=UpscalerConfig(width=32, in_blocks=1, out_blocks=1),
)


@dataclass
class Bench:
    sizes: Sizes
    device: torch.device
    dtype: torch.dtype
    deadline: float  # no case starts that should end later
    failures: list[str] = field(default_factory=list)

    def attempt(self, work: Callable[[], object], expected_seconds: float = 0) -> object:
        """Its result, or why it has none: one case's failure must not cost the rest of the report."""
        if time.monotonic() + expected_seconds > self.deadline:
            return "left out for time"
        try:
            return work()
        except torch.cuda.OutOfMemoryError:
            return "out of memory"
        except Exception as failure:
            self.failures.append("failed: " + " ".join(repr(failure).split())[:200])
            return self.failures[-1]
        finally:
            gc.collect()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    def seconds(self, work: Callable[[], object]) -> float:
        """The best of a few runs, or of one if it is long."""
        runs: list[float] = []
        wait = torch.get_device_module(self.device).synchronize
        while len(runs) < self.sizes.repeats and sum(runs) < _ENOUGH_SECONDS:
            wait()
            start = time.perf_counter()
            work()
            wait()
            runs.append(time.perf_counter() - start)
        return min(runs)

    def cost(self, work: Callable[[], object]) -> tuple[float, float]:
        """Seconds, and the peak in GiB above what the card held before; NaN on a CPU."""
        if self.device.type != "cuda":
            return self.seconds(work), float("nan")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return self.seconds(work), (torch.cuda.max_memory_allocated() - before) / 2**30


def heading(*columns: str) -> str:
    return f"{row(*columns)}\n{'|---' * len(columns)}|"


def row(*cells: object) -> str:
    return f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in cells)} |"
