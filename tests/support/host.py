"""Finding a real ComfyUI, and importing it into the test's own process."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest


@cache
def find_comfyui():
    """`COMFYUI_PATH`, else comfy-cli's workspace, else None."""
    if named := os.environ.get("COMFYUI_PATH"):
        assert (Path(named) / "main.py").exists(), f"COMFYUI_PATH is {named}, which holds no ComfyUI"
        return Path(named)
    offline = os.environ | {"DO_NOT_TRACK": "1", "COMFY_CLI_NO_REMOTE_REFRESH": "1"}
    command = [sys.executable, "-m", "comfy_cli", "--json", "--skip-prompt", "which"]
    answer = subprocess.run(command, env=offline, capture_output=True, encoding="utf-8", cwd=Path.home())
    workspace = json.loads(answer.stdout)["data"]["workspace_path"] if answer.returncode == 0 else None
    return Path(workspace) if workspace and (Path(workspace) / "main.py").exists() else None


def require_comfyui():
    pytest.importorskip("comfy_kitchen", reason="ComfyUI does not start without comfy-kitchen")
    if find_comfyui() is None:
        pytest.skip("no ComfyUI: set COMFYUI_PATH, or install one in comfy-cli's workspace")
    return find_comfyui()


def import_comfyui(base):
    """After this, `import comfy` works, on the CPU and with its user folders under `base`."""
    sys.path.insert(0, str(require_comfyui()))
    from comfy.cli_args import args

    args.cpu, args.base_directory, args.disable_api_nodes = True, str(base), True
    import comfy.model_management  # noqa: F401
    import utils.install_util  # noqa: F401 (ComfyUI's `nodes` would shadow this package with `comfy/utils.py`)
