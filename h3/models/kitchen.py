"""Checks of whether comfy-kitchen can serve a device, and the trial that each kernel must pass there.

ComfyUI pins its version, so a kernel is used only after it has matched plain arithmetic once. An obstacle
is the reason why something cannot be used, worded for the user, or None if it can.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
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


@cache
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


def backend() -> str:
    """Names comfy-kitchen's backend for this PyTorch, "cuda" or "hip". ROCm's devices are "cuda" too."""
    return "hip" if torch.version.hip else "cuda"


def obstacle(
    device: torch.device, function: str, capability: tuple[int, int] = (0, 0), dtype: torch.dtype | None = None
) -> Obstacle:
    """Says why this compiled kernel cannot run on the device, for an input of `dtype` if that is given.

    The library's fallbacks would pass every trial, and gain nothing. `capability` is the least that an NVIDIA
    card needs, where the library does not say.
    """
    if device.type != "cuda":
        return "it needs an NVIDIA or AMD card"
    if backend() == "cuda":
        if too_old := _too_old(device, capability):
            return too_old
        if needs_later_cuda():
            return f"it needs a PyTorch for CUDA {_CUDA}, and this one is for {torch.version.cuda}"
    return lacking(function) or unloaded() or _declined(device, function, dtype)


def needs_later_cuda() -> bool:
    """Says whether this PyTorch is for an older CUDA than comfy-kitchen's kernels are."""
    return int((torch.version.cuda or "0").split(".")[0]) < _CUDA


def nvidia_obstacle() -> Obstacle:
    """Says why a kernel that only the CUDA backend has cannot run here, or None if it can."""
    return None if backend() == "cuda" else "it needs an NVIDIA card"


def takes(function: str, **tensors: Tensor) -> bool:
    """Says whether comfy-kitchen would hand these tensors to its compiled kernel, and not to a fallback."""
    from comfy_kitchen import registry

    return bool(registry.validate_backend_for_call(backend(), function, tensors).success)


def _too_old(device: torch.device, capability: tuple[int, int]) -> Obstacle:
    if torch.cuda.get_device_capability(device) >= capability:
        return None
    return f"it needs a card of compute capability {capability[0]}.{capability[1]} or later"


def unloaded() -> Obstacle:
    """Says why the installed comfy-kitchen has none of its compiled kernels, or None if it has them."""
    from comfy_kitchen import registry

    if registry.is_available(backend()):
        return None
    reason = registry.list_backends().get(backend(), {}).get("unavailable_reason") or "they are disabled"
    return f"comfy-kitchen {version()} did not load its {backend().upper()} kernels ({reason})"


def _declined(device: torch.device, function: str, dtype: torch.dtype | None) -> Obstacle:
    """Says why comfy-kitchen has no compiled kernel for this function, card and dtype, or None if it has."""
    import comfy_kitchen

    rules = comfy_kitchen.registry.get_constraints(backend(), function)
    if rules is None:
        is_compiled = comfy_kitchen.registry.get_constraints("eager", function) is None  # it has no fallback
    else:
        if rules.min_compute_capability and (too_old := _too_old(device, rules.min_compute_capability)):
            return too_old
        first_input = next(iter(rules.params.values()))
        is_compiled = dtype is None or dtype in first_input.dtypes
    is_available = getattr(comfy_kitchen, f"{function}_is_available", lambda device: True)
    if is_compiled and is_available(device):
        return None
    return f"comfy-kitchen {version()} has no kernel for this card"


@contextmanager
def without_new_trials() -> Iterator[None]:
    """Gives a context in which untested GPU kernels count as working, so that giving advice runs none."""
    token = _may_try.set(False)
    try:
        yield
    finally:
        _may_try.reset(token)


def trial(
    name: str, is_pytorchs: bool = False
) -> Callable[[Callable[Arguments, tuple[Tensor, Tensor]]], Callable[Arguments, Obstacle]]:
    """Makes a cached check of a kernel from a function that returns the kernel's result and the plain one."""

    def decorate(compare: Callable[Arguments, tuple[Tensor, Tensor]]) -> Callable[Arguments, Obstacle]:
        @wraps(compare)
        def verdict(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Obstacle:
            key = (name, *args, *kwargs.items())
            if key not in _verdicts and _may_try.get():
                # comfy-kitchen takes tensors from the current card only, and a host switches to it later.
                card = next((arg for arg in args if isinstance(arg, torch.device) and arg.type == "cuda"), None)
                with torch.cuda.device(card) if card else nullcontext():
                    _verdicts[key] = _run_trial(name, lambda: compare(*args, **kwargs), is_pytorchs)
            return _verdicts.get(key)

        return verdict

    return decorate


def failed_trials() -> list[str]:
    return [verdict for verdict in _verdicts.values() if verdict]


def failure_of(name: str) -> Obstacle:
    """Returns how a trial of this name failed, or None if none has."""
    return next((verdict for key, verdict in _verdicts.items() if verdict and key[0] == name), None)


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Draws seeded noise on the CPU as input for a kernel's trial. The global generators are left alone."""
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")


@torch.no_grad()
def _run_trial(name: str, compare: Callable[[], tuple[Tensor, Tensor]], is_pytorchs: bool) -> Obstacle:
    try:
        found, plain = (result.cpu().float() for result in compare())
        if found.shape == plain.shape and (found - plain).norm() <= _TOLERANCE * plain.norm():
            return None
        reason = "it gave another result"
    except Exception as error:  # another version may lack the function, an argument, or code for this card
        if is_out_of_memory(error):
            raise  # says nothing about the kernel, so it must not be remembered
        reason = " ".join(repr(error).split())[:200]
    library, release = ("PyTorch", torch.__version__) if is_pytorchs else ("comfy-kitchen", version())
    logging.getLogger(__name__).warning("H3 Pack does without %s's %s: %s", library, name, reason)
    return f"{library} {release} failed its trial of the {name} ({reason})"
