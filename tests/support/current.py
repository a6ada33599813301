"""Packages of a current ComfyUI, which the Makefile installs beside the environment."""

from importlib.resources import files
from pathlib import Path

import pytest

FRONTEND = "1.62.3"
TEMPLATES = "0.1.123"


def _beside(kind, version):
    folder = Path(__file__).resolve().parents[2] / ".venv" / kind / version
    return folder if folder.is_dir() else pytest.skip(f"no {kind} {version}: make .venv/{kind}/{version}")


def frontend_folder(version):
    package = "comfyui_frontend_package"
    return (files(package) if version == "installed" else _beside("frontend", version) / package) / "static"


def official_templates():
    return _beside("templates", TEMPLATES) / "comfyui_workflow_templates_json" / "templates"
