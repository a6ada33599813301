"""Makes the demo model's four parts, and writes them as an ordinary checkpoint in diffusers' layout."""

from pathlib import Path

from comfyui_h3.h3.base.reporting import Note
from comfyui_h3.h3.weights.tiny import diffusers_files, write_files

from . import audio_vae, dit, video_vae
from .curriculum import Prompts
from .text_encoder import qwen_settings, qwen_weights
from .vocabulary import PICTURE_SETTINGS, Vocabulary

_NOTICE = """\
H3 Pack's demo model. It is a toy and not MiniMax H3: it has H3's architecture, and none of its weights.
It has learned one small world, which `h3 demo --help` describes. `make demo-model` trains it again.
Apache-2.0, as the rest of the pack.
"""


def build(
    folder: Path, work: Path, note: Note, dit_steps: int = dit.STEPS, decoder_steps: int = video_vae.STEPS
) -> None:
    vocabulary = Vocabulary()
    write_files(work / "tokenizer", vocabulary.files())
    prompts = Prompts(vocabulary, work / "tokenizer")
    weights = {
        "transformer": dit.train_dit(prompts, work / "dit.safetensors", note, dit_steps),
        "vae": video_vae.video_vae(note, decoder_steps),
        "audio_vae": audio_vae.audio_vae(),
        "text_encoder": qwen_weights(vocabulary),
    }
    sizes = dit.CONFIG, video_vae.CONFIG, audio_vae.CONFIG
    files = diffusers_files(weights, sizes, qwen_settings(vocabulary), vocabulary.files())
    for part in "transformer", "vae", "audio_vae":
        tensors = files[f"{part}/diffusion_pytorch_model.safetensors"].tensors
        for name, tensor in tensors.items():
            if name.endswith(".weight_v"):
                tensor.nan_to_num_(1)  # a row of zeros has no direction, and any will do
            if not name.startswith("encoder."):  # whose large constants need their digits
                tensors[name] = tensor.half()
    files["processor/preprocessor_config.json"] |= PICTURE_SETTINGS
    write_files(folder, files | {"README.txt": _NOTICE})
    note(f"Wrote {folder}.")
