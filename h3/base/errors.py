"""The pack's exceptions and exit statuses, and the check that tells a broken install from a user's mistake."""

import sys
from importlib import import_module

USER_ERROR, INTERRUPTED = 2, 130  # exit statuses


class H3Error(ValueError):
    """An error that the user can mend. The message stands alone: the input, its value and the remedy."""


class OutOfMemory(H3Error, MemoryError):
    """An out-of-memory error, for a retry to catch or else for the user to read."""


class Cancelled(Exception):
    """The exception that is raised when `H3Pipeline.cancel` stops the work."""


def check_transformers_imports() -> None:
    """Refuses an install in which transformers, or a compiled library that it needs, cannot be imported.

    transformers imports those only on use, where their errors would pass for a fault of the user's files.
    """
    for package in "tokenizers", "torchvision", "transformers":
        try:
            import_module(package)
        except Exception as error:  # a library built for another PyTorch raises whatever it runs into
            raise broken_install(package, error) from None


def broken_install(package: str, error: BaseException) -> H3Error:
    """Builds the error for a package that failed to import, with the root cause and a remedy."""
    while error.__cause__ is not None:
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    pip = f"{sys.executable} -m pip"
    remedy = f"Run: {pip} install -U transformers"
    if package == "torchvision":  # pip would also replace PyTorch, on Windows by a build without CUDA
        remedy = "Install the torchvision that belongs to your PyTorch, from the same index."
    elif package == "tokenizers":  # the newest may be one that transformers does not accept
        remedy = f"Run: {pip} uninstall tokenizers, and then: {pip} install transformers"
    return H3Error(f"This Python's {package} is broken: it cannot be imported ({cause}). {remedy}")
