"""How much working memory each stage needs on its device, weights aside."""

from .geometry import GROUP_FRAMES, SAMPLES_PER_LATENT, STILL_FRAMES
from .models.dit_block import BlockConfig
from .models.runtime import Runtime

_FLOAT = 4
_TILE_WORK = 1 << 30


def sampling_bytes(block: BlockConfig, rows: int, value_bytes: int) -> int:
    """One forward over `rows` packed rows."""
    runtime = Runtime()
    group = min(runtime.group_heads, block.heads) * block.head_dim
    whole = 2 * block.width + block.heads * block.head_dim + 4 * group
    chunk = 4 * block.mlp_width + 2 * block.width
    return (rows * whole + min(rows, runtime.chunk_rows) * chunk) * value_bytes


def video_vae_bytes(height: int, width: int) -> int:
    """One window of pixels, and the work on one tile."""
    return (GROUP_FRAMES + 2 * STILL_FRAMES) * height * width * 3 * _FLOAT + _TILE_WORK


def audio_vae_bytes(latents: int) -> int:
    return latents * SAMPLES_PER_LATENT * 512 * _FLOAT
