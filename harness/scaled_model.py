"""H3 with its weights and its clip scaled down together, so that a CPU can time a whole render.

Attention keeps its share of a forward's FLOPs, and each network about its share of the render's.
"""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import save_file
from torch import Tensor

from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.models.dit.block import BlockConfig
from comfyui_h3.h3.models.linears import without_weights
from comfyui_h3.h3.models.upscaler import Upscaler, UpscalerConfig
from comfyui_h3.h3.models.vae.video_decoder import VideoDecoderConfig
from comfyui_h3.h3.weights import tiny, tiny_model
from comfyui_h3.h3.weights.kinds import Layout

CLIP = ClipShape(Canvas(896, 512), 22)  # few frames, so that the sound has few rows beside the picture's
PROMPT = "A red kite climbs over a windy beach, no. {}"  # 43 tokens, at one for each byte
_TEXT_WIDTH = 192

DIT = replace(
    tiny_model.DIT,
    block=BlockConfig(width=448, heads=5, head_dim=128, mlp_width=1344),
    depth=6,
    text_dim=_TEXT_WIDTH,
    rope_frequencies=16,
)
VIDEO_VAE = replace(tiny_model.VIDEO_VAE, decoder=VideoDecoderConfig(width=192, depth=2, mlp_width=512))
UPSCALER = UpscalerConfig(width=32, in_blocks=2, out_blocks=3)
QWEN = tiny_model.QWEN | {
    "text_config": tiny_model.QWEN["text_config"] | {"hidden_size": _TEXT_WIDTH, "intermediate_size": 704},
    "vision_config": tiny_model.QWEN["vision_config"] | {"out_hidden_size": _TEXT_WIDTH},
}
# H3 Loader's inputs.
FILES = {
    "diffusion_model": "minimax_h3_fl2va_tiny.safetensors",
    "text_encoder": "qwen3vl_minimax_h3_tiny.safetensors",
    "video_vae": "minimax_h3_video_vae_tiny.safetensors",
    "audio_vae": "minimax_h3_audio_vae_tiny.safetensors",
}


def _calm_weights(shapes: dict[str, Tensor], seed: int, part: str) -> dict[str, Tensor]:
    """Draws weights whose picture is nearly flat, since H.264 is slow on noise and is not scaled down."""
    weights = tiny_model.random_weights(shapes, seed, part)
    return weights | {name: weights[name] / 100 for name in weights if name.startswith("decoder.proj_out.")}


def write_scaled(models: Path) -> None:
    """Writes the networks, with random float32 weights, as a new ComfyUI `models` folder."""
    with patch.multiple(tiny, DIT=DIT, VIDEO_VAE=VIDEO_VAE, QWEN=QWEN, random_weights=_calm_weights):
        tiny.write_tiny(models, layout=Layout.COMFY)
    with without_weights():
        shapes = Upscaler(UPSCALER).state_dict()
    path = models / "latent_upscale_models" / "upscaler.safetensors"
    path.parent.mkdir()
    save_file(tiny_model.random_weights(shapes, 0, "upscaler"), path)
