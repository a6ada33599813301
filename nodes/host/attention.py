"""Applying H3 Sampler's choice of attention: directly on our MODEL, and as ComfyUI's override on others."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor

from ...h3.diffusion.packing import Tiles
from ...h3.models.attention.vsa import with_vsa
from ...h3.models.runtime import Attend, Runtime
from .watching import stop_if_cancelled

# Transformer options: ours, and then the host's.
ATTEND, ATTENTION_NAME, HINTS, VSA = "h3pack_attend", "h3pack_attention", "h3pack_hints", "h3pack_vsa"
OVERRIDE, BLOCK_INDEX = "optimized_attention_override", "block_index"


def attention_for(options: Mapping[str, Any]) -> Attend:
    """Returns our DiT's attention: H3 Sampler's choice, a node's override, the file's hint, or ComfyUI's."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stop_if_cancelled()
        if options.get(HINTS) and (hint := options[HINTS][options[BLOCK_INDEX]]):
            return hint.attend(query, key, value)
        attended = comfy.ldm.modules.attention.optimized_attention(
            query, key, value, query.shape[1], skip_reshape=True, transformer_options=options
        )
        return attended.unflatten(-1, (query.shape[1], -1))

    return options.get(ATTEND, attend)


def unhinted(usual: Callable[..., Tensor], *given: Any, **options: Any) -> Tensor:
    """An attention override that just runs the usual attention, so that a model file's hints are ignored."""
    return usual(*given, **options)


class ChosenVsa:
    """FastH3's sparse attention (VSA), as chosen for one sampling step.

    Our network adds it to the runtime, since it alone knows the rows of a context window.
    """

    def __init__(self) -> None:
        self.is_used = False

    @property
    def options(self) -> dict[str, Any]:
        return {VSA: self}

    def added_to(self, runtime: Runtime, tiles: Tiles) -> Runtime:
        runtime = with_vsa(runtime, tiles)
        gated = runtime.gated
        assert gated is not None

        def attend(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            stop_if_cancelled()
            self.is_used = True
            return gated.attend(query, key, value)

        return replace(runtime, gated=gated._replace(attend=attend))


class ChosenAttention:
    """The attention that H3 Sampler chose for one step, as a ComfyUI override.

    The step has `rows` rows. `is_used` tells if another pack bypassed it.
    """

    def __init__(self, attend: Attend, rows: int, options: Mapping[str, Any]) -> None:
        self._attend, self._rows, self._earlier = attend, rows, options.get(OVERRIDE)
        self.is_used = False

    @property
    def options(self) -> dict[str, Any]:
        return {ATTEND: self, OVERRIDE: self._override}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stop_if_cancelled()
        self.is_used = True
        return self._attend(query, key, value)

    def _override(self, usual: Callable[..., Tensor], *given: Any, **options: Any) -> Tensor:
        parts = given[:3]
        is_plain = options.get("skip_reshape") and all(options.get(name) is None for name in ("mask", "scale"))
        if not is_plain or len(given) > 4 or any(part.shape[2] != self._rows for part in parts):
            if self._earlier is not None:
                return self._earlier(usual, *given, **options)
            return usual(*given, **options)
        groups = zip(*(part.split(Runtime().group_heads, dim=1) for part in parts), strict=True)
        attended = torch.cat([self(*group) for group in groups], dim=2)
        return attended.transpose(1, 2) if options.get("skip_output_reshape") else attended.flatten(2)
