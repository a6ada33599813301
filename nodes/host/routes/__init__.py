"""The pack's HTTP routes, all under /h3pack. Each module here has an aiohttp `RouteTableDef` named `routes`."""

import importlib
import pkgutil

from server import PromptServer


def add_routes() -> None:
    """Adds every module's routes to ComfyUI's server, which also serves each under /api."""
    for found in pkgutil.iter_modules(__path__):
        for route in importlib.import_module(f"{__name__}.{found.name}").routes:
            PromptServer.instance.routes.route(route.method, route.path, **route.kwargs)(route.handler)
