"""Progress bars, cancelling, releasing memory and logging, through ComfyUI's own means."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import comfy.model_management
import comfy.utils
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...h3.base import memory
from ...h3.base.reporting import Progress

NOTES_EVENT = "h3pack.notes"  # which js/notes.js listens for


class _LiveReport:
    """What the running node has said so far. Each message carries all of it, so a page may join at any time."""

    def __init__(self) -> None:
        self._running: object = None
        self._said: dict[str, object] = {}

    def send(self, **changed: object) -> None:
        running = get_executing_context()
        if running is None:
            return
        if running != self._running:
            self._running = running
            self._said = {"notes": [], "status": None}
        self._said |= changed
        send_to_page(NOTES_EVENT, self._said)


_live_report = _LiveReport()


def log(line: str) -> None:
    logging.info("H3 Pack: %s", line)


def send_to_page(event: str, details: Mapping[str, object]) -> None:
    """Sends an event about the running node to the client that queued it, and to no other user's."""
    running = get_executing_context()
    if running is not None and PromptServer.instance.client_id is not None:
        message = {"node": running.node_id, "prompt_id": running.prompt_id, **details}
        PromptServer.instance.send_sync(event, message, PromptServer.instance.client_id)


def show_notes(lines: Iterable[str]) -> None:
    """Shows the running node's notes so far, each once, until its final notes replace them."""
    _live_report.send(notes=list(dict.fromkeys(lines)))


def show_status(line: str | None) -> None:
    """Shows how far the running node is, in one line that replaces the last. None removes it."""
    _live_report.send(status=line)


def show_on_node(line: str) -> None:
    """Shows a line of text on the running node at once, even on another pack's, which has no notes."""
    if running := get_executing_context():
        PromptServer.instance.send_progress_text(line, running.node_id)


def releasing_memory(stage: str, collects: bool = False) -> AbstractContextManager[None]:
    """Frees cached memory after a stage. Weights stay: ComfyUI moves them when the next stage needs room.

    A garbage collection walks the whole host, so a render's stages leave no tensor for one to find.
    """
    return memory.releasing_memory(stage, comfy.model_management.get_torch_device(), log, collects)


def may_pin() -> bool:
    """Says whether ComfyUI pins RAM. It does not under --disable-pinned-memory."""
    return comfy.model_management.MAX_PINNED_MEMORY > 0


def stop_if_cancelled(*_: object) -> None:
    comfy.model_management.throw_exception_if_processing_interrupted()


def progress_bar() -> Progress:
    bar = comfy.utils.ProgressBar(1)

    def advance(done: int, total: int) -> None:
        stop_if_cancelled()
        bar.update_absolute(done, total)

    return advance
