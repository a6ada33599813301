"""The ComfyUI nodes. Each module lists its own in `NODES`. Workflows depend on their inputs: only append."""

import importlib
import pkgutil

from comfy_api.latest import ComfyExtension, io

from .host.version import check_host


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        check_host()  # the host logs the error as one line, and starts without the pack
        modules = (
            importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
        )
        return [node for module in modules for node in getattr(module, "NODES", ())]
