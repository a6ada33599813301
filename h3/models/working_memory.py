"""How much working memory the DiT, the VAEs and training need on their device, weights aside."""

from functools import cache

import torch

from ..diffusion.geometry import CELL, GROUP_FRAMES, SAMPLES_PER_LATENT, STILL_FRAMES
from .attention.approximate import SPARSE_BYTES_PER_HEAD
from .dit.chunking import Chunking
from .dit.network import DiTConfig
from .linears import without_weights
from .runtime import SHORT_CHUNK, Runtime
from .vae.audio import AudioVaeConfig
from .vae.video import TILE_CELLS, TILES_AT_ONCE, WINDOW_LATENTS, tile_starts
from .vae.video_decoder import VideoDecoderConfig, clip_decode_bytes
from .vae.video_encoder import VideoEncoder, VideoEncoderConfig

_FLOAT = 4
_MARGIN = 1.1  # for the small tensors that the sums below leave out


def video_decode_bytes(config: VideoDecoderConfig, height: int, width: int, value_bytes: int) -> int:
    """Estimates video decoding's peak memory: a window of pixels, its overlap, and a batch of tiles."""
    tiles = len(tile_starts(height // CELL)) * len(tile_starts(width // CELL))
    tile = min(height, TILE_CELLS * CELL) * min(width, TILE_CELLS * CELL)
    tokens = min(tiles, TILES_AT_ONCE) * (1 if config.is_image else WINDOW_LATENTS) * tile // CELL**2
    network = tokens * ((4 * config.mlp_width + config.width) * value_bytes + 2 * config.width * _FLOAT)
    window = GROUP_FRAMES + STILL_FRAMES
    pixels = (window + STILL_FRAMES + 1) * height * width + 2 * window * tile
    if config.is_image:  # the picture, and its clamped copy
        pixels = 2 * height * width + 2 * tile
    return round(_MARGIN * (network + 3 * _FLOAT * pixels))


def latent_decode_bytes(
    config: VideoDecoderConfig, latent: torch.Size, dtype: torch.dtype, weight_dtype: torch.dtype
) -> int:
    """Estimates the peak memory of decoding a latent in `dtype`, with the largest weight if that is cast."""
    cast = 0 if dtype == weight_dtype else 2 * config.mlp_width * config.width * dtype.itemsize
    if config.is_sol:
        return cast + clip_decode_bytes(config, latent, dtype.itemsize)
    return cast + video_decode_bytes(config, latent[3] * CELL, latent[4] * CELL, dtype.itemsize)


def video_encode_bytes(config: VideoEncoderConfig, frames: int, dtype: torch.dtype = torch.float32) -> int:
    """Estimates the peak memory of encoding a video tile.

    That is six copies of the first level's features, one with two more frames. In float16 a copy of the weights
    comes on top. The padding kernel needs a quarter less in all.
    """
    copies = 6 * (1 if frames == 1 else GROUP_FRAMES) + 2
    features = copies * config.widths[0] * (TILE_CELLS * CELL) ** 2
    weights = 0 if dtype == torch.float32 else _encoder_weights(config)
    return round((_MARGIN * features + weights) * dtype.itemsize)


@cache
def _encoder_weights(config: VideoEncoderConfig) -> int:
    with without_weights():
        return sum(weight.numel() for weight in VideoEncoder(config).parameters())


def audio_bytes(config: AudioVaeConfig, latents: int) -> int:
    """Estimates the audio VAE's peak memory, in encoding: five copies of the first stage's features."""
    return round(_MARGIN * 5 * config.encoder_width * latents * SAMPLES_PER_LATENT * _FLOAT)


def replay_bytes(config: DiTConfig, rows: int, value_bytes: int) -> int:
    """Estimates the peak memory of a DiT forward and backward in training.

    That is every block's input, and all of one block's work and weights.
    """
    block = config.block
    inner = block.attention_width
    work = 6 * block.width + 8 * inner + 4 * block.mlp_width
    weights = block.matrix_weights + 3 * inner * block.width  # each group of heads copies its rows of QKV
    return (rows * (config.depth * block.width + work) + weights) * value_bytes


def sampling_bytes(
    config: DiTConfig, rows: int, value_bytes: int, text_rows: int = 0, chunking: Chunking | None = None
) -> int:
    """Estimates a DiT forward's peak working memory: the most of the refiner, any attention and an MLP."""
    block = config.block
    inner = block.attention_width
    heads = usual_heads = min(Runtime.group_heads, block.heads)
    if chunking is None:
        chunking = usual_chunking(rows)
    else:  # FastH3's attention keeps a second copy of a group. Its usual groups are halved for that
        heads = min(chunking.group_heads, block.heads) * (2 if block.has_sparse_gate else 1)
    group = heads * block.head_dim

    weight_rows = 3 * group * block.width
    rotating = 3 * inner * -(-rows // len(Runtime().chunks(0, rows)))
    workspace = rows * heads * SPARSE_BYTES_PER_HEAD // value_bytes
    attention = rows * (2 * block.width + inner + 3 * group) + max(weight_rows, rotating, workspace)

    chunk = rows
    if rows > SHORT_CHUNK:  # a long prompt then has chunks of its own
        chunk = min(chunking.chunk_rows, max(text_rows, rows - text_rows))
    mlp = rows * block.width + chunk * (4 * block.mlp_width + block.width)

    # Under ComfyUI the refiner projects all heads at once. Its result then lies beside every forward.
    refiner = text_rows * (config.text_dim + 3 * block.width + 4 * inner + 3 * usual_heads * block.head_dim)
    return round(_MARGIN * value_bytes * max(refiner, max(attention, mlp) + text_rows * block.width))


def least_sampling_bytes(config: DiTConfig, rows: int, value_bytes: int, is_approximate: bool) -> int:
    """Estimates the peak memory of a DiT forward's attention in low-memory mode, with no margin.

    That is the stream, the attention's output, one group of heads, and an approximate attention's workspace.
    """
    block = config.block
    heads = min(Runtime.group_heads, block.heads)
    values = block.width + block.attention_width + 3 * heads * block.head_dim
    return rows * (values * value_bytes + (heads * SPARSE_BYTES_PER_HEAD if is_approximate else 0))


def lora_bytes(config: DiTConfig, rows: int, value_bytes: int, rank: int) -> int:
    """Estimates what LoRAs of this rank on QKV add to a forward's working memory.

    That is their narrowed input, and float32 weights worth three such layers: in use, cast and fetched ahead.
    """
    block = config.block
    return rank * (rows * value_bytes + 3 * (block.width + 3 * block.attention_width) * _FLOAT)


def usual_chunking(rows: int) -> Chunking:
    """Returns the default chunk sizes for a transformer block, which every GPU has room for.

    Any other sizes must give the same result, bit for bit.
    """
    return Chunking(Runtime().block_rows(rows), Runtime.group_heads)


def tuning_bytes(config: DiTConfig, rows: int, value_bytes: int, chunking: Chunking) -> int:
    """Estimates the peak memory of timing a chunk size, which keeps the block's input to run it again."""
    stream = rows * config.block.width * value_bytes
    return sampling_bytes(config, rows, value_bytes, chunking=chunking) + stream


def tuning_room(config: DiTConfig, rows: int, value_bytes: int, capacity: int, weight_bytes: int) -> int:
    """Returns how many bytes of a GPU's `capacity` to reserve for larger, faster chunks, or 0 if none fits.

    A model that fits stays whole. One that is streamed anyway gives up to half of the card, since a few more
    blocks then arrive behind the work of the others.
    """
    room = capacity - weight_bytes
    if room < sampling_bytes(config, rows, value_bytes):
        room = capacity // 2
    wider = usual_chunking(rows).wider(rows, config.block)
    needs = [tuning_bytes(config, rows, value_bytes, chunking) for chunking in wider]
    return max((need for need in needs if need <= room), default=0)
