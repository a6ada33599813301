"""Keeping work on disk, so that the same request never has to do it again."""
