"""A small H3 trained on clips with structure, since random weights cannot rank samplers.

In the video latent a blob moves in the prompt's direction, along a random lane. The sound latent follows it:
a bump whose channel is the blob's y on the left and its x on the right. The network is diffusers' H3 DiT,
because it takes a batch. Training takes a few minutes on one core, once for each seed.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import MiniMaxH3Transformer3DModel
from einops import rearrange
from safetensors.torch import load_file, save
from torch import Tensor

from comfyui_h3.h3.base.writing import OWN_STATE, whole_file
from comfyui_h3.h3.diffusion.geometry import AUDIO_CHANNELS, PATCH, VIDEO_CHANNELS, Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag, pack, timesteps
from comfyui_h3.h3.diffusion.sampling import Predict
from comfyui_h3.h3.diffusion.schedule import Shifts, Sigmas

CACHE = Path(__file__).resolve().parents[1] / "build" / "toy-model-v1"  # a new name for any change here
SHAPE = ClipShape(Canvas(128, 128), 22)
DIRECTIONS = torch.tensor([(0.0, 1.0), (0.0, -1.0), (1.0, 0.0), (-1.0, 0.0)])  # (y, x), one for each prompt

_STEPS, _WARM_UP, _BATCH = 1200, 30, 4
_HEIGHT, _TRAVEL, _LANES = 3.0, 3.5, 2.0
_BLOB_SD, _BUMP_SD = 1.2, 3.0
_TEXT_ROWS, _TEXT_DIM = 4, 32

_fixed = torch.Generator().manual_seed(0)
_PROMPTS = torch.randn(len(DIRECTIONS), _TEXT_ROWS, _TEXT_DIM, generator=_fixed)
_SIGNS = torch.randn(VIDEO_CHANNELS, 1, 1, 1, generator=_fixed).sign()
_BACKGROUND = torch.randn(VIDEO_CHANNELS, 1, 1, 1, generator=_fixed)
_PACKED = pack(torch.full((_TEXT_ROWS,), Tag.TEXT), [], Latents.empty(SHAPE))


def ideal_clips(prompts: Tensor, lanes: Tensor) -> Latents:
    *_, frames, side, _ = SHAPE.video_latent
    heading = DIRECTIONS[prompts, None]

    def path(length: int) -> Tensor:
        """The blob's centre as [clips, length, (y, x)]."""
        along = torch.linspace(-_TRAVEL / 2, _TRAVEL / 2, length)[:, None]
        return (side - 1) / 2 + along * heading + lanes[:, None, None] * heading.flip(-1).abs()

    def bell(centres: Tensor, length: int, sd: float) -> Tensor:
        return torch.exp(-(((torch.arange(length) - centres[..., None]) / sd) ** 2) / 2)

    y, x = bell(path(frames), side, _BLOB_SD).unbind(2)
    video = _BACKGROUND + _SIGNS * _HEIGHT * (y[..., None] * x[..., None, :])[:, None]
    bumps = _HEIGHT * bell(2 + 4 * path(SHAPE.audio_latent[-1]), AUDIO_CHANNELS, _BUMP_SD)
    return Latents(video, rearrange(bumps, "b a side c -> b c side a"))


def fit(clips: Latents, prompts: Tensor) -> list[float]:
    """The fraction of the variance between ideal clips each stream gets right, on its best-fitting lane."""
    lanes = torch.linspace(-_LANES, _LANES, 41)
    pictures = (ideal_clips(prompts, lane.expand(len(prompts))).video for lane in lanes)
    misses = torch.stack([(picture - clips.video).flatten(1).norm(dim=1) for picture in pictures])
    ideal = ideal_clips(prompts, lanes[misses.argmin(0)])
    return [1 - (F.mse_loss(x, y) / y.var(0).mean()).item() for x, y in zip(clips, ideal, strict=True)]


def noise(clips: int, generator: torch.Generator | None = None) -> Latents:
    shapes = SHAPE.video_latent, SHAPE.audio_latent
    return Latents(*(torch.randn(clips, *shape[1:], generator=generator) for shape in shapes))


def predictor(network: MiniMaxH3Transformer3DModel, prompts: Tensor) -> Predict:
    """A `predict` for a batch of clips, one for each of these prompts."""
    rows = torch.arange(len(_PACKED.roles))
    _, _, frames, height, _ = SHAPE.video_latent
    sizes = {"t": frames, "h": height // PATCH, "y": PATCH, "x": PATCH}

    def predict(latents: Latents, sigmas: Sigmas) -> Latents:
        video, audio = network(
            rearrange(latents.video, "b c t (h y) (w x) -> b (t h w) (c y x)", **sizes),
            rearrange(latents.audio, "b c side a -> b (side a) c"),
            _PROMPTS[prompts],
            timestep=torch.tensor(timesteps(sigmas)),
            timestep_indices=_PACKED.roles // len(Tag),
            token_tags=_PACKED.roles % len(Tag),
            position_ids=_PACKED.positions,
            video_indices=rows[_PACKED.video[-1].rows],
            audio_indices=rows[_PACKED.audio[-1].rows],
            text_indices=rows[:_TEXT_ROWS],
            return_dict=False,
        )
        return Latents(
            rearrange(video, "b (t h w) (c y x) -> b c t (h y) (w x)", **sizes),
            rearrange(audio, "b (side a) c -> b c side a", side=2),
        )

    return predict


def trained(seed: int) -> MiniMaxH3Transformer3DModel:
    torch.manual_seed(seed)
    network = MiniMaxH3Transformer3DModel(
        num_attention_heads=4,
        attention_head_dim=32,
        hidden_size=128,
        num_layers=4,
        num_refiner_layers=1,
        ffn_dim=128,
        text_dim=_TEXT_DIM,
        freq_dim=32,
        time_embed_hidden_dim=64,
        time_embed_dim=32,
        rope_freq_dim=4,
    )
    path = CACHE / f"weights-{seed}.safetensors"
    if not path.exists():
        _train(network)
        CACHE.mkdir(parents=True, exist_ok=True)
        with whole_file(path, OWN_STATE) as file:
            file.write(save(network.state_dict()))
    network.load_state_dict(load_file(path))
    return network.eval().requires_grad_(False)


def _train(network: MiniMaxH3Transformer3DModel) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), lr=3e-3, betas=(0.9, 0.95))
    rate = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / _WARM_UP, 1, 2 * (1 - step / _STEPS))
    )
    for _ in range(_STEPS):
        prompts, level = torch.randint(len(DIRECTIONS), (_BATCH,)), torch.rand(()).item()
        clean, drawn = ideal_clips(prompts, _LANES * (2 * torch.rand(_BATCH) - 1)), noise(_BATCH)
        sigmas = Sigmas(*(shift * level / (shift * level + 1 - level) for shift in Shifts()))
        velocity = predictor(network, prompts)(Latents(*map(torch.lerp, clean, drawn, sigmas)), sigmas)
        loss = sum(F.mse_loss(v, x - e) for v, x, e in zip(velocity, clean, drawn, strict=True))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        rate.step()
