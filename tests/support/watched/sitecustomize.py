"""Python runs this in each process that a test starts, so that commands, ranks and servers are watched too."""

import os
import runpy
from pathlib import Path

import deprecations

if deprecations.RECORD in os.environ:
    deprecations.watch_warnings(shows_all=False)
    deprecations.watch_logs()

# Python runs only the first of this name, and a later one may hide comfy-kitchen.
for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
    other = Path(folder, "sitecustomize.py")
    if other.is_file() and other.parent.name != Path(__file__).parent.name:
        runpy.run_path(str(other))
