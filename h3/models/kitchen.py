"""Whether comfy-kitchen can serve a device, and the trial that each of its kernels must pass there.

ComfyUI pins its version, so a kernel is used only after it has matched plain arithmetic once. An obstacle
is the reason why something cannot be used, worded for the user, or None if it can.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from importlib.util import find_spec
from typing import ParamSpec

import torch
from torch import Tensor

from ..base.memory import is_out_of_memory

Arguments = ParamSpec("Arguments")
Obstacle = str | None

NEWEST = "0.2.44"  # the newest version that the pack was tested with
TRIAL_ROWS = 64

_CUDA = 13  # what its kernels are built for
_TOLERANCE = 0.05  # of the result's length: above rounding, and far below any change of meaning
_verdicts: dict[tuple[object, ...], Obstacle] = {}
_may_try = ContextVar("may_try", default=True)


def version() -> str | None:
    if find_spec("comfy_kitchen") is None:
        return None
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name="comfy-kitchen")), "of unknown version")


def lacking(function: str) -> Obstacle:
    if find_spec("comfy_kitchen") is None:
        return f"comfy-kitchen is not installed ({sys.executable} -m pip install comfy-kitchen)"
    import comfy_kitchen

    return None if hasattr(comfy_kitchen, function) else outdated()


def outdated() -> str:
    return f"comfy-kitchen {version()} lacks it (update ComfyUI, or comfy-kitchen to {NEWEST})"


def obstacle(device: torch.device, function: str, capability: tuple[int, int] = (0, 0)) -> Obstacle:
    """Why this compiled kernel cannot run on the device, if so. A CPU's fallbacks gain nothing."""
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA card"
    if torch.cuda.get_device_capability(device) < capability:
        return f"it needs a card of compute capability {capability[0]}.{capability[1]} or later"
    if int((torch.version.cuda or "0").split(".")[0]) < _CUDA:
        return f"it needs a PyTorch for CUDA {_CUDA}, and this one is for {torch.version.cuda}"
    return lacking(function) or _unloaded()


def _unloaded() -> Obstacle:
    """Its fallbacks would pass every trial, and gain nothing."""
    from comfy_kitchen import registry

    if registry.is_available("cuda"):
        return None
    reason = registry.list_backends().get("cuda", {}).get("unavailable_reason") or "they are disabled"
    return f"comfy-kitchen {version()} did not load its CUDA kernels ({reason})"


@contextmanager
def without_new_trials() -> Iterator[None]:
    """Within, an untried kernel counts as sound. For giving advice, which should never run one."""
    token = _may_try.set(False)
    try:
        yield
    finally:
        _may_try.reset(token)


def trial(name: str) -> Callable[[Callable[Arguments, tuple[Tensor, Tensor]]], Callable[Arguments, Obstacle]]:
    """Turns a function that gives a kernel's result and the plain one into its remembered verdict."""

    def decorate(compare: Callable[Arguments, tuple[Tensor, Tensor]]) -> Callable[Arguments, Obstacle]:
        @wraps(compare)
        def verdict(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Obstacle:
            key = (name, *args, *kwargs.items())
            if key not in _verdicts and _may_try.get():
                # comfy-kitchen takes tensors from the current card only, and a host switches to it later.
                card = next((arg for arg in args if isinstance(arg, torch.device) and arg.type == "cuda"), None)
                with torch.cuda.device(card) if card else nullcontext():
                    _verdicts[key] = _run_trial(name, lambda: compare(*args, **kwargs))
            return _verdicts.get(key)

        return verdict

    return decorate


def failed_trials() -> list[str]:
    return [verdict for verdict in _verdicts.values() if verdict]


def noise(*shape: int, seed: int = 0) -> Tensor:
    """A trial's input, on the CPU. The global generators are left alone."""
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")


@torch.no_grad()
def _run_trial(name: str, compare: Callable[[], tuple[Tensor, Tensor]]) -> Obstacle:
    try:
        found, plain = (result.cpu().float() for result in compare())
        if found.shape == plain.shape and (found - plain).norm() <= _TOLERANCE * plain.norm():
            return None
        reason = "it gave another result"
    except Exception as error:  # another version may lack the function, an argument, or code for this card
        if is_out_of_memory(error):
            raise  # says nothing about the kernel, so it must not be remembered
        reason = " ".join(repr(error).split())[:200]
    logging.getLogger(__name__).warning("H3 Pack does without comfy-kitchen's %s: %s", name, reason)
    return f"comfy-kitchen {version()} failed its trial of the {name} ({reason})"
