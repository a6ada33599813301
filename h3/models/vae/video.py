"""The video VAE, between pixels and latents. Its tiles are part of the model: no other size will do."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor, nn

from ...base.reporting import H3Error
from ...diffusion.geometry import CELL, GROUP_FRAMES, GROUP_LATENTS, STILL_FRAMES, VIDEO_CHANNELS
from ..functional import LatentStatistics, per_channel, repeat_last
from ..runtime import Attend, torch_attention
from .video_decoder import FRAMES_PER_CELL, SolDecoder, VideoDecoder, VideoDecoderConfig
from .video_encoder import VideoEncoder, VideoEncoderConfig, in_float16

TILE_CELLS = 256 // CELL
_MIN_OVERLAP_CELLS = 64 // CELL

WINDOW_LATENTS = GROUP_LATENTS + 2  # a group, and the start of the next to fade into it
TILES_AT_ONCE = 4  # when an accelerator decodes: one tile's 1,797 rows are few for it

PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)
# The released VAE's.
# fmt: off
VIDEO_STATISTICS = LatentStatistics(
    (
        0.85809034, -0.96065915, 1.066164, -0.50903255, -0.2727582, -1.3675414, -0.2553255, -0.26907554,
        -0.5376841, -0.04640973, 0.66573703, 0.19690128, -0.5460608, -0.4035342, -0.23683025, 0.25928453,
        -0.30133945, 0.21134199, -1.1206849, 0.35819334, -0.042251438, 0.260483, 0.22864093, 0.7056032,
    ),
    (
        1.2223774, 1.2767264, 1.6831775, 1.7549455, 1.5636216, 2.1941435, 0.9653138, 1.0569886,
        0.8419489, 0.7729953, 1.8955938, 0.94684184, 0.79968095, 0.449889, 0.71974, 0.6936293,
        2.961095, 2.76942, 3.0496185, 2.1088054, 3.2762263, 3.1627357, 2.2816813, 2.6127844,
    ),
)
# fmt: on
_POSTERIOR_SEED = 42
_LOG_VARIANCE_RANGE = (-30.0, 20.0)
_LAST_LATENTS = 2  # of the last group, which in 17k+5 frames has only five
# A group's first latent stands for one frame, the last of the four that it decodes to.
_WINDOW_FRAMES = [
    frame
    for frame in range(WINDOW_LATENTS * FRAMES_PER_CELL)
    if frame % (GROUP_LATENTS * FRAMES_PER_CELL) >= FRAMES_PER_CELL - 1
]


def tile_starts(cells: int) -> list[int]:
    """Returns where the VAE's tiles begin along one side of the picture, in latent cells."""
    if cells <= TILE_CELLS:
        return [0]
    longest_stride = TILE_CELLS - _MIN_OVERLAP_CELLS
    gaps = math.ceil((cells - TILE_CELLS) / longest_stride)
    stride, longer = divmod(cells - TILE_CELLS, gaps)
    return [0, *accumulate(stride + 1 if gap >= gaps - longer else stride for gap in range(gaps))]


def fade_in(tensor: Tensor, previous: Tensor, dim: int) -> None:
    """Cross-fades from `previous` to the start of `tensor` along the negative `dim`, in place."""
    length = previous.shape[dim]
    weight = torch.arange(length, dtype=tensor.dtype, device=tensor.device) / length
    start = tensor.narrow(dim, 0, length)
    start.copy_(torch.lerp(previous, start, weight.view(length, *[1] * (-dim - 1))))


def encode_tiled(network: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """Encodes pixels tile by tile. As in the reference, each fades in against its unfaded neighbours."""
    result = beside = None
    above: dict[int, Tensor] = {}
    for rows, columns, tile in _tiles(network, pixels, CELL, 1):
        kept_height, kept_width = len(rows), len(columns)
        for_below, for_right = tile[..., kept_height:, :].clone(), tile[..., kept_width:].clone()
        if rows.start:
            fade_in(tile, above[columns.start], dim=-2)
        if columns.start:
            assert beside is not None
            fade_in(tile, beside, dim=-1)
        above[columns.start], beside = for_below, for_right

        if result is None:
            result = tile.new_empty(*tile.shape[:-2], *(side // CELL for side in pixels.shape[-2:]))
        result[..., rows.start : rows.stop, columns.start : columns.stop] = tile[..., :kept_height, :kept_width]
    assert result is not None
    return result


def decode_tiled(network: Callable[[Tensor], Tensor], latent: Tensor, at_once: int = 1) -> Tensor:
    """Decodes a latent tile by tile. Each fades in against the picture so far, so overlaps leave no step."""
    result = beside = None
    composed = reach = 0  # how far down the rows of tiles before this one go, and this one
    for rows, columns, tile in _tiles(network, latent, 1, at_once):
        top, left, right = rows.start * CELL, columns.start * CELL, columns.stop * CELL
        if result is None:
            result = tile.new_empty(*tile.shape[:-2], *(side * CELL for side in latent.shape[-2:]))
        if left:
            assert beside is not None
            fade_in(tile, beside, dim=-1)
        else:
            composed, reach = reach, top + tile.shape[-2]
        beside, kept = tile[..., right - left :].clone(), tile[..., : right - left]
        if top:
            fade_in(kept, result[..., top:composed, left:right], dim=-2)
        result[..., top:reach, left:right] = kept
        del tile, kept  # they would keep their batch alive beside the next
    assert result is not None
    return result


def _tiles(
    network: Callable[[Tensor], Tensor], source: Tensor, cell: int, at_once: int
) -> Iterator[tuple[range, range, Tensor]]:
    """Yields the network's result for each tile of [batch, ..., height, width]. A latent cell is `cell` wide.

    With it come the cells from the tile's start to the next one's.
    """
    size = TILE_CELLS * cell
    spans = list(product(*(_tile_spans(side // cell) for side in source.shape[-2:])))
    inputs = [source[..., y.start * cell :, x.start * cell :][..., :size, :size] for y, x in spans]
    results = _in_batches(network, inputs, at_once)
    for rows, columns in spans:
        yield rows, columns, next(results)


def _tile_spans(cells: int) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([*tile_starts(cells), cells])]


def _in_batches(network: Callable[[Tensor], Tensor], tiles: Sequence[Tensor], at_once: int) -> Iterator[Tensor]:
    for first in range(0, len(tiles), at_once):
        batch = tiles[first : first + at_once]
        if len(batch) == 1:
            yield network(batch[0])
        else:
            yield from network(torch.cat(list(batch))).chunk(len(batch))


@dataclass(frozen=True)
class VideoVaeConfig:
    encoder: VideoEncoderConfig
    decoder: VideoDecoderConfig
    statistics: LatentStatistics
    has_encoder: bool = True  # light VAEs also come as a decoder alone
    still_frame: int | None = None  # of a decoder tuned on lone latents: which of their 4 frames to take

    def check_encoder(self) -> None:
        if not self.has_encoder:
            raise H3Error(
                "This video VAE is a decoder alone, so it cannot encode pictures or video. Use H3's own VAE, "
                "and this one only to decode: in H3 Decode, or with --save-latents and then `h3 decode`."
            )


def tiles_at_once(device: torch.device) -> int:
    return 1 if device.type == "cpu" else TILES_AT_ONCE


class VideoVae(nn.Module):
    """The video VAE. `dtype` is that of the decoder's matrix products, unless a call asks for a wider one."""

    def __init__(self, config: VideoVaeConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config
        self.encoder = VideoEncoder(config.encoder) if config.has_encoder else nn.Identity()
        if config.has_encoder:
            self.quant_conv = nn.Conv3d(2 * VIDEO_CHANNELS, 2 * VIDEO_CHANNELS, 1, dtype=torch.float32)
        self.post_quant_conv = nn.Conv3d(VIDEO_CHANNELS, VIDEO_CHANNELS, 1, dtype=torch.float32)
        self.decoder = (SolDecoder if config.decoder.is_sol else VideoDecoder)(config.decoder, dtype)

    def posterior(
        self, frames: Tensor, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Encodes [frames, height, width, 3], 8-bit or in 0 to 1, to the posterior's mean and log-variance.

        The frames can stay on the CPU: one tile of one group is on `device` at a time. The encoder computes in
        `dtype`, for which see `encoding_dtype`, and the result is float32.
        """
        self.config.check_encoder()
        is_half = dtype == torch.float16
        encoder = in_float16(self.encoder, device) if is_half else self.encoder

        def encode_tile(length: int, tile: Tensor) -> Tensor:
            pixels = tile.to(device).float() / (255 if tile.dtype == torch.uint8 else 1)
            pixels = (pixels - per_channel(PIXEL_MEAN, pixels)) / per_channel(PIXEL_STD, pixels)
            return self.quant_conv(encoder(repeat_last(pixels, length)))

        *whole, last = frames.movedim(-1, 0)[None].split(GROUP_FRAMES, dim=2)
        moments = [encode_tiled(partial(encode_tile, GROUP_FRAMES), group) for group in whole]
        if len(frames) == 1:
            last_length = 1
        elif is_half:  # the encoder is causal, so later frames would change only the latents that are dropped
            last_length = STILL_FRAMES
        else:
            last_length = GROUP_FRAMES
        ending = encode_tiled(partial(encode_tile, last_length), last[:, :, :last_length])
        kept = torch.cat([*moments, ending[:, :, :_LAST_LATENTS]], dim=2)
        mean, log_variance = kept.chunk(2, dim=1)
        return mean, log_variance.clamp(*_LOG_VARIANCE_RANGE)

    def encode(self, frames: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        """Encodes frames to a normalised latent on the CPU: the reference's fixed sample of the posterior."""
        mean, log_variance = (moment.cpu() for moment in self.posterior(frames, device, dtype))
        noise = torch.randn(mean.shape, generator=torch.Generator("cpu").manual_seed(_POSTERIOR_SEED))
        sample = mean + (log_variance / 2).exp() * noise
        return self.config.statistics.normalise(sample.half().float())

    def encode_posterior(self, picture: Tensor, device: torch.device) -> Tensor:
        """Encodes a reference of [1, height, width, 3] to the VAE's posterior for H3-Image, on the CPU."""
        mean, log_variance = (moment.cpu() for moment in self.posterior(picture, device))
        statistics = (per_channel(values, mean).expand_as(mean) for values in self.config.statistics)
        return torch.cat([mean, (log_variance / 2).exp(), *statistics])

    def decode_window(
        self, latent: Tensor, attend: Attend = torch_attention, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Decodes seven latents to [22, height, width, 3], not yet clamped: windows blend before that."""
        if self.config.decoder.is_sol:
            return torch.cat(list(self.decode_groups(latent, attend, dtype)))
        return self._decode_tiled(latent, _WINDOW_FRAMES, attend, dtype)

    def decode_still(self, latent: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Decodes one latent to a [height, width, 3] picture.

        Alone it decodes badly, so it goes as a group of copies, unless the decoder was tuned for stills.
        """
        if self.config.still_frame is not None:
            return self._decode_tiled(latent, [self.config.still_frame], torch_attention, dtype)[0]
        group = repeat_last(latent, GROUP_LATENTS)
        if self.config.decoder.is_sol:
            return next(self.decode_groups(group, torch_attention, dtype))[0]
        return self._decode_tiled(group, _WINDOW_FRAMES[:1], torch_attention, dtype)[0]

    def decode_groups(
        self, latent: Tensor, attend: Attend = torch_attention, dtype: torch.dtype | None = None
    ) -> Iterator[Tensor]:
        """Decodes a whole clip with Sol-H3-VAE, to unclamped [17 or fewer, height, width, 3] at a time."""
        assert isinstance(self.decoder, SolDecoder)
        restored = self.post_quant_conv(self.config.statistics.restore(latent.float()))
        return (_as_frames(pixels.float()) for pixels in self.decoder.decode_groups(restored, attend, dtype))

    def _decode_tiled(
        self, latent: Tensor, frames: list[int], attend: Attend, dtype: torch.dtype | None
    ) -> Tensor:
        def decode_tile(tile: Tensor) -> Tensor:
            return self.decoder(self.post_quant_conv(tile), attend, dtype)[:, :, frames].float()

        restored = self.config.statistics.restore(latent.float())
        return _as_frames(decode_tiled(decode_tile, restored, tiles_at_once(latent.device)))


def _as_frames(pixels: Tensor) -> Tensor:
    pixels.mul_(per_channel(PIXEL_STD, pixels)).add_(per_channel(PIXEL_MEAN, pixels))
    return pixels[0].movedim(0, -1)
