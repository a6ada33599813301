"""The diffusion transformer: one forward gives the velocity of both streams."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...base.reporting import H3Error
from ...diffusion.geometry import AUDIO_CHANNELS, VIDEO_ROW
from ...diffusion.latents import NO_MASKS, Condition, Latents, Masks
from ...diffusion.packing import (
    USUAL_CLOCKS,
    Clock,
    Clocks,
    Packed,
    Tag,
    audio_from_rows,
    pack,
    timesteps,
    video_from_rows,
)
from ...diffusion.schedule import Sigmas
from ...diffusion.step_heads import Stride
from ..functional import Rotation, frequency_ladder
from ..fusing import joined
from ..runtime import Layers, Prepared, Runtime
from .block import AdaLN, Block, BlockConfig, Chunk
from .chunking import chunks_by_role, shared_role

_TIME_THETA = 10_000.0

_MOST_LEVELS = 50  # in the tables at once, or fewer under a soft mask; more levels read the weights again

Outputs = dict[nn.Module, Tensor]  # of the AdaLN and time embedder's layers, at one noise level


@dataclass(frozen=True)
class DiTConfig:
    block: BlockConfig
    depth: int
    refiner_depth: int
    text_dim: int
    time_input_dim: int
    time_hidden_dim: int
    time_dim: int
    rope_frequencies: int = 16
    rope_theta: float = 10_000.0
    final_norm_eps: float = 1e-5
    time_table_rows: int = 0  # pruned files have a table of time features in place of the time MLP
    step_heads: int = 1  # stacked in each output layer: the first whole, and the rest as offsets from it
    is_image: bool = False  # H3-Image, which has no layers for sound

    @property
    def is_pruned(self) -> bool:
        return self.time_table_rows > 0


class Text(NamedTuple):
    states: Tensor  # [tokens, width]
    tags: Tensor  # [tokens], each a `Tag`


def time_waves(t: Tensor, frequencies: int) -> Tensor:
    angles = t[:, None] * frequency_ladder(frequencies, _TIME_THETA).to(t.device)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


class TimeEmbedder(nn.Module):
    def __init__(self, config: DiTConfig, layers: Layers) -> None:
        super().__init__()
        self.frequencies = config.time_input_dim // 2
        self.proj_in = layers.Linear(config.time_input_dim, config.time_hidden_dim, dtype=torch.float32)
        self.proj_out = layers.Linear(config.time_hidden_dim, config.time_dim, dtype=torch.float32)

    def forward(self, t: Tensor, runtime: Runtime) -> Tensor:
        """Returns the time features that the AdaLN layers read, after the SiLU that they share."""
        return F.silu(self.embed(t, runtime))

    def embed(self, t: Tensor, runtime: Runtime) -> Tensor:
        return runtime.call(self.proj_out, F.silu(runtime.call(self.proj_in, time_waves(t, self.frequencies))))


def interpolate_rows(table: Tensor, t: Tensor) -> Tensor:
    """Looks up each `t` in a table that samples a curve evenly from t = 0 to 1."""
    position = t.clamp(0, 1) * (len(table) - 1)
    below = position.long().clamp(max=len(table) - 2)
    return torch.lerp(table[below], table[below + 1], (position - below)[:, None])


def _adaln(config: DiTConfig, parts: int, tags: int, layers: Layers, dtype: torch.dtype) -> AdaLN:
    precision = torch.float32 if config.is_pruned else dtype
    return AdaLN(config.time_dim, config.block.width, parts, tags, layers, precision)


class TextRefiner(nn.Module):
    def __init__(self, config: DiTConfig, layers: Layers, dtype: torch.dtype) -> None:
        super().__init__()
        block = replace(config.block, has_sparse_gate=False)
        self.blocks = nn.ModuleList(Block(block, layers, dtype) for _ in range(config.refiner_depth))
        self.final_norm = layers.RMSNorm(config.block.width, eps=config.final_norm_eps, dtype=dtype)

    def forward(self, x: Tensor, runtime: Runtime) -> Tensor:
        chunks = [Chunk(rows, 0) for rows in runtime.chunks(0, len(x))]
        stream = [x[chunk.rows] for chunk in chunks]
        del x
        for block in self.blocks:
            stream = block(stream, chunks, runtime)
        with runtime.prepare(self.final_norm, stream[0]) as norm:
            return joined([norm(part) for part in stream])


class FinalLayer(nn.Module):
    def __init__(self, config: DiTConfig, layers: Layers, dtype: torch.dtype) -> None:
        super().__init__()
        width = config.block.width
        self.norm = layers.RMSNorm(width, eps=config.final_norm_eps, dtype=dtype)
        self.adaln_proj = _adaln(config, 2, 1, layers, dtype)
        self.video_out = layers.Linear(width, config.step_heads * VIDEO_ROW, dtype=torch.float32)
        self.is_image = config.is_image
        if not config.is_image:
            self.audio_out = layers.Linear(width, config.step_heads * AUDIO_CHANNELS, dtype=torch.float32)

    def forward(self, x: Tensor, packed: Packed, time: Tensor, runtime: Runtime) -> list[Tensor]:
        shift, scale = self.adaln_proj(time, x, runtime)
        outputs = []
        streams = [(self.video_out, VIDEO_ROW, packed.video[-1])]
        if not self.is_image:
            streams.append((self.audio_out, AUDIO_CHANNELS, packed.audio[-1]))
        for stream, (layer, channels, span) in enumerate(streams):
            with runtime.prepare(self.norm, x) as norm, runtime.prepare(layer, time) as head:
                parts = []
                for rows in runtime.chunks(span.rows.start, span.rows.stop):
                    clock = shared_role(packed.roles[rows] // len(Tag), x.device)
                    heads = head(torch.addcmul(shift[clock], norm(x[rows]), 1 + scale[clock]).float())
                    parts.append(
                        _mean_of_heads(heads.split(channels, 1), runtime.stride, stream, self.is_image)
                    )
                outputs.append(torch.cat(parts))
        if self.is_image:
            outputs.append(outputs[0].new_empty(0, AUDIO_CHANNELS))
        return outputs


def _mean_of_heads(heads: Sequence[Tensor], stride: Stride | None, stream: int, is_image: bool) -> Tensor:
    """Blends the results of the output layers that some few-step models have for each step into one velocity.

    Only the outputs tell how many heads there are, since a LoRA can add them.
    """
    if len(heads) == 1:
        return heads[0]
    if stride is None:
        raise H3Error(
            f"The model has {len(heads)} per-step heads, which are chosen by the sampler's schedule, and "
            "this run gives none. Use H3 Sampler or KSampler; to train, use a model without such heads."
        )
    weights = (
        stride.picture_head_weights() if is_image else stride.head_weights(len(heads), stride.shifts[stream])
    )
    return heads[0] + sum(weight * heads[index] for index, weight in weights.items() if index)


class DiT(nn.Module):
    """H3's diffusion transformer. The blocks are in `dtype`; the input, output and time layers are float32."""

    adaln_t_table: Tensor

    def __init__(self, config: DiTConfig, layers: Layers = nn, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        width = config.block.width
        self.video_patch_proj = layers.Linear(VIDEO_ROW, width, dtype=torch.float32)
        if not config.is_image:
            self.audio_patch_proj = layers.Linear(AUDIO_CHANNELS, width, dtype=torch.float32)
        self.condition_proj = layers.Linear(config.text_dim, width, dtype=dtype)
        if config.is_pruned:
            table = torch.empty(config.time_table_rows, config.time_dim, dtype=torch.float32)
            self.register_buffer("adaln_t_table", table)
        else:
            self.time_embedder = TimeEmbedder(config, layers)
        self.token_refiner = TextRefiner(config, layers, dtype)
        self.blocks = nn.ModuleList(
            Block(config.block, layers, dtype, _adaln(config, 6, len(Tag), layers, dtype))
            for _ in range(config.depth)
        )
        self.final_layer = FinalLayer(config, layers, dtype)

    def refine_text(self, states: Tensor, runtime: Runtime) -> Tensor:
        """Turns the text encoder's states into rows of the packed sequence, once for all the steps."""
        return self.token_refiner(runtime.call(self.condition_proj, states), runtime)

    def time_features(self, timesteps: Sequence[float], device: torch.device, runtime: Runtime) -> Tensor:
        """Returns the time features that the AdaLN layers read, a row for each timestep."""
        t = torch.tensor(timesteps, dtype=torch.float32, device=device)
        if self.config.is_pruned:
            return interpolate_rows(self.adaln_t_table.to(t), t)
        return self.time_embedder(t, runtime)

    def forward(
        self,
        latents: Latents,
        sigmas: Sigmas,
        text: Text,
        conditions: Sequence[Condition],
        runtime: Runtime,
        masks: Masks = NO_MASKS,
    ) -> Latents:
        """Predicts the video and audio velocity. `text` is refined, and sets the blocks' device and dtype."""
        packed = pack(text.tags, conditions, latents, masks)
        video, audio = self.velocity_rows(text.states, packed, sigmas, runtime)
        return Latents(video_from_rows(video, latents.video.shape), audio_from_rows(audio))

    def velocity_rows(self, text: Tensor, packed: Packed, sigmas: Sigmas, runtime: Runtime) -> list[Tensor]:
        """Predicts the video and audio velocity as packed rows.

        `packed` may be any run of the sequence, if `runtime.attend` sees the rest.
        """
        x = self._embed(text, packed, runtime)
        time = self.time_features(timesteps(sigmas, packed.clocks), x.device, runtime)
        frequencies = frequency_ladder(self.config.rope_frequencies, self.config.rope_theta)
        rotation = Rotation.at(packed.positions, frequencies, like=x)
        chunks = chunks_by_role(packed.roles, runtime.block_rows(len(x)), x.device)
        # Copies, since views would keep all rows until the last had gone.
        stream = [x[chunk.rows].clone() for chunk in chunks]
        del x

        for block in runtime.blocks(self.blocks):
            stream = block(stream, chunks, runtime, time, rotation)

        x = joined(stream)
        del stream
        return self.final_layer(x, packed, time, runtime)

    def _embed(self, text: Tensor, packed: Packed, runtime: Runtime) -> Tensor:
        x = text.new_empty(len(packed.roles), text.shape[1])
        x[: len(text)] = text
        streams = [(self.video_patch_proj, packed.video)]
        if not self.config.is_image:
            streams.append((self.audio_patch_proj, packed.audio))
        for layer, spans in streams:
            with runtime.prepare(layer, x.new_empty(0, dtype=torch.float32)) as project:
                for span in spans:
                    values = span.values.to(x.device, torch.float32)
                    for rows in runtime.chunks(0, len(values)):
                        x[span.start + rows.start : span.start + rows.stop] = project(values[rows])
        return x


def step_runtimes(
    dit: DiT, runtime: Runtime, schedule: Sequence[Sigmas], device: torch.device, clocks: Clocks = USUAL_CLOCKS
) -> Callable[[Sigmas], Runtime]:
    """Precomputes the timestep modulation (AdaLN) for sampling, as a function from a step's σ to a runtime.

    A pruned DiT needs no such tables.
    """
    if dit.config.is_pruned:
        return lambda sigmas: runtime
    levels = list(schedule[:-1])
    tables: dict[Sigmas, Outputs] = {}

    def runtime_at(sigmas: Sigmas) -> Runtime:
        if sigmas not in tables:
            ahead = levels[levels.index(sigmas) :] if sigmas in levels else [sigmas]
            count = max(1, _MOST_LEVELS * len(Clock) // len(timesteps(sigmas, clocks)))
            tables.clear()
            tables.update(_tabulate(dit, runtime, ahead[:count], device, clocks))
        outputs = tables[sigmas]

        def prepare(layer: nn.Module, like: Tensor) -> AbstractContextManager[Prepared]:
            if layer in outputs:
                return nullcontext(lambda x, rows=None: outputs[layer].to(x.device, non_blocking=True))
            return runtime.prepare(layer, like)

        return replace(runtime, prepare=prepare)

    return runtime_at


def _tabulate(
    dit: DiT, runtime: Runtime, levels: Sequence[Sigmas], device: torch.device, clocks: Clocks
) -> dict[Sigmas, Outputs]:
    """Precomputes the timestep layers' outputs for each noise level, with any LoRA folded in."""
    tables: dict[Sigmas, Outputs] = {sigmas: {} for sigmas in levels}

    def record(layer: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        with runtime.prepare(layer, inputs[0]) as project:
            # A level at a time, as a forward does it: one larger product would round differently.
            outputs = [project(x) for x in inputs]
        for table, output in zip(tables.values(), outputs, strict=True):
            table[layer] = output.cpu()
        return outputs

    embedder = dit.time_embedder
    steps = (torch.tensor(timesteps(sigmas, clocks), dtype=torch.float32, device=device) for sigmas in tables)
    times = [time_waves(t, embedder.frequencies) for t in steps]
    for layer in embedder.proj_in, embedder.proj_out:
        times = [F.silu(output) for output in record(layer, times)]
    for adaln in dit.modules():
        if isinstance(adaln, AdaLN):
            record(adaln.linear, [time.to(adaln.dtype) for time in times])
    return tables
