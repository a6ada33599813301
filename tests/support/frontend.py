"""ComfyUI's real frontend and the pack's scripts, on just enough of an API to start without ComfyUI."""

import json
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

SCRIPTS = Path(__file__).resolve().parents[2] / "js"
_MOUNT = "/extensions/ComfyUI-H3-Pack"

# What the scripts rely on in H3 Shot's definition. A host test holds it to the live server's.
SHOT_INPUTS = {
    "required": {
        "num_frames": [
            "INT",
            {"default": 124, "min": 5, "max": 1450, "step": 17, "fps": 24, "trained": [107, 362]},
        ]
    },
    "optional": {"allow_untrained_length": ["BOOLEAN", {"default": False}]},
}


def _definition(name, inputs, outputs=()):
    names = dict.fromkeys(("name", "display_name", "description", "category", "python_module"), name)
    return names | {"input": inputs, "output": outputs, "output_name": outputs, "output_node": False}


_PLAIN_COUNT = {"required": {"num_frames": ["INT", {"default": 124}]}}
_DEFINITIONS = (
    _definition("H3PackShot", SHOT_INPUTS),
    _definition("H3PackOther", _PLAIN_COUNT),
    _definition("Stranger", _PLAIN_COUNT, ["INT"]),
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
        is_ours = self.path.startswith(_MOUNT)
        self.directory = str(SCRIPTS if is_ours else files("comfyui_frontend_package") / "static")
        self.path = self.path.removeprefix(_MOUNT)
        return super().do_GET()

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._answer({})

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
