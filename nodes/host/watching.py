"""Progress bars, cancelling, releasing memory and logging, through ComfyUI's own means."""

import logging
from contextlib import AbstractContextManager

import comfy.model_management
import comfy.utils
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...h3.base import memory
from ...h3.base.reporting import Progress


def log(line: str) -> None:
    logging.info("H3 Pack: %s", line)


def show_on_node(line: str) -> None:
    """Shows a line of text on the running node at once. Its notes appear only when it ends."""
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
