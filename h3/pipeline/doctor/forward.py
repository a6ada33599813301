"""The doctor's one small forward of a model, and the judging of its result, alone or beside ComfyUI's."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...base.reporting import Progress
from ...diffusion.geometry import Canvas, ClipShape
from ...diffusion.latents import Condition, Latents
from ...diffusion.packing import Tag
from ...diffusion.schedule import Sigmas, shifted
from ...diffusion.step_heads import Stride
from ...models.dit.network import Text
from ...models.kitchen import noise
from ...models.runtime import Runtime
from ...weights.parts import DiTPart
from ...weights.residency import streamed_layers
from .report import Finding

_CLIP = ClipShape(Canvas(96, 64), 22)
_TEXT_ROWS = 16
_LEVEL = 0.25  # of the schedule, which leaves both streams well between noise and clean

# Rounding grows through 50 blocks, by an amount that depends on the weights. So it is measured: ComfyUI's
# network also runs on inputs that are nudged by about one rounding, and ours may differ a few times as much.
_NUDGES = {True: 1e-2, False: 1e-5}  # by whether the arithmetic has few bits
_MOST_NUDGES = 4
_LEAST_LIMIT = 1e-3
_TELLING_LIMIT = 0.5  # beyond it, a wrong network would pass too


class Probe(NamedTuple):
    """The inputs of the small forward. All are seeded noise, so no prompt or picture is involved."""

    latents: Latents
    first_frame: Tensor
    states: Tensor  # as the text encoder gives them, [tokens, text_dim]
    sigmas: Sigmas

    @classmethod
    def of(cls, part: DiTPart) -> "Probe":
        video, audio = noise(*_CLIP.video_latent, seed=1), noise(*_CLIP.audio_latent, seed=2)
        first_frame = noise(*video[:, :, :1].shape, seed=3)
        sigmas = Sigmas(*(shifted(_LEVEL, shift) for shift in part.shifts))
        return cls(Latents(video, audio), first_frame, noise(_TEXT_ROWS, part.config.text_dim, seed=4), sigmas)

    def nudged(self, has_few_bits: bool) -> "Probe":
        """Returns these inputs, changed by about as much as the network's arithmetic rounds them."""

        def nudge(values: Tensor) -> Tensor:
            return values + _NUDGES[has_few_bits] * noise(*values.shape, seed=5)

        latents = Latents(*map(nudge, self.latents))
        return Probe(latents, nudge(self.first_frame), nudge(self.states), self.sigmas)


def small_forward(part: DiTPart, device: torch.device, dtype: torch.dtype, progress: Progress) -> Latents:
    """Runs our network once. Each block is read from the file as it is needed, so any device has room."""
    dit, probe = part.load(device, dtype, streamed=streamed_layers(part, dtype, 0)), Probe.of(part)

    def blocks(each: Iterable[nn.Module]) -> Iterator[nn.Module]:
        for done, block in enumerate(each, start=1):
            yield block
            progress(done, part.config.depth)

    runtime = Runtime(blocks=blocks, stride=Stride(probe.sigmas.video, 0.0, part.shifts))
    states = dit.refine_text(probe.states.to(device, dtype), runtime)
    text = Text(states, torch.full((len(states),), Tag.TEXT))
    return dit(probe.latents, probe.sigmas, text, [Condition(probe.first_frame, frame=0)], runtime).to("cpu")


def check_result(name: str, velocity: Latents) -> Finding:
    """Checks that the forward of the model of this name gave numbers, as damaged weights often do not."""
    remedy = "Download the file again. If that does not help, send us this report."
    if not all(stream.isfinite().all() for stream in velocity):
        return Finding("forward", "problem", f"A small forward of {name} gave NaN or infinity.", remedy)
    if not all(stream.any() for stream in velocity):
        return Finding("forward", "problem", f"A small forward of {name} gave only zeros.", remedy)
    video, audio = (float(stream.square().mean().sqrt()) for stream in velocity)
    text = (
        f"A small forward of {name} ran. Its RMS is {video:.3f} for the picture and {audio:.3f} for the sound."
    )
    return Finding("forward", "ok", text)


def check_agreement(ours: Latents, theirs: Latents, nudged: Latents) -> Finding:
    """Compares our network's result with ComfyUI's. `nudged` is ComfyUI's on the nudged inputs."""
    if not all(stream.isfinite().all() for stream in (*theirs, *nudged)):
        text = "ComfyUI's own network gave NaN or infinity, so ours was not compared with it."
        return Finding("comparison", "warning", text, "Load this model with H3 Loader, and update ComfyUI.")
    pairs = [
        (_distance(own, stock), max(_LEAST_LIMIT, _MOST_NUDGES * _distance(moved, stock)))
        for own, stock, moved in zip(ours, theirs, nudged, strict=True)
    ]
    distance, limit = max(pairs, key=lambda pair: pair[0] / pair[1])  # of the stream that agrees less
    if distance > limit:
        return Finding(
            "comparison",
            "problem",
            f"H3 Pack's network differs from ComfyUI's own by {distance:.2%} on the same weights, and rounding "
            f"explains {limit:.2%} at most.",
            "Load the model with ComfyUI's Load Diffusion Model, which the other H3 nodes take too, and send "
            "us this report.",
        )
    if limit > _TELLING_LIMIT:
        text = f"Rounding alone may move this model's result by {limit:.0%}, so the comparison tells little."
        return Finding("comparison", "warning", text, "Check a file of more bits, if you have one.")
    return Finding(
        "comparison",
        "ok",
        f"H3 Pack's network agrees with ComfyUI's own on the same weights. They differ by {distance:.4%}, and "
        f"rounding explains up to {limit:.2%}.",
    )


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))
