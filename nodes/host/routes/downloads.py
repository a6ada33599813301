"""The route that sends what H3 Export wrote into a folder as one ZIP file, a piece at a time."""

import asyncio
import os
import re
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, cast
from urllib.parse import quote
from zipfile import ZipFile, ZipInfo

import folder_paths
from aiohttp import web

from ..results import ZIP_ROUTE, files_of

routes = web.RouteTableDef()

_PIECE_BYTES = 1 << 20
_NUMBERED = re.compile(r".*_[0-9]{5,}_(\.\w+)?")  # as `new_output_file` names them


@routes.get(ZIP_ROUTE)
async def download(request: web.Request) -> web.StreamResponse:
    saved = _find(request.query.get("subfolder", ""), request.query.get("filename", ""))
    files = await asyncio.to_thread(files_of, saved)
    disposition = f"attachment; filename*=UTF-8''{quote(saved.name, safe='')}.zip"
    response = web.StreamResponse(
        headers={"Content-Type": "application/zip", "Content-Disposition": disposition}
    )
    await response.prepare(request)
    # Any other error breaks the connection, so that the browser does not take a part for the whole.
    with closing(zipped(files, saved.parent)) as pieces, suppress(ConnectionError):
        while piece := await asyncio.to_thread(next, pieces, b""):
            await response.write(piece)
    return response


def _find(subfolder: str, name: str) -> Path:
    # Not resolved, since many users link a folder of their outputs to another drive.
    root = Path(os.path.abspath(folder_paths.get_output_directory()))  # noqa: PTH100
    path = Path(os.path.abspath(root / subfolder / name))  # noqa: PTH100
    if root not in path.parents or not _NUMBERED.fullmatch(path.name) or not os.path.exists(path):  # noqa: PTH110
        raise web.HTTPNotFound()
    return path


class _Pipe:
    """A file that cannot seek, and holds only what was written since it was last drained."""

    def __init__(self) -> None:
        self._held = bytearray()

    def write(self, data: bytes) -> int:
        self._held += data
        return len(data)

    def flush(self) -> None:
        pass

    def drain(self) -> bytes:
        data, self._held = bytes(self._held), bytearray()
        return data


def zipped(files: Sequence[Path], root: Path) -> Generator[bytes, None, None]:
    """Yields a ZIP file in pieces, none of them empty. It is not compressed, since the media already are."""
    pipe = _Pipe()
    with ZipFile(cast(IO[bytes], pipe), "w") as archive:
        for path in files:
            entry = ZipInfo.from_file(path, path.relative_to(root), strict_timestamps=False)
            with path.open("rb") as source, archive.open(entry, "w") as target:
                while piece := source.read(_PIECE_BYTES):
                    target.write(piece)
                    yield pipe.drain()
    yield pipe.drain()
