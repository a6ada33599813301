"""Saving work when it is stopped: by an error, a cancel, a signal, or a thread that must end the process."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

SAVE_SECONDS = 120  # for a last save, which a stuck GPU would never finish
# A kill, a closed terminal, and Ctrl-Break on Windows.
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]

_last_saves: list[Callable[[], None]] = []


@contextmanager
def saving_if_stopped(save: Callable[[], None]) -> Iterator[None]:
    """Calls `save` if the block raises, or if any thread calls `exit_now` meanwhile."""
    _last_saves.append(save)
    try:
        yield
    except BaseException:
        save()
        raise
    finally:
        _last_saves.remove(save)


def exit_now(status: int) -> NoReturn:
    """Ends the process from any thread, once its work is saved. The main thread may be stuck."""
    try:
        threading.Timer(SAVE_SECONDS, os._exit, [status]).start()
        for save in list(_last_saves):
            save()
    finally:
        os._exit(status)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Raises `SystemExit` for the signals that would end the process on the spot, so that it can save."""

    def leave(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    with _handling([each for each in _ENDING_SIGNALS if signal.getsignal(each) is signal.SIG_DFL], leave):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C and the signals that end a process back until the block is over."""
    held: list[int] = []
    # A handler that was not set from Python could not be put back.
    numbers = [each for each in (signal.SIGINT, *_ENDING_SIGNALS) if signal.getsignal(each) is not None]
    try:
        with _handling(numbers, lambda number, frame: held.append(number)):
            yield
    finally:
        for number in dict.fromkeys(held):
            signal.raise_signal(number)


@contextmanager
def _handling(numbers: list[int], handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Sets a handler for some signals during a block. Only the main thread gets signals, or may do so."""

    def restore(number: int, earlier: Any) -> None:
        if signal.getsignal(number) is handler:  # else the block has set one that is meant to stay
            signal.signal(number, earlier)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(restore, number, signal.signal(number, handler))
        yield
