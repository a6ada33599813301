"""Makes a command's flags from a group of options. The group's `among` reads them back."""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import MISSING
from functools import partial
from pathlib import Path
from typing import Any

from ..base.files import user_path
from ..base.options import Option, options_of
from ..request.request import Trim
from ..weights.kinds import QKV_ORDERS

LORA_OPTIONS = "loras", "lora_time_embedding", "lora_skip_adaln"
_METAVARS = {int: "N", float: "X", Path: "F"}


def add_flags(
    parser: ArgumentParser, group: type, without: Collection[str] = (), needs_prompt: bool = False
) -> None:
    """Adds a flag for each of a group's options, except those named."""
    exclusive: dict[str, Any] = {"": parser}
    for name, declared in options_of(group).items():
        if name in without or declared.flag is None:
            continue
        if declared.excludes not in exclusive:
            is_required = needs_prompt and declared.excludes == "prompt"
            exclusive[declared.excludes] = parser.add_mutually_exclusive_group(required=is_required)
        if name in ("loras", "references", "guides"):
            _add_repeatable(parser, name)
        else:
            add_flag(exclusive[declared.excludes], declared)


def add_flag(parser: ArgumentParser, declared: Option) -> None:
    """Adds the flag of one option. One that has no default and names no flag is given by its position."""
    name, default, help = declared.name, declared.default, declared.help.replace("%", "%%")
    flags = (declared.flag or f"--{name.replace('_', '-')}").split()
    if declared.kind is bool and default:
        parser.add_argument(f"--no-{flags[0][2:]}", dest=name, action="store_false", help=f"do not {help}")
        return
    if declared.kind is bool:
        parser.add_argument(*flags, dest=name, action="store_true", help=help)
        return
    details: dict[str, Any] = {"type": user_path if declared.kind is Path else declared.kind, "help": help}
    if declared.choices:
        details["choices"] = list(declared.choices)
    else:
        details["metavar"] = declared.metavar or _METAVARS.get(declared.kind or str)
    if declared.kind is tuple:
        details["type"] = str  # which the option's own check splits
        if " " in details["metavar"]:
            words = tuple(details["metavar"].split())
            details |= {"type": float, "nargs": len(words), "metavar": words}
    if declared.kind is list:
        details |= {"type": str, "help": f"{help}; repeatable"}
        parser.add_argument(*flags, dest=name, action="append", default=[], **details)
    elif default is MISSING and not declared.flag:
        parser.add_argument(name, **details)
    elif default is MISSING:
        parser.add_argument(*flags, dest=name, required=True, **details)
    else:
        if default not in (None, ""):
            details["help"] += "; default %(default)s"
        parser.add_argument(*flags, dest=name, default=default, action=_Store, **details)


def _add_repeatable(parser: ArgumentParser, name: str) -> None:
    """Adds the flag for the LoRAs, the references or the guides, each of which has a syntax of its own."""
    add = partial(parser.add_argument, dest=name)
    if name == "loras":
        help = (
            "a path or its name in ComfyUI, at strength 1 unless given; repeat it to stack several. ORDER is "
            "stacked or per-head, for one whose order of Q, K and V cannot be told"
        )
        add("--lora", type=_lora, action="append", default=[], metavar="F[:STRENGTH][:ORDER]", help=help)
    elif name == "references":
        help = "a picture, video or sound for the prompt to name; repeatable"
        add("--reference", action=_AddMedia, default=(), metavar="F", help=help)
    else:
        help = "anchor a picture, clip or sound at this frame (-1 is the last); repeatable"
        add("--guide", action=_AddMedia, default=(), nargs=2, metavar=("F", "FRAME"), help=help)
        help = "seconds to skip in the reference or guide before it"
        add("--start", action=_AddMedia, dest="untrimmed", type=float, metavar="S", help=help)


def _lora(text: str) -> tuple[Path, float] | tuple[Path, float, str]:
    """Parses a --lora value into its path, its strength and any order of Q, K and V."""
    rest, _, order = text.rpartition(":")
    if rest and order in QKV_ORDERS:
        return *_with_strength(rest), order
    return _with_strength(text)


def _with_strength(text: str) -> tuple[Path, float]:
    """Splits a LoRA's path from its strength.

    Only a number after the last colon is a strength, which leaves a Windows drive alone.
    """
    name, _, strength = text.rpartition(":")
    try:
        name, number = (name, float(strength)) if name else (text, 1.0)
    except ValueError:
        name, number = text, 1.0
    return user_path(name), number


def typed(options: Namespace) -> frozenset[str]:
    """Returns the names of the options whose values were typed, which may equal their defaults."""
    return getattr(options, "typed", frozenset())


class _Store(Action):
    """The argparse action for a flag with a value. It also notes that the flag was typed."""

    def __call__(self, parser: ArgumentParser, options: Namespace, value: Any, flag: str | None = None) -> None:
        setattr(options, self.dest, value)
        options.typed = typed(options) | {self.dest}


class _AddMedia(Action):
    """The argparse action for --reference, --guide and --start. `untrimmed` is the flag that a start is for."""

    def __call__(self, parser: ArgumentParser, options: Namespace, value: Any, flag: str | None = None) -> None:
        if flag == "--reference":
            options.references += (user_path(value),)
        elif flag == "--guide":
            path = user_path(value[0])
            try:
                options.guides += ((path, int(value[1])),)
            except ValueError:
                parser.error(f"--guide takes a file and then a frame number, and {value[1]!r} is not one")
        elif options.untrimmed == "--reference":
            options.references = (*options.references[:-1], Trim(options.references[-1], value))
        elif options.untrimmed == "--guide":
            path, frame = options.guides[-1]
            options.guides = (*options.guides[:-1], (Trim(path, value), frame))
        else:
            parser.error(
                "each --start must follow the --reference or --guide that it is for; a soundtrack has "
                "--soundtrack-start"
            )
        options.untrimmed = flag
