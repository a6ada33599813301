"""Following a workflow's links, so that a node can learn about its neighbours before they run."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

import folder_paths

from ...h3.base.reporting import H3Error
from ...h3.weights.kinds import Kind
from . import catalogue

TAKE_REDONE = "take redone"  # the action by which H3 Clips passes on the film from `other`
_IMAGE_LOADERS = "LoadImage", "LoadImageOutput"
_LORA_LOADERS = "LoraLoader", "LoraLoaderModelOnly", "LoraLoaderBypass", "LoraLoaderBypassModelOnly"


def source_of(hidden: Any, name: str) -> tuple[str, int] | None:
    """Returns the class and output slot of the node that feeds one of this node's inputs."""
    link = (hidden.prompt or {}).get(hidden.unique_id, {}).get("inputs", {}).get(name)
    if not isinstance(link, list) or link[0] not in hidden.prompt:
        return None
    return hidden.prompt[link[0]]["class_type"], link[1]


def image_file(hidden: Any, name: str) -> Path | None:
    """Returns the file behind an input that comes straight from Load Image, if it is in ComfyUI's folders."""
    return _loaded_file(hidden, name, _IMAGE_LOADERS, "image")


def audio_file(hidden: Any, name: str) -> Path | None:
    """Returns the file behind an input that comes straight from Load Audio, if it is in ComfyUI's folders."""
    return _loaded_file(hidden, name, ("LoadAudio",), "audio")


def _loaded_file(hidden: Any, name: str, loaders: tuple[str, ...], widget: str) -> Path | None:
    source = None if hidden is None else source_of(hidden, name)
    if source is None or source[0] not in loaders:
        return None
    loader, _ = hidden.prompt[hidden.unique_id]["inputs"][name]
    chosen = hidden.prompt[loader]["inputs"].get(widget)
    if isinstance(chosen, str):
        with suppress(ValueError):  # by which ComfyUI refuses a path outside its folders
            return Path(folder_paths.get_annotated_filepath(chosen))
    return None


def model_file(hidden: Any) -> Path | None:
    """Returns the path of the diffusion model behind this node's `model`, where the links alone tell."""
    chain = _chain(hidden, _is_model)
    if not chain or any("ControlNet" in node["class_type"] for node in chain):  # that suits either partition
        return None
    loader = chain[-1]
    inputs = loader.get("inputs", {})
    if loader.get("class_type") == "H3PackLoader" and isinstance(name := inputs.get("diffusion_model"), str):
        with suppress(H3Error):  # for the loader to report
            return catalogue.find(Kind.DIT, name).path
    if isinstance(name := inputs.get("unet_name"), str):  # the stock loader, and those that copy it
        return Path(folder_paths.get_full_path("diffusion_models", name) or Path(name).name)
    return None


def has_our_loader(hidden: Any) -> bool:
    """Says whether the links behind this node's `model` end in H3 Loader."""
    return any(node["class_type"] == "H3PackLoader" for node in _chain(hidden, _is_model))


def stock_loras(hidden: Any) -> list[str]:
    """Returns the LoRAs that ComfyUI's own loaders add to this node's `model`, where the links tell."""
    names = []
    for node in reversed([] if hidden is None else _chain(hidden, _is_model)):
        name, strength = node["inputs"].get("lora_name"), node["inputs"].get("strength_model")
        is_on = isinstance(strength, int | float) and strength > 0
        if node["class_type"] in _LORA_LOADERS and isinstance(name, str) and is_on:
            names.append(name)
    return names


def has_references(hidden: Any) -> bool | None:
    """Says whether the shot behind `positive` has references. None if another pack's node comes between."""
    kinds = [node["class_type"] for node in _chain(hidden, {"positive", "text", "shot"}.__contains__)]
    if kinds[-1:] != ["H3PackShot"] or not all(kind.startswith("H3Pack") for kind in kinds):
        return None
    return "H3PackReference" in kinds


def makes_picture(hidden: Any) -> bool | None:
    """Says whether the shot behind this node is a picture. None where the links and widgets do not tell."""
    *_, first = {}, *_chain(hidden, {"samples", "positive", "text", "shot"}.__contains__)
    if first.get("class_type") != "H3PackShot":
        return None
    picture = first["inputs"].get("picture", False)
    return picture if isinstance(picture, bool) else None


def has_no_redo(hidden: Any) -> bool:
    """Says whether the links behind H3 Clips's `other` lead to H3 Shot without H3 Redo, as when bypassed."""
    if hidden is None:
        return False
    _, *chain = _chain(hidden, {"other", "positive", "text", "shot"}.__contains__)
    kinds = [node["class_type"] for node in chain]
    return kinds[-1:] == ["H3PackShot"] and "H3PackRedo" not in kinds


def trims_after(hidden: Any) -> list[float]:
    """Returns the `trim_to` of each node that is to decode this node's latent, where a widget gives one."""
    prompt = {} if hidden is None else hidden.prompt or {}
    used = {link[0] for node in prompt.values() for link in node["inputs"].values() if _is_link(link)}
    trims = []
    for key, node in prompt.items():
        kind, seconds = node["class_type"], node["inputs"].get("trim_to")
        # A prompt also holds the nodes that lead to no output, which never run.
        will_run = kind == "H3PackExport" or (kind == "H3PackDecode" and key in used)
        is_set = isinstance(seconds, int | float) and seconds > 0
        if will_run and is_set and _film_source(prompt, node["inputs"].get("samples")) == hidden.unique_id:
            trims.append(seconds)
    return trims


def _film_source(prompt: dict[str, Any], link: object) -> str | None:
    """Returns the id of the node that makes the film on a link, looking through those that only pass it on."""
    for _ in prompt:  # and so no further, in a cycle
        if not _is_link(link) or link[0] not in prompt:
            break
        kind, inputs = prompt[link[0]]["class_type"], prompt[link[0]]["inputs"]
        if kind == "H3PackSaveLatent":
            link = inputs.get("samples")
        elif kind == "H3PackClips" and inputs.get("action") == TAKE_REDONE:
            link = inputs.get("other")
        else:
            return str(link[0])
    return None


def _is_link(value: object) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def _is_model(name: str) -> bool:
    return "model" in name and name not in ("model_patch", "strength_model")


def _chain(hidden: Any, is_followed: Callable[[str], bool]) -> list[dict[str, Any]]:
    """Follows a ComfyUI node's links upstream, for as long as each node has exactly one link to follow."""
    chain: list[dict[str, Any]] = []
    prompt, sources = hidden.prompt or {}, [hidden.unique_id]
    while len(sources) == 1 and sources[0] in prompt and len(chain) < len(prompt):
        node = prompt[sources[0]]
        chain.append(node)
        sources = [link[0] for name, link in node["inputs"].items() if is_followed(name) and type(link) is list]
    return chain
