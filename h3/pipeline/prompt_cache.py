"""Caches encoded prompts, so that a repeated prompt never runs the 32B encoder."""

from collections.abc import Callable

from ..base.identity import Unidentifiable, digest
from ..base.progress import Note
from ..models.dit import Text
from .store import Store


def cached_text(
    store: Store | None, encoder: str | None, shown: object, encode: Callable[[], Text], note: Note
) -> Text:
    """Returns an encoded prompt from the store, or else runs `encode` and stores the result.

    The key is `encoder`, a digest of its weights and precision, with `shown`, its input.
    """
    if store is None:
        return encode()
    key = text_key(encoder, shown)
    text = find_text(store, key, note)
    if text is None:
        text = encode()
        save_text(store, key, text)
    return text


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
