"""Stock ComfyUI, for the benchmarks that run beside it. It is found as the tests find it."""

import tempfile
from functools import cache

from comfyui_h3.tests.support.host import find_comfyui, import_comfyui


def has_comfyui() -> bool:
    return find_comfyui() is not None


@cache  # which also keeps the folder until the process ends
def load_comfyui() -> tempfile.TemporaryDirectory:
    """After this, `import comfy` works, on the CPU and with its user folders in a temporary one."""
    base = tempfile.TemporaryDirectory()
    import_comfyui(base.name)
    return base
