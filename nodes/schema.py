"""Helpers that all the nodes share, for their schemas, input checks, caching and outputs."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..h3.base.identity import path_identity
from ..h3.base.options import Option, options_of
from ..h3.base.reporting import H3Error
from ..h3.diffusion.geometry import GROUP_FRAMES, STILL_FRAMES
from ..h3.media.time_range import MAX_START_SECONDS
from .host.upscaling import upscaler_choices
from .host.watching import log, show_notes

CATEGORY = "H3 Pack"
RARE = {"advanced": True, "optional": True}  # folded away on the canvas, and not needed in an API prompt
ShotSocket = io.Custom("H3PACK_SHOT")


def schema(**definition: Any) -> io.Schema:
    """Builds a node's schema, marked as having an output so that ComfyUI resends a cached node's notes."""
    return io.Schema(category=CATEGORY, has_intermediate_output=True, **definition)


def option_inputs(group: type, names: Iterable[str], **details: Any) -> list[io.Input]:
    """Builds widgets from a group's options, in the order of `names`, which saved workflows depend on."""
    return [_widget(options_of(group)[name], details) for name in names]


def _widget(declared: Option, details: dict[str, Any]) -> io.Input:
    tooltip = f"{declared.help[0].upper()}{declared.help[1:]}."
    if declared.choices:  # which may start the help, and are in lower case
        tooltip = f"{declared.help}." if declared.help.startswith(tuple(declared.choices)) else tooltip
    widget: dict[str, Any] = {"default": declared.default, "tooltip": tooltip}
    if declared.choices:
        return io.Combo.Input(declared.name, list(declared.choices), **widget | details)
    if declared.name == "upscaler":
        return io.Combo.Input(declared.name, upscaler_choices(), **widget | details)
    if declared.kind is bool:
        return io.Boolean.Input(declared.name, **widget | details)
    if declared.kind in (tuple, str):
        return io.String.Input(declared.name, **widget | {"default": ""} | details)
    if declared.range is not None:
        widget["min"], widget["max"] = declared.range
    if declared.default is None:  # a widget cannot be empty
        widget |= {"default": 0, "min": 0, "tooltip": f"{tooltip} 0 is that default."}
    if declared.kind is float:
        return io.Float.Input(declared.name, **widget | {"step": widget.get("min") or 1e-4} | details)
    # The canvas would otherwise change any input called seed after each run.
    return io.Int.Input(declared.name, **widget | {"control_after_generate": False} | details)


def frames_input(name: str, default: int, most: int, tooltip: str, **details: Any) -> io.Input:
    """Builds a widget for a number of frames, which steps along the grid of 17k+5."""
    return io.Int.Input(
        name, default=default, min=STILL_FRAMES, max=most, step=GROUP_FRAMES, tooltip=tooltip, **details
    )


def time_input(name: str, tooltip: str) -> io.Input:
    return io.Float.Input(name, default=0, min=0, max=MAX_START_SECONDS, step=0.01, tooltip=tooltip)


def verdict(check: Callable[[], object]) -> bool | str:
    """Runs a check for `validate_inputs`, and returns True or the message that refuses the workflow early."""
    try:
        check()
    except H3Error as error:
        return str(error)
    return True


def fingerprint(find_files: Callable[[], Iterable[Path]], *names: object) -> object:
    """Returns digests of the files that a node's inputs name, for `fingerprint_inputs` and ComfyUI's cache.

    A linked input is None there, and could name any file. A wrong name is for `execute` to report.
    """
    with suppress(H3Error):
        if None not in names:
            return [path_identity(path) for path in find_files()]
    return float("nan")  # never cached; a new one each time, since within a tuple any object equals itself


def next_missing(**inputs: object) -> list[str]:
    """Names the next input for `check_lazy_status` to ask for.

    One at a time, so that a bad request fails before its weights load.
    """
    return [name for name, value in inputs.items() if value is None][:1]


class Notes(list[str]):
    """A list of notes that logs and shows each as it is added, so that the user can act on it in time."""

    def append(self, line: str) -> None:
        log(line)
        super().append(line)
        show_notes(self)


def output(*values: Any, notes: Iterable[str] = ()) -> io.NodeOutput:
    """Builds a node's result. Its notes go to the log, to the node and to the prompt's history."""
    lines = list(notes)
    if not isinstance(notes, Notes):
        for line in lines:
            log(line)
    return io.NodeOutput(*values, ui={"notes": lines})
