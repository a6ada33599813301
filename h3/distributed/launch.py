"""Running work on several ranks: as one of torchrun's, or as the first of `--devices N`."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from ..base.errors import INTERRUPTED, USER_ERROR, H3Error
from ..base.progress import Reporter
from .child import Call, end_with
from .rank_info import MOST_DEVICES, RankInfo
from .workers import Workers

if TYPE_CHECKING:
    from .ranks import Ranks

_FAILED = 1
_GRACE_SECONDS = 10  # for the first rank to speak before torchrun ends it
_BLAME_SECONDS = 2  # for the heartbeat to find that an error came only from losing another rank

Result = dict[str, Any]  # as JSON values
Work = Callable[["Ranks"], Result]
# Makes every check that needs no other rank, and gives the work that is left.
Prepare = Callable[[RankInfo, Reporter], Work]


def run_on_ranks(count: int, call: Call, reporter: Reporter, prepare: Prepare) -> Result:
    """Does the work on `count` devices. Each worker makes the `call`, which must lead it here again.

    Only the first rank returns under torchrun. Each machine's first rank raises a refusal.
    """
    if not 1 <= count <= MOST_DEVICES:
        raise H3Error(f"--devices is {count}. Give a number of GPUs, from 1 to {MOST_DEVICES}.")
    if info := RankInfo.as_worker():
        return _serve_as_worker(info, prepare)
    if info := RankInfo.under_torchrun():
        if count > 1:
            raise H3Error(f"torchrun starts the ranks itself, so leave out --devices {count}.")
        return _serve_torchrun(info, reporter, prepare)
    work = prepare(info := RankInfo(0, count, 0, count), reporter)  # so a mistake starts no process
    if count > 1:
        return _lead(info, reporter, work, call)
    from .ranks import Ranks

    return work(Ranks())


def leave_refusal_to_first() -> None:
    """Under torchrun, exits silently on all but a machine's first rank: one message is enough."""
    if (info := RankInfo.under_torchrun()) and info.local_rank:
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


def _lead(info: RankInfo, reporter: Reporter, work: Work, call: Call) -> Result:
    from .joining import check_distributed

    check_distributed()
    ending = _Ending(speaks=True)

    def on_loss(cause: str) -> NoReturn:
        ending.leave(_FAILED, _lost(workers.first_failure() or cause))

    workers = Workers(call, info.world_size, on_failure=lambda: ending.done.is_set() or on_loss(""))
    ending.tidy = workers.stop
    try:
        workers.start()
        return _run(info._replace(rendezvous=workers.rendezvous), reporter, lambda *_: work, ending, on_loss)
    finally:
        workers.stop()


def _serve_as_worker(info: RankInfo, prepare: Prepare) -> Result:
    def wait_to_be_ended(cause: str) -> NoReturn:
        """Waits for the first rank to end this worker, so that it sees which rank really failed.

        If no end comes, it was this worker that failed.
        """
        time.sleep(_GRACE_SECONDS)
        _Ending(speaks=True).leave(_FAILED, cause)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the first rank to answer
    return _run(info, Reporter(), prepare, _Ending(speaks=False), wait_to_be_ended)


def _serve_torchrun(info: RankInfo, reporter: Reporter, prepare: Prepare) -> Result:
    ending = _Ending(speaks=info.local_rank == 0)

    def on_loss(cause: str) -> NoReturn:
        ending.leave(_FAILED, _lost(cause))

    def on_terminate(*_: object) -> None:
        if not ending.done.is_set():  # else it is about to say how the job ended
            on_loss("torchrun ended it, and says why below.")

    # torchrun leaves its ranks behind if it is killed.
    threading.Thread(target=end_with, args=(psutil.Process().parent(),), daemon=True).start()
    signal.signal(signal.SIGTERM, on_terminate)
    result = _run(info, reporter, prepare, ending, on_loss)
    if info.rank:
        raise SystemExit(0)
    return result


def _run(
    info: RankInfo, reporter: Reporter, prepare: Prepare, ending: "_Ending", on_loss: Callable[[str], NoReturn]
) -> Result:
    from .joining import joined

    try:
        with joined(info, on_loss, ending.done) as ranks:
            return _run_together(ranks, reporter, prepare)
    except H3Error:
        raise
    except KeyboardInterrupt:
        ending.leave(INTERRUPTED, "h3: interrupted.")
    except Exception:
        time.sleep(_BLAME_SECONDS)
        ending.speaks = True
        ending.leave(_FAILED, traceback.format_exc())


def _lost(cause: str) -> str:
    return (
        "h3: A rank was lost, so the job stopped. Run the same command again to go on from any work that was "
        f"kept. The cause: {cause}"
    )


class _Ending:
    """A way to end the process from any thread, without waiting for ranks that may never answer."""

    def __init__(self, speaks: bool) -> None:
        self.speaks, self.done = speaks, threading.Event()
        self.tidy: Callable[[], None] = lambda: None
        self._once = threading.RLock()  # a signal's handler may interrupt its holder

    def leave(self, status: int, message: str) -> NoReturn:
        with self._once:
            self.done.set()
            try:
                if self.speaks:
                    print(f"\n{message}", file=sys.stderr, flush=True)
                self.tidy()
            finally:
                os._exit(status)
