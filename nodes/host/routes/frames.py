"""The route that gives a frame of a video, for js/paint.js to open in ComfyUI's mask editor.

A browser could not take it from its own player: it decodes no ProRes, and often no HEVC.
"""

import asyncio
from io import BytesIO
from pathlib import Path, PureWindowsPath

import folder_paths
from aiohttp import web

from ....h3.base.reporting import H3Error
from ....h3.media.files import read_media
from ....h3.media.video import Video, survey
from ....h3.request.edit import NAME
from ..watching import log

routes = web.RouteTableDef()


@routes.get("/h3pack/frame")
async def frame(request: web.Request) -> web.Response:
    """Answers with a PNG of the frame at a `time`, in seconds, of a `video` that is named as in Load Video."""
    name = request.query.get("video", "")
    if PureWindowsPath(name).anchor:  # even to resolve a network share's path would contact its host
        raise web.HTTPBadRequest
    try:
        path = Path(folder_paths.get_annotated_filepath(name))
        picture = await asyncio.to_thread(_as_png, path, float(request.query.get("time", 0)))
    except ValueError as error:  # by which ComfyUI also refuses a path outside its folders
        log(str(error))
        raise web.HTTPBadRequest from None
    return web.Response(body=picture, content_type="image/png", headers={"Cache-Control": "no-store"})


def _as_png(path: Path, seconds: float) -> bytes:
    """Reads a video's frame as an edit sees it: upright, and in square pixels."""
    video = read_media(path, NAME)
    if not isinstance(video, Video):
        raise H3Error(f"{NAME} has no moving picture. Connect a video.")
    picture, _ = survey(video.trimmed(seconds), 1)
    file = BytesIO()
    picture.image.convert("RGB").save(file, "PNG", compress_level=3)  # transparency would pass for paint
    return file.getvalue()
