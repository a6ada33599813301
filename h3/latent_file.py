"""The latents file: a `Film` as safetensors. `docs/formats.md` describes it."""

import json
from pathlib import Path

import safetensors.torch

from .checkpoints.tensor_files import open_file
from .errors import H3Error
from .files import whole_file
from .film import Film, Segment
from .latents import Latents

FORMAT = "h3pack.latents"
VERSION = 1


def _prefixes(segments: int) -> list[str]:
    return [*(f"earlier.{index}." for index in range(segments - 1)), ""]


def save_film(film: Film, path: Path) -> None:
    tensors = {} if film.soundtrack is None else {"soundtrack": film.soundtrack}
    for prefix, segment in zip(_prefixes(len(film.segments)), film.segments, strict=True):
        tensors |= {prefix + name: stream for name, stream in segment.latents._asdict().items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "overlaps": json.dumps([segment.overlap for segment in film.segments]),
        "settings": json.dumps(film.settings),
    }
    # Cloned, because safetensors refuses tensors that share memory.
    separate = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with whole_file(path) as file:
        file.write(safetensors.torch.save(separate, metadata))


def load_film(path: Path) -> Film:
    """Also opens a plain file of `video` and `audio`, as a script would write it."""
    files = open_file(path)
    if not {"video", "audio"} <= files.tensors.keys():
        raise H3Error(f"{path} is not an H3 latents file: it has no `video` and `audio` tensors.")
    try:
        version = int(files.metadata.get("format_version", VERSION))
        if version > VERSION:
            raise H3Error(f"it is in format version {version}, from a later H3 Pack. Update the pack.")
        overlaps = [int(overlap) for overlap in json.loads(files.metadata.get("overlaps", "[0]"))]
        segments = tuple(
            Segment(
                Latents(*(files.tensors[prefix + name].read().float() for name in Latents._fields)), overlap
            )
            for prefix, overlap in zip(_prefixes(len(overlaps)), overlaps, strict=True)
        )
        soundtrack = files.tensors["soundtrack"].read().float() if "soundtrack" in files.tensors else None
        return Film(segments, soundtrack, dict(json.loads(files.metadata.get("settings", "{}"))))
    except H3Error as error:
        raise H3Error(f"Cannot open {path}: {error}") from None
    except (ValueError, KeyError, TypeError):
        raise H3Error(f"Cannot open {path}: its metadata is damaged, or does not match its tensors.") from None
