"""How far decoding latents to an MP4 raises a process's resident memory, at 1344×768. Linux only.

Each figure comes from a fresh process, with the peak reset once the weights are in memory. The video decoder
has one layer, 32 wide: the real one would take hours on a CPU, and its own working memory is that of one tile
whatever the clip's length. Our audio decoder has its real size; the peers' is an eighth as wide, which can only
flatter them. The weights are zeros: a flat picture takes the same buffers as any other, and encodes faster.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn

from comfyui_h3.h3.diffusion.geometry import FPS, SAMPLE_RATE, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.models.vae.audio import AudioVae
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.models.vae.video_decoder import VideoDecoderConfig
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.delivery import save_film_as
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.h3.request.request import Delivery
from comfyui_h3.h3.weights import tiny_model
from comfyui_h3.harness import production
from comfyui_h3.harness.peers import COMFYUI, DIFFUSERS, OURS, has_comfyui, has_diffusers, load_comfyui

from .resident_memory import rise_gib

_PEERS_SOUND_WIDTH = 128
_WIDTH = 32
_CPU = Context(torch.device("cpu"), torch.float32)

Decode = Callable[[Latents, Path], object]


def _zeroed(network: nn.Module) -> nn.Module:
    for name, tensor in network.state_dict().items():
        tensor.fill_(name.endswith(("weight_v", "latents_std")))  # which are divided by
    return network.eval()


def _loaded_part(network: nn.Module) -> SimpleNamespace:
    _zeroed(network)
    return SimpleNamespace(
        config=network.config,
        load=lambda device, without: network,
        decoder_dtype=lambda device: torch.float32,
        has_int8_decoder=False,
    )


def ours() -> Decode:
    decoder = VideoDecoderConfig(width=_WIDTH, depth=1, mlp_width=4 * _WIDTH, head_dim=_WIDTH)
    video = _loaded_part(VideoVae(replace(tiny_model.VIDEO_VAE, decoder=decoder)))
    audio = _loaded_part(AudioVae(production.AUDIO_VAE))
    return lambda latents, path: save_film_as(
        _CPU, Playback(Film((Segment(latents),))), video, lambda: audio, path, Delivery()
    )


def comfyui() -> Decode:
    """What VAE Decode, VAE Decode Audio, Create Video and Save Video call."""
    load_comfyui()
    import comfy.sd
    from comfy.ldm.minimax import audio_vae, vae
    from comfy_api.latest import InputImpl, Types
    from comfy_extras.nodes_audio import vae_decode_audio

    with (
        patch.object(vae, "ViT3DDecoder", partial(vae.ViT3DDecoder, num_layers=1, heads=1, dim_head=_WIDTH)),
        patch.object(vae, "MiniMaxH3VideoVAE", partial(vae.MiniMaxH3VideoVAE, ch=_WIDTH)),
        patch.object(
            audio_vae, "MiniMaxH3AudioVAE", partial(audio_vae.MiniMaxH3AudioVAE, decoder_dim=_PEERS_SOUND_WIDTH)
        ),
    ):
        video = comfy.sd.VAE(_zeroed(vae.MiniMaxH3VideoVAE()).state_dict())
        audio = comfy.sd.VAE(_zeroed(audio_vae.MiniMaxH3AudioVAE()).state_dict())

    def decode(latents: Latents, path: Path) -> None:
        # The sound first, which gives the lower peak.
        sound = vae_decode_audio(audio, {"samples": latents.audio})
        clip = Types.VideoComponents(
            images=video.decode(latents.video)[0], audio=sound, frame_rate=Fraction(FPS)
        )
        InputImpl.VideoFromComponents(clip).save_to(str(path))

    return decode


def diffusers() -> Decode:
    """Its pipeline's two decode steps, then its own writer."""
    from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
    from diffusers.modular_pipelines import SequentialPipelineBlocks
    from diffusers.modular_pipelines.minimax_h3 import decoders
    from diffusers.utils.export_utils import encode_video

    steps = {"sound": decoders.MiniMaxH3AudioDecodeStep(), "video": decoders.MiniMaxH3VideoDecodeStep()}
    pipeline = SequentialPipelineBlocks.from_blocks_dict(steps).init_pipeline()
    video = AutoencoderKLMiniMaxH3(
        block_out_channels=(_WIDTH,) * 6,
        decoder_num_layers=1,
        decoder_num_attention_heads=1,
        decoder_attention_head_dim=_WIDTH,
    )
    mean, std = production.AUDIO_VAE.statistics
    audio = AutoencoderKLMiniMaxH3Audio(decoder_dim=_PEERS_SOUND_WIDTH, latents_mean=mean, latents_std=std)
    pipeline.update_components(vae=_zeroed(video), audio_vae=_zeroed(audio))

    def decode(latents: Latents, path: Path) -> None:
        result = pipeline(
            latents=latents.video, audio_latents=latents.audio[0].transpose(0, 1), output=["videos", "audio"]
        )
        sound = {"audio": result["audio"][0], "audio_sample_rate": SAMPLE_RATE}
        encode_video(result["videos"][0], fps=FPS, output_path=str(path), **sound)

    return decode


def _prepared(build: Callable[[], Decode], shape: ClipShape) -> Callable[[], None]:
    decode = build()
    latents = Latents(torch.randn(shape.video_latent), torch.randn(shape.audio_latent))

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            decode(latents, Path(folder) / "clip.mp4")

    return work


def figures() -> dict[str, dict[int, float]]:
    """For each implementation at hand, the rise in GiB by frame count."""
    both = production.CLIP, production.LONG_CLIP
    peers = {}
    if has_comfyui():
        peers[COMFYUI] = comfyui, both
    if has_diffusers():
        peers[DIFFUSERS] = diffusers, both[:1]  # scaled up, the long clip would need about 12 GiB

    def rises(build: Callable[[], Decode], shapes: tuple[ClipShape, ...]) -> dict[int, float]:
        return {
            s.frames: rise_gib(f"Decoding {s}, {build.__name__}", partial(_prepared, build, s)) for s in shapes
        }

    # Ours is small enough to run beside the peers, which take turns.
    with ThreadPoolExecutor(1) as meanwhile:
        our_rises = meanwhile.submit(rises, ours, both)
        theirs = {name: rises(*case) for name, case in peers.items()}
    return {OURS: our_rises.result(), **theirs}


if __name__ == "__main__":
    for name, rises in figures().items():
        print(f"{name:12}", *(f"{rise:.2f} GiB at {frames} frames" for frames, rise in rises.items()), sep="  ")
