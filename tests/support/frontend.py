"""The pack's scripts, and just enough of an API for ComfyUI's real frontend to start without ComfyUI."""

import json
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

SCRIPTS = Path(__file__).resolve().parents[2] / "js"
PROMPT_ID = "the job"
_MOUNT = "/extensions/ComfyUI-H3-Pack"

# What the scripts rely on in H3 Shot's definition. A host test holds it to the live server's.
SHOT_INPUTS = {
    "required": {
        "num_frames": [
            "INT",
            {"default": 124, "min": 5, "max": 1450, "step": 17, "fps": 24, "trained": [107, 362]},
        ]
    },
    "optional": {
        "allow_untrained_length": ["BOOLEAN", {"default": False}],
        "length_from_soundtrack": ["BOOLEAN", {"default": False}],
    },
}


def _definition(name, inputs, outputs=()):
    names = dict.fromkeys(("name", "display_name", "description", "category", "python_module"), name)
    return names | {"input": inputs, "output": outputs, "output_name": outputs, "output_node": False}


def _taking(**inputs):
    return {"required": inputs}


_DEFINITIONS = (
    _definition("H3PackShot", SHOT_INPUTS, ["SHOT"]),
    _definition("H3PackOther", _taking(num_frames=SHOT_INPUTS["required"]["num_frames"])),
    _definition("H3PackSide", _taking(width=["INT", {"default": 0, "min": 0, "max": 8192, "step": 32}])),
    _definition("H3PackStep", _taking(frame=["INT", {"default": 0}], shot=["SHOT", {}]), ["SHOT"]),
    _definition("H3PackSave", _taking(filename_prefix=["STRING", {}])),
    _definition("Stranger", _taking(num_frames=["INT", {"default": 124}]), ["INT"]),
)
_API = {
    "users": {"storage": "server", "migrated": True},
    "object_info": {definition["name"]: definition for definition in _DEFINITIONS},
    "extensions": [f"{_MOUNT}/{path.name}" for path in sorted(SCRIPTS.glob("*.js"))],
    "system_stats": {"system": {"os": "posix", "argv": []}, "devices": []},
    "userdata": [],
    "i18n": {},
}


class _Handler(SimpleHTTPRequestHandler):
    extensions_map: ClassVar = {".js": "text/javascript"}  # Windows' registry may say otherwise

    def do_GET(self):
        name = urlsplit(self.path).path.removeprefix("/api/")
        if name in _API:
            return self._answer(_API[name])
        self.directory, self.path = str(SCRIPTS), self.path.removeprefix(_MOUNT)
        return super().do_GET()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._answer(json.loads(body) if "/h3pack/messages" in self.path else {"prompt_id": PROMPT_ID})

    def _answer(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serve_frontend():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
