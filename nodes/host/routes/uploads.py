"""The route that ends a folder's upload.

Its files arrive one by one through ComfyUI's own route, in the temporary folder. Only the whole folder moves to
the input folder, under a free name, so no dataset is ever half there or mixed with an older one.
"""

import asyncio
import re
import shutil
from pathlib import Path, PureWindowsPath

import folder_paths
from aiohttp import web

from ....h3.base.reporting import H3Error
from ....h3.base.writing import free_name, move
from ..training import input_folder

routes = web.RouteTableDef()

_DRAFT = re.compile("h3pack_upload_[0-9a-f]{32}")
_one_at_a_time = asyncio.Lock()  # or two folders could be given the same free name


@routes.post("/h3pack/folder")
async def finish_upload(request: web.Request) -> web.Response:
    draft_name, name = request.query.get("draft", ""), request.query.get("name", "")
    is_plain_name = PureWindowsPath(name).name == name and name.strip(". ") and min(name) >= " "
    draft = Path(folder_paths.get_temp_directory(), draft_name)
    if not (_DRAFT.fullmatch(draft_name) and is_plain_name and draft.is_dir()):
        raise web.HTTPBadRequest()
    try:
        async with _one_at_a_time:
            folder = await asyncio.to_thread(_place, draft, name)
    except (OSError, H3Error) as error:
        raise web.HTTPInternalServerError(text=getattr(error, "strerror", None)) from error
    return web.json_response({"name": folder.name})


def _place(draft: Path, name: str) -> Path:
    arrived = input_folder() / f".{draft.name}"
    try:
        shutil.move(draft, arrived)  # a copy, where the two folders lie on different drives
        folder = free_name(input_folder() / name)
        move(arrived, folder)
    finally:
        shutil.rmtree(arrived, ignore_errors=True)
    return folder
