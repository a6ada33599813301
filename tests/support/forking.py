"""Processes for `h3` to be killed in, or to be ranks in, forked from one that has done the slow imports."""

import multiprocessing
import os
from pathlib import Path
from unittest.mock import patch


def forked(target, *arguments):
    """Started."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    process = context.Process(target=target, args=arguments)
    # In older Pythons, the server preloads without this process's `sys.path`.
    paths = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, paths))):
        process.start()
    return process
