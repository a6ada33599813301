"""Finding diffusers and stock ComfyUI, to run beside them. Either may be absent."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

OURS, LOW_MEMORY, COMFYUI, DIFFUSERS = "H3 Pack", "H3 Pack, low memory", "ComfyUI", "diffusers"
BASELINE = "Stock's calls"


@cache
def find_comfyui() -> Path | None:
    """`COMFYUI_PATH`, else the ComfyUI that the pack is installed in, else comfy-cli's workspace."""
    if named := os.environ.get("COMFYUI_PATH"):
        assert (Path(named) / "main.py").exists(), f"COMFYUI_PATH is {named}, which holds no ComfyUI"
        return Path(named)
    for folder in Path(__file__).absolute().parents:
        if (folder / "comfy" / "model_management.py").exists():
            return folder
    if find_spec("comfy_cli") is None:
        return None
    offline = os.environ | {"DO_NOT_TRACK": "1", "COMFY_CLI_NO_REMOTE_REFRESH": "1"}
    command = [sys.executable, "-m", "comfy_cli", "--json", "--skip-prompt", "which"]
    answer = subprocess.run(command, env=offline, capture_output=True, encoding="utf-8", cwd=Path.home())
    workspace = json.loads(answer.stdout)["data"]["workspace_path"] if answer.returncode == 0 else None
    return Path(workspace) if workspace and (Path(workspace) / "main.py").exists() else None


def has_comfyui() -> bool:
    return find_comfyui() is not None


def has_diffusers() -> bool:
    try:
        from diffusers import MiniMaxH3Transformer3DModel  # noqa: F401
    except (ImportError, RuntimeError):  # other packs install older ones, and it wraps its own import errors
        return False
    return True


@cache  # which also keeps the folder until the process ends
def load_comfyui(device: torch.device | None = None) -> tempfile.TemporaryDirectory:
    """After this, `import comfy` works, with its user folders in a temporary one. The default is the CPU."""
    base = tempfile.TemporaryDirectory()
    if "comfy.model_management" not in sys.modules:
        sys.path.insert(0, str(find_comfyui()))
        from comfy.cli_args import args

        args.cpu = device is None or device.type == "cpu"
        args.base_directory, args.disable_api_nodes = base.name, True
        import comfy.model_management  # noqa: F401
        import utils.install_util  # noqa: F401 (ComfyUI's `nodes` would shadow this package)
    return base
