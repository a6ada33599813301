"""Running one of our functions in a child process, which reports to its parent and never outlives it."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple

import psutil

from ..base.errors import H3Error
from ..base.progress import Event, Reporter

# Imports the pack from its folder, whatever that is called, and nothing from the working directory.
_START = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib import import_module, util
spec = util.spec_from_file_location("comfyui_h3", sys.argv[1])
sys.modules[spec.name] = pack = util.module_from_spec(spec)
spec.loader.exec_module(pack)
import_module("comfyui_h3.h3.distributed.child").serve(*sys.argv[2:])
"""
_MARK = "h3pack-event "
_TICK_SECONDS = 0.2
_LAST_LINES = 12


class Call(NamedTuple):
    """The function and argument that a child process runs. They travel as names and JSON, never as a pickle."""

    function: Callable[[Reporter, Any], object]  # defined at the top of a module of the core
    argument: object


def run_in_child(call: Call, variables: Mapping[str, str] | None = None) -> Generator[Event | None, None, None]:
    """Runs a call in a child process and yields its events.

    It yields None while the child is quiet, so that the caller can cancel by closing the generator.
    """
    pack = Path(__file__).parents[2] / "__init__.py"
    flags = ["-s"] if sys.flags.no_user_site else []  # as ComfyUI's portable build runs
    module = call.function.__module__.rpartition(".h3.")[2]
    task = str(os.getpid()), module, call.function.__name__, json.dumps(call.argument, default=os.fspath)
    command = [sys.executable, *flags, "-X", "utf8", "-c", _START, str(pack), *task]
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **(variables or {})},
    )
    events: SimpleQueue[list[Any]] = SimpleQueue()
    reader = threading.Thread(target=_read, args=(child.stdout, events), daemon=True)
    last: deque[str] = deque(maxlen=_LAST_LINES)
    try:
        reader.start()
        while reader.is_alive() or not events.empty():
            try:
                kind, text, *counts = events.get(timeout=_TICK_SECONDS)
            except Empty:
                yield None
                continue
            if kind == "error":
                raise H3Error(text)
            if kind == "done":
                return
            if kind == "log":
                last.append(text)
            yield Event(kind, text, *counts)
        raise H3Error(
            f"A process of H3 Pack ended unexpectedly, with status {child.wait()}. If the system ended it, "
            "it was probably short of memory. Its last lines were:\n" + "\n".join(last)
        )
    finally:
        child.kill()
        child.wait()


def _read(output: IO[bytes], events: SimpleQueue[list[Any]]) -> None:
    with output:
        for line in output:
            # Libraries write to the same pipe, and may leave a line unfinished.
            text, _, event = line.decode(errors="replace").partition(_MARK)
            if text.strip():
                events.put(["log", text.rstrip()])
            with suppress(ValueError):
                events.put(json.loads(event))


def serve(parent: str, module: str, function: str, argument: str) -> None:
    """Runs the named function inside the child process, and sends its events and outcome to the parent."""
    threading.Thread(target=end_with, args=(psutil.Process(int(parent)),), daemon=True).start()
    try:
        getattr(import_module(f"..{module}", __package__), function)(Reporter(_send), json.loads(argument))
        _send(("done", ""))
    except H3Error as error:
        _send(("error", str(error)))


def end_with(parent: psutil.Process) -> None:
    """Exits this process once its parent has gone.

    It polls: on Windows, a thread that waits on a pipe can block the loading of libraries.
    """
    with suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_TICK_SECONDS)
    os._exit(1)


def _send(event: tuple[object, ...]) -> None:
    sys.stdout.write(f"{_MARK}{json.dumps(event)}\n")
    sys.stdout.flush()
