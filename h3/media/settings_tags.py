"""Stores the settings that made a clip as tags in its file's metadata, and finds them again."""

import json
from collections.abc import Mapping
from typing import Any

SETTINGS_KEY = "h3pack"
_VERSION_KEY, _VERSION = "h3pack_format_version", "1"
_COMMENT, _IN_COMMENT = "comment", f"{SETTINGS_KEY}="


def settings_tags(settings: Mapping[str, Any]) -> dict[str, str]:
    return {SETTINGS_KEY: json.dumps(settings), _VERSION_KEY: _VERSION} if settings else {}


def as_comment(tags: Mapping[str, str]) -> dict[str, str]:
    """Packs a clip's settings into a comment tag, for a WAV file, which has a fixed set of tags."""
    return {_COMMENT: _IN_COMMENT + tags[SETTINGS_KEY]} if SETTINGS_KEY in tags else {}


def settings_text(tags: Mapping[Any, Any]) -> str | None:
    """Returns the settings' JSON from a file's tags, or None. Matroska writes tag names in capitals."""
    named = {str(key).lower(): text for key, text in tags.items() if isinstance(text, str)}
    comment = named.get(_COMMENT, "")
    return named.get(
        SETTINGS_KEY, comment.removeprefix(_IN_COMMENT) if comment.startswith(_IN_COMMENT) else None
    )
