"""A loss weighting that makes the demo's DiT learn the object's outline.

A ball and a box differ in a few samples, which the plain loss outweighs with the object's place. So small a
network then draws something between the two, whatever the prompt says.
"""

from collections.abc import Sequence

from torch import Tensor

from comfyui_h3.h3.diffusion.latents import Condition, Latents, Masks
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.training.finetune.flow_matching import Velocity

_WITHIN_LATENT = 1, 3, 4
_MOST_GAIN = 7
_NOISIEST = 0.7  # the level above which the object's place is too uncertain for an outline


def minding(velocity: Velocity, clean: Tensor, difference: Tensor, level: float) -> Velocity:
    """Wraps a velocity function to magnify each latent's error along the `difference` of the two shapes."""
    gain = _MOST_GAIN * max(0, 1 - level / _NOISIEST)

    def run(
        noisy: Latents, sigmas: Sigmas, text: Text, conditions: Sequence[Condition], masks: Masks
    ) -> Latents:
        video, audio = velocity(noisy, sigmas, text, conditions, masks)
        generated = difference * (1 if masks.video is None else masks.video)
        along = generated / generated.square().sum(_WITHIN_LATENT, keepdim=True).sqrt().clamp(min=1)
        error = video - (clean - noisy.video) / sigmas.video
        return Latents(video + gain * along * (error * along).sum(_WITHIN_LATENT, keepdim=True), audio)

    return run
