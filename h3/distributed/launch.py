"""Running one piece of work on several ranks: those of a crew on this machine, or those of torchrun."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from ..base.reporting import FAILED, INTERRUPTED, USER_ERROR, Callback, Cancelled, H3Error, RankLost, Reporter
from ..base.stopping import exit_now
from .crew import Answer, Crew, Message, end_with, read_message, to_bytes
from .rank_info import ALONE, RankInfo

if TYPE_CHECKING:
    from .ranks import Ranks

_GRACE_SECONDS = 10  # for another process to speak, before this one ends
_BLAME_SECONDS = 2  # for the heartbeat to find that an error came only from losing another rank

Result = dict[str, Any]  # as JSON values
Work = Callable[["Ranks"], Result]
# Makes every check that needs no other rank, and gives the work that is left.
Prepare = Callable[[RankInfo, Reporter], Work]


class TorchrunTeam:
    """A group of processes that torchrun started, behind the interface of our own worker pool.

    The first asks, and the others `follow`.
    """

    joined = is_running = True

    def __init__(self, ranks: "Ranks", answer: Answer) -> None:
        self._ranks, self._answer, self.count = ranks, answer, ranks.count

    def run(
        self, messages: Sequence[Message], tell: Callback, stop_if_cancelled: Callable[[], None] = lambda: None
    ) -> list[Message]:
        """Sends each rank its message from the first, and returns their replies there."""
        return [read_message(BytesIO(reply)) or {} for reply in self._turn(messages, Reporter(tell))]

    def follow(self, reporter: Reporter) -> None:
        """Serves the first process's messages in another process of a torchrun job, until `dismiss`."""
        while self._turn([{}] * self.count, reporter):
            pass

    def dismiss(self) -> None:
        self._turn([{}] * self.count, Reporter())

    def stop(self) -> None:
        """Does nothing: torchrun owns these processes, and an error reaches them at their next barrier."""

    def _turn(self, messages: Sequence[Message], reporter: Reporter) -> list[bytes]:
        """Sends each worker process its message from the first, and collects the replies.

        An empty message gets no reply.
        """
        message = read_message(BytesIO(self._ranks.post([to_bytes(each) for each in messages])[0]))
        if not message:
            return []
        reply = to_bytes(self._answer(reporter, message))
        return self._ranks.post([reply] + [b""] * (self.count - 1))


Team = Crew | TorchrunTeam  # ranks that answer a pipeline's messages


def run_here(count: int, reporter: Reporter, prepare: Prepare) -> Result:
    """Does the work in this process: alone, or as one of torchrun's ranks, of which only the first returns."""
    info = RankInfo.under_torchrun()
    if info is None:
        work = prepare(ALONE, reporter)  # first, so that a mistake need not wait for torch
        from .ranks import Ranks

        return work(Ranks())
    if count > 1:
        raise H3Error(f"torchrun starts the ranks itself, so leave out --devices {count}.")
    result = _run_under_torchrun(info, reporter, prepare)
    if info.rank:
        exit_now(0)  # gloo's threads can abort an interpreter that shuts down, and the first rank would wait
    return result


def run_as_worker(info: RankInfo, reporter: Reporter, prepare: Prepare) -> Result:
    """Does the work as one process of a multi-GPU run, whose parent ends them all if one is lost."""
    from .joining import meet
    from .ranks import Disconnected

    try:
        return _run_together(meet(info), reporter, prepare)
    except Disconnected:
        time.sleep(_GRACE_SECONDS)  # so that the parent sees which rank really failed
        raise


def leave_refusal_to_first() -> None:
    """Under torchrun, exits silently on all but a machine's first rank: one message is enough."""
    info = RankInfo.under_torchrun()
    if info is not None and info.local_rank:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            time.sleep(_GRACE_SECONDS)
        raise SystemExit(USER_ERROR)


def _run_together(ranks: "Ranks", reporter: Reporter, prepare: Prepare) -> Result:
    """Does the work on ranks that have met. The first rank also reports the notes that only others made."""
    reporter = reporter if ranks.is_first else Reporter()
    with ranks.together():
        result = prepare(ranks.info, reporter)(ranks)
        told = set(reporter.notes)
        for rank, notes in enumerate(ranks.gather(reporter.notes)):
            for line in notes:
                if line not in told:
                    told.add(line)
                    reporter.note(f"On rank {rank}: {line}")
    return result


def _run_under_torchrun(info: RankInfo, reporter: Reporter, prepare: Prepare) -> Result:
    from .joining import joined

    done, once = threading.Event(), threading.RLock()  # a signal's handler may interrupt the lock's holder

    def leave(status: int, message: str, speaks: bool = info.local_rank == 0) -> NoReturn:
        """Ends the process from any thread, without waiting for ranks that may never answer."""
        with once:
            done.set()
            try:
                if speaks:
                    print(f"\n{message}", file=sys.stderr, flush=True)
            finally:
                exit_now(status)

    def on_loss(cause: str) -> NoReturn:
        leave(FAILED, f"h3: {RankLost(cause)}")

    def on_terminate(*_: object) -> None:
        if not done.is_set():  # else it is about to say how the job ended
            on_loss("torchrun ended it, and says why below.")

    # torchrun leaves its ranks behind if it is killed.
    threading.Thread(target=end_with, args=(psutil.Process().parent(),), daemon=True).start()
    signal.signal(signal.SIGTERM, on_terminate)
    try:
        with joined(info, on_loss, done) as ranks:
            return _run_together(ranks, reporter, prepare)
    except H3Error:
        raise
    except (KeyboardInterrupt, Cancelled):
        leave(INTERRUPTED, "h3: interrupted.")
    except Exception:
        time.sleep(_BLAME_SECONDS)
        leave(FAILED, traceback.format_exc(), speaks=True)
