"""Processes for `h3` to be killed in, or to be ranks in, forked from one that has done the slow imports."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

# The exit code of a process that psutil killed.
KILLED = int(signal.SIGTERM) if sys.platform == "win32" else -signal.SIGKILL


def forked(target, *arguments):
    """Starts a process that runs `target`. Windows cannot fork, so there it does the imports itself."""
    if sys.platform == "win32":
        process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
        process.start()
        return process
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    process = context.Process(target=target, args=arguments)
    # In older Pythons, the server preloads without this process's `sys.path`.
    paths = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, paths))):
        process.start()
    return process
