"""Both kinds of MODEL under ComfyUI's own sampler, and patches written as other packs write theirs."""

import torch
import torch.nn.functional as F

from . import model_files as files
from .stages import our_model


def stock_model(models, name=files.DIT):
    import comfy.sd

    return comfy.sd.load_diffusion_model(str(models / name), {"dtype": torch.float32})


def both_models(models):
    return our_model(models), stock_model(models)


def streams(latent):
    return tuple(latent["samples"].unbind())


def ksample(model, positive, latent, steps=2):
    import nodes

    with torch.inference_mode():
        return streams(
            nodes.common_ksampler(model, 7, steps, 1, "euler", "simple", positive, positive, latent)[0]
        )


def plain_attention(attn, x, rope_freqs, attend=F.scaled_dot_product_attention):
    """From the module's own layers and the stock rotation table alone."""
    q, k, v = attn.qkv_proj(x).view(len(x), 3, attn.heads, attn.head_dim).unbind(1)

    def rotated(part):
        n = rope_freqs.shape[3]
        pairs = torch.stack([part[..., :n], part[..., n : 2 * n]], dim=-1)
        turned = (rope_freqs[0] @ pairs[..., None])[..., 0]
        return torch.cat([turned[..., 0], turned[..., 1], part[..., 2 * n :]], dim=-1)

    parts = (part.transpose(0, 1) for part in (rotated(attn.q_norm(q)), rotated(attn.k_norm(k)), v))
    return attn.out_proj(attend(*parts).transpose(0, 1).flatten(1))
