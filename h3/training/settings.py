"""The settings of a training run. The commands' flags and the nodes' inputs are made from these fields."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..base.options import Options, option
from ..base.reporting import H3Error
from ..diffusion.schedule import DEFAULT_STEPS, MAX_SEED, MAX_STEPS

_USUAL_WINDOW = 3


def _number(default: float, low: float, high: float, meaning: str) -> Any:
    return option(default, meaning, range=(low, high))


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Options):
    """The settings that every kind of training has. Each kind gives them its own defaults and meanings."""

    LORA_SCALE: ClassVar[float]  # alpha over rank
    FREE: ClassVar[tuple[str, ...]]  # those that a resumed run may change, since no update depends on them

    iterations: int
    learning_rate: float
    rank: int
    seed: int
    keep_every: int

    def decisive(self) -> dict[str, Any]:
        """Returns the settings that decide what an iteration does, which a resumed run must match."""
        return {name: value for name, value in vars(self).items() if name not in self.FREE}

    def is_due(self, iteration: int, every: int) -> bool:
        """Says whether a periodic task is due: at every Nth iteration and at the last, or with 0 never."""
        return bool(every) and (iteration % every == 0 or iteration == self.iterations)

    def saves_after(self, iteration: int) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class RewardSettings(LoraSettings):
    """The settings of reward training (FlowGRPO)."""

    LORA_SCALE = 2.0  # as in every published run
    FREE = "iterations", "keep_every"

    iterations: int = _number(100, 1, 100_000, "rounds of sampling, scoring and updating; raise it to go on")
    groups: int = _number(4, 1, 1024, "prompts in each iteration")
    group_size: int = _number(8, 2, 1024, "clips of each prompt, which are ranked against each other")
    steps: int = _number(10, 2, MAX_STEPS, "model forwards for each clip")
    learning_rate: float = _number(1e-4, 1e-8, 1, "AdamW's learning rate")
    rank: int = _number(32, 1, 512, "the LoRA's rank; its alpha is twice that")
    seed: int = _number(0, 0, MAX_SEED, "decides the order of the prompts and all noise")
    noise: str = option("cps", "the kind of noisy step", choices=("cps", "sde"))
    noise_level: float = _number(0.8, 0.01, 1, "how far the clips of a group stray from each other")
    window: int = _number(
        0, 0, MAX_STEPS, f"adjacent steps that are noisy and trained; 0: up to {_USUAL_WINDOW}"
    )
    updates: int = _number(2, 1, 1024, "optimiser steps in each iteration, each on its share of the clips")
    clip_range: float = _number(1e-4, 1e-8, 1, "how far a step's probability ratio may leave 1 and still count")
    kl_weight: float = _number(
        0.0, 0, 100, "the pull towards the model without the LoRA; 0.001 is usual, 0 off"
    )
    keep_every: int = _number(
        10, 0, 100_000, "also keep the LoRA of every Nth iteration; 0 keeps only the last"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window >= self.steps:
            raise H3Error(
                f"A window of {self.window} does not fit in {self.steps} steps, because the last step is never "
                f"noisy. Use at most {self.steps - 1}, or more steps."
            )
        if self.updates > self.rollouts:
            raise H3Error(
                f"{self.updates} updates cannot share {self.rollouts} clips. Use at most {self.rollouts}."
            )

    @property
    def rollouts(self) -> int:
        return self.groups * self.group_size

    @property
    def window_length(self) -> int:
        return self.window or min(_USUAL_WINDOW, self.steps - 1)


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(LoraSettings):
    LORA_SCALE = 1.0  # as in the other trainers, whose learning rates then carry over
    FREE = "iterations", "keep_every", "save_every", "sample_every", "sample_steps"

    iterations: int = _number(1000, 1, 100_000, "optimiser steps in all; raise it to go on")
    learning_rate: float = _number(1e-4, 1e-8, 1, "AdamW's learning rate")
    rank: int = _number(16, 1, 512, "the LoRA's rank, and its alpha")
    seed: int = _number(0, 0, MAX_SEED, "decides which clips are held out, their order and all noise")
    keep_every: int = _number(
        250, 0, 100_000, "also keep the LoRA of every Nth iteration; 0 keeps only the last"
    )
    batch_size: int = _number(1, 1, 1024, "clips in each iteration, which pass through the model in turn")
    guidance: float = _number(
        3.5, 1, 20, "the guidance that H3 was distilled with, which training keeps; 1 is the plain loss"
    )
    sound_weight: float = _number(1.0, 0, 100, "the weight of the sound's loss beside the picture's")
    held_out: int = _number(2, 0, 1000, "clips that are only measured; at most one in eight is")
    save_every: int = _number(50, 1, 100_000, "save, and measure the held-out loss, at every Nth iteration")
    sample_every: int = _number(250, 0, 100_000, "make sample clips at every Nth iteration; 0 makes none")
    sample_steps: int = _number(DEFAULT_STEPS, 1, MAX_STEPS, "model forwards for each sample clip")

    def saves_after(self, iteration: int) -> bool:
        intervals = self.save_every, self.keep_every, self.sample_every
        return iteration == 1 or any(self.is_due(iteration, every) for every in intervals)
