"""Chooses the video decoder's attention: int8 only for a film whose own attention was approximate."""

from collections.abc import Mapping
from typing import Any

import torch

from ..base.progress import Note
from ..media.film import Film
from ..models.attention import int8_attention, int8_obstacle
from ..models.runtime import Attend, torch_attention
from ..weights.parts import VideoVaePart
from .speed import HINTED, INT8, SPARSE, VSA


def was_approximate(film: Film) -> bool:
    """Says whether every clip of a film was sampled with approximate attention. One exact clip means no."""
    records = film.clip_settings
    if film.footage is not None:  # whose own stretches were never sampled
        records = [record for record in records if record]
    if "attention" in film.settings:  # an edit of several clips is not among theirs
        records.append(film.settings)
    return bool(records) and all(map(_is_approximate, records))


def decoder_attention(part: VideoVaePart, device: torch.device, dtype: torch.dtype, note: Note) -> Attend:
    """Returns the video decoder's attention for an approximate film: int8 if it can run, else exact."""
    if not part.has_int8_decoder or dtype != torch.float16:
        return torch_attention
    if int8_obstacle(device, dtype, part.config.decoder.head_dim):
        return torch_attention
    note("The decoder's attention is int8, since the render's was approximate too.")
    return int8_attention


def _is_approximate(settings: Mapping[str, Any]) -> bool:
    return settings.get("attention") in (INT8, SPARSE, VSA, HINTED) or "sparse_attention_node" in settings
