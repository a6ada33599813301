"""Whether this ComfyUI is recent enough. It imports nothing that an old one lacks."""

import comfyui_version

from ...h3.errors import H3Error
from ...h3.versions import is_older

OLDEST = "0.33.0"


def check_host() -> None:
    if is_older(comfyui_version.__version__, OLDEST):
        raise H3Error(
            f"H3 Pack needs ComfyUI {OLDEST} or later, and this is {comfyui_version.__version__}. "
            "Update ComfyUI."
        )
