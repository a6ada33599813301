"""Notices deprecated calls that the pack, its harness or its tests make, and none that libraries make.

They are written down and not raised, because an `except Exception` around a kernel's trial would hide them.
It imports nothing of the pack, since every Python that a test starts loads it first.
"""

import logging
import os
import re
import sys
import warnings
from functools import cache
from pathlib import Path

RECORD = "H3_TEST_DEPRECATIONS"  # the variable that names the file to write them to

_HIDDEN = DeprecationWarning, PendingDeprecationWarning
# PyTorch often says it in a UserWarning, and transformers, diffusers and ComfyUI in their logs.
_WORDS = re.compile(r"deprecat|will be removed", re.IGNORECASE)
_ROOT = Path(__file__).resolve().parents[3]
_COPIES = {"comfyui_h3", "ComfyUI-H3-Pack"}  # the pack's folder once pip or a server has it


def watch_warnings(shows_all=True):
    """Watches until `warnings.catch_warnings` ends, which under pytest is after each test."""
    show = warnings.showwarning

    def shown(message, category, filename, line, *more):
        if issubclass(category, (*_HIDDEN, FutureWarning)) or _WORDS.search(str(message)):
            _judge_warning(message, filename)
        if shows_all or not issubclass(category, _HIDDEN):
            show(message, category, filename, line, *more)

    warnings.showwarning = shown
    for category in _HIDDEN:
        warnings.simplefilter("default", category)


def watch_logs():
    """Watches every logger, for the rest of the process."""
    make = logging.getLogRecordFactory()

    def made(*arguments, **options):
        record = make(*arguments, **options)
        if record.levelno >= logging.WARNING and _WORDS.search(str(record.msg)):
            _judge_log(record.msg)
        return record

    logging.setLogRecordFactory(made)


def _judge_warning(message, blamed):
    """It is ours if it points at our file, or at a function that we called and whose own library warns."""
    between, caller = _since_our_call()
    blames_what_we_called = _is_one_library(between) and between[-1].f_code.co_filename == blamed
    # Compiled code has no frame, so its warning would pass for that of the library that called it.
    if _is_ours(blamed) or (blames_what_we_called and "warn" in between[0].f_code.co_names):
        _write(caller, message)


def _judge_log(message):
    """A log points nowhere, so it is ours if it comes from the very library that we called."""
    between, caller = _since_our_call()
    if _is_one_library(between):
        _write(caller, message)


def _since_our_call():
    """Gives the libraries' frames, innermost first, and our own frame that called the last of them."""
    between, frame = [], sys._getframe()
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename != __file__:
            if _is_ours(filename):
                return between, frame
            if _library(frame) not in ("warnings", "_py_warnings", "logging"):
                between.append(frame)
        frame = frame.f_back
    return [], None


def _is_one_library(frames):
    return len({_library(frame) for frame in frames}) == 1


def _library(frame):
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@cache
def _is_ours(filename):
    if filename.startswith("<"):
        return False
    path = Path(filename).resolve()
    if path.is_relative_to(_ROOT):
        return "site-packages" not in path.parts and ".venv" not in path.relative_to(_ROOT).parts[:1]
    return not _COPIES.isdisjoint(path.parts)


def _write(caller, message):
    place = "unknown" if caller is None else f"{caller.f_code.co_filename}:{caller.f_lineno}"
    with Path(os.environ[RECORD]).open("a", encoding="utf-8") as file:
        file.write(f"{place}: {' '.join(str(message).split())}\n")
