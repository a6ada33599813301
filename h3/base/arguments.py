"""Checking the types of a Python caller's arguments, which no argument parser has seen."""

import operator
from numbers import Real
from typing import Any

from .errors import H3Error


def whole(name: str, value: Any) -> int:
    """Returns an argument as an int, or refuses it. NumPy's and PyTorch's integers are accepted."""
    try:
        return operator.index(value)
    except TypeError:
        raise H3Error(f"{name} is {value!r}; it must be a whole number.") from None


def number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise H3Error(f"{name} is {value!r}; it must be a number.")
    return float(value)


def listed(name: str, value: object) -> list[Any]:
    """Returns an argument as a list. Refuses a lone path or array, which would split into letters or rows."""
    if not isinstance(value, list | tuple):
        raise H3Error(f"{name} takes a list, even of one. Write {name}=[…].")
    return list(value)
