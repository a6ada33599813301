"""Whether comfy-kitchen can serve a device, and the trial that each of its kernels must pass there.

ComfyUI pins its version, so a kernel is used only after it has matched plain arithmetic once. An obstacle
is the reason why something cannot be used, worded for the user, or None if it can.
"""

import logging
import sys
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import ParamSpec

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Obstacle = str | None

NEWEST = "0.2.39"  # the newest version that the pack was tested with
TRIAL_ROWS = 64

_CUDA = 13  # what its kernels are built for
_TOLERANCE = 0.05  # of the result's length: above rounding, and far below any change of meaning
_verdicts: dict[tuple[object, ...], Obstacle] = {}


def version() -> str | None:
    if find_spec("comfy_kitchen") is None:
        return None
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name="comfy-kitchen")), "of unknown version")


def lacking(function: str) -> Obstacle:
    if find_spec("comfy_kitchen") is None:
        return f"comfy-kitchen is not installed ({sys.executable} -m pip install comfy-kitchen)"
    import comfy_kitchen

    if not hasattr(comfy_kitchen, function):
        return f"comfy-kitchen {version()} lacks it (update ComfyUI, or comfy-kitchen to {NEWEST})"
    return None


def obstacle(device: torch.device, function: str, capability: tuple[int, int] = (0, 0)) -> Obstacle:
    """To a compiled kernel. On a CPU the fallbacks gain nothing, and integer products are many times slower."""
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA card"
    if torch.cuda.get_device_capability(device) < capability:
        return f"it needs a card of compute capability {capability[0]}.{capability[1]} or later"
    if int((torch.version.cuda or "0").split(".")[0]) < _CUDA:
        return f"it needs a PyTorch for CUDA {_CUDA}, and this one is for {torch.version.cuda}"
    return lacking(function)


def trial(name: str) -> Callable[[Callable[Arguments, tuple[Tensor, Tensor]]], Callable[Arguments, Obstacle]]:
    """Turns a function that gives a kernel's result and the plain one into its remembered verdict."""

    def decorate(compare: Callable[Arguments, tuple[Tensor, Tensor]]) -> Callable[Arguments, Obstacle]:
        @wraps(compare)
        def verdict(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Obstacle:
            key = (name, *args, *kwargs.items())
            if key not in _verdicts:
                _verdicts[key] = _judged(name, lambda: compare(*args, **kwargs))
            return _verdicts[key]

        return verdict

    return decorate


def noise(*shape: int, seed: int = 0) -> Tensor:
    """A trial's input, on the CPU. The global generators are left alone."""
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")


@torch.no_grad()
def _judged(name: str, compare: Callable[[], tuple[Tensor, Tensor]]) -> Obstacle:
    try:
        found, plain = (result.cpu().float() for result in compare())
        if found.shape == plain.shape and (found - plain).norm() <= _TOLERANCE * plain.norm():
            return None
        reason = "it gave another result"
    except torch.cuda.OutOfMemoryError:
        raise  # says nothing about the kernel, so it must not be remembered
    except Exception as error:  # another version may lack the function, an argument, or code for this card
        reason = " ".join(repr(error).split())[:200]
    logging.getLogger(__name__).warning("H3 Pack does without comfy-kitchen's %s: %s", name, reason)
    return f"comfy-kitchen {version()} failed its trial of the {name} ({reason})"
