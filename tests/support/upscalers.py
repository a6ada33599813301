"""A tiny latent upscaler, with random weights that react to every input."""

from safetensors.torch import save_file

from comfyui_h3.h3.models.linears import without_weights
from comfyui_h3.h3.models.upscaler import Upscaler, UpscalerConfig
from comfyui_h3.h3.weights.tiny_model import random_weights

TINY_UPSCALER = UpscalerConfig(width=64, in_blocks=2, out_blocks=1)
UPSCALER = "latent_upscale_models/upscaler.safetensors"  # below a model folder


def upscaler_weights(config=TINY_UPSCALER, seed=0):
    with without_weights():
        return random_weights(Upscaler(config).state_dict(), seed, "upscaler")


def write_upscaler(path, config=TINY_UPSCALER, seed=0, prefix="", dtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = upscaler_weights(config, seed)
    save_file({prefix + name: weight.to(dtype=dtype) for name, weight in weights.items()}, path)
    return path
