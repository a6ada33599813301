"""The DiT's sizes, read from the shapes of its weights and checked against all of them."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from ..base.errors import H3Error
from ..diffusion.geometry import PATCH, VIDEO_CHANNELS
from ..models.dit.block import BlockConfig
from ..models.dit.network import DiT, DiTConfig
from ..models.empty import without_weights
from .settings import positive
from .stored import Weights

# Settings that H3's geometry is built on. A checkpoint that changes one would load and come out wrong.
DIT_CONSTANTS: dict[str, Any] = {"patch_size": [1, 2, 2]}
ROPE_TENSOR = "rope.inv_freq"  # we compute it

_VIDEO_HEADS, _VIDEO_ROW = "final_layer.video_out.weight", VIDEO_CHANNELS * PATCH**2
_COUNTS = {"rope_frequencies", "norm_groups", "head_dim", "heads"}


def dit_config(weights: Weights) -> DiTConfig:
    _refuse_variants(weights)
    check_constants(weights, DIT_CONSTANTS)
    (head_dim,) = weights.shape("blocks.0.attn.q_norm.weight", ndim=1)
    width, inner = weights.shape("blocks.0.attn.out_proj.weight", ndim=2)
    block = BlockConfig(
        width=width,
        heads=inner // head_dim,
        head_dim=head_dim,
        mlp_width=weights.shape("blocks.0.mlp.fc2.weight", ndim=2)[1],
        has_sparse_gate=any(".to_gate_compress." in name for name in weights.files.tensors),
        **stated_fields(weights, norm_eps="norm_eps", qk_norm_eps="qk_norm_eps"),
    )
    time_table_rows = time_hidden_dim = time_input_dim = 0
    if "adaln_t_table" in weights:
        time_table_rows = weights.shape("adaln_t_table", ndim=2)[0]
    else:
        time_hidden_dim, time_input_dim = weights.shape("time_embedder.proj_in.weight", ndim=2)
    stated = stated_fields(
        weights, rope_frequencies="rope_freq_dim", rope_theta="rope_theta", final_norm_eps="final_norm_eps"
    )
    if ROPE_TENSOR in weights:
        stated["rope_frequencies"] = weights.shape(ROPE_TENSOR, ndim=1)[0]
    config = DiTConfig(
        block=block,
        depth=stated_depth(weights, "blocks.{}.norm1.weight", "num_layers"),
        refiner_depth=stated_depth(weights, "token_refiner.blocks.{}.norm1.weight", "num_refiner_layers"),
        text_dim=weights.shape("condition_proj.weight", ndim=2)[1],
        time_input_dim=time_input_dim,
        time_hidden_dim=time_hidden_dim,
        time_dim=weights.shape("blocks.0.adaln_proj.linear.weight", ndim=2)[1],
        time_table_rows=time_table_rows,
        step_heads=max(1, weights.shape(_VIDEO_HEADS, ndim=2)[0] // _VIDEO_ROW),
        **stated,
    )
    check_settings_fit(weights, 6 * config.rope_frequencies <= head_dim)
    weights.verify(expected_tensors(DiT, config), f"^{ROPE_TENSOR}$")
    return config


@lru_cache(maxsize=8)
def expected_tensors(network: Callable[[Any], nn.Module], config: Hashable) -> dict[str, Tensor]:
    with without_weights():
        return network(config).state_dict()


def _refuse_variants(weights: Weights) -> None:
    names = weights.files.tensors
    if not any("audio" in name for name in names):
        variant = "H3-Image, which has no audio stream"
    elif "time_embedder.table" in names:
        variant = "a pruned H3 in diffusers' layout"
    else:
        return
    raise H3Error(
        f"{weights.path} is {variant}. H3 Pack does not implement it. "
        "Use an FL2VA or Ref2VA model from MiniMaxAI/MiniMax-H3 or Comfy-Org/MiniMax-H3."
    )


def check_settings_fit(weights: Weights, fit: bool) -> None:
    if not fit:
        raise H3Error(f"The settings of {weights.path} do not fit its tensors. Restore its own config.json.")


def stated_fields(weights: Weights, **fields: str) -> dict[str, Any]:
    """Returns the config fields that the checkpoint's settings state. Others keep the released values."""
    return {
        field: positive(weights.path, key, weights.settings[key], whole=field in _COUNTS)
        for field, key in fields.items()
        if key in weights.settings
    }


def stated_depth(weights: Weights, pattern: str, setting: str) -> int:
    """Returns a network's number of blocks. A stated depth comes first, so missing last blocks are noticed."""
    if setting in weights.settings:
        return min(
            positive(weights.path, setting, weights.settings[setting], whole=True), weights.depth(pattern) + 1
        )
    return weights.depth(pattern)


def check_constants(weights: Weights, constants: dict[str, Any]) -> None:
    for key, value in constants.items():
        if weights.settings.get(key, value) != value:
            raise H3Error(
                f"{weights.path} sets {key} to {weights.settings[key]}, where H3 has {value}. "
                "It is a variant that H3 Pack does not implement."
            )
