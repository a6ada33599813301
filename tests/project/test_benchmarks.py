"""Nothing else runs most benchmarks, so a change to the pack could break them unseen."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

IMPORT_ALL = """
import importlib, pkgutil, benchmarks
for module in pkgutil.iter_modules(benchmarks.__path__):
    print(importlib.import_module(f"benchmarks.{module.name}").__name__)
"""

# This one gives the pack stand-ins for its VAEs' files.
DECODE = """
import sys
from pathlib import Path
from benchmarks import decode_memory
from comfyui_h3.harness.films import random_latents
decode_memory.ours()(random_latents(64, 32, 22, 0), Path(sys.argv[1]))
"""

pytestmark = pytest.mark.slow


def run(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_benchmark_imports():
    names = {f"benchmarks.{path.stem}" for path in (ROOT / "benchmarks").glob("*.py")}
    assert set(run(IMPORT_ALL).split()) == names - {"benchmarks.__init__"}


def test_the_decode_benchmark_writes_its_clip(tmp_path):
    run(DECODE, clip := tmp_path / "clip.mp4")
    assert clip.stat().st_size > 0
