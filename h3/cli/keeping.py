"""The flags that say where work is kept."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import user_path
from .console import Console

if TYPE_CHECKING:
    from ..keeping.store import Store

STATE_DIR_VARIABLE = "H3_STATE_DIR"


def add_keeping_flags(parser: ArgumentParser) -> None:
    keeping = parser.add_mutually_exclusive_group().add_argument
    keeping(
        "--state-dir",
        type=user_path,
        metavar="DIR",
        help="where steps and prompts are kept; default: your cache folder",
    )
    keeping("--no-resume", action="store_true", help="keep nothing on disk, and use nothing that was kept")


def open_store(options: Namespace, console: Console) -> "Store | None":
    from ..keeping.store import Store

    return None if options.no_resume else Store(options.state_dir or _default_state_dir(), console.note)


def _default_state_dir() -> Path:
    if named := os.environ.get(STATE_DIR_VARIABLE):
        return Path(named)
    variable, usual = {
        "win32": ("LOCALAPPDATA", "AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", ".cache"))
    return Path(os.environ.get(variable) or Path.home() / usual) / "h3pack"
