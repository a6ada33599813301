"""The route that lists the clips of a latents file, with a picture of each, for js/film_clips.js."""

import asyncio
import base64
from io import BytesIO
from typing import Any

import torch
from aiohttp import web
from comfy.latent_formats import MiniMaxH3Video
from PIL import Image

from ....h3.base.reporting import H3Error
from ....h3.media.film_clips import listing
from ....h3.pipeline.deliver.thumbnails import thumbnails
from ..storage import latents_files

routes = web.RouteTableDef()


@routes.get("/h3pack/film")
async def film(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(_describe, request.query.get("file", "")))


def _describe(name: str) -> dict[str, Any]:
    path = latents_files().get(name)
    if path is None:
        return {"status": "missing"}
    colours = torch.tensor([*MiniMaxH3Video.latent_rgb_factors, MiniMaxH3Video.latent_rgb_factors_bias])
    colours[-1] += 1  # ComfyUI's give -1 to 1
    try:
        outline, pictures = thumbnails(path, colours / 2)
    except H3Error:  # whose message has the server's paths. A run shows it
        return {"status": "damaged"}
    clips = listing(outline)
    for clip, picture in zip(clips, pictures, strict=True):
        clip["picture"] = _data_url(picture)
        if clip["seed"] is not None:  # which can be larger than JavaScript's numbers
            clip["seed"] = str(clip["seed"])
    return {"status": "found", "width": outline.size.width, "height": outline.size.height, "clips": clips}


def _data_url(picture: Image.Image) -> str:
    file = BytesIO()
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
