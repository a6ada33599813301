"""An `h3` command in a process of its own, which reports to its parent and never outlives it."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

import psutil

from ..errors import H3Error
from ..progress import Progress
from .console import Console
from .parser import parse

# Imports the pack from its folder, whatever that is called, and nothing from the working directory.
_START = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib import import_module, util
spec = util.spec_from_file_location("comfyui_h3", sys.argv[1])
sys.modules[spec.name] = pack = util.module_from_spec(spec)
spec.loader.exec_module(pack)
import_module("comfyui_h3.h3.cli.child").serve(int(sys.argv[2]), sys.argv[3:])
"""
_MARK = "h3pack-event "
_TICK_SECONDS = 0.2
_LAST_LINES = 12

# A kind and its value: "progress" [done, total], "note" and "log" a line, "result" the command's, "tick" None.
Event = tuple[str, Any]


def run_in_child(arguments: Sequence[str]) -> Generator[Event, None, None]:
    """Ticks while the child is quiet, so that the caller can cancel. Closing the generator ends the child."""
    pack = Path(__file__).parents[2] / "__init__.py"
    flags = ["-s"] * sys.flags.no_user_site  # as ComfyUI's portable build runs
    command = [sys.executable, *flags, "-X", "utf8", "-c", _START, str(pack), str(os.getpid()), *arguments]
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    events: SimpleQueue[Event] = SimpleQueue()
    reader = threading.Thread(target=_read, args=(child.stdout, events), daemon=True)
    last: deque[str] = deque(maxlen=_LAST_LINES)
    try:
        reader.start()
        while reader.is_alive() or not events.empty():
            try:
                kind, value = events.get(timeout=_TICK_SECONDS)
            except Empty:
                kind, value = "tick", None
            if kind == "error":
                raise H3Error(value)
            if kind == "log":
                last.append(value)
            yield kind, value
            if kind == "result":
                return
        raise H3Error(
            f"`h3 {arguments[0]}` ended unexpectedly, with status {child.wait()}. If the system ended it, "
            "it was probably short of memory. Its last lines were:\n" + "\n".join(last)
        )
    finally:
        child.kill()
        child.wait()


def _read(output: IO[bytes], events: SimpleQueue[Event]) -> None:
    with output:
        for line in output:
            # Libraries write to the same pipe, and may leave a line unfinished.
            text, _, event = line.decode(errors="replace").partition(_MARK)
            if text.strip():
                events.put(("log", text.rstrip()))
            with suppress(ValueError):
                events.put(tuple(json.loads(event)))


def serve(parent: int, arguments: Sequence[str]) -> None:
    """The child's side."""
    threading.Thread(target=end_with, args=(psutil.Process(parent),), daemon=True).start()
    try:
        options = parse(arguments)
        _send("result", options.run(options, _Reporter()))
    except H3Error as error:
        _send("error", str(error))


def end_with(parent: psutil.Process) -> None:
    """By polling: on Windows, a thread that waits on a pipe can block the loading of libraries."""
    with suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_TICK_SECONDS)
    os._exit(1)


class _Reporter(Console):
    def say(self, line: str) -> None:
        _send("log", line)

    def note(self, line: str) -> None:
        _send("note", line)

    def watch(self, stage: str) -> Progress:
        return lambda done, total: _send("progress", [done, total])


def _send(kind: str, value: object) -> None:
    sys.stdout.write(f"{_MARK}{json.dumps([kind, value])}\n")
    sys.stdout.flush()
