"""Saves and loads the latents file: a `Film` as safetensors. `docs/formats.md` describes it."""

import json
import operator
from collections.abc import Callable
from pathlib import Path

import torch

from ...base.reporting import H3Error
from ...base.writing import Kind, whole_file
from ...diffusion.geometry import CELL, FPS, Canvas
from ...diffusion.latents import Latents
from ...media.film import EDIT, SKIPPED, Film, Segment
from ...media.sound import MAX_RATE, MIN_RATE, Recording
from ...media.soundtrack import Soundtrack
from ...request.request import SUFFIXES
from ...weights.tensor_files import (
    StoredTensor,
    TensorFiles,
    as_safetensors,
    is_tensor_file,
    open_file,
    read_header,
)

FORMAT = "h3pack.latents"
VERSION = 3
_PLAIN_VERSION = 2  # for a film that earlier releases play as it is meant


def _prefixes(segments: int) -> list[str]:
    return [*(f"earlier.{index}." for index in range(segments - 1)), ""]


def save_film(film: Film, path: Path) -> None:
    tensors, soundtrack = dict[str, torch.Tensor](), film.soundtrack and film.soundtrack.at_own_pace()
    spares = [segment.spare for segment in film.segments]
    is_plain = not any(spares) and not (soundtrack and soundtrack.gaps_during(0, film.frames))
    for prefix, segment in zip(_prefixes(len(film.segments)), film.segments, strict=True):
        tensors |= {prefix + name: stream for name, stream in segment.latents._asdict().items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(_PLAIN_VERSION if is_plain else VERSION),
        "overlaps": json.dumps([segment.overlap for segment in film.segments]),
        "settings": json.dumps(film.settings),
    }
    if cuts := [index for index, segment in enumerate(film.segments) if segment.is_cut]:
        metadata["cuts"] = json.dumps(cuts)
    if led := [index for index, segment in enumerate(film.segments) if segment.is_led]:
        metadata["led"] = json.dumps(led)
    if film.loops:
        metadata["loops"] = "true"
    if any(spares):
        metadata["spares"] = json.dumps(spares)
    if film.size != film.canvas:
        metadata["size"] = json.dumps([film.size.width, film.size.height])
    if film.late:
        metadata["late"] = str(film.late)
    if soundtrack is not None:
        tensors["soundtrack"] = torch.from_numpy(soundtrack.samples)
        metadata |= {"soundtrack_start": str(soundtrack.start), "soundtrack_source": soundtrack.source}
        if soundtrack.own is not None:
            tensors["recording"] = torch.from_numpy(soundtrack.own.samples)
            metadata["recording_rate"] = str(soundtrack.rate)
        if soundtrack.gaps:
            metadata["soundtrack_gaps"] = json.dumps(soundtrack.gaps)
        if not soundtrack.is_padded:
            metadata["soundtrack_padded"] = "false"
    with whole_file(path, LATENTS) as file:
        file.write(as_safetensors(tensors, metadata))


def saving_notes(film: Film) -> list[str]:
    """Returns notes on what a latents file leaves out of a film that lies over the user's video."""
    if film.footage is None:
        return []
    part = f"{film.frames} frames from {max(0, float(film.footage.origin)):.2f} s on"
    notes = [f"The latents file holds {part} as the model saw them, and not the video's own pixels or sound."]
    if film.footage.pace != FPS:
        notes.append(f"It plays at {float(FPS / film.footage.pace):.1%} of the video's speed.")
    if SKIPPED in film.settings.get(EDIT, {}):
        notes.append("Its frames stand still between the parts of the edit, where nothing was encoded.")
    return notes


def load_film(path: Path) -> Film:
    """Reads a latents file, or a plain file of `video` and `audio` as a script would write it."""
    return _load(path, StoredTensor.read)[0]


def load_outline(path: Path) -> tuple[Film, list[StoredTensor]]:
    """Reads a film whose latents are only shapes, and says where each clip's video latent is stored."""
    film, files = _load(path, StoredTensor.meta)
    return film, [files.tensors[f"{prefix}video"] for prefix in _prefixes(len(film.segments))]


def _load(path: Path, read: Callable[[StoredTensor], torch.Tensor]) -> tuple[Film, TensorFiles]:
    if path.suffix.lower() in SUFFIXES and not is_tensor_file(path):
        raise H3Error(f"{path} is not a latents file, as --save-latents or H3 Save Latent writes one.")
    files = open_file(path)
    try:
        return _read(files, read), files
    except H3Error as error:
        raise H3Error(f"Cannot open {path}: {error}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise H3Error(f"Cannot open {path}: its metadata is damaged, or does not match its tensors.") from None


def holds_latents(path: Path) -> bool:
    """Tells a latents file from a LoRA or a model, by its header."""
    try:
        files = read_header(path)
    except H3Error:
        return False
    return files.metadata.get("format") == FORMAT or {*Latents._fields} <= files.tensors.keys()


def saved_canvas(path: Path) -> Canvas:
    """Reads the canvas of a latents file from its header."""
    video = read_header(path).tensors.get("video")
    if video is None or len(video.shape) != 5:
        raise H3Error(f"{path} is not a latents file.")
    return Canvas(video.shape[4] * CELL, video.shape[3] * CELL)


LATENTS = Kind("a latents file", holds_latents)


def _read(files: TensorFiles, read: Callable[[StoredTensor], torch.Tensor]) -> Film:
    # The version comes first, since a later one may name its tensors differently.
    version = int(files.metadata.get("format_version", VERSION))
    if version > VERSION and files.metadata.get("format", FORMAT) == FORMAT:
        raise H3Error(f"it is in format version {version}, from a later H3 Pack. Update the pack.")
    if not {"video", "audio"} <= files.tensors.keys():
        raise H3Error("it is not an H3 latents file, which has `video` and `audio` tensors.")

    unread = dict(files.tensors)
    overlaps = [operator.index(overlap) for overlap in json.loads(files.metadata.get("overlaps", "[0]"))]
    cuts = set(json.loads(files.metadata.get("cuts", "[]")))
    led = set(json.loads(files.metadata.get("led", "[]")))
    spares = json.loads(files.metadata.get("spares", "null")) or [0] * len(overlaps)
    size = None
    if "size" in files.metadata:
        size = Canvas(*map(operator.index, json.loads(files.metadata["size"])))
    clips = zip(_prefixes(len(overlaps)), overlaps, spares, strict=True)
    segments = tuple(
        Segment(
            Latents(*(read(unread.pop(prefix + name)).float() for name in Latents._fields)),
            overlap,
            index in cuts,
            operator.index(spare),
            index in led,
            size,
        )
        for index, (prefix, overlap, spare) in enumerate(clips)
    )
    if left_out := sorted(name for name in unread if name.startswith("earlier.")):
        raise H3Error(f"its metadata is damaged: `overlaps` has no entry for the segment of {left_out[0]}.")
    late = float(files.metadata.get("late", 0))
    if not abs(late) <= 1:
        raise H3Error(f"its metadata is damaged: `late` is {late}, and not a part of a frame.")
    settings = dict(json.loads(files.metadata.get("settings", "{}")))
    return Film(
        segments, _read_soundtrack(files), settings, loops=files.metadata.get("loops") == "true", late=late
    )


def _read_soundtrack(files: TensorFiles) -> Soundtrack | None:
    metadata, own = files.metadata, None
    if "soundtrack" not in files.tensors:
        return None
    if "recording" in files.tensors:
        own = Recording(files.tensors["recording"].read().float().numpy(), int(metadata["recording_rate"]))
        if not MIN_RATE <= own.rate <= MAX_RATE:
            raise H3Error(f"its metadata is damaged: `recording_rate` is {own.rate} Hz.")
    listed = json.loads(metadata.get("soundtrack_gaps", "[]"))
    gaps = tuple((operator.index(start), operator.index(stop)) for start, stop in listed)
    samples = files.tensors["soundtrack"].read().float().numpy()
    edges = [0, *(edge for gap in gaps for edge in gap)]
    if gaps and (edges != sorted(edges) or edges[-1] > (own.samples if own else samples).size // 2):
        raise H3Error("its metadata is damaged: `soundtrack_gaps` are not in order within the soundtrack.")
    start, source = int(metadata.get("soundtrack_start", 0)), metadata.get("soundtrack_source", "")
    return Soundtrack(samples, start, source, own, gaps, metadata.get("soundtrack_padded") != "false")
