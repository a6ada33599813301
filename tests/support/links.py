"""Symbolic links and named pipes, for the tests that are about them."""

import os
from pathlib import Path

import pytest


def make_link(path, target):
    """Makes a symbolic link, or skips the test where that cannot be done."""
    try:
        Path(path).symlink_to(target)
    except OSError as error:
        if getattr(error, "winerror", None) != 1314:  # ERROR_PRIVILEGE_NOT_HELD
            raise
        pytest.skip("Windows makes symbolic links only in Developer Mode, or for an administrator")
    if not Path(path).is_symlink():
        pytest.skip("Wine makes no symbolic links")


def make_pipe(path):
    """Makes a named pipe, or skips the test where that cannot be done."""
    if not hasattr(os, "mkfifo"):
        pytest.skip("Windows has no pipes among its files")
    os.mkfifo(path)
