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
    if store is None or encoder is None:
        return encode()
    try:
        key = digest("text", encoder, shown)
    except Unidentifiable:
        return encode()
    if (cached := store.read(key)) is not None:
        note("This prompt was encoded before, so the text encoder was not run.")
        return Text(**cached)
    text = encode()
    if text.states.isfinite().all():
        store.write(key, text._asdict())
    return text
