class H3Error(ValueError):
    """Something that the user can mend. The message stands alone: the input, its value and the remedy."""
