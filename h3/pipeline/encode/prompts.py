"""Encodes prompts, so that one read of the text encoder serves many, and a stored one needs none."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic, Protocol, TypeVar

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
from ..forecast.work import text_work
from ..store import Store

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


@dataclass
class _Waiting(Generic[Tokens]):
    tokens: Tokens
    key: str | None
    takers: list[tuple[Callable[[Text], object], Guard]]  # each is given the result, within its guard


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
        key = self._key(tokens)
        for prompt in self._waiting:
            if key is not None and prompt.key == key:
                prompt.takers.append((take, guard))
                return
        cached = None if self._store is None or key is None else self._store.read(key)
        if cached is not None:
            note("This prompt was encoded before, so the text encoder was not run.")
            with guard():
                take(Text(**cached))
            return
        group = [*(prompt.tokens for prompt in self._waiting), tokens]
        if self._waiting and (len(group) > MOST_PROMPTS or not self._encoder.fits(group)):
            self._flush(is_last=False)
        self._waiting.append(_Waiting(tokens, key, [(take, guard)]))

    def finish(self) -> None:
        if self._waiting:
            self._flush(is_last=True)

    def _key(self, tokens: Tokens) -> str | None:
        """Returns an encoded prompt's key in the store, or None if the encoder or its input has no identity."""
        try:
            return None if self._identity is None else digest("text", self._identity, tokens)
        except Unidentifiable:
            return None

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
                if self._store is not None and prompt.key is not None and text.states.isfinite().all():
                    self._store.write(prompt.key, text._asdict())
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


def encode_text(context: Context, part: TextEncoderPart, prompt: str, shot: Shot) -> Text:
    return encode_texts(context, part, [Prompted(prompt, shot)])[0]


def encode_texts(context: Context, part: TextEncoderPart, shots: Sequence[Prompted]) -> list[Text]:
    """Encodes the prompts of a render's shots. One alone needs the least memory, and several share a read."""
    texts: dict[int, Text] = {}
    with encoding_prompts(context, part) as queue:
        for index, (prompt, shot) in enumerate(shots):
            shown = part.processor.process(prompt, shot.shown(), shot.shown_labels())
            queue.add(shown, partial(texts.__setitem__, index), context.note)
    return [texts[index] for index in range(len(shots))]


@contextmanager
def encoding_prompts(
    context: Context, part: TextEncoderPart, progress: Progress | None = None
) -> Iterator[PromptQueue[QwenInputs]]:
    """Gives a queue that encodes any number of prompts. All have been encoded when the block ends."""
    encoder = _OwnEncoder(context, part)
    progress = progress or context.watch("Reading the prompt")
    identity = digest(part.weights.identity, context.dtype, context.device.type)
    queue = PromptQueue(encoder, identity, context.store, progress)
    try:
        yield queue
        queue.finish()
    finally:
        encoder.between_groups.release()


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
        tokens = sum(len(shown.ids) for shown in group)
        work = text_work(self._encoder.width, tokens, sum(map(self._encoder.flops, group)))
        with self._context.timings.timing(work):
            states = self._encoder.encode_group(group, device, dtype, progress, kept)
        return [Text(own, shown.tags) for own, shown in zip(states, group, strict=True)]

    @cached_property
    def _room(self) -> int:
        """The device memory that the text encoder may use, counting what idle networks would give up."""
        context = self._context
        release_memory(context.device)
        movable = 0 if context.networks is None else context.networks.all_resident_bytes()
        return context.per_rank(free_bytes(context.device)) + movable - SPARE_BYTES
