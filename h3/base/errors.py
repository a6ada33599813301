"""The ways in which work ends without a result."""

USER_ERROR, INTERRUPTED = 2, 130  # exit statuses


class H3Error(ValueError):
    """Something that the user can mend. The message stands alone: the input, its value and the remedy."""


class OutOfMemory(H3Error, MemoryError):
    """A lack of memory, for a retry to catch or else for the user to read."""


class Cancelled(Exception):
    """The work stopped because `H3Pipeline.cancel` was called."""
