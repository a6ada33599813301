"""Importing a real ComfyUI into the test's own process."""

import sys

import pytest

from comfyui_h3.harness.peers import find_comfyui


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
