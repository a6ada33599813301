"""Keeps an output from replacing a model's files."""

from pathlib import Path

from ...base.reporting import H3Error
from ...weights.folders import CheckpointFolder, extra_paths_file
from ...weights.kinds import WEIGHT_SUFFIXES
from ...weights.qwen import HOST_TOKENIZER, OWN_TOKENIZER
from ...weights.tensor_files import read_header
from .latent_file import FORMAT

_MODEL_SUFFIXES = (*WEIGHT_SUFFIXES, ".json", ".txt", ".jinja")  # weights, configs and tokenizers


def check_no_model_file(output: Path, folder: CheckpointFolder) -> None:
    """Refuses an output that would overwrite a model's file, or be read as a shard of a model.

    Weights are told by their content, so that no link or other spelling of the path hides them.
    """
    if not output.exists():
        if output.suffix.lower() == ".safetensors" and (output.parent / "config.json").exists():
            raise H3Error(f"{output} would be read as a shard of the model beside it. Choose another folder.")
    elif output.is_file() and _is_model_file(output, folder):
        raise H3Error(f"Writing {output} would overwrite a model's file. Choose another name.")


def _is_model_file(path: Path, folder: CheckpointFolder) -> bool:
    try:
        return read_header(path).metadata.get("format") != FORMAT  # any tensors but our latents
    except H3Error:
        return path.suffix.lower() == ".gguf" or _serves(path, folder)


def _serves(path: Path, folder: CheckpointFolder) -> bool:
    """Says whether a file is a config, a tokenizer's file or unreadable weights, where the pipeline reads."""
    picked = folder.picked.values()
    places = [folder.root, folder.root.absolute().parent / HOST_TOKENIZER, *folder.embedding_folders, *picked]
    places += [part.parent / name for part in picked for name in ("config.json", "tokenizer", OWN_TOKENIZER)]
    places += filter(None, [folder.tokenizer])
    spellings = path.resolve(), path.absolute().parent.resolve() / path.name  # a hub's cache is all links
    if extra_paths_file(folder.root).resolve() in spellings:
        return True
    is_inside = any(spelling.is_relative_to(place.resolve()) for spelling in spellings for place in places)
    return is_inside and path.suffix.lower() in _MODEL_SUFFIXES
