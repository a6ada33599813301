"""The ComfyUI nodes. Saved workflows depend on the order of their inputs, so only ever append."""

import importlib
import pkgutil
from inspect import getmembers, isclass

from comfy_api.latest import ComfyExtension, io

from .host.routes import add_routes
from .host.version import check_host


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        check_host()  # the host logs the error as one line, and starts without the pack
        add_routes()
        nodes = []
        for found in pkgutil.iter_modules(__path__):
            module = importlib.import_module(f"{__name__}.{found.name}")
            own = [kind for _, kind in getmembers(module, isclass) if kind.__module__ == module.__name__]
            nodes += [kind for kind in own if issubclass(kind, io.ComfyNode)]
        return nodes
