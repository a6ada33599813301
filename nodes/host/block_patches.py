"""Running other packs' block patches, with the layout and arguments that the stock H3 network gives them.

Such a call still runs our arithmetic, a chunk of rows at a time. Only what a patch replaces runs its own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from comfy.ldm.minimax.model import PackedLayout
from torch import Tensor, nn

from ...h3.diffusion.latents import Latents
from ...h3.diffusion.packing import Packed, Tag, timesteps
from ...h3.diffusion.schedule import Sigmas
from ...h3.models.dit.block import AdaLN, Attention, Block, Chunk, Mlp, Modulation, Rows, Stream, gathered
from ...h3.models.dit.chunking import chunks_by_role, shared_role
from ...h3.models.dit.network import DiT, TimeEmbedder
from ...h3.models.functional import Rotation
from ...h3.models.fusing import added, applied, joined
from ...h3.models.runtime import Prepared, PreparedModule, Runtime, is_intercepted
from .attention import attention_for

Options = Mapping[str, Any]
# Start, stop, and the row of the modulation tables: one for them all, or a tensor with one for each.
Segments = Sequence[tuple[int, int, int | Tensor]]

LAYOUT = "minimax_h3_layout"  # a transformer option
# That of the forward under way. A patch's calls cannot hand it over, since it knows nothing of it.
current_runtime: ContextVar[Runtime] = ContextVar("h3pack_runtime")


@dataclass(frozen=True)
class _BlockCall(Runtime):
    """Our runtime hooks, plus the arguments that ComfyUI's own block would pass to another pack's patch."""

    t_emb: Any = None
    rope_freqs: Any = None
    options: Any = None
    attention: Any = None


class StockBlock(Block):
    adaln_proj: "StockAdaLN"

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        t_emb: Tensor,
        mod_segments: Segments,
        rope_freqs: Tensor | None,
        transformer_options: Options | None = None,
        attention: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """Runs our block with the stock block's arguments, and changes `x` in place as that one does."""
        base = _runtime(transformer_options, len(x))
        settings = {field.name: getattr(base, field.name) for field in fields(Runtime)}
        runtime = _BlockCall(
            **settings,
            t_emb=t_emb,
            rope_freqs=rope_freqs,
            options=transformer_options or {},
            attention=attention,
        )
        rows = _rows(x, runtime, mod_segments)
        time = self.adaln_proj.features(t_emb)
        stream = Block.forward(self, rows.stream, rows.chunks, runtime, time, _rotation(rope_freqs))
        for chunk, part in zip(rows.chunks, stream, strict=True):
            x[chunk.rows] = part
        return x


class StockAttention(Attention):
    def __call__(self, x: Any, *given: Any, **named: Any) -> Any:
        """Runs attention for our own block, which passes `Rows`, or another pack's patch, with a tensor."""
        if not isinstance(x, Rows):
            return super().__call__(x, *given, **named)
        call = x.runtime
        if not isinstance(call, _BlockCall) or not (call.attention or is_intercepted(self)):
            return Attention.forward(self, x, *given)
        attention = partial(
            call.attention or self, rope_freqs=call.rope_freqs, transformer_options=call.options
        )
        return _whole(attention, x, given[0])

    def forward(  # type: ignore[override]
        self, x: Tensor, rope_freqs: Tensor | None = None, transformer_options: Options | None = None
    ) -> Tensor:
        return _alone(partial(Attention.forward, self, rotation=_rotation(rope_freqs)), x, transformer_options)


class StockMlp(Mlp):
    def __call__(self, x: Any, *given: Any) -> Any:
        if not isinstance(x, Rows):
            return super().__call__(x, *given)
        return _whole(self, x, *given) if is_intercepted(self) else Mlp.forward(self, x, *given)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return _alone(partial(Mlp.forward, self), x, None)


class StockAdaLN(AdaLN):
    apply_silu: bool  # a pruned model's table has it already

    def features(self, t_emb: Tensor) -> Tensor:
        return F.silu(t_emb) if self.apply_silu else t_emb

    def __call__(self, time: Tensor, like: Tensor | None = None, runtime: Runtime | None = None) -> Any:
        if like is None or runtime is None:
            return super().__call__(time)
        if isinstance(runtime, _BlockCall) and is_intercepted(self):
            return [table.to(like.dtype) for table in self(runtime.t_emb)]
        return AdaLN.forward(self, time, like, runtime)

    def forward(self, t_emb: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return AdaLN.forward(self, self.features(t_emb), t_emb, _runtime(None))


class StockTimeEmbedder(TimeEmbedder):
    def forward(self, t: Tensor, runtime: Runtime | None = None) -> Tensor:
        """Embeds timesteps. Without a runtime it stops short of the SiLU, as the stock embedder does."""
        return self.embed(t, _runtime(None)) if runtime is None else super().forward(t, runtime)


_STOCK_FORMS = {Block: StockBlock, Attention: StockAttention, Mlp: StockMlp, AdaLN: StockAdaLN}


def give_stock_forms(blocks: nn.Module, time_embedder: nn.Module | None) -> None:
    """Makes our modules callable like the stock ones. Only classes change, so weights keep their names."""
    for module in blocks.modules():
        module.__class__ = _STOCK_FORMS.get(type(module), type(module))
        if isinstance(module, StockAdaLN):
            module.apply_silu = time_embedder is not None
    if time_embedder is not None:
        time_embedder.__class__ = StockTimeEmbedder


@contextmanager
def showing_loras(block: nn.Module, names: Iterable[str], runtime: Runtime, like: Tensor) -> Iterator[None]:
    """Makes a block's layers apply our LoRAs when a patch calls them directly.

    Our LoRAs act when a layer is prepared, so such a call would otherwise miss them.
    """
    own = dict(block.named_modules())
    layers = {name: own[name] for name in names if name in own}  # a LoRA's new gate is in the runtime

    def prepare(layer: nn.Module, like: Tensor) -> Any:
        return runtime.prepare(layer.real if isinstance(layer, _WithLoras) else layer, like)

    token = current_runtime.set(replace(runtime, prepare=prepare))
    try:
        with ExitStack() as stack:

            @cache  # a patch may call a layer for each of its chunks
            def prepared(layer: nn.Module, dtype: torch.dtype = like.dtype) -> Prepared:
                return stack.enter_context(runtime.prepare(layer, like.to(dtype)))

            for name, layer in layers.items():
                block.set_submodule(name, _WithLoras(layer, partial(prepared, layer)))
            yield
    finally:
        current_runtime.reset(token)
        for name, layer in layers.items():
            block.set_submodule(name, layer)


class _WithLoras(nn.Module):
    """A stand-in for a layer, which runs it with our LoRAs when another pack's patch calls it.

    A linear one shows no weight, which sends ComfyUI's fused calls to `forward`.
    """

    def __init__(self, real: nn.Module, prepared: Callable[..., Any]) -> None:
        super().__init__()
        self.real, self.eps, self._prepared = real, getattr(real, "eps", None), prepared

    @property
    def weight(self) -> Tensor | None:
        return None if self.eps is None else self._prepared().weight

    def forward(self, x: Tensor) -> Tensor:
        return self._prepared(x.dtype)(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _runtime(options: Options | None, rows: int = 0) -> Runtime:
    """Returns the runtime of the forward under way or, outside a forward, one that simply calls each layer."""
    runtime = current_runtime.get(Runtime(prepare=lambda layer, like: nullcontext(PreparedModule(layer))))
    if runtime.gated is not None and len(runtime.gated.tile_of_row) != rows:  # a patch dropped or added some
        runtime = replace(runtime, gated=None)
    return runtime if options is None else replace(runtime, attend=attention_for(options))


def _rows(x: Tensor, runtime: Runtime, segments: Segments = ()) -> Rows:
    roles = torch.zeros(len(x), dtype=torch.long, device="cpu")
    for start, stop, row in segments:
        roles[start:stop] = torch.as_tensor(row, device="cpu")
    chunks = chunks_by_role(roles, runtime.block_rows(len(x)), x.device)
    return Rows([x[chunk.rows] for chunk in chunks], chunks, runtime)


def _rotation(rope_freqs: Tensor | None) -> Rotation | None:
    return None if rope_freqs is None else Rotation(rope_freqs[0, ..., 0, 0], rope_freqs[0, ..., 1, 0])


def _alone(sublayer: Callable[[Rows, None], Rows], x: Tensor, options: Options | None) -> Tensor:
    """Runs our attention or MLP on a whole tensor, without the norm before it or the residual after it."""
    rows = sublayer(_rows(x, _runtime(options, len(x))), None)
    return joined(rows.stream)


def _whole(sublayer: Callable[[Tensor], Tensor], x: Rows, modulation: Modulation) -> Rows:
    """Wraps another pack's attention or MLP, which needs the whole sequence, for use in our chunked block."""
    with x.norms(modulation) as norms:
        parts = (applied(norm, part) for norm, part in zip(norms, x.stream, strict=True))
        inputs = [gathered(parts, x.chunks[-1].rows.stop)]
    result = sublayer(inputs.pop())  # so that it can free its input early
    for index, chunk in enumerate(x.chunks):
        x.stream[index] = added(x.residual(index, modulation), result[chunk.rows])
    return x


def layout_of(payload: Options, text_rows: int, latents: Latents) -> Any:
    """Returns ComfyUI's description of where each modality lies in the sequence, for other packs' patches.

    ComfyUI makes one for a run, but not for a context window.
    """
    signature = text_rows, *latents.video.shape[2:], latents.audio.shape[-1]
    layout = payload.get("layout")
    if layout is not None and layout.signature == signature:
        return layout
    return PackedLayout(*signature, keyframes=payload.get("keyframes"), refs=payload.get("refs"))


def patched_blocks(blocks: Sequence[nn.Module], options: Options) -> dict[int, Any]:
    """Finds the DiT blocks that run another pack's code, each with its block patch if it has one."""
    patches, found = options.get("patches_replace", {}).get("dit", {}), {}
    for index, block in enumerate(blocks):
        parts = (part for part in block.modules() if type(part) in _STOCK_FORMS.values())
        if ("double_block", index) in patches or any(map(is_intercepted, parts)):
            found[index] = patches.get(("double_block", index))
    return found


class PatchedBlocks:
    """A runner for the transformer blocks that other ComfyUI packs have patched, during one forward.

    They alone need the whole sequence in one tensor.
    """

    def __init__(
        self, dit: DiT, packed: Packed, sigmas: Sigmas, like: Tensor, runtime: Runtime, options: Options
    ) -> None:
        # The stock tables have a row for each distinct timestep that is in use, in rising order.
        times, clocks = timesteps(sigmas, packed.clocks), packed.roles // len(Tag)
        distinct = sorted({1 - sigmas.video, 1 - sigmas.audio, *(times[clock] for clock in clocks.unique())})
        order = torch.tensor([distinct.index(time) if time in distinct else 0 for time in times], device="cpu")
        roles = order[clocks] * len(Tag) + packed.roles % len(Tag)
        if dit.config.is_pruned:
            t_emb = dit.time_features(distinct, like.device, runtime)
        else:
            t_emb = dit.time_embedder.embed(torch.tensor(distinct, device=like.device), runtime).to(like.dtype)
        self._arguments = {
            "t_emb": t_emb,
            "mod_segments": _segments(options[LAYOUT], roles, like.device),
            "layout": options[LAYOUT],
            "transformer_options": options,
        }

    def run(
        self,
        block: nn.Module,
        patch: Any,
        with_loras: Sequence[str],
        stream: Stream,
        chunks: Sequence[Chunk],
        runtime: Runtime,
        time: Tensor,
        rotation: Rotation,
    ) -> Stream:
        def original(args: Mapping[str, Any]) -> dict[str, Tensor]:
            given = (args[name] for name in ("img", "t_emb", "mod_segments", "rope_freqs"))
            # A forward that was written for an older host has no such argument.
            attention = {"attention": args["attention"]} if args.get("attention") else {}
            return {"img": block(*given, transformer_options=args["transformer_options"], **attention)}

        x = gathered((stream.pop(0) for _ in chunks), chunks[-1].rows.stop)
        args = {"img": x, "rope_freqs": rotation.matrices[None], **self._arguments}
        with showing_loras(block, with_loras, runtime, x.new_empty(0)):
            x = (original(args) if patch is None else patch(args, {"original_block": original}))["img"]
        return [x[chunk.rows] for chunk in chunks]


def _segments(layout: Any, roles: Tensor, device: torch.device) -> Segments:
    """Builds ComfyUI's modulation segments (start, stop, role). The text is cut wherever its tag changes."""
    (_, stop, _), *others = layout.segments
    segments: list[tuple[int, int, int | Tensor]] = []
    for role, run in groupby(range(stop), roles[:stop].tolist().__getitem__):
        rows = list(run)
        segments.append((rows[0], rows[-1] + 1, role))
    return segments + [(start, stop, shared_role(roles[start:stop], device)) for start, stop, _ in others]
