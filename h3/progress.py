"""How the core reports to whoever runs it."""

from collections.abc import Callable

# Called with (done, total). Raising from it cancels the work.
Progress = Callable[[int, int], None]
# Called with one line for the user.
Note = Callable[[str], None]


def unwatched(done: int, total: int) -> None:
    """The progress callback of work that nobody watches."""


def unheard(line: str) -> None:
    """The note callback of work that nobody watches."""
