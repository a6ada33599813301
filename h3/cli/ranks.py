"""Running a command on several ranks: as one of torchrun's, or as the first of `--devices N`."""

import os
import signal
import sys
import threading
import time
import traceback
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from ..errors import H3Error
from ..parallel.place import Place
from .child import end_with
from .console import INTERRUPTED, USER_ERROR, Console, Relayed, Unheard
from .followers import Followers
from .parser import Result

if TYPE_CHECKING:
    from ..parallel.ranks import Ranks

MOST_DEVICES = 64
_FAILED = 1
_GRACE_SECONDS = 10  # for the first rank to speak before torchrun ends it
_BLAME_SECONDS = 2  # for the heartbeat to find that an error came only from losing another rank

Work = Callable[["Ranks"], Result]
# Makes every check that needs no other rank, and gives the work that is left.
Prepare = Callable[[Place, Console], Work]


def add_devices_flag(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--devices", type=int, default=1, metavar="N", help="GPUs of this machine to use; default %(default)s")
    add("--follow", nargs=2, help=SUPPRESS)  # a rank and its meeting file, for the processes that those start


def run_on_ranks(options: Namespace, console: Console, prepare: Prepare) -> Result:
    """Only the first rank returns under torchrun. Each machine's first rank raises a refusal."""
    count, console = options.devices, Relayed(console)
    if not 1 <= count <= MOST_DEVICES:
        raise H3Error(f"--devices is {count}. Give a number of GPUs, from 1 to {MOST_DEVICES}.")
    if options.follow:
        rank, meeting = int(options.follow[0]), Path(options.follow[1])
        return _follow(Place(rank, count, rank, count, meeting), prepare)
    if place := Place.under_torchrun():
        if count > 1:
            raise H3Error(f"torchrun starts the ranks itself, so leave out --devices {count}.")
        return _serve_torchrun(place, console, prepare)
    work = prepare(place := Place(0, count, 0, count), console)  # so a mistake starts no process
    if count > 1:
        return _lead(place, console, work, options.arguments)
    from ..parallel.ranks import Ranks

    return work(Ranks())


def leave_refusal_to_first() -> None:
    """Under torchrun, one message for each machine is enough."""
    if (place := Place.under_torchrun()) and place.local_rank:
        time.sleep(_GRACE_SECONDS * (signal.getsignal(signal.SIGTERM) is signal.SIG_DFL))
        raise SystemExit(USER_ERROR)


def _run_together(ranks: "Ranks", console: Console, prepare: Prepare) -> Result:
    """On ranks that have met. The first also tells what only others had to note."""
    console = console if ranks.is_first else Unheard()
    with ranks.together():
        result = prepare(ranks.place, console)(ranks)
        told = set(console.notes)
        for rank, notes in enumerate(ranks.gather(console.notes)):
            for line in notes:
                if line not in told:
                    told.add(line)
                    console.note(f"On rank {rank}: {line}")
    return result


def _lead(place: Place, console: Console, work: Work, arguments: list[str]) -> Result:
    from ..parallel.joining import check_distributed

    check_distributed()
    ending = _Ending(speaks=True)

    def on_loss(cause: str) -> NoReturn:
        ending.leave(_FAILED, _lost(followers.first_failure() or cause))

    followers = Followers(arguments, place.ranks, on_failure=lambda: ending.done.is_set() or on_loss(""))
    ending.tidy = followers.stop
    try:
        followers.start()
        return _run(place._replace(meeting=followers.meeting), console, lambda *_: work, ending, on_loss)
    finally:
        followers.stop()


def _follow(place: Place, prepare: Prepare) -> Result:
    def wait_to_be_ended(cause: str) -> NoReturn:
        """So that the first rank sees which one really failed. If no end comes, it was this one."""
        time.sleep(_GRACE_SECONDS)
        _Ending(speaks=True).leave(_FAILED, cause)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the first rank to answer
    return _run(place, Unheard(), prepare, _Ending(speaks=False), wait_to_be_ended)


def _serve_torchrun(place: Place, console: Console, prepare: Prepare) -> Result:
    ending = _Ending(speaks=place.local_rank == 0)

    def on_loss(cause: str) -> NoReturn:
        ending.leave(_FAILED, _lost(cause))

    def on_terminate(*_: object) -> None:
        if not ending.done.is_set():  # else it is about to say how the job ended
            on_loss("torchrun ended it, and says why below.")

    # torchrun leaves its ranks behind if it is killed.
    threading.Thread(target=end_with, args=(psutil.Process().parent(),), daemon=True).start()
    signal.signal(signal.SIGTERM, on_terminate)
    result = _run(place, console, prepare, ending, on_loss)
    if place.rank:
        raise SystemExit(0)
    return result


def _run(
    place: Place, console: Console, prepare: Prepare, ending: "_Ending", on_loss: Callable[[str], NoReturn]
) -> Result:
    from ..parallel.joining import joined

    try:
        with joined(place, on_loss, ending.done) as ranks:
            return _run_together(ranks, console, prepare)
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
    """Ends the process from any thread, without waiting for ranks that may never answer."""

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
