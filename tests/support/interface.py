"""The names that saved workflows and scripts depend on, and their record in tests/kept/interface.json."""

import argparse
import inspect
import json
from pathlib import Path

import comfyui_h3
from comfyui_h3.h3.cli.parser import build_parser

KEPT = Path(__file__).resolve().parents[1] / "kept"
UNRECORDED = "something new is not on record yet: run `make examples`"
_RECORD = KEPT / "interface.json"


def recorded():
    return json.loads(_RECORD.read_bytes())


def node_interface(object_info):
    """Inputs in the canvas's order, by which a saved workflow holds their values."""
    return {
        name: {
            "inputs": [
                _input(key, *node["input"][section][key], is_required=section == "required")
                for section in ("required", "optional")
                for key in node["input_order"].get(section, ())
            ],
            "outputs": [
                f"{key}: {kind}" for key, kind in zip(node["output_name"], node["output"], strict=True)
            ],
        }
        for name, node in sorted(object_info.items())
        if name.startswith("H3Pack")
    }


def _input(name, kind, options, is_required):
    control = ", with control" if options.get("control_after_generate") else ""  # it takes a place of its own
    return f"{name}: {kind}{control}{', required' if is_required else ''}"


def command_interface():
    (commands,) = (part for part in build_parser()._actions if isinstance(part, argparse._SubParsersAction))
    return {
        name: {
            "arguments": [action.dest for action in command._actions if not action.option_strings],
            "flags": sorted(
                f"{flag}{', required' if action.required else ''}"
                for action in command._actions
                for flag in action.option_strings
            ),
        }
        for name, command in commands.choices.items()
    }


def python_interface():
    """Each public name's members, and each method's arguments: first those that may be given by position."""
    found = {}
    for name in comfyui_h3.__all__:
        kind = getattr(comfyui_h3, name)
        members = {*vars(kind), *getattr(kind, "__annotations__", ())}
        found[name] = {"flags": sorted(member for member in members if not member.startswith("_"))}
        for member in found[name]["flags"]:
            if callable(method := getattr(kind, member, None)):
                given = inspect.signature(method).parameters.values()
                given = [p for p in given if p.name != "self" and not p.name.startswith("_")]
                found[f"{name}.{member}"] = {
                    "arguments": [_parameter(p) for p in given if p.kind is p.POSITIONAL_OR_KEYWORD],
                    "flags": sorted(_parameter(p) for p in given if p.kind is p.KEYWORD_ONLY),
                }
    return found


def _parameter(parameter):
    is_required = parameter.default is parameter.empty
    return f"{parameter.name}, required" if is_required else f"{parameter.name}={parameter.default!r}"


def breaks(before, now):
    """What would stop something that was made for `before` from working `now`."""
    found = [f"{name} is gone" for name in before if name not in now]
    for name in filter(now.__contains__, before):
        for part, old in before[name].items():
            new = now[name][part]
            held = [item for item in new if item in old] if part == "flags" else new[: len(old)]
            if held != old:
                found.append(f"{name}'s {part} were {old}, and are {new}")
            found += [f"{name} gained {item}" for item in new if item not in old and item.endswith("required")]
    return found


def record(object_info):
    """Only ever adds."""
    now = {"nodes": node_interface(object_info), "commands": command_interface(), "python": python_interface()}
    for kind, before in recorded().items():
        assert not (found := breaks(before, now[kind])), found
    _RECORD.write_text(f"{json.dumps(now, indent=2)}\n", encoding="utf-8", newline="\n")
