"""The demo's audio VAE, set by hand: the encoder measures each tone's amplitude, and the decoder plays it.

Between the two ends, a tone is a complex signal in a pair of channels, which each kernel turns by the
tone's own phase over the tap's delay.
"""

import cmath
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from comfyui_h3.h3.diffusion.geometry import AUDIO_CHANNELS, SAMPLE_RATE, SAMPLES_PER_LATENT
from comfyui_h3.h3.models.vae.audio import FILTER_TAPS, RATES, STRIDES, AudioVae, AudioVaeConfig
from comfyui_h3.h3.training.data.demo_clips import TONES

from .latent_space import AUDIO_COPIES, AUDIO_STATISTICS

CONFIG = AudioVaeConfig(
    encoder_width=2, feature_width=64, decoder_width=128, statistics=AUDIO_STATISTICS, heads=2
)
Weights = dict[str, Tensor]

_PAIRS = 2 * len(TONES)
_BALLAST = 256.0  # a pair of channels this large makes a norm divide by a constant
_ANGLES = 2 * AUDIO_CHANNELS // len(TONES)  # rectified projections, whose sum is a magnitude within 3%
_SHARP = 1024.0  # GELU of so large an input is a rectifier
_REAL_STAGES = 2  # of the encoder, which only average
_SEPARATE_STAGES = 3  # of the decoder, which have the width to keep the tones apart


def audio_vae() -> Weights:
    weights = {name: torch.zeros_like(like) for name, like in AudioVae(CONFIG).state_dict().items()}
    for name, weight in weights.items():
        if name.endswith(".filter"):
            weight[..., FILTER_TAPS // 2 - 1 : FILTER_TAPS // 2 + 1] = 0.5  # up and down again changes nothing
        elif name.startswith("encoder.") and name.endswith(".alpha"):
            weight.fill_(32768)  # Snake adds at most 1/alpha
        elif name.endswith(".beta"):
            weight.fill_(20)  # and here at most exp(−beta)
    _set_analysis(weights)
    _set_magnitudes(weights)
    _set_synthesis(weights)
    return weights


def _turns(gains: Sequence[float], hertz: float, rate: float) -> Tensor:
    """Builds a kernel [2 out, 2 in, taps] whose taps rotate by a tone's phase at their time from the centre."""
    centre = (len(gains) - 1) / 2
    taps = torch.tensor([cmath.rect(g, 2 * math.pi * hertz * (k - centre) / rate) for k, g in enumerate(gains)])
    return torch.stack([torch.stack([taps.real, -taps.imag]), torch.stack([taps.imag, taps.real])])


def _set_analysis(weights: Weights) -> None:
    """Sets the audio encoder's weights to a Fourier transform of each latent's samples, over all its stages."""
    weights["encoder.block.0.weight"][0, 0, 3] = 1
    rate = float(SAMPLE_RATE)
    for stage, stride in enumerate(STRIDES):
        first = math.ceil(stride / 2)
        kernel = weights[f"encoder.block.{stage + 1}.block.4.weight"][..., first : first + stride]
        if stage < _REAL_STAGES:
            kernel[0, 0] = 1 / stride
        else:
            for pair, hertz in zip(range(0, _PAIRS, 2), TONES, strict=True):
                turns = _turns([1 / stride] * stride, -hertz, rate)
                if stage == _REAL_STAGES:
                    droop = float(torch.sinc(torch.tensor(hertz / rate)))  # of the averaging
                    kernel[pair : pair + 2, 0] = 2 * turns[:, 0] / droop
                else:
                    kernel[pair : pair + 2, pair : pair + 2] = turns
        rate /= stride
    last = f"encoder.block.{len(STRIDES) + 2}"
    weights[f"{last}.weight"][:_PAIRS, :_PAIRS, 1] = torch.eye(_PAIRS)
    weights[f"{last}.weight"][_PAIRS, :_PAIRS, 1] = -1  # so that the norms' mean is 0
    weights[f"{last}.bias"][-2:] = torch.tensor([_BALLAST, -_BALLAST])


def _set_magnitudes(weights: Weights) -> None:
    """Sets the audio bottleneck's MLP to take each tone's magnitude, so that its phase does not matter."""
    for norm in "norm3", "norm2", "mlp.norm":
        gain = weights[f"pre_block.{norm}.weight"]
        gain.fill_(_BALLAST * math.sqrt(2 / len(gain)))
    weights["pre_block.proj.weight"][: _PAIRS + 1, : _PAIRS + 1] = torch.eye(_PAIRS + 1)
    weights["pre_block.proj.bias"][-2:] = torch.tensor([_BALLAST, -_BALLAST])
    weights["pre_block.mlp.w1.bias"].fill_(1)
    angles = 2 * math.pi * torch.arange(_ANGLES) / _ANGLES
    for tone in range(len(TONES)):
        units, result = slice(tone * _ANGLES, (tone + 1) * _ANGLES), _PAIRS + 1 + tone
        projections = torch.stack([angles.cos(), angles.sin()], dim=1)
        weights["pre_block.mlp.w0.weight"][units, 2 * tone : 2 * tone + 2] = _SHARP * projections
        weights["pre_block.mlp.w2.weight"][result, units] = math.pi / _ANGLES / _SHARP
        weights["mean_proj.weight"][tone :: len(TONES), result] = 1


def _set_synthesis(weights: Weights) -> None:
    """Sets the audio decoder's weights to play the tones.

    Each stage interpolates the amplitudes and carries the phase on. The last gives the real part.
    """
    for tone, hertz in enumerate(TONES):
        weights["dec_in_proj.weight"][tone, tone :: len(TONES)] = 1 / AUDIO_COPIES
        phase = 2 * math.pi * hertz * (SAMPLES_PER_LATENT - 1) / 2 / SAMPLE_RATE - math.pi / 2  # of a sine
        weights["decoder.conv_pre.weight"][2 * tone : 2 * tone + 2, tone, 3] = torch.tensor(
            [math.cos(phase), math.sin(phase)]
        )
    rate = SAMPLE_RATE / SAMPLES_PER_LATENT
    for stage, factor in enumerate(RATES):
        kernel, rate = weights[f"decoder.ups.{stage}.0.weight"].transpose(0, 1), rate * factor
        centre = (kernel.shape[-1] - 1) / 2
        gains = [1 - abs(tap - centre) / factor for tap in range(kernel.shape[-1])]
        if stage <= _SEPARATE_STAGES:
            for pair, hertz in zip(range(0, _PAIRS, 2), TONES, strict=True):
                into = pair if stage < _SEPARATE_STAGES else 0
                kernel[into : into + 2, pair : pair + 2] = _turns(gains, hertz, rate)
        else:
            kernel[:2, :2] = _turns(gains, sum(TONES) / len(TONES), rate)[: len(kernel)]
    weights["decoder.conv_post.weight"][0, 0, 3] = 1
