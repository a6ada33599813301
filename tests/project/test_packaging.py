"""What the wheel and the registry are told. docs/releasing.md has the slow checks, which install them."""

from fnmatch import fnmatch
from pathlib import Path

import pytest
import tomlkit

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.cli import main
from comfyui_h3.h3.models.text_encoder.encoder import OLDEST_TRANSFORMERS
from comfyui_h3.h3.weights.folders import CheckpointFolder

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomlkit.parse((ROOT / "pyproject.toml").read_bytes()).unwrap()
REQUIREMENTS = (ROOT / "requirements.txt").read_text(encoding="utf-8").split()
SHIPPED = [
    path.relative_to(ROOT)
    for folder in ("h3", "nodes", "js", "example_workflows", "locales")
    for path in (ROOT / folder).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
]


def test_the_wheel_lists_every_subpackage():
    packages = {".".join(["comfyui_h3", *path.parent.parts]) for path in SHIPPED if path.suffix == ".py"}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == packages | {"comfyui_h3"}


def test_the_wheel_lists_every_data_file():
    patterns = PROJECT["tool"]["setuptools"]["package-data"]["comfyui_h3"]
    data = [path.as_posix() for path in SHIPPED if path.suffix != ".py"]
    assert data and [name for name in data if not any(fnmatch(name, pattern) for pattern in patterns)] == []


def test_pip_the_registry_and_manager_get_the_same_requirements_and_none_is_pinned():
    assert PROJECT["project"]["dependencies"] == REQUIREMENTS
    assert not [line for line in REQUIREMENTS if any(sign in line for sign in ("==", "<", "~"))]


def test_the_command_gives_the_projects_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"H3 Pack {PROJECT['project']['version']}\n"


def test_an_older_transformers_than_the_declared_one_is_named(tiny, monkeypatch):
    assert f"transformers>={OLDEST_TRANSFORMERS}" in REQUIREMENTS
    monkeypatch.setattr("transformers.__version__", "4.56.2")
    with pytest.raises(H3Error, match=r"needs transformers 4\.57 or later, and this is 4\.56\.2"):
        CheckpointFolder(tiny).text_encoder()
