"""The doctor's checks of Python and the packages. The module imports none of them, since one may be broken."""

import platform
from collections.abc import Iterator
from importlib import import_module

from packaging.version import Version

from .privacy import quoted
from .report import Finding


def pip(*words: str) -> str:
    """Returns a pip command. It names no particular Python, since that would be a path."""
    return " ".join(["python", "-m", "pip", *words])


_CUDA_INDEX = "https://download.pytorch.org/whl/cu130"
_PYTORCH = "torch", "torchvision", "torchaudio"  # the last two are each built for one PyTorch
INSTALL_PYTORCH = pip("uninstall", "-y", *_PYTORCH), pip("install", *_PYTORCH, "-i", _CUDA_INDEX)
_OLDEST = {"torch": "2.7", "transformers": "4.57", "av": "16"}
_PACKAGES = "numpy", "torch", "torchvision", "tokenizers", "transformers", "av", "safetensors", "einops"


def check_packages() -> Iterator[Finding]:
    """Reports Python's version and the packages', and each package that is broken or too old."""
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("python", "ok", f"Python {platform.python_version()} runs on {system}.")
    versions = []
    for package in _PACKAGES:
        try:
            version = str(import_module(package).__version__)
        except Exception as error:  # a library built for another PyTorch raises whatever it runs into
            yield _mend(package, f"The package {package} cannot be imported ({quoted(_root_cause(error))}).")
            return  # those after it may import it
        versions.append(f"{package} {version}")
        oldest = _OLDEST.get(package, "0")
        if Version(version).release < Version(oldest).release:
            yield _mend(package, f"H3 Pack needs {package} {oldest} or later, and this is {version}.")
    yield Finding("packages", "ok", f"The packages are {', '.join(versions)}.")


def _mend(package: str, problem: str) -> Finding:
    if package in ("torch", "torchvision"):
        remedy = "Install PyTorch again. These commands are for an NVIDIA card, and pytorch.org has the others."
        return Finding("packages", "problem", problem, remedy, INSTALL_PYTORCH)
    # transformers accepts only some versions of tokenizers, and brings one of those.
    installed = "transformers" if package == "tokenizers" else package
    commands = pip("uninstall", "-y", package), pip("install", "-U", installed)
    return Finding("packages", "problem", problem, "Install it again:", commands)


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error
