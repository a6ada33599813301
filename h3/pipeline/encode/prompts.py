"""Encodes prompts, so that one read of the text encoder serves many, and a stored one needs none."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from ...base.identity import Unidentifiable, digest
from ...base.memory import SPARE_BYTES, free_bytes, release_memory
from ...base.reporting import Note, Progress, no_notes, no_progress
from ...models.dit.network import Text
from ...models.text_encoder.encoder import TextEncoder
from ...models.text_encoder.kept_weights import KeptWeights
from ...request.qwen_inputs import QwenInputs
from ...request.shot import Prompted, Shot
from ...weights.parts import TextEncoderPart
from ..context import Context
from ..store import Store


def text_key(encoder: str | None, shown: object) -> str | None:
    """Returns an encoded prompt's key in the store, or None if the encoder or its input has no identity."""
    if encoder is None:
        return None
    try:
        return digest("text", encoder, shown)
    except Unidentifiable:
        return None


def find_text(store: Store | None, key: str | None, note: Note) -> Text | None:
    if store is None or key is None:
        return None
    cached = store.read(key)
    if cached is None:
        return None
    note("This prompt was encoded before, so the text encoder was not run.")
    return Text(**cached)


def save_text(store: Store | None, key: str | None, text: Text) -> None:
    if store is not None and key is not None and text.states.isfinite().all():
        store.write(key, text._asdict())


MOST_PROMPTS = 256  # by then the read costs little beside the arithmetic, and a cancel loses the group
_LEAST_RAM, _MOST_RAM = 256 << 20, 4 << 30  # for a group's pixels and results

Tokens = TypeVar("Tokens")
Given = TypeVar("Given", contravariant=True)
# Gives a block that a prompt's own failure is raised in, to name its row or to let the others go on.
Guard = Callable[[], AbstractContextManager[object]]


class GroupEncoder(Protocol[Given]):
    def fits(self, group: Sequence[Given]) -> bool:
        """Says whether there is the memory to encode this group of prompts together."""

    def encode(self, group: Sequence[Given], progress: Progress, is_last: bool) -> list[Text]:
        """Encodes a group of prompts, in order. Unless `is_last`, the weights will soon be needed again."""


class _Taker(NamedTuple):
    take: Callable[[Text], object]
    guard: Guard


@dataclass
class _Waiting(Generic[Tokens]):
    tokens: Tokens
    key: str | None
    takers: list[_Taker]


class PromptQueue(Generic[Tokens]):
    """A queue that encodes prompts in groups, and hands back each result: at once if the store has it.

    `identity` is a digest of the encoder's weights and precision. Call `finish` after the last `add`.
    """

    def __init__(
        self,
        encoder: GroupEncoder[Tokens],
        identity: str | None,
        store: Store | None,
        progress: Progress = no_progress,
    ) -> None:
        self._encoder, self._identity, self._store, self._progress = encoder, identity, store, progress
        self._waiting: list[_Waiting[Tokens]] = []
        self._stopped_by: Exception | None = None

    def __len__(self) -> int:
        """Counts the results that the queue of prompts still owes."""
        return sum(len(prompt.takers) for prompt in self._waiting)

    def add(
        self, tokens: Tokens, take: Callable[[Text], object], note: Note = no_notes, guard: Guard = nullcontext
    ) -> None:
        key, taker = text_key(self._identity, tokens), _Taker(take, guard)
        for prompt in self._waiting:
            if key is not None and prompt.key == key:
                prompt.takers.append(taker)
                return
        cached = find_text(self._store, key, note)
        if cached is not None:
            with guard():
                take(cached)
            return
        group = [*(prompt.tokens for prompt in self._waiting), tokens]
        if self._waiting and (len(group) > MOST_PROMPTS or not self._encoder.fits(group)):
            self._flush(is_last=False)
        self._waiting.append(_Waiting(tokens, key, [taker]))

    def finish(self) -> None:
        if self._waiting:
            self._flush(is_last=True)

    def _flush(self, is_last: bool) -> None:
        try:
            self._encode(self._waiting, is_last)
        finally:
            self._waiting = []

    def _encode(self, group: Sequence[_Waiting[Tokens]], is_last: bool) -> None:
        """Encodes a group of prompts, halving it on failure until it fits or the prompt at fault is alone."""
        texts = self._attempt(group, is_last)
        if texts is not None:
            for prompt, text in zip(group, texts, strict=True):
                save_text(self._store, prompt.key, text)
                for take, guard in prompt.takers:
                    with guard():
                        take(text)
        elif len(group) > 1:  # only now, since the failure's traceback held the group's tensors
            middle = len(group) // 2
            self._encode(group[:middle], is_last=False)
            self._encode(group[middle:], is_last)

    def _attempt(self, group: Sequence[_Waiting[Tokens]], is_last: bool) -> list[Text] | None:
        try:
            return self._encoder.encode([prompt.tokens for prompt in group], self._advance, is_last)
        except (ValueError, RuntimeError, MemoryError) as error:
            if error is self._stopped_by:
                raise
            if len(group) == 1:
                for _, guard in group[0].takers:
                    with guard():
                        raise
            return None

    def _advance(self, done: int, total: int) -> None:
        """Reports progress. Whatever the progress callback raises counts as a cancel, and no prompt's fault."""
        try:
            self._progress(done, total)
        except Exception as error:
            self._stopped_by = error
            raise


def fit_together(
    encoder: TextEncoder,
    group: Sequence[QwenInputs],
    device: torch.device,
    dtype: torch.dtype,
    room: int,
    copies: int = 1,
) -> bool:
    """Says whether encoding a group of prompts fits in `room` bytes of the device, and its `copies` in RAM."""
    ram = min(_MOST_RAM, max(_LEAST_RAM, free_bytes(torch.device("cpu")) // 2))
    waiting = sum(encoder.waiting_bytes(shown, dtype) for shown in group)
    return copies * waiting <= ram and encoder.group_bytes(group, device, dtype) <= room


@torch.no_grad()
def encode_text(context: Context, part: TextEncoderPart, prompt: str, shot: Shot) -> Text:
    shown = part.processor.process(prompt, shot.shown())
    key = None if context.store is None else text_key(_identity(context, part), shown)
    text = find_text(context.store, key, context.note)
    if text is not None:
        return text
    kept = None
    if context.networks is not None:
        context.networks.make_room(part.encoder.working_bytes(len(shown.ids), context.device, context.dtype))
        kept = context.networks.text_weights
    progress = context.watch("Reading the prompt")
    text = Text(part.encoder.encode(shown, context.device, context.dtype, progress, kept), shown.tags)
    save_text(context.store, key, text)
    return text


def encode_texts(context: Context, part: TextEncoderPart, shots: Sequence[Prompted]) -> list[Text]:
    """Encodes the prompts of a render's shots. One alone needs the least memory, and several share a read."""
    if len(shots) == 1:
        return [encode_text(context, part, *shots[0])]
    texts: dict[int, Text] = {}
    with encoding_prompts(context, part) as queue:
        for index, (prompt, shot) in enumerate(shots):
            queue.add(
                part.processor.process(prompt, shot.shown()), partial(texts.__setitem__, index), context.note
            )
    return [texts[index] for index in range(len(shots))]


@contextmanager
def encoding_prompts(
    context: Context, part: TextEncoderPart, progress: Progress | None = None
) -> Iterator[PromptQueue[QwenInputs]]:
    """Gives a queue that encodes any number of prompts. All have been encoded when the block ends."""
    encoder = _OwnEncoder(context, part)
    progress = progress or context.watch("Reading the prompt")
    queue = PromptQueue(encoder, _identity(context, part), context.store, progress)
    try:
        yield queue
        queue.finish()
    finally:
        encoder.between_groups.release()


def _identity(context: Context, part: TextEncoderPart) -> str:
    return digest(part.weights.identity, context.dtype, context.device.type)


class _OwnEncoder:
    """An adapter through which a queue of prompts runs our own text encoder on a group at a time."""

    def __init__(self, context: Context, part: TextEncoderPart) -> None:
        self._context, self._encoder = context, part.encoder
        limit = math.inf
        if context.ram_budget is not None:
            limit = context.ram_budget // context.ranks.info.local_world_size
        self.between_groups = KeptWeights(lambda: limit)

    def fits(self, group: Sequence[QwenInputs]) -> bool:
        return fit_together(self._encoder, group, self._context.device, self._context.dtype, self._room)

    def encode(self, group: Sequence[QwenInputs], progress: Progress, is_last: bool) -> list[Text]:
        device, dtype, networks = self._context.device, self._context.dtype, self._context.networks
        kept = None
        if networks is None:
            release_memory(device)
        else:
            networks.make_room(self._encoder.group_bytes(group, device, dtype))
            kept = networks.text_weights
        if kept is None and (self.between_groups.nbytes or not is_last):
            kept = self.between_groups
        states = self._encoder.encode_group(group, device, dtype, progress, kept)
        return [Text(own, shown.tags) for own, shown in zip(states, group, strict=True)]

    @cached_property
    def _room(self) -> int:
        """The bytes that encoding may use: the device's free memory, and what idle networks would give up."""
        context = self._context
        release_memory(context.device)
        movable = 0 if context.networks is None else context.networks.all_resident_bytes()
        return context.per_rank(free_bytes(context.device)) + movable - SPARE_BYTES
