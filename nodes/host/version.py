"""Checking that this ComfyUI is recent enough. The module imports nothing that an old one lacks."""

import comfyui_version
from packaging.version import Version

from ...h3.base.reporting import H3Error

OLDEST = "0.33.0"


def check_host() -> None:
    if Version(comfyui_version.__version__) < Version(OLDEST):
        raise H3Error(
            f"H3 Pack needs ComfyUI {OLDEST} or later, and this is {comfyui_version.__version__}. "
            "Update ComfyUI."
        )
