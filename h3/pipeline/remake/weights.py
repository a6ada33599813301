"""Finds the weights that made a clip among a pipeline's files, and says where those at hand differ."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...base.reporting import H3Error
from ...diffusion.schedule import AUTO, NO_UPSCALER
from ...weights.folders import listed_files
from ...weights.kinds import WEIGHT_SUFFIXES, Kind
from ...weights.lora.stack import LoraChoice
from ...weights.upscaler import upscalers_in
from ..components import Components
from ..model_options import ModelOptions
from .passes import base_name
from .record import WEIGHTS, Entry, weights_digest


class Picked(NamedTuple):
    """The weights with which to repeat one pass."""

    model: ModelOptions
    upscaler: str
    has_own_dit: bool  # the very one that made it


def weights_of(settings: Entry, kind: Kind) -> list[Entry]:
    """Lists a pass's weights of one kind. Earlier releases and other packs' loaders leave only their names."""
    entries = [entry for entry in settings.get(WEIGHTS, ()) if entry["role"] == kind.value]
    if entries:
        return entries
    if kind is Kind.LORA:
        return [{"file": name, "strength": strength} for name, strength, *_ in settings.get("loras", ())]
    name = {Kind.DIT: settings.get("model"), Kind.UPSCALER: settings.get("upscaler")}.get(kind)
    return [] if name in (None, NO_UPSCALER) else [{"file": name}]


def are_recorded(choices: Sequence[LoraChoice], entries: Sequence[Entry], with_strength: bool) -> bool:
    """Says whether each of these LoRAs is one that the clip was made with."""

    def is_same(choice: LoraChoice, entry: Entry) -> bool:
        return _is_file(choice.path, entry) and (not with_strength or choice.strength == entry["strength"])

    return all(any(is_same(choice, entry) for entry in entries) for choice in choices)


def pick_weights(
    components: Components, settings: Entry, folders: Sequence[Path], name: str, keeps_loras: bool
) -> Picked:
    """Picks the files that a pass ran with, wherever the user has left the choice open.

    With `keeps_loras`, the pipeline's own LoRAs take the place of the recorded ones.
    """
    model, folder, has_own_dit = components.options, components.folder, False
    for kind in Kind.DIT, Kind.TEXT_ENCODER:
        for entry in weights_of(settings, kind):
            candidates = folder.candidates(kind)
            path = _among(candidates, entry)
            if path is not None and len(candidates) > 1:
                model = replace(model, **{kind.value: path.absolute()})  # type: ignore[arg-type]
            has_own_dit |= kind is Kind.DIT and path is not None
    if not keeps_loras:
        entries = weights_of(settings, Kind.LORA)
        paths = [_among(_lora_files(components, folders, entry), entry) for entry in entries]
        missing = [base_name(entry["file"]) for entry, path in zip(entries, paths, strict=True) if path is None]
        if missing:
            raise H3Error(
                f"{name} was made with these LoRAs, which are not at hand: {', '.join(missing)}. Put them in "
                "ComfyUI's loras folder or beside the file, or give them as LoRAs."
            )
        loras = [
            (path.absolute(), entry["strength"], entry.get("qkv_order"))
            for entry, path in zip(entries, paths, strict=True)
            if path is not None
        ]
        skips = any(entry.get("skip_adaln") for entry in entries) or bool(loras and model.lora_skip_adaln)
        embedding = model.lora_time_embedding if loras else None
        model = replace(model, loras=loras, lora_skip_adaln=skips, lora_time_embedding=embedding)
    upscaler = NO_UPSCALER if settings.get("upscaler") == NO_UPSCALER else AUTO
    for entry in weights_of(settings, Kind.UPSCALER):
        beside = [each / base_name(entry["file"]) for each in folders]
        candidates = [*upscalers_in(folder.upscaler_folders()).values(), *filter(Path.is_file, beside)]
        upscaler = str(_among(candidates, entry) or AUTO)
    return Picked(model, upscaler, has_own_dit)


def differences(settings: Entry, used: Iterable[Entry], name: str) -> Iterator[str]:
    """Yields a warning for each network that is not the one on record. LoRAs differ only by the user's wish."""
    now = {entry["role"]: entry for entry in used}
    for kind in Kind.DIT, Kind.TEXT_ENCODER, Kind.VIDEO_VAE, Kind.AUDIO_VAE, Kind.UPSCALER:
        for entry in weights_of(settings, kind):
            own, file = now.get(kind.value), base_name(entry["file"])
            if own is None:
                yield f"Warning: {name} was made with {file}, which is not used now."
            elif own["digest"] != entry.get("digest", own["digest"]):
                yield f"Warning: {name} was made with {file}, and {own['file']} here has other content."
            elif "digest" not in entry and own["file"] != file:
                yield f"Warning: {name} was made with {file}, and {own['file']} is used in its place."


def _lora_files(components: Components, folders: Sequence[Path], entry: Entry) -> list[Path]:
    """Lists the files that could be a recorded LoRA: the pipeline's own, ComfyUI's, and nearby namesakes."""
    name = base_name(entry["file"])
    nearby = [folder / name for folder in folders if name.lower().endswith(WEIGHT_SUFFIXES)]
    listed = listed_files(components.folder.root, Kind.LORA).values()
    return [*(choice.path for choice in components.lora_choices), *filter(Path.is_file, nearby), *listed]


def _among(paths: Iterable[Path], entry: Entry) -> Path | None:
    """Returns the recorded file among these. Its namesakes are tried first, since each try reads from disk."""
    likeliest_first = sorted(paths, key=lambda path: path.name != base_name(entry["file"]))
    return next((path for path in likeliest_first if _is_file(path, entry)), None)


def _is_file(path: Path, entry: Entry) -> bool:
    if "digest" in entry:
        return weights_digest(path) == entry["digest"]
    return path.name == base_name(entry["file"])
