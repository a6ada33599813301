"""Comparing the versions of what the pack runs on."""

import re


def is_older(version: str, other: str) -> bool:
    """By their numbers alone, since forks and nightly builds add words of their own."""
    found, needed = ([int(number) for number in re.findall(r"\d+", text)] for text in (version, other))
    return found < needed
