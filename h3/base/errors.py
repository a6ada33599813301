"""The pack's exceptions and exit statuses."""

USER_ERROR, INTERRUPTED = 2, 130  # exit statuses


class H3Error(ValueError):
    """An error that the user can mend. The message stands alone: the input, its value and the remedy."""


class OutOfMemory(H3Error, MemoryError):
    """An out-of-memory error, for a retry to catch or else for the user to read."""


class Cancelled(Exception):
    """The exception that is raised when `H3Pipeline.cancel` stops the work."""
