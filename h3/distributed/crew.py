"""A pool of worker processes, one for each device, and the messages that pass to and from them."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

import numpy as np
import psutil

from ..base.reporting import FAILED, Callback, Event, H3Error, OutOfMemory, RankLost, Reporter
from ..base.stopping import SAVE_SECONDS, exit_now, uninterrupted
from .rank_info import WORKER_VARIABLE

# JSON values, and any bytes under `BLOB`. Nothing travels as a pickle.
Message = dict[str, Any]
BLOB = "blob"
# A function at the top of a module of the core, which gives the reply to a message.
Answer = Callable[[Reporter, Any], Message]

# Imports the pack from its folder, whatever that is called, and nothing from the working directory.
_START = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib import import_module, util
spec = util.spec_from_file_location("comfyui_h3", sys.argv[1])
sys.modules[spec.name] = pack = util.module_from_spec(spec)
spec.loader.exec_module(pack)
import_module("comfyui_h3.h3.distributed.crew").serve(*sys.argv[2:])
"""
_MARK = b"h3pack-message "
# Names a path that appears when the child is to save and end. On Windows, no signal could tell it.
_STOP_VARIABLE = "H3_STOP_SIGN"
_TICK_SECONDS = 0.2
_CANCEL_SECONDS = 0.1
_EXIT_SECONDS = 5
_LAST_LINES = 12


def to_bytes(message: Message) -> bytes:
    """Encodes a message for another process, as a line of JSON and then its blob."""
    blob = message.get(BLOB, b"")
    return b"".join([_MARK, json.dumps(message | {BLOB: len(blob)}, default=_plain).encode(), b"\n", blob])


def read_message(stream: IO[bytes]) -> Message | None:
    """Reads the next message from a stream, or None if that ends first."""
    for line in stream:
        _, _, fields = line.partition(_MARK)  # Python's start-up may print, before the stream is ours alone
        if fields.endswith(b"\n"):
            message = json.loads(fields)
            size = message.pop(BLOB)
            blob = stream.read(size)
            if len(blob) < size:
                return None
            return message | {BLOB: blob} if size else message
    return None


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


class ChildEnded(H3Error):
    """The error that a child process has ended without being told to."""


class Child:
    """The parent's end of a child process. Its threads call `hear` with each event, reply and error."""

    def __init__(
        self,
        answer: Answer,
        variables: Mapping[str, str],
        hear: Callable[["Child", Event | Message | H3Error], None],
    ) -> None:
        pack = Path(__file__).parents[2] / "__init__.py"
        flags = ["-s"] if sys.flags.no_user_site else []  # as ComfyUI's portable build runs
        task = str(os.getpid()), answer.__module__.rpartition(".h3.")[2], answer.__name__
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-X", "utf8", "-c", _START, str(pack), *task],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **variables},
        )
        self._hear, self._writing = hear, threading.Lock()
        self.is_heard_out = threading.Event()  # it has ended, and `hear` has had all that it said
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._printed = threading.Thread(target=self._read_lines, daemon=True)
        self._printed.start()
        threading.Thread(target=self._read_messages, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Message) -> None:
        """Sends the child a message, without waiting for it to start up and read."""
        threading.Thread(target=self._write, args=(to_bytes(message),), daemon=True).start()

    def stop(self) -> None:
        """Ends the child and all that it started. In a Windows venv, the child is only Python's launcher."""
        family: list[psutil.Process] = []
        with suppress(psutil.Error):
            if self.is_alive:
                family = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        psutil.wait_procs(family, _EXIT_SECONDS)  # so that their GPUs' memory is free

    def _write(self, content: bytes) -> None:
        assert self._process.stdin is not None
        with self._writing, suppress(OSError, ValueError):  # it has ended, which the reader reports
            self._process.stdin.write(content)
            self._process.stdin.flush()

    def _read_lines(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as printed:
            for line in printed:
                if text := line.decode(errors="replace").rstrip():
                    self._last_lines.append(text)
                    self._hear(self, Event("log", text))

    def _read_messages(self) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        with self._process.stdout as messages:
            try:
                while (message := read_message(messages)) is not None:
                    self._hear(self, _heard(message))
            except (ValueError, MemoryError) as error:  # the rest of what it says cannot be read either
                self._last_lines.append(repr(error))
                self._process.kill()
        status = self._process.wait()
        self._printed.join(_TICK_SECONDS)  # a program that it started may still hold that pipe
        with self._writing, suppress(OSError):
            self._process.stdin.close()
        ending = (
            f"A process of H3 Pack ended unexpectedly, with status {status}. If the system ended it, it was "
            "probably short of memory. Its last lines were:"
        )
        self._hear(self, ChildEnded("\n".join([ending, *tuple(self._last_lines)])))
        self.is_heard_out.set()


def _heard(message: Message) -> Event | Message | H3Error:
    if "error" in message:
        return (OutOfMemory if message["is_memory"] else H3Error)(message["error"])
    if "event" not in message:
        return message
    event = Event(*message["event"])
    return event if event.preview is None else event._replace(preview=np.array(event.preview, np.uint8))


def serve(parent: str, module: str, function: str) -> None:
    """Runs inside the child process, and answers each of the parent's messages with the named function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    threading.Thread(target=end_with, args=(psutil.Process(int(parent)),), daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that what libraries print cannot land inside a message
    sys.stdout = sys.stderr

    def send(message: Message) -> None:
        replies.write(to_bytes(message))
        replies.flush()

    answer: Answer = getattr(import_module(f"..{module}", __package__), function)
    while (message := read_message(sys.stdin.buffer)) is not None:
        try:
            send(answer(Reporter(lambda event: send({"event": event})), message))
        except H3Error as error:
            send({"error": str(error), "is_memory": isinstance(error, OutOfMemory)})
        except (Exception, SystemExit):  # the GPU may be spoilt, and an orderly exit could wait for other ranks
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(FAILED)


def end_with(parent: psutil.Process) -> None:
    """Exits this process once its parent has gone or has asked it to, after saving any work.

    It polls: on Windows, a thread that waits on a pipe can block the loading of libraries.
    """
    stop_sign = os.environ.get(_STOP_VARIABLE)
    with suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            if stop_sign and Path(stop_sign).exists():
                break
            time.sleep(_TICK_SECONDS)
    exit_now(FAILED)


class Crew:
    """A pool of worker processes, one for each device.

    Each starts at its first message, and answers them all with `answer`. `joined` ranks form a process group,
    and work on one thing together. Otherwise each works alone. If the first rank `saves` its work when it is
    stopped, it is given the time to.
    """

    def __init__(
        self,
        answer: Answer,
        count: int,
        joined: bool = False,
        variables: Mapping[str, str] | None = None,
        saves: bool = False,
    ) -> None:
        self.count, self.joined = count, joined
        self._answer, self._variables = answer, dict(variables or {})
        self._stop_sign: Path | None = None
        if saves:
            self._stop_sign = Path(tempfile.gettempdir(), f"h3-stop-{secrets.token_hex(8)}")
            self._variables[_STOP_VARIABLE] = str(self._stop_sign)
        self._children: dict[int, Child] = {}
        self._meetings: list[Path] = []  # the folder in which joined ranks find each other, while they run
        self._heard: SimpleQueue[tuple[int, Child, Event | Message | H3Error]] = SimpleQueue()
        weakref.finalize(self, _stop, self._children, self._meetings, self._stop_sign)

    @property
    def is_running(self) -> bool:
        return len(self._children) == self.count and all(child.is_alive for child in self._children.values())

    def run(
        self, messages: Sequence[Message], tell: Callback, stop_if_cancelled: Callable[[], None] = lambda: None
    ) -> list[Message]:
        """Sends each rank its message, and returns their replies. The first rank's events go to `tell`.

        Any rank's error is raised here, and stops them all, as a cancel does.
        """
        if not self.is_running:  # one may have ended while they were idle
            self.stop()
        replies: dict[int, Message] = {}
        try:
            for rank, message in enumerate(messages):
                self.send(rank, message)
            while len(replies) < len(messages):
                rank, heard = self.receive(stop_if_cancelled)
                if isinstance(heard, ChildEnded) and self.count > 1:
                    raise RankLost(f"on rank {rank}. {heard}")
                if isinstance(heard, H3Error):
                    raise heard
                if not isinstance(heard, Event):
                    replies[rank] = heard
                elif rank == 0:
                    tell(heard)
        except BaseException:
            _stop(self._children, self._meetings, self._stop_sign, lambda: self._pass_on_lines(tell))
            raise
        return [replies[rank] for rank in range(len(messages))]

    def send(self, rank: int, message: Message) -> None:
        """Sends one rank a message, and first starts its process if it has none."""
        if rank not in self._children or not self._children[rank].is_alive:
            heard = self._heard  # and not `self`, which the child's threads would keep alive
            self._children[rank] = Child(
                self._answer, self._variables_of(rank), lambda child, said: heard.put((rank, child, said))
            )
        self._children[rank].send(message)

    def receive(self, stop_if_cancelled: Callable[[], None]) -> tuple[int, Event | Message | H3Error]:
        """Waits for the next event, reply or error of any rank, and returns it with the rank's number."""
        while True:
            stop_if_cancelled()
            try:
                rank, child, heard = self._heard.get(timeout=_CANCEL_SECONDS)
            except Empty:
                continue
            if self._children.get(rank) is child:  # else it is from a process that was stopped or replaced
                return rank, heard

    def stop(self) -> None:
        """Ends the ranks' processes, and waits until all have gone. The next message starts them again."""
        _stop(self._children, self._meetings, self._stop_sign)

    def _pass_on_lines(self, tell: Callback) -> None:
        """Passes on the first worker's messages while it saves its work, and ignores errors from `tell`.

        A `tell` that raises may be the cause of the stop.
        """
        while not self._heard.empty():
            rank, _, heard = self._heard.get()
            if rank == 0 and isinstance(heard, Event) and heard.kind != "progress":
                with suppress(BaseException):
                    tell(heard)

    def _variables_of(self, rank: int) -> dict[str, str]:
        if self.count == 1:
            return dict(self._variables)
        place: list[object] = [0, 1, rank, self.count]
        if self.joined:
            if not self._meetings:
                # On Windows, PyTorch may not open the file under a user name that is not ASCII.
                folder = None if tempfile.gettempdir().isascii() else os.environ.get("PUBLIC")
                self._meetings.append(Path(tempfile.mkdtemp(prefix="h3-ranks-", dir=folder)))
            place = [rank, self.count, rank, self.count, str(self._meetings[0] / "meeting")]
        cores = os.environ.get("OMP_NUM_THREADS", "")
        whole = int(cores) if cores.isdecimal() else psutil.cpu_count(logical=False) or 1
        threads = str(max(1, whole // self.count))
        return {**self._variables, WORKER_VARIABLE: json.dumps(place), "OMP_NUM_THREADS": threads}


def _stop(
    children: dict[int, Child],
    meetings: list[Path],
    stop_sign: Path | None,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    try:
        if stop_sign is not None and 0 in children:
            _let_save(children[0], stop_sign, meanwhile)
    finally:
        while children:
            children.popitem()[1].stop()
        while meetings:
            shutil.rmtree(meetings.pop(), ignore_errors=True)


def _let_save(child: Child, stop_sign: Path, meanwhile: Callable[[], None]) -> None:
    """Asks a child to save its work and end, and waits for that."""
    deadline = time.monotonic() + SAVE_SECONDS
    with uninterrupted(), suppress(OSError):
        stop_sign.mkdir(exist_ok=True)
        while not child.is_heard_out.wait(_CANCEL_SECONDS) and time.monotonic() < deadline:
            meanwhile()
        meanwhile()
        stop_sign.rmdir()
