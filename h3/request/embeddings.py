"""Finds `embedding:name` in a prompt, which puts learned tokens from a file in the place of words."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

PREFIX = "embedding:"
_START = re.compile(rf"(?<!\S)(?={PREFIX})")
# A name ends at a space, a tag or Chinese punctuation.
_MENTION = re.compile(rf"{PREFIX}(\s*)([^\s<\[\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]+)(.*)", re.DOTALL)
_JOINED = re.compile(rf"(?<=[^\sA-Za-z_-]){PREFIX}[A-Za-z0-9_-]+")
_PUNCTUATION = ",.;:!?"


class EmbeddingSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> "Tensor":
        """Reads the named embedding as [tokens, width], and refuses an unknown name."""

    def named_in(self, prompt: str) -> list[Path]:
        """Returns the embedding files that a prompt uses, and refuses an unknown name."""


class EmbeddingName(str):
    """A piece of a prompt that names an embedding."""


def split_prompt(prompt: str, embeddings: EmbeddingSource) -> Iterator[str]:
    """Splits a prompt into its runs of text and its `EmbeddingName`s, in order.

    Each run is tokenised alone. After a name, spaces and line breaks shrink as they do in ComfyUI, so that a
    prompt gives the same tokens here as there.
    """
    text = ""
    for part in _START.split(prompt):
        mention = _MENTION.match(part)
        gap, word, rest = mention.groups() if mention else ("", "", "")
        name = word if word and word in embeddings else word.rstrip(_PUNCTUATION)
        if not name or (gap and name not in embeddings):  # as in "an embedding: a list of numbers"
            text += f" {part}" if text and not text[-1].isspace() else part
            continue
        yield from filter(None, (text, EmbeddingName(name)))
        text = " ".join(rest.split())
        if name != word:
            text = f"{word.removeprefix(name)} {text}"
    if text:
        yield text


def embedding_names(prompt: str, embeddings: EmbeddingSource) -> list[str]:
    return [str(piece) for piece in split_prompt(prompt, embeddings) if isinstance(piece, EmbeddingName)]


def embedding_notes(prompt: str) -> list[str]:
    """Returns a note if a prompt has what looks like an embedding but is read as words, here as in ComfyUI."""
    found = _JOINED.search(prompt)
    if found is None:
        return []
    remedy = "To use that embedding, put a space before it, and no brackets or weight around it."
    return [f"{found[0]:.80} is read as plain words. {remedy}"]
