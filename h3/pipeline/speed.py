"""The user's choices that trade exactness for speed, and the names that they go by."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..diffusion.sampler_settings import check_choice

EXACT, INT8, SPARSE = ATTENTIONS = "exact", "int8", "sparse"
DENSE = "dense"  # exact attention even where `EXACT` is the model's own: FastH3's, or what its file names
VSA = "vsa"  # that attention, in a clip's settings
HINTED = "from_file"  # the attention that the model's file names for each block, in a clip's settings
ATTENTION_CHOICES = *ATTENTIONS, DENSE
AUTO, _, MERGED = LORA_MODES = "auto", EXACT, "merged"


@dataclass(frozen=True)
class Speed:
    attention: str = EXACT
    lora_mode: str = AUTO

    def __post_init__(self) -> None:
        check_choice("attention", self.attention, ATTENTION_CHOICES)
        check_choice("LoRA mode", self.lora_mode, LORA_MODES)

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> "Speed":
        return cls(**{known.name: settings[known.name] for known in fields(cls) if known.name in settings})

    @property
    def is_approximate(self) -> bool:
        return self.attention in (INT8, SPARSE)

    @property
    def wants_merging(self) -> bool:
        """Whether to merge the LoRAs into the weights. `auto` keeps an exact render exact."""
        return self.lora_mode == MERGED or (self.lora_mode == AUTO and self.is_approximate)
