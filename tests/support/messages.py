"""Telling whether a text on a Chinese canvas still has English of ours."""

import re
from functools import cache

from comfyui_h3.h3.base.po_files import read_entries
from comfyui_h3.h3.base.translation import LOCALES, catalogue_of, parts_of

# Words with only spaces between them, outside quotation marks.
_RUNS = re.compile(r"(?<!\w)'[^']*'|\"[^\"]*\"|“[^”]*”|((?:(?<![\w./-])[A-Za-z][a-z']*(?![\w/-]|\.\w) ?)+)")


def _phrases(text):
    """Each three words in a row, and each two that stand alone."""
    for run in _RUNS.findall(text):
        words = run.split()
        if len(words) > 1:
            yield from (" ".join(words[i : i + 3]) for i in range(max(1, len(words) - 2)))


@cache
def _ours():
    """The phrases of our messages, less those that the Chinese keeps, such as names and examples of prompts."""
    english, kept = set(), set()
    for entry in read_entries(LOCALES / "zh/messages.po"):
        english.update(_phrases(" | ".join(parts_of(entry.english)[0])))
        kept.update(_phrases(" | ".join(parts_of(entry.translation)[0])))
    return english - kept


def english_of_ours(shown):
    """The bits of our English in a text, as against a prompt or a file's name."""
    return [phrase for phrase in _phrases(shown) if phrase in _ours()]


def left_in_english(messages):
    """The messages that a Chinese canvas would show with English of ours, as it shows them."""
    return [shown for shown in map(catalogue_of("zh").translate, sorted(messages)) if english_of_ours(shown)]
