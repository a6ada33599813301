"""Declaring an option once, as a dataclass field.

The flags, the Python keywords, the node inputs, a batch's columns and the digests are all made from the field.
"""

import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import wraps
from inspect import cleandoc, signature
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Concatenate, ParamSpec, TypeVar, Union, cast, get_args, get_origin

from .reporting import H3Error


def whole(name: str, value: Any) -> int:
    """Returns an argument as an int, or refuses it. NumPy's and PyTorch's integers are accepted."""
    if not isinstance(value, bool):
        with suppress(TypeError):
            return operator.index(value)
    raise H3Error(f"{name} is {value!r}; it must be a whole number.")


def number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise H3Error(f"{name} is {value!r}; it must be a number.")
    try:
        return float(value)
    except OverflowError:
        raise H3Error(f"{name} has hundreds of digits; it must be a far smaller number.") from None


def numbers(name: str, value: Any) -> tuple[float, ...]:
    """Returns an argument as floats, given as any sequence or as text such as `1, 0.5, 0` or `12 / 3`."""
    try:
        if isinstance(value, str):
            return tuple(map(float, re.findall(r"[^\s,;/()\[\]\u3001]+", unicodedata.normalize("NFKC", value))))
        return tuple(map(float, value))
    except (TypeError, ValueError, OverflowError):
        raise H3Error(f"{name} is {value!r:.80}; it must be numbers, with commas between them.") from None


def switch(name: str, value: object) -> bool:
    """Returns an argument as a bool. Refuses text, since "no" would count as true."""
    if isinstance(value, str):
        raise H3Error(f"{name} is {value!r}; it must be True or False.")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        names = " or ".join(", ".join(choices).rsplit(", ", 1))
        raise H3Error(f"There is no {name} called {value!r}: use {names}.")


def listed(name: str, value: object) -> list[Any]:
    """Returns an argument as a list. Refuses a lone path or array, which would split into letters or rows."""
    if not isinstance(value, list | tuple):
        raise H3Error(f"{name} takes a list, even of one. Write {name}=[…].")
    return list(value)


Arguments = ParamSpec("Arguments")
Group = TypeVar("Group")
Own = TypeVar("Own", bound="Options")
Owner = TypeVar("Owner")
Result = TypeVar("Result")

_CHECKS: dict[type, Callable[[str, Any], Any]] = {
    int: whole,
    float: number,
    bool: switch,
    list: listed,
    tuple: numbers,
}
_DECLARED: dict[type, dict[str, "Option"]] = {}


@dataclass(frozen=True)
class Option:
    """The description of one option, from which each surface builds its own way to ask for the value."""

    help: str  # a phrase that suits a flag's help, a keyword's and a tooltip alike
    flag: str | None = ""  # by default the name; None for an option that only Python has
    metavar: str | None = None
    title: str = ""  # what messages call it, by default the name
    choices: Collection[str] = ()
    range: tuple[float, float] | None = None
    check: Callable[[Any], object] | None = None  # refuses a value in words of its own, in place of `range`
    excludes: str = ""  # options with the same word here cannot be given together
    decides: bool = True  # whether the value reaches the digests and the record of a clip
    # bool, int, float, str, list, tuple for several numbers, or Path for a file or media; by default its type's
    kind: type | None = None
    # These three come from the field.
    name: str = ""
    default: Any = field(default_factory=lambda: MISSING)
    allows_none: bool = False

    def checked(self, value: Any) -> Any:
        """Returns a caller's value as the option's plain type, or refuses it."""
        is_blank = (
            self.kind is tuple and isinstance(value, str) and not value.strip()
        )  # as a node's text box is
        if (value is None or is_blank) and self.allows_none:
            return None
        title = self.title or self.name.replace("_", " ")
        if self.choices:
            check_choice(title, value, self.choices)
        elif self.kind in _CHECKS:
            value = _CHECKS[self.kind](self.name, value)
        if self.check is not None:
            self.check(value)
        elif self.range is not None and not self.range[0] <= value <= self.range[1]:
            low, high = self.range
            raise H3Error(f"The {title} setting is {value!r}: use {low} to {high}.")
        return value


def option(default: Any, help: str, **details: Any) -> Any:
    """Declares a dataclass field as an option. The `details` are the fields of `Option`."""
    return field(default=default, metadata={"option": Option(help, **details)})


def argument(help: str, **details: Any) -> Any:
    """Declares a dataclass field as an option that has no default, and so must be given."""
    return option(MISSING, help, **details)


@dataclass(frozen=True)
class Options:
    """The base class of a group of options. It checks each value, and turns NumPy's numbers into Python's."""

    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))

    @classmethod
    def among(cls: type[Own], values: Mapping[str, Any]) -> Own:
        """Builds a group of options from the values that belong to it, with defaults for the rest."""
        return cls(**{name: values[name] for name in cls.__dataclass_fields__ if name in values})

    def naming(self: Own, names: Collection[str]) -> Own:
        """Returns the options, told which of them the caller named, for a group in which that matters."""
        return self

    def changed(self) -> dict[str, Any]:
        """Returns the values of the options that are not at their defaults."""
        values = {name: getattr(self, name) for name in options_of(type(self))}
        defaults = {name: declared.default for name, declared in options_of(type(self)).items()}
        return {name: value for name, value in values.items() if not is_default(value, defaults[name])}


def is_default(value: object, default: object) -> bool:
    """Says whether a value equals a field's default. Media are never compared, since arrays cannot be."""
    if isinstance(value, list | tuple) and isinstance(default, tuple):
        return len(value) == len(default) and all(map(is_default, value, default))
    return value is default or (isinstance(value, int | float | str) and value == default)


def options_of(group: type) -> dict[str, Option]:
    """Returns the options that a dataclass declares or inherits, by name and in the order of its fields."""
    if group in _DECLARED:
        return _DECLARED[group]
    options = {}
    for each in fields(group):
        if "option" in each.metadata:
            declared: Option = each.metadata["option"]
            types = get_args(each.type) if get_origin(each.type) in (Union, UnionType) else (each.type,)
            kind, *others = (kind for kind in types if kind is not NoneType)
            if others or kind not in (bool, int, float, str):
                kind = str if declared.choices else Path
            options[each.name] = replace(
                declared,
                name=each.name,
                default=each.default,
                allows_none=NoneType in types or each.default is None,
                kind=declared.kind or kind,
            )
    return _DECLARED.setdefault(group, options)


def takes(
    group: Callable[Arguments, Group],
) -> Callable[[Callable[[Owner, Group], Result]], Callable[Concatenate[Owner, Arguments], Result]]:
    """Turns a method of one group of options into a method whose parameters are those options.

    `help`, `inspect.signature` and type checkers all see them.
    """

    def decorate(method: Callable[[Owner, Group], Result]) -> Callable[Concatenate[Owner, Arguments], Result]:
        @wraps(method)
        def call(owner: Owner, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            options: Any = group(*arguments, **keywords)
            return method(owner, options.naming(keywords))

        own = signature(method)
        parameters = [each.replace(annotation=each.empty) for each in signature(group).parameters.values()]
        lines = [_described(options_of(cast(type, group))[each.name]) for each in parameters]
        call.__doc__ = "\n".join([cleandoc(method.__doc__ or ""), "", "Args:", *lines])
        vars(call)["__signature__"] = own.replace(parameters=[next(iter(own.parameters.values())), *parameters])
        return call

    return decorate


def _described(declared: Option) -> str:
    choices = f" One of {', '.join(map(repr, declared.choices))}." if declared.choices else ""
    return f"    {declared.name}: {declared.help}.{choices}"
