"""Whether this ComfyUI is recent enough. It imports nothing that an old one lacks."""

import re

import comfyui_version

from ...h3.errors import H3Error

OLDEST = "0.33.0"


def check_host() -> None:
    if _numbers(comfyui_version.__version__) < _numbers(OLDEST):
        raise H3Error(
            f"H3 Pack needs ComfyUI {OLDEST} or later, and this is {comfyui_version.__version__}. "
            "Update ComfyUI."
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
