"""The pack's own rewards: measures that need no model, and CLIP, PickScore or CLAP, which match text."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import av
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ...base.reporting import H3Error, check_transformers_imports
from ...diffusion.geometry import SAMPLE_RATE, samples_in
from ...media.film import Film, Segment
from ...pipeline.context import Context
from ...pipeline.deliver.health.meter import HealthMeter
from ...request.prompts import DESCRIPTION, REFERENCE_DESCRIPTION, SOUNDSCAPE, sections_of
from ...weights.tensor_files import read_json
from .rewards import DecodedClip

_TARGET_DB, _DB_PER_POINT, _FLOOR_POWER = -20, 20, 1e-12
_HEALTHY_COSINE = 0.6  # twice the level that warns; smoother than this is no better

_SCORED_FRAMES = 8


def sharpness(clip: DecodedClip) -> float:
    def laplacian(luma: NDArray[np.float32]) -> NDArray[np.float32]:
        return luma[:-2, 1:-1] + luma[2:, 1:-1] + luma[1:-1, :-2] + luma[1:-1, 2:] - 4 * luma[1:-1, 1:-1]

    return float(np.mean([np.abs(laplacian(luma)).mean() for luma in _lumas(clip)]))


def motion(clip: DecodedClip) -> float:
    return float(_changes(clip).mean())


def loudness(clip: DecodedClip) -> float:
    """Scores how near a clip's loudness is to a usual level. Rewarding loudness itself would cause clipping."""
    level = 10 * np.log10(max(float(np.square(clip.sound).mean()), _FLOOR_POWER))
    return float(-abs(level - _TARGET_DB) / _DB_PER_POINT)


def sync(clip: DecodedClip) -> float:
    """Scores how well a clip's sound rises on the frames at which its picture changes, as a correlation."""
    edges = [samples_in(frame) for frame in range(1, len(clip.frames))]
    levels = [np.sqrt(np.square(part).mean()) for part in np.split(clip.sound, edges, axis=1)]
    onsets, changes = np.diff(levels).clip(min=0), _changes(clip)
    return float(np.corrcoef(onsets, changes)[0, 1]) if np.ptp(onsets) and np.ptp(changes) else 0.0


def health(clip: DecodedClip) -> float:
    """Scores a clip by the health meter: 0 without faults, and less for each fault that it measures."""
    meter = HealthMeter(Film((Segment(clip.latents),)))
    for frame in clip.frames:
        meter.add_frame(frame)
    meter.add_sound(clip.sound)
    report = meter.report()
    faults = (
        _HEALTHY_COSINE - (report.cell_cosine or 0),
        (report.seam_ratio or 1) - 1,
        (report.tile_ratio or 1) - 1,
        report.black_frames / report.frames,
        report.clipped_share or 0,
    )
    return -sum(max(0.0, fault) for fault in faults)


def _lumas(clip: DecodedClip) -> Iterator[NDArray[np.float32]]:
    return (np.asarray(Image.fromarray(frame).convert("L")) / np.float32(255) for frame in clip.frames)


def _changes(clip: DecodedClip) -> NDArray[np.float32]:
    return np.array([np.abs(later - earlier).mean() for earlier, later in pairwise(_lumas(clip))])


class _Match:
    """The base of the rewards that score the cosine between the embeddings of a text and of a clip's media."""

    family: str  # transformers' prefix for its classes
    field: str  # of a dataset's row, for a text other than the prompt
    sections: tuple[str, ...]  # of a structured prompt, any of which is that text
    spare_positions = 0

    def __init__(self, folder: Path, context: Context) -> None:
        self._context, self._has_cut = context, False
        self._model, self._processor = _load(folder, self.family)
        self._model.to(context.device)

    @classmethod
    def check_family(cls, folder: Path) -> None:
        """Refuses a reward model's folder whose config is that of another kind of model."""
        config = folder / "config.json"
        kind = read_json(config).get("model_type") if config.exists() else None
        if kind != cls.family.lower():
            raise H3Error(f"{folder} holds {f'a {kind} model' if kind else 'no model'}. {_remedy(cls.family)}")

    @torch.no_grad()
    def _run(self, clip: DecodedClip, media: Any) -> Any:
        tokenizer, text = self._processor.tokenizer, self._text(clip)
        most = self._model.config.text_config.max_position_embeddings - self.spare_positions
        if not self._has_cut and len(tokenizer(text, verbose=False).input_ids) > most:
            self._has_cut = True
            self._context.note(
                f"{self.family.upper()} reads only the first {most} tokens of a text. A row's {self.field} "
                "field gives it a shorter one."
            )
        tokens = tokenizer([text], truncation=True, max_length=most, return_tensors="pt")
        inputs = {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask, **media}
        for name, value in inputs.items():
            dtype = torch.float32 if value.is_floating_point() else None  # CLAP's features come as float64
            inputs[name] = value.to(self._context.device, dtype)
        return self._model(**inputs)

    def _text(self, clip: DecodedClip) -> str:
        texts = clip.fields.get(self.field), *map(sections_of(clip.prompt).get, self.sections)
        return str(next(filter(None, texts), clip.prompt))


class PictureMatch(_Match):
    family, field, sections = "CLIP", "picture_text", (DESCRIPTION, REFERENCE_DESCRIPTION)

    def __call__(self, clip: DecodedClip) -> float:
        picked = np.unique(np.linspace(0, len(clip.frames) - 1, _SCORED_FRAMES).round().astype(int))
        images = [Image.fromarray(clip.frames[index]) for index in picked]
        result = self._run(clip, self._processor.image_processor(images, return_tensors="pt"))
        return (result.image_embeds @ result.text_embeds.T).mean().item()


class SoundMatch(_Match):
    family, field, sections = "Clap", "sound_text", (SOUNDSCAPE,)
    spare_positions = 2  # RoBERTa counts positions from after its padding token

    def __call__(self, clip: DecodedClip) -> float:
        extractor = self._processor.feature_extractor
        sound = _mono(clip.sound, extractor.sampling_rate)
        scores = []
        # In pieces that fit, since it would crop a longer sound at random.
        for piece in np.array_split(sound, -(-len(sound) // extractor.nb_max_samples)):
            features = extractor(piece, sampling_rate=extractor.sampling_rate, return_tensors="pt")
            result = self._run(clip, features)
            scores.append((result.audio_embeds @ result.text_embeds.T).item())
        return fmean(scores)


def _remedy(family: str) -> str:
    return f"Name a folder with a {family.upper()} model's config, processor, tokenizer and safetensors."


def _load(folder: Path, family: str) -> tuple[Any, Any]:
    check_transformers_imports()
    import transformers

    remedy = _remedy(family)
    try:
        processor = getattr(transformers, f"{family}Processor").from_pretrained(folder, local_files_only=True)
        model, report = getattr(transformers, f"{family}Model").from_pretrained(
            folder,
            local_files_only=True,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            attn_implementation="eager",  # a config could name a kernel to fetch and run
        )
    except Exception as error:  # transformers refuses a folder with exceptions of many kinds
        raise H3Error(f"Cannot load {folder} ({' '.join(str(error).split())[:300]}). {remedy}") from None
    # transformers makes up what is missing: random weights, or a tokenizer that knows no words.
    if missing := sorted(report["missing_keys"]):
        raise H3Error(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}. Download it again.")
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        raise H3Error(f"{folder} has no tokenizer. {remedy}")
    return model.eval(), processor


def _mono(sound: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
    frame = av.AudioFrame.from_ndarray(sound.mean(0, keepdims=True), format="fltp", layout="mono")
    frame.sample_rate = SAMPLE_RATE
    resampler = av.AudioResampler("fltp", "mono", rate)
    pieces = [piece.to_ndarray()[0] for part in (frame, None) for piece in resampler.resample(part)]
    return np.concatenate(pieces, dtype=np.float32)
