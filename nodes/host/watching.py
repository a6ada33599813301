"""Progress and cancelling, the host's way."""

import comfy.model_management
import comfy.utils

from ...h3.progress import Progress


def stop_if_cancelled(*_: object) -> None:
    comfy.model_management.throw_exception_if_processing_interrupted()


def progress_bar() -> Progress:
    bar = comfy.utils.ProgressBar(1)

    def advance(done: int, total: int) -> None:
        stop_if_cancelled()
        bar.update_absolute(done, total)

    return advance
