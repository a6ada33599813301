"""A checkpoint folder in the diffusers layout."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import H3Error
from ..models.text_encoder import UNUSED_TENSORS, TextEncoder
from ..models.video_decoder import VideoDecoderConfig
from ..presentation import Presenter
from ..schedule import Shifts
from . import configs, keymaps
from .parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart
from .tensor_files import open_folder, read_json
from .weights import Weights


@dataclass(frozen=True)
class CheckpointFolder:
    """Each part is opened on request, so a folder with only the VAEs can still decode."""

    root: Path

    def __post_init__(self) -> None:
        if not self.root.is_dir():
            problem = "is a file" if self.root.exists() else "does not exist"
            raise H3Error(f"The model folder {self.root} {problem}. Name the folder that holds transformer/.")

    def dit(self) -> DiTPart:
        folder = self._part("transformer")
        weights = Weights(open_folder(folder), keymaps.diffusers_dit, read_json(folder / "config.json"))
        default = Shifts()
        shifts = Shifts(self._shift("scheduler", default.video), self._shift("audio_scheduler", default.audio))
        return DiTPart(weights, configs.dit_config(weights), shifts)

    def video_vae(self) -> VideoVaePart:
        folder = self._part("vae")
        settings = read_json(folder / "config.json")
        head_dim = settings.get("decoder_attention_head_dim", VideoDecoderConfig.head_dim)
        weights = Weights(open_folder(folder), keymaps.diffusers_video_vae(head_dim), settings)
        return VideoVaePart(weights, configs.video_vae_config(weights))

    def audio_vae(self) -> AudioVaePart:
        folder = self._part("audio_vae")
        weights = Weights(
            open_folder(folder), keymaps.weight_normed_audio_vae, read_json(folder / "config.json")
        )
        return AudioVaePart(weights, configs.audio_vae_config(weights))

    def text_encoder(self) -> TextEncoderPart:
        folder = self._part("text_encoder")
        weights = Weights(open_folder(folder), keymaps.transformers_qwen, read_json(folder / "config.json"))
        encoder = TextEncoder(weights.settings, weights)
        weights.verify(encoder.expected_tensors(), UNUSED_TENSORS)
        image_settings = read_json(self._part("processor") / "preprocessor_config.json")
        return TextEncoderPart(folder, Presenter(self._part("tokenizer"), image_settings), encoder)

    def _part(self, name: str) -> Path:
        if not (self.root / name).is_dir():
            raise H3Error(
                f"{self.root} has no {name}/ folder. Name an H3 checkpoint, or download that part of it."
            )
        return self.root / name

    def _shift(self, scheduler: str, default: float) -> float:
        path = self.root / scheduler / "scheduler_config.json"
        shift = read_json(path).get("shift", default) if path.exists() else default
        if not isinstance(shift, int | float) or not shift > 0:
            raise H3Error(f"{path} sets shift to {shift!r}; it must be a positive number.")
        return shift
