"""Reading the attention that a DiT's file names for each block."""

import json

from ..base.errors import H3Error
from ..models.attention_hints import Hint, Hints, parse_hints
from .parts import DiTPart


def read_hints(part: DiTPart) -> Hints:
    """Reads each block's attention hints from a DiT's file. Returns () if the file has none."""
    hints = tuple(_of_block(part, block) for block in range(part.config.depth))
    return hints if any(hints) else ()


def _of_block(part: DiTPart, block: int) -> tuple[Hint, ...]:
    name = f"blocks.{block}.attn.comfy_attention.config"
    if (stored := part.weights.files.tensors.get(name)) is None:
        return ()
    try:
        return parse_hints(json.loads(stored.read().numpy().tobytes()))
    except (ValueError, TypeError, AttributeError):
        raise H3Error(
            f"In {part.weights.path}, {name} does not name an attention. Download the file again."
        ) from None
