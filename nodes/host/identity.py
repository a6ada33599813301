"""Digests of a MODEL or CLIP that outlast a restart of the server. ComfyUI's own ids change at every load."""

import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import comfy.ldm.modules.attention as attention
import comfy.sd
import comfyui_version
from comfy.cli_args import args
from comfy.weight_adapter import WeightAdapterBase

from ...h3.base.identity import Unidentifiable, digest, file_identity
from ...h3.base.reporting import Note, no_notes
from ...h3.weights.lora.adapter import Adapter
from .attention import OVERRIDE
from .weights import PatchAtUse

STARTED = time.time()  # the host imports its nodes before it runs any
LORA_INJECTION = "h3pack.loras"
# Every place where a patcher can carry code of another pack.
_CODE = ("additional_models", "callbacks", "wrappers", "hook_patches", "forced_hooks")
OWN_WRAPPER = "h3pack.memory"  # which changes no result

_weights: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # by network, which clones share
_patchers: WeakKeyDictionary[Any, tuple[Any, str]] = WeakKeyDictionary()


def remember_weights(patcher: Any, identity: str) -> None:
    """Records the identity of the weights that our loader read."""
    _weights[patcher.model] = identity


def adapters_of(patcher: Any) -> tuple[Adapter, ...]:
    """Returns the LoRAs that H3 LoRA has put beside the weights of a MODEL."""
    injections = None if patcher is None else patcher.get_injections(LORA_INJECTION)
    return injections[0].adapters if injections else ()


def patcher_identity(patcher: Any, note: Note = no_notes) -> str:
    """Hashes a MODEL or CLIP with its patches. If they cannot be identified, only this object matches."""
    try:
        return digest(_host(), _weights_identity(patcher), _patches_identity(patcher), _options(patcher))
    except (Unidentifiable, OSError):
        note("This model or its patches cannot be identified, so a render will not resume after a restart.")
        own = vars(patcher).setdefault("h3pack_identity", uuid.uuid4().hex)
        return digest(own, patcher.patches_uuid.hex)


def _host() -> object:
    """Returns ComfyUI's version, and those of its settings that change its arithmetic."""
    fast = sorted(str(feature) for feature in args.fast or ())
    return comfyui_version.__version__, _attention_name(attention.optimized_attention), fast


def _weights_identity(patcher: Any) -> str:
    if patcher.model not in _weights:
        loading: Any = patcher.cached_patcher_init or (None, None)
        load, arguments = loading[:2]
        if getattr(load, "__module__", None) != comfy.sd.__name__:
            raise Unidentifiable("loader")
        paths = [Path(path) for path in (arguments[0] if isinstance(arguments[0], list) else arguments[:1])]
        # The host may have read such a file before it changed, or after.
        if any(max(path.stat().st_mtime, path.stat().st_ctime) > STARTED for path in paths):
            raise Unidentifiable("file")
        _weights[patcher.model] = digest([file_identity(path) for path in paths], arguments[1:])
    return _weights[patcher.model]


def _patches_identity(patcher: Any) -> str:
    """Hashes a model's patches and LoRAs. The result is cached, because a LoRA is gigabytes to read."""
    injections = dict(patcher.injections)
    ours = injections.pop(LORA_INJECTION, ())
    at_use = [wrapper for wrappers in patcher.weight_wrapper_patches.values() for wrapper in wrappers]
    has_code = any(_is_filled(getattr(patcher, name, None)) for name in _CODE)
    if injections or has_code or not all(isinstance(wrapper, PatchAtUse) for wrapper in at_use):
        raise Unidentifiable("code")
    version = patcher.patches_uuid, list(ours)
    if _patchers.get(patcher, (None,))[0] != version:
        merged: dict[str, list[object]] = {}
        for patches in patcher.patches, *(wrapper.patches for wrapper in at_use):
            for key, stack in patches.items():
                merged.setdefault(key, []).extend([_plain(part) for part in patch] for patch in stack)
        _patchers[patcher] = version, digest(merged, [injection.adapters for injection in ours])
    return _patchers[patcher][1]


def _options(patcher: Any) -> object:
    inner = dict(patcher.model_options["transformer_options"])
    if override := inner.get(OVERRIDE):
        inner[OVERRIDE] = _override_name(override)
    options = {**patcher.model_options, "transformer_options": inner}
    objects = dict(patcher.object_patches)
    objects.pop("model_sampling", None)  # our loop reads only its shifts, and the job has those
    cast_dtype = getattr(patcher.model, "manual_cast_dtype", None)
    return options, objects, (patcher.model_dtype(), cast_dtype, patcher.load_device.type)


def _override_name(override: Any) -> str:
    """Returns the name of the attention function inside ComfyUI's override, which is a closure."""
    if getattr(override, "__module__", None) != "comfy.model_patcher" or len(override.__closure__ or ()) != 1:
        raise Unidentifiable("attention")
    return _attention_name(override.__closure__[0].cell_contents)


def _attention_name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if getattr(attention, name, None) is not function or function.__module__ != attention.__name__:
        raise Unidentifiable("attention")
    return name


def _plain(part: object) -> object:
    return (type(part).__name__, part.weights) if isinstance(part, WeightAdapterBase) else part


def _is_filled(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(_is_filled(inner) for key, inner in value.items() if key != OWN_WRAPPER)
    return bool(value)
