"""Where the released files are published, and where each goes in ComfyUI's `models`. Nothing here fetches."""

import sys
from typing import NamedTuple

from .kinds import Kind

_HUB = "https://huggingface.co"
LICENCE = f"{_HUB}/MiniMaxAI/MiniMax-H3"
IMAGE_LICENCE = f"{_HUB}/MiniMaxAI/MiniMax-H3-Image"


class Download(NamedTuple):
    """A published file: its folder below `models`, its address, and its size in bytes where that is known."""

    folder: str
    url: str
    size: int | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def target(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def command(self) -> str:
        """The command that fetches the file, run in `models`. It goes on from a download that was cut short.

        Windows has curl too, but in PowerShell that name alone is another command. No word needs quotes.
        """
        program = "curl.exe" if sys.platform == "win32" else "curl"
        return " ".join([program, "-fL", "-C", "-", "--create-dirs", "-o", self.target, self.url])


def _url(repository: str, path: str) -> str:
    return f"{_HUB}/{repository}/resolve/main/{path}"


def _repackaged(folder: str, stem: str, size: int | None, model: str = "MiniMax-H3") -> Download:
    return Download(folder, _url(f"Comfy-Org/{model}", f"{folder}/{stem}.safetensors"), size)


# The files of ComfyUI's own templates: the smallest that are published beside them, and the fastest.
USUAL_PARTS = {
    Kind.DIT: _repackaged("diffusion_models", "minimax_h3_fl2va_pruned_int8_convrot", 20_970_379_616),
    Kind.TEXT_ENCODER: _repackaged("text_encoders", "qwen3vl_32b_minimax_h3_nvfp4_awq", 15_687_142_551),
    Kind.VIDEO_VAE: _repackaged("vae", "minimax_h3_video_vae_int8_convrot", 2_811_065_184),
    Kind.AUDIO_VAE: _repackaged("vae", "minimax_h3_audio_vae_fp32", 605_254_808),
}
REFERENCE_DIT = _repackaged("diffusion_models", "minimax_h3_ref2va_pruned_int8_convrot", 20_970_379_616)
TURBO_LORA = Download(
    "loras",
    _url("lightx2v/Minimax-h3-Turbo", "minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16.safetensors"),
    1_956_193_000,
)
_UPSCALER = "minimax_h3_latent_upscaler_3d_conv_v1"
UPSCALER = Download(
    "latent_upscale_models",
    _url("LBH-123-AI/Minimax_h3_latent_Upscaler", f"{_UPSCALER}/{_UPSCALER}_bf16.safetensors"),
    691_000_000,
)
PREVIEW_DECODER = Download(
    "vae_approx", _url("Kijai/MiniMax-H3-TAE", "vae_approx/taeh3.safetensors"), 10_000_000
)
# For a `models` folder that has no ComfyUI around it to lend a tokenizer.
TOKENIZER = tuple(
    Download("text_encoders/h3_tokenizer", _url("MiniMaxAI/MiniMax-H3", f"tokenizer/{name}"), size)
    for name, size in (("vocab.json", 2_776_833), ("merges.txt", 1_671_839), ("tokenizer_config.json", 11_003))
)
_OTHERS = (
    _repackaged("diffusion_models", "minimax_h3_fl2va_pruned_bf16", 40_225_724_176),
    _repackaged("text_encoders", "qwen3vl_32b_minimax_h3_int8_convrot", 27_141_342_152),
    _repackaged("vae", "minimax_h3_video_vae_fp16", 5_207_808_496),
    _repackaged("loras", "minimax_h3_fl2v_turbo_4step_v1.0_768p_comfyui_bf16", 1_956_193_000),
    _repackaged("loras", "minimax_h3_ref2v_turbo_4step_v0.1_comfyui_bf16", 1_956_193_000),
    _repackaged("diffusion_models", "minimax_h3_image_pruned_int8_convrot", None, "MiniMax-H3-Image"),
    _repackaged("vae", "minimax_h3_image_vae_fp16", None, "MiniMax-H3-Image"),
)
PUBLISHED = {
    file.name: file
    for file in (*USUAL_PARTS.values(), REFERENCE_DIT, TURBO_LORA, UPSCALER, PREVIEW_DECODER, *_OTHERS)
}
