"""ComfyUI's own CLIP and VAE objects at the tiny checkpoint's sizes. Its loaders build only full-size ones."""

from functools import partial
from unittest.mock import patch

import torch

from comfyui_h3.h3.weights.folders import CheckpointFolder

from .networks import CPU


def _randomise(network):
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = 1 + 0.1 * noise if weight.ndim <= 1 else noise / weight[0].numel() ** 0.5


def _vae(part, weights):
    import comfy.sd

    weights |= {
        f"latents_{name}": torch.tensor(values) for name, values in part.config.statistics._asdict().items()
    }
    return comfy.sd.VAE(sd=weights, dtype=torch.float32)


def stock_video_vae(tiny):
    """It has the tiny checkpoint's decoder, and an encoder of its own."""
    from comfy.ldm.minimax import vae as stock

    part = CheckpointFolder(tiny).video_vae()
    sizes = part.config.decoder
    decoder = partial(
        stock.ViT3DDecoder, num_layers=sizes.depth, heads=sizes.width // sizes.head_dim, dim_head=sizes.head_dim
    )
    small = partial(stock.MiniMaxH3VideoVAE, ch=32, ch_mult=(1,) * 6, num_res_blocks=1)
    with patch.object(stock, "ViT3DDecoder", decoder), patch.object(stock, "MiniMaxH3VideoVAE", small):
        _randomise(filler := small())
        ours = {name: w for name, w in part.load(CPU).state_dict().items() if not name.startswith("encoder.")}
        return _vae(part, filler.state_dict() | ours)


def stock_audio_vae(tiny):
    from comfy.ldm.minimax import audio_vae as stock

    part = CheckpointFolder(tiny).audio_vae()
    sizes = part.config
    small = partial(
        stock.MiniMaxH3AudioVAE,
        encoder_dim=sizes.encoder_width,
        latent_dim=sizes.feature_width,
        decoder_dim=sizes.decoder_width,
    )
    with patch.object(stock, "MiniMaxH3AudioVAE", small):
        return _vae(part, part.load(CPU).state_dict())


def stock_clip(width=32):
    """Random weights behind the stock H3 tokenizer and encoder."""
    import comfy.sd
    from comfy.supported_models_base import ClipTarget
    from comfy.text_encoders import minimax, qwen3vl

    name = "qwen3vl_32b"
    text = partial(
        qwen3vl.QWEN3VL_CONFIGS[name],
        hidden_size=width,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    vision = {"hidden_size": 64, "intermediate_size": 48, "depth": 2, "deepstack_visual_indexes": [0]}
    with patch.dict(qwen3vl.QWEN3VL_CONFIGS, {name: text}), patch.dict(qwen3vl.QWEN3VL_VISION, {name: vision}):
        clip = comfy.sd.CLIP(
            ClipTarget(minimax.MiniMaxH3Tokenizer, minimax.te()), model_options={"dtype": torch.float32}
        )
    _randomise(clip.cond_stage_model)
    return clip
