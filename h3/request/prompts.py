"""Prompts: their limits, their sections, and reading them from files."""

import re
import unicodedata
from pathlib import Path

from ..base.reporting import H3Error
from ..base.text_files import read_text

MAX_PROMPT_CHARACTERS = 100_000
# The sections of a structured prompt, each written `name: text`.
SUBJECTS, RETENTION = "subject_definitions", "retention_analysis"
DESCRIPTION, REFERENCE_DESCRIPTION = "integrated_multimodal_description", "detailed_description"
SOUNDSCAPE, MUSIC = "overall_soundscape", "non_diegetic_music"

_SECTION = re.compile(f"({DESCRIPTION}|{REFERENCE_DESCRIPTION}|{SOUNDSCAPE}|{MUSIC}):")
_EARLIER_PART = re.compile(rf"(?:{SUBJECTS}|{RETENTION}) ?:|summary ?: ?\[")
_LATER_SECTION = re.compile(rf"({SOUNDSCAPE}|{MUSIC}) ?:".replace("_", "[ _]"))
_HAS_DESCRIPTION = re.compile(rf"(?:{DESCRIPTION}|{REFERENCE_DESCRIPTION}) ?: ?\S")
_LATER_SHOT = re.compile(r"\[shot (?!1\])[0-9]+\]")
_LONE_PART = re.compile(
    rf"(?:{DESCRIPTION}|{REFERENCE_DESCRIPTION}) ?:|\[shot (?!1\])[0-9]+\] ?at [0-9]+:[0-9].*|prompt ?[0-9]*:"
    r"|how the reference pictures align .* mark of the target video\.|for the target video, .* referenced\."
)
# Prompt files of other programs: Inspire Pack's blocks, and the lines of AUTOMATIC1111, kohya and Midjourney.
_LABEL = re.compile(
    r"(?:positive|negative)(?:[ _]prompt)? ?:|[正负反][向面]提示词:|(?:seed|steps): ?[0-9]+(?:,|$)"
)
_DIVIDER = re.compile(r"[-=_*~\u2013\u2014 ]+")
_FLAG = re.compile(r"(?<!\S)--(?:prompt|negative_prompt|seed|steps|width|height|ar|[whfdsn])(?= \S)")
_MOST_BYTES_PER_CHARACTER = 8  # a CRLF in UTF-32


def check_prompt(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise H3Error(
            f"The prompt has {len(prompt):,} characters. Shorten it to {MAX_PROMPT_CHARACTERS:,} at most."
        )
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise H3Error(f"Character {error.start + 1} of the prompt is not valid Unicode. Retype it.") from None


def check_whole_prompt(line: str, above: object = None) -> None:
    """Refuses a line of a list that is not one prompt: a part of a longer one, or another program's syntax.

    `above` is the content of the list's row before it.
    """
    text = " ".join(unicodedata.normalize("NFKC", line).lower().split())
    own = "but each line is a prompt of its own"
    remedy = "Put each prompt on one line, or use JSONL."
    if section := _LATER_SECTION.match(text):
        raise H3Error(f"{section[1]} belongs to the prompt above it, {own}. {remedy}")
    goes_on = _LATER_SHOT.match(text) and isinstance(above, str) and _HAS_DESCRIPTION.search(above.lower())
    is_part = _EARLIER_PART.match(text) or _LONE_PART.fullmatch(text) or goes_on
    if is_part and not _HAS_DESCRIPTION.search(text):
        raise H3Error(f"it is only a part of a structured prompt, {own}. {remedy}")
    if _LABEL.match(text):
        raise H3Error(
            f"it starts with a label such as positive: or negative:, {own}, and H3 takes no negative prompt. "
            "Keep only the positive text, on one line."
        )
    if _DIVIDER.fullmatch(text):
        raise H3Error(f"it is a dividing line, {own}. Remove it, and put each prompt on one line.")
    if flag := _FLAG.search(text):
        raise H3Error(
            f"{flag[0]} is another program's setting, which H3 would read as words. Remove it, or give "
            "settings in the columns of a .csv."
        )


def sections_of(prompt: str) -> dict[str, str]:
    """Returns the sections of a structured prompt by name. If a section is repeated, the first counts."""
    _, *parts = _SECTION.split(prompt)
    sections = list(zip(parts[::2], parts[1::2], strict=True))
    return {name: text.strip() for name, text in reversed(sections)}


def read_prompt(path: Path) -> str:
    """Reads a prompt from a text file as any editor saves it, less the blank space around it."""
    most_bytes = MAX_PROMPT_CHARACTERS * _MOST_BYTES_PER_CHARACTER
    return read_text(path, "prompt file", most_bytes, f"{MAX_PROMPT_CHARACTERS:,} characters").strip()
