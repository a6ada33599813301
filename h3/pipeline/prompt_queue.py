"""Queues prompts, so that one read of the text encoder serves as many as fit in memory."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from ..base.memory import free_bytes
from ..base.progress import Note, Progress, no_notes, no_progress
from ..models.dit import Text
from ..models.text_encoder import TextEncoder
from ..request.qwen_inputs import QwenInputs
from .prompt_cache import find_text, save_text, text_key
from .store import Store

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
