from collections.abc import Callable

# Called with (done, total). Raising from it cancels the work.
Progress = Callable[[int, int], None]


def unwatched(done: int, total: int) -> None:
    """The progress callback of work that nobody watches."""
