"""The sampling loop, which denoises video and audio together, and the order in which noise is drawn."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice, repeat, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.reporting import H3Error
from .geometry import AUDIO_CHANNELS, ClipShape
from .latents import NO_MASKS, Condition, Latents, Masks
from .packing import CONDITION_TIMESTEP, audio_from_rows, video_from_rows, video_rows
from .schedule import SamplerSettings, Sigmas, check_seed
from .solvers import History, Move, Solver, euler

# The velocity, clean minus noise, of both streams at their noise levels, in tensors that it does not reuse.
Predict = Callable[[Latents, Sigmas], Latents]
_Draw = Callable[[Sequence[int]], Tensor]  # the next noise of a seed, in this shape


class Start(NamedTuple):
    """The noised inputs and the schedule of a sampling run before its first step, on the CPU."""

    latents: Latents
    conditions: list[Condition]  # with their trace of noise, as the model is to see them
    schedule: list[Sigmas]
    trace: Tensor | None = None  # added to the picture's kept rows, as to any visual condition


class State(NamedTuple):
    """All that the sampling loop knows between two steps. Nothing writes to its tensors."""

    done: int
    latents: Latents
    histories: tuple[History, ...] = ((), ())  # the solver's, for each stream

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {"done": torch.tensor(self.done), **self.latents._asdict()}
        for stream, history in zip(Latents._fields, self.histories, strict=True):
            tensors |= {f"history.{stream}.{age}": kept for age, kept in enumerate(history)}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "State":
        histories = []
        for stream in Latents._fields:
            names = takewhile(tensors.__contains__, (f"history.{stream}.{age}" for age in count()))
            histories.append(tuple(tensors[name] for name in names))
        rest = [name for name in ("done", *Latents._fields) if name in tensors]
        if len(rest) != 3 or len(tensors) != 3 + sum(map(len, histories)) or tensors["done"].ndim:
            raise H3Error(f"The saved sampling state is damaged: it holds {sorted(tensors)}. Sample afresh.")
        return cls(int(tensors["done"]), Latents(tensors["video"], tensors["audio"]), tuple(histories))


class Step(NamedTuple):
    state: State
    estimate: Latents  # the clean clip, as this step's forward saw it

    @property
    def done(self) -> int:
        return self.state.done

    @property
    def latents(self) -> Latents:
        return self.state.latents


def draw_noise(seed: int, shape: ClipShape, conditions: Sequence[Condition]) -> tuple[list[Condition], Latents]:
    """Draws the conditions' trace of noise and the clip's starting noise, in the reference's order."""
    return _draw_start(_drawing(seed), shape, conditions)


def step_noises(seed: int, shape: ClipShape, conditions: Sequence[Condition]) -> Iterator[Latents]:
    """Yields the fresh noise that a stochastic solver adds at each step.

    It follows the starting noise in the seed's stream, as packed rows. A run that resumes draws it all again,
    so no generator's state is saved.
    """
    draw = _drawing(seed)
    rows = video_rows(_draw_start(draw, shape, conditions)[1].video).shape
    while True:
        yield Latents(video_from_rows(draw(rows), shape.video_latent), _draw_audio(draw, shape))


def start(
    sampler: SamplerSettings,
    given: Latents,
    conditions: Sequence[Condition],
    masks: Masks = NO_MASKS,
    first: int = 0,
) -> Start:
    """Builds a sampling run's starting point, by adding noise to its inputs.

    `given` sets the shape, and the values under a mask or a `denoise` below 1. A run from a later step,
    `first`, is given a clean picture, and sound that is at that step's level already.
    """
    schedule = sampler.schedule()
    given = given.to("cpu")
    if sampler.rounds_keyframes:
        conditions = list(map(_rounded, conditions))
    noised, noise = draw_noise(sampler.seed, given.clip_shape(), conditions)
    trace = None
    if masks.video is not None:
        trace = (masks.video == 0) * (1 - CONDITION_TIMESTEP) * (noise.video - given.video)
    latents = Latents(*map(_noised, Latents._fields, given, noise, schedule[first], masks))
    if first:
        latents = latents._replace(audio=given.audio)
    return Start(latents, noised, schedule, trace)


def masked(predict: Predict, masks: Masks, trace: Tensor | None) -> Predict:
    """Wraps `predict` to scale each row's velocity by its mask, so any solver leaves a kept row as it is.

    A row at m times its stream's σ moves m times as fast.
    """

    def predict_masked(latents: Latents, sigmas: Sigmas) -> Latents:
        shown = latents if trace is None else latents._replace(video=latents.video + trace.to(latents.video))
        return Latents(*map(_scaled, predict(shown, sigmas), masks))

    return predict_masked


def denoise(
    predict: Predict,
    latents: Latents | State,
    schedule: Sequence[Sigmas],
    on_step: Callable[[Step], None] = lambda step: None,
    solver: Solver = euler,
    noises: Iterable[Latents] | None = None,
    masks: Masks = NO_MASKS,
) -> Latents:
    """Runs the sampling loop in float32, each stream on its own schedule, from the start or a saved state.

    Conditions and masks live inside `predict`. A solver that adds noise needs the `noises` of all the steps,
    from the first on, and the `masks` too.
    """
    state = latents if isinstance(latents, State) else State(0, latents)
    levels = list(zip(*schedule, strict=True))
    fresh = repeat((None, None)) if noises is None else islice(noises, state.done, None)
    for step, noise in zip(range(state.done, len(schedule) - 1), fresh, strict=False):
        # Kernels round by memory layout, and a state read from disk has this one.
        shown = Latents(*(stream.contiguous() for stream in state.latents))
        velocity = Latents(*(stream.float() for stream in predict(shown, schedule[step])))
        streams = zip(Latents._fields, levels, shown, velocity, state.histories, noise, masks, strict=True)
        moves = [Move(name, sigmas, step, *rest) for name, sigmas, *rest in streams]
        _check_finite(moves)
        moved, histories = zip(*map(solver, moves), strict=True)
        estimate = Latents(*(move.estimate for move in moves))
        state = State(step + 1, Latents(*moved), histories)
        on_step(Step(state, estimate))
    return state.latents


def _drawing(seed: int) -> _Draw:
    check_seed(seed)
    generator = torch.Generator("cpu").manual_seed(seed)
    return lambda size: torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")


def _draw_start(
    draw: _Draw, shape: ClipShape, conditions: Sequence[Condition]
) -> tuple[list[Condition], Latents]:
    if not shape.is_picture:
        return _with_traces(draw, conditions), Latents(draw(shape.video_latent), _draw_audio(draw, shape))
    # H3-Image has another order: the references' posteriors, the picture, and then their traces.
    sampled = []
    for condition in conditions:
        if condition.posterior is not None:
            condition = Condition.sampled(condition.posterior, draw(condition.posterior[:1].shape))
        sampled.append(condition)
    noise = Latents(draw(shape.video_latent), _draw_audio(draw, shape))
    return _with_traces(draw, sampled), noise


def _with_traces(draw: _Draw, conditions: Sequence[Condition]) -> list[Condition]:
    noised = []
    for condition in sorted(conditions, key=lambda condition: condition.frame is None):  # as packed
        if condition.video is not None:
            clean = condition.video.to("cpu", torch.float32)
            condition = replace(condition, video=torch.lerp(draw(clean.shape), clean, CONDITION_TIMESTEP))
        noised.append(condition)
    return noised


def _draw_audio(draw: _Draw, shape: ClipShape) -> Tensor:
    return audio_from_rows(draw((2 * shape.audio_latent[-1], AUDIO_CHANNELS)))


def _rounded(condition: Condition) -> Condition:
    if condition.frame is None or condition.video is None:
        return condition
    return replace(condition, video=condition.video.bfloat16())


def _scaled(velocity: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return velocity
    mask = mask.to(velocity.device)
    return (velocity * mask).where(mask > 0, 0)


def _noised(stream: str, clean: Tensor, noise: Tensor, sigma: float, mask: Tensor | None) -> Tensor:
    if sigma == 1 and mask is None:
        return noise
    if not clean.isfinite().all():
        raise H3Error(f"The given {stream} latent holds NaN or infinity. Make or encode it again.")
    return torch.lerp(clean, noise, sigma if mask is None else sigma * mask)


def _check_finite(moves: Sequence[Move]) -> None:
    if broken := [move.stream for move in moves if not move.velocity.isfinite().all()]:
        raise H3Error(
            f"Sampling stopped at step {moves[0].step + 1}: the model gave NaN or infinity for the "
            f"{' and '.join(broken)}. Likely causes: float16 compute (H3 needs bfloat16 or float32), an "
            "approximate attention kernel, a LoRA that is too strong, or damaged weights."
        )
