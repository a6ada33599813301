"""How far decoding latents to an MP4 raises a process's resident memory, at 1344×768. Linux only.

Each figure comes from a fresh process, with the peak reset once the weights are in memory. The audio VAE
has its real size. The video decoder has one layer, 32 wide: the real one would take hours on a CPU, and
its own working memory is that of one tile whatever the clip's length.
"""

import ctypes
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor, nn

from comfyui_h3.h3.checkpoints import tiny_model
from comfyui_h3.h3.film import Film, Segment
from comfyui_h3.h3.geometry import FPS, SAMPLE_RATE, ClipShape
from comfyui_h3.h3.latents import Latents
from comfyui_h3.h3.models.audio_vae import AudioVae
from comfyui_h3.h3.models.video_decoder import VideoDecoderConfig
from comfyui_h3.h3.models.video_vae import VideoVae
from comfyui_h3.h3.stages.context import Context
from comfyui_h3.h3.stages.save import decode_sound, save_video

from . import production
from .peers import has_comfyui, load_comfyui

TARGET_GROWTH = 0.1
_WIDTH = 32
_CPU = Context(torch.device("cpu"), torch.float32)

Decode = Callable[[Latents, Path], object]


def _random_state(network: nn.Module) -> dict[str, Tensor]:
    return tiny_model.random_weights(network.state_dict(), 0, "benchmark")


def _randomised(network: nn.Module) -> nn.Module:
    network.load_state_dict(_random_state(network))
    return network.eval()


def _loaded_part(network: nn.Module) -> SimpleNamespace:
    _randomised(network)
    return SimpleNamespace(load=lambda device: network)


def ours() -> Decode:
    decoder = VideoDecoderConfig(width=_WIDTH, depth=1, mlp_width=4 * _WIDTH, head_dim=_WIDTH)
    video = _loaded_part(VideoVae(replace(tiny_model.VIDEO_VAE, decoder=decoder)))
    audio = _loaded_part(AudioVae(production.AUDIO_VAE))
    return lambda latents, path: save_video(_CPU, Film((Segment(latents),)), video, audio, path)


def our_sound() -> Decode:
    audio = _loaded_part(AudioVae(production.AUDIO_VAE))
    return lambda latents, path: decode_sound(_CPU, Film((Segment(latents),)), audio)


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
    ):
        video = comfy.sd.VAE(_random_state(vae.MiniMaxH3VideoVAE()))
    audio = comfy.sd.VAE(_random_state(audio_vae.MiniMaxH3AudioVAE()))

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
    audio = AutoencoderKLMiniMaxH3Audio(latents_mean=mean, latents_std=std)
    pipeline.update_components(vae=_randomised(video), audio_vae=_randomised(audio))

    def decode(latents: Latents, path: Path) -> None:
        result = pipeline(
            latents=latents.video, audio_latents=latents.audio[0].transpose(0, 1), output=["videos", "audio"]
        )
        sound = {"audio": result["audio"][0], "audio_sample_rate": SAMPLE_RATE}
        encode_video(result["videos"][0], fps=FPS, output_path=str(path), **sound)

    return decode


def _status_gib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 2**20


def _rise_here(prepare: Callable[[], Decode], shape: ClipShape) -> float:
    decode = prepare()
    torch.manual_seed(0)
    latents = Latents(torch.randn(shape.video_latent), torch.randn(shape.audio_latent))
    ctypes.CDLL(None).malloc_trim(0)  # else what loading freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_gib("VmRSS")
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        decode(latents, Path(folder) / "clip.mp4")
    return _status_gib("VmHWM") - before


def rise_gib(prepare: Callable[[], Decode], shape: ClipShape) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_rise_here, prepare, shape).result()


def figures() -> dict[str, dict[int, float]]:
    """For each implementation at hand, the rise in GiB by frame count."""
    both = production.CLIP, production.LONG_CLIP
    cases = {"H3 Pack": (ours, both), "H3 Pack, sound alone": (our_sound, both)}
    if has_comfyui():
        cases["ComfyUI"] = comfyui, both
    cases["diffusers"] = diffusers, both[:1]  # scaled up, the long clip would need about 12 GiB
    return {
        name: {shape.frames: rise_gib(prepare, shape) for shape in shapes}
        for name, (prepare, shapes) in cases.items()
    }


def main() -> None:
    short, long = production.CLIP.frames, production.LONG_CLIP.frames
    results = figures()
    print(f"Decoding {production.CANVAS} to MP4: rise in resident memory, GiB")
    print(f"{'':22}{short:>5} frames{long:>5} frames{'growth':>9}")
    for name, rise in results.items():
        rest = f"{rise[long]:12.2f}{rise[long] / rise[short] - 1:+9.1%}" if long in rise else ""
        print(f"{name:22}{rise[short]:12.2f}{rest}")
    print(f"Target: H3 Pack grows by at most {TARGET_GROWTH:.0%}.")


if __name__ == "__main__":
    main()
