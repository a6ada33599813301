"""A user's type checker sees the keywords of the Python API."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.links import make_link

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = """from comfyui_h3 import H3Pipeline

pipe = H3Pipeline.from_pretrained("models", devices=2)
clip = pipe.edit(source="a.mp4", prompt="A kite.", start=1, seed=2)
pipe.extend(clip, "A boat.", overlap=22).save("a.mp4", crf=20)
status: str = pipe.batch(["A kite."], "clips", seeds="1-3", crf=20)[0].status
pipe.edit("a.mp4", "A kite.", sed=2)
pipe.extend(clip, "A boat.", overlaps=22)
pipe.batch(["A kite."], "clips", step=8)
pipe.generate("A kite.", steps="8")
H3Pipeline.from_pretrained("models", lora=[])
"""


@pytest.mark.slow
def test_mypy_catches_a_misspelt_keyword_and_passes_the_right_ones(tmp_path):
    make_link(tmp_path / "comfyui_h3", ROOT)
    (tmp_path / "program.py").write_text(PROGRAM)
    flags = "--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"
    said = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "program.py"], cwd=tmp_path, capture_output=True
    )
    errors = re.findall(r'^program.py:(\d+): error: [^"]*"(\w+)"', said.stdout.decode(), re.MULTILINE)
    assert errors == [("7", "sed"), ("8", "overlaps"), ("9", "step"), ("10", "steps"), ("11", "lora")], (
        said.stdout
    )
