"""Our streaming text encoder as a ComfyUI CLIP. ComfyUI has no weights to move, and only makes room for it."""

import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import comfy.model_management
import comfy.sd
import numpy as np
import psutil
import torch
from comfy.supported_models_base import ClipTarget
from PIL.Image import Image
from torch import Tensor, nn

from ...h3.base.devices import compute_dtype
from ...h3.base.identity import digest
from ...h3.base.reporting import H3Error, Note, Progress
from ...h3.diffusion.geometry import FPS
from ...h3.models.dit.network import Text
from ...h3.models.prefetch import pinning
from ...h3.models.text_encoder.kept_weights import KeptWeights
from ...h3.pipeline.encode.prompts import PromptQueue, fit_together
from ...h3.request.embeddings import EmbeddingName, split_prompt
from ...h3.request.labels import Shown, ShownSound, ShownVideo
from ...h3.request.media import SHOWN_FRAME_STEP
from ...h3.request.picture import PICTURE_LABEL
from ...h3.request.qwen_inputs import H3_TOKENS, QwenInputs
from ...h3.request.shot import Shot
from ...h3.weights.embeddings import KEY
from ...h3.weights.kinds import Kind
from ...h3.weights.parts import TextEncoderPart
from .catalogue import embeddings
from .data import TOKEN_TAGS, Conditioning, extras_of, text_of, to_conditioning, with_plan
from .identity import patcher_identity, remember_weights
from .media import to_picture
from .pass_record import weights_of
from .storage import open_store
from .watching import may_pin, progress_bar, releasing_memory, stop_if_cancelled

_TOKENS = "h3pack"
_GROUP = "h3pack_group"  # several prompts, whose states come back end to end
_COPIES = 4  # of a group's states in RAM: the host takes them joined and in float32, and they are parted again
_DEVICE_SHARE = 0.5  # of its memory, that a group may ask the host for
_RAM_FRACTION = 0.8  # that all models together may take
_SPARE = 4 << 30  # bytes of that fraction that stay free
_TAG = re.compile(r"</?d>|<\|[a-z_]{1,24}\|>")
_ANOTHER_MODEL = "The input clip has another model's text encoder. Connect H3's Qwen3-VL-32B."


class _Tokenizer:
    def __init__(self, part: TextEncoderPart) -> None:
        self._part = part

    def tokenize_with_weights(
        self, text: str, return_word_ids: bool = False, images: Sequence[Tensor] = (), **options: Any
    ) -> dict[str, QwenInputs]:
        items = options.get("minimax_ref_items") or [{"type": "image", "data": image} for image in images]
        processor = self._part.processor.with_embeddings(embeddings().for_width(self._part.encoder.width))
        # H3-Image shares this text encoder, and its node words the labels differently.
        wording = None if options.get("minimax_ref_items") else options.get("picture_label")
        labels = [wording % count for count in range(1, len(items) + 1)] if wording else []
        return {_TOKENS: processor.process(text, [_from_item(item) for item in items], labels)}

    def state_dict(self) -> NoReturn:
        raise H3Error("H3 Loader's CLIP holds no weights to save. Load the file with Load CLIP for that.")


class _Encoder(nn.Module):
    def __init__(self, part: TextEncoderPart) -> None:
        super().__init__()
        self.part = part
        self.kept = KeptWeights(_RamLimit())
        self.dtypes: set[torch.dtype] = set()
        self._device = torch.device("cpu")

    def reset_clip_options(self) -> None:
        self._device = torch.device("cpu")

    def set_clip_options(self, options: Mapping[str, Any]) -> None:
        if options.get("layer") is not None:
            raise H3Error("H3 reads one fixed layer of its text encoder. Remove CLIP Set Last Layer.")
        self._device = options.get("execution_device", self._device)

    def memory_estimation_function(self, tokens: Mapping[str, Any], device: torch.device) -> int:
        prompts = _prompts_in(tokens)
        if not prompts:  # `load_model` can come with none
            return self.part.encoder.working_bytes(0, device, compute_dtype(device))
        return self.part.encoder.group_bytes(prompts, device, compute_dtype(device))

    def encode_token_weights(self, tokens: Mapping[str, Any]) -> tuple[Tensor, None, dict[str, Tensor]]:
        prompts, device = _prompts_in(tokens), self._device
        with pinning(may_pin()):
            states = self.part.encoder.encode_group(
                prompts, device, compute_dtype(device), progress_bar(), self.kept
            )
        return torch.cat(states)[None].float(), None, {TOKEN_TAGS: torch.cat([each.tags for each in prompts])}


def load_clip(part: TextEncoderPart) -> Any:
    clip = comfy.sd.CLIP(
        ClipTarget(lambda **_: _Tokenizer(part), lambda **_: _Encoder(part)), disable_dynamic=True
    )
    clip.patcher.cached_patcher_init = (_load_patcher, (part,))
    remember_weights(clip.patcher, part.weights.identity)
    return clip


def _prompts_in(tokens: Mapping[str, Any]) -> list[QwenInputs]:
    return [tokens[_TOKENS]] if _TOKENS in tokens else tokens.get(_GROUP, [])


def _load_patcher(part: TextEncoderPart, disable_dynamic: bool = False) -> Any:
    return load_clip(part).patcher


def _from_item(item: Mapping[str, Any]) -> Shown:
    if item["type"] == "audio":
        return ShownSound()
    if item["type"] == "image":
        return to_picture(item["data"], None, 0, "A picture").image
    indices = range(len(item["data"]))
    frames = [to_picture(item["data"], None, index, "A video").image for index in indices]
    return ShownVideo(frames, item.get("timestamps") or [index * SHOWN_FRAME_STEP / FPS for index in indices])


class _RamLimit:
    """A callable that returns how many bytes of RAM the text encoder may keep now.

    The host maps its models' files, and the system counts those pages as free. So the free RAM alone would
    let the text encoder push the DiT out to its file.
    """

    def __init__(self) -> None:
        # A model that has left the device still waits in RAM, for as long as it exists.
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __call__(self) -> float:
        loaded = [patcher for patcher in comfy.model_management.loaded_models() if patcher is not None]
        for patcher in loaded:
            self._sizes[patcher.model] = patcher.model_size()
        # Has the user unloaded the models? Beside a GPU, that leaves those that run on the CPU.
        main = comfy.model_management.get_torch_device()
        if _is_idle() and not any(patcher.load_device.type == main.type for patcher in loaded):
            return 0
        return psutil.virtual_memory().total * _RAM_FRACTION - _SPARE - sum(self._sizes.values())


def _is_idle() -> bool:
    """Says whether ComfyUI's queue is empty. Within a run it also unloads all models briefly, to make room."""
    servers = getattr(sys.modules.get("server"), "PromptServer", None)
    queue = getattr(getattr(servers, "instance", None), "prompt_queue", None)
    return queue is None or not queue.get_tasks_remaining()


class Asked(NamedTuple):
    """A prompt to encode, with its shot and the callback that takes the notes about it."""

    prompt: str
    shot: Shot
    note: Note


def encode_prompts(clip: Any, asked: Sequence[Asked], cache: bool) -> list[Conditioning]:
    """Encodes prompts into conditionings that carry their shots along.

    With our CLIP, as many as fit in memory share one read of the weights.
    """
    if clip.apply_hooks_to_conds:
        raise H3Error(
            "The input clip carries hooks, which H3 Text Encode does not apply. Use a LoRA node instead."
        )
    texts: dict[int, Text] = {}
    with releasing_memory("Text encoding"):
        identity = None
        if cache or len(asked) > 1:
            identity = digest(patcher_identity(clip.patcher), clip.layer_idx)
        queue = PromptQueue(_ClipEncoder(clip), identity, open_store(asked[0].note) if cache else None)
        for index, (prompt, shot, note) in enumerate(asked):
            stop_if_cancelled()
            queue.add(_tokenize(clip, prompt, shot), partial(texts.__setitem__, index), note)
        queue.finish()
    weights = weights_of({Kind.TEXT_ENCODER: clip})
    return [
        with_plan(to_conditioning(texts[index], each.prompt, each.shot), weights=weights)
        for index, each in enumerate(asked)
    ]


@dataclass(frozen=True)
class _ClipEncoder:
    """An adapter that lets a `PromptQueue` encode with a CLIP. A stock CLIP takes one prompt at a time."""

    clip: Any

    def fits(self, group: Sequence[Any]) -> bool:
        if not isinstance(self.clip.tokenizer, _Tokenizer):
            return False
        device, prompts = self.clip.patcher.load_device, [tokens[_TOKENS] for tokens in group]
        if device.type == "cpu":
            room = comfy.model_management.get_free_memory(device)
        else:  # the host moves its other models off
            room = comfy.model_management.get_total_memory(device)
        encoder = self.clip.cond_stage_model.part.encoder
        return fit_together(encoder, prompts, device, compute_dtype(device), int(room * _DEVICE_SHARE), _COPIES)

    def encode(self, group: Sequence[Any], progress: Progress, is_last: bool) -> list[Text]:
        if len(group) > 1:
            prompts = [tokens[_TOKENS] for tokens in group]
            joined = text_of(self.clip.encode_from_tokens_scheduled({_GROUP: prompts}))
            states = joined.states.split([len(shown.ids) for shown in prompts])
            return [Text(own.clone(), shown.tags) for own, shown in zip(states, prompts, strict=True)]
        conditioning = self.clip.encode_from_tokens_scheduled(group[0])
        if TOKEN_TAGS not in extras_of(conditioning):
            raise H3Error(_ANOTHER_MODEL)
        return [text_of(conditioning)]


def token_notes(clip: Any, prompt: str) -> list[str]:
    """Returns warnings about the prompt's tags that a stock tokenizer reads differently from the reference."""
    if isinstance(clip.tokenizer, _Tokenizer):
        return []
    tags = dict.fromkeys(_TAG.findall(prompt))
    whole = [tag for tag in tags if len(next(iter(clip.tokenize(tag).values()))[0]) == 1]
    notes = []
    if split := [tag for tag in tags if tag in H3_TOKENS and tag not in whole]:
        notes.append(
            f"This text encoder lacks H3's tokens for {' and '.join(split)}, and reads them as plain text, "
            "which can spoil speech. H3 Loader's has them."
        )
    if controls := [tag for tag in whole if tag not in H3_TOKENS]:
        notes.append(f"This text encoder takes {controls[0]} as a control token. H3 Loader's keeps it as text.")
    return notes


def _tokenize(clip: Any, prompt: str, shot: Shot) -> Any:
    """Tokenises a prompt with any CLIP, and reads its embedding files itself for a stock one.

    An older stock CLIP would read their names as words, and a newer one opens pickles.
    """
    items = [_to_item(shown) for shown in shot.shown()]
    pieces = list(split_prompt(prompt, embeddings()))
    labels, is_ours = shot.shown_labels(), isinstance(clip.tokenizer, _Tokenizer)
    if is_ours and labels:
        return clip.tokenize(prompt, images=[item["data"] for item in items], picture_label=PICTURE_LABEL)
    if is_ours or not (labels or any(isinstance(piece, EmbeddingName) for piece in pieces)):
        return clip.tokenize(prompt, minimax_ref_items=items)
    if not hasattr(clip.tokenizer, KEY):
        raise H3Error(_ANOTHER_MODEL)
    files = embeddings().for_width(getattr(clip.tokenizer, KEY).embedding_size)
    entries = clip.tokenize("", minimax_ref_items=items)[KEY][0] if items and not labels else []
    for label, item in zip(labels, items, strict=False):  # an older CLIP knows only H3's labels
        picture = clip.tokenize("", minimax_ref_items=[item])[KEY][0][-3:]  # with its start and its end
        entries += clip.tokenize(label)[KEY][0] + picture
    for piece in pieces:
        if isinstance(piece, EmbeddingName):
            entries += [(token, 1.0) for token in files.read(piece)]
        else:
            entries += clip.tokenize(piece)[KEY][0]
    return {KEY: [entries]}


def _to_item(shown: Shown) -> dict[str, Any]:
    """Converts a picture, video or sound into the item that ComfyUI's reference node gives to a CLIP."""
    if isinstance(shown, ShownVideo):
        return {"type": "video", "data": _as_batch(*shown.frames), "timestamps": list(shown.seconds)}
    return {"type": "audio"} if isinstance(shown, ShownSound) else {"type": "image", "data": _as_batch(shown)}


def _as_batch(*images: Image) -> Tensor:
    """Stacks pictures into a ComfyUI IMAGE: [frames, height, width, 3] in 0 to 1."""
    return torch.from_numpy(np.array(images)) / 255
