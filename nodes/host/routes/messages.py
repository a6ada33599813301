"""The route that puts notes and refusals into the language of the page that shows them."""

import asyncio

from aiohttp import web

from ....h3.base.translation import ENGLISH, catalogue_of, languages

MOST_MESSAGES = 200  # js/translating.js sends no more at a time

routes = web.RouteTableDef()


@routes.post("/h3pack/messages")
async def translate(request: web.Request) -> web.Response:
    """Answers a list of English messages with the same list in `?language=`, or in English if we lack that."""
    try:
        messages = await request.json()
    except ValueError:
        messages = None
    is_texts = isinstance(messages, list) and all(isinstance(message, str) for message in messages)
    if not is_texts or len(messages) > MOST_MESSAGES:
        raise web.HTTPBadRequest(text=f"Send a JSON list of at most {MOST_MESSAGES} texts.")
    language = request.query.get("language", ENGLISH)
    return web.json_response(await asyncio.to_thread(_translated, messages, language))


def _translated(messages: list[str], language: str) -> list[str]:
    catalogue = catalogue_of(language if language in languages() else ENGLISH)
    return [catalogue.translate(message) for message in messages]
