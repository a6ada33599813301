"""A network's settings that shapes cannot tell, read from config files or a header, in diffusers' terms."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base.reporting import H3Error
from .header_limits import parse_json
from .tensor_files import TensorFiles, read_json

Settings = dict[str, Any]

# Our own header entry, for single files whose settings are not the released model's.
_OWN_KEY, _OWN_VERSION = "h3_pack_settings", 1
_ORIGINAL_NAMES = {
    "token_refiner_num_layers": "num_refiner_layers",
    "rope_inv_freq_len": "rope_freq_dim",
    "vae_clip_length": "clip_length",
    "vae_token_drop": "token_drop",
    "space_down": "spatial_downsample_factors",
    "time_down": "temporal_downsample_factors",
    "padding_mode": "spatial_padding_mode",
    "sample_rate": "sampling_rate",
}
_ORIGINAL_DECODER_NAMES = {
    "num_layers": "decoder_num_layers",
    "dim_head": "decoder_attention_head_dim",
    "rope_theta": "decoder_rope_theta",
    "rope_dim_ratio": "decoder_rope_dim_ratio",
}


def folder_settings(folder: Path) -> Settings:
    """Reads a network's settings from its config files, of which the original layout gives a VAE several."""
    settings = read_json(folder / "config.json")
    if (folder / "source").is_dir():
        source = read_json(folder / "source/config.json")
        decoder = section(folder, source, "vit_decoder_kwargs")
        settings |= source
        settings |= {ours: decoder[key] for key, ours in _ORIGINAL_DECODER_NAMES.items() if key in decoder}
    if (folder / "metadata.json").exists():
        settings |= section(folder, read_json(folder / "metadata.json"), "metadata", "kwargs")
    return _renamed(settings)


def header_settings(files: TensorFiles) -> Settings:
    """Reads a network's settings from the header of its single file. Most files have none."""
    config = _entry(files, "config") or {}  # other tools keep other things under this name
    settings = _renamed(section(files.path, config, "transformer"))
    if (own := _entry(files, _OWN_KEY)) is None:
        raise H3Error(f"{files.path} has a damaged {_OWN_KEY} entry in its header. Download it again.")
    if own and own.get("version") != _OWN_VERSION:
        raise H3Error(
            f"{files.path} has settings of version {own.get('version')}. Update H3 Pack to read them."
        )
    return settings | section(files.path, own, "settings")


def as_metadata(settings: Settings) -> dict[str, str]:
    return {_OWN_KEY: json.dumps({"version": _OWN_VERSION, "settings": settings})}


def section(path: Path, settings: Mapping[str, Any], *keys: str) -> Settings:
    """Returns the nested table of settings under `keys`, or an empty table if it is absent."""
    for key in keys:
        settings = settings.get(key, {})
        if not isinstance(settings, dict):
            raise H3Error(f"{path} sets {key} to {settings!r}, where a table belongs. Restore its config.")
    return dict(settings)


def positive(path: Path, key: str, value: Any, whole: bool = False) -> Any:
    """Returns a setting's value, and refuses one that is not a positive number."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 < value < 1e30 or (whole and value % 1):
        number = "whole number" if whole else "number"
        raise H3Error(f"{path} sets {key} to {value!r}; it must be a positive {number}. Restore its config.")
    return int(value) if whole else value


def _renamed(settings: Settings) -> Settings:
    return {_ORIGINAL_NAMES.get(key, key): value for key, value in settings.items()}


def _entry(files: TensorFiles, key: str) -> Settings | None:
    try:
        entry = parse_json(files.metadata.get(key, "{}"))
    except ValueError:
        return None
    return entry if isinstance(entry, dict) else None
