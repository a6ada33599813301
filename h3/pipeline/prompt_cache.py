"""Encoded prompts, cached so that a repeated one never runs the 32B encoder."""

from collections.abc import Callable

from ..base.identity import Unidentifiable, digest
from ..base.progress import Note
from ..models.dit import Text
from .store import Store


def cached_text(
    store: Store | None, encoder: str | None, shown: object, encode: Callable[[], Text], note: Note
) -> Text:
    """`encode()`, cached by `encoder` (a digest of its weights and precision) and `shown` (its input)."""
    if store is None:
        return encode()
    key = text_key(encoder, shown)
    text = find_text(store, key, note)
    if text is None:
        text = encode()
        save_text(store, key, text)
    return text


def text_key(encoder: str | None, shown: object) -> str | None:
    """This names the result in the store. It is None where the encoder or its input cannot be identified."""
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
