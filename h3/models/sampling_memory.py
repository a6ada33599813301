"""How much working memory a forward of the DiT needs, and how much more it can put to use."""

from .attention import SPARSE_BYTES_PER_HEAD
from .chunking import Chunking
from .dit import DiTConfig
from .runtime import SHORT_CHUNK, Runtime

_MARGIN = 1.1  # for the small tensors that the sums below leave out


def sampling_bytes(
    config: DiTConfig, rows: int, value_bytes: int, text_rows: int = 0, chunking: Chunking | None = None
) -> int:
    """Estimates a DiT forward's peak working memory: the most of the refiner, any attention and an MLP."""
    runtime, block = Runtime(), config.block
    inner, heads = block.attention_width, min(runtime.group_heads, block.heads)
    if chunking is None:
        chunking = usual_chunking(rows)
    else:  # FastH3's attention keeps a second copy of a group. Its usual groups are halved for that
        heads = min(chunking.group_heads, block.heads) * (2 if block.has_sparse_gate else 1)
    group = heads * block.head_dim

    weight_rows = 3 * group * block.width
    rotating = 3 * inner * -(-rows // len(runtime.chunks(0, rows)))
    workspace = rows * heads * SPARSE_BYTES_PER_HEAD // value_bytes
    attention = rows * (2 * block.width + inner + 3 * group) + max(weight_rows, rotating, workspace)

    chunk = rows
    if rows > SHORT_CHUNK:  # a long prompt then has chunks of its own
        chunk = min(chunking.chunk_rows, max(text_rows, rows - text_rows))
    mlp = rows * block.width + chunk * (4 * block.mlp_width + block.width)

    # Under ComfyUI the refiner projects all heads at once. Its result then lies beside every forward.
    refiner_group = min(runtime.group_heads, block.heads) * block.head_dim
    refiner = text_rows * (config.text_dim + 3 * block.width + 4 * inner + 3 * refiner_group)
    return round(_MARGIN * value_bytes * max(refiner, max(attention, mlp) + text_rows * block.width))


def usual_chunking(rows: int) -> Chunking:
    """Returns the default chunking, which every card has room for and whose bits any other must give."""
    runtime = Runtime()
    return Chunking(runtime.block_rows(rows), runtime.group_heads)


def tuning_bytes(config: DiTConfig, rows: int, value_bytes: int, chunking: Chunking) -> int:
    """Estimates the peak memory of trying out a chunking, which keeps the block's input to run it again."""
    stream = rows * config.block.width * value_bytes
    return sampling_bytes(config, rows, value_bytes, chunking=chunking) + stream


def tuning_room(config: DiTConfig, rows: int, value_bytes: int, capacity: int, weight_bytes: int) -> int:
    """Returns the bytes of a card's `capacity` to leave for wider chunkings, or 0 if none fits.

    A model that fits stays whole. One that is streamed anyway gives up to half of the card, since a few more
    blocks then arrive behind the work of the others.
    """
    room = capacity - weight_bytes
    if room < sampling_bytes(config, rows, value_bytes):
        room = capacity // 2
    wider = usual_chunking(rows).wider(rows, config.block.heads)
    needs = [tuning_bytes(config, rows, value_bytes, chunking) for chunking in wider]
    return max((need for need in needs if need <= room), default=0)
