"""Prompts: their limits, their sections, and reading them from files."""

import re
from pathlib import Path

from ..base.reporting import H3Error
from ..base.text_files import read_text

MAX_PROMPT_CHARACTERS = 100_000
# The sections of a structured prompt, each written `name: text`.
SUBJECTS, RETENTION = "subject_definitions", "retention_analysis"
DESCRIPTION, REFERENCE_DESCRIPTION = "integrated_multimodal_description", "detailed_description"
SOUNDSCAPE, MUSIC = "overall_soundscape", "non_diegetic_music"

_SECTION = re.compile(f"({DESCRIPTION}|{REFERENCE_DESCRIPTION}|{SOUNDSCAPE}|{MUSIC}):")
_LATER_SECTION = re.compile(f"({SOUNDSCAPE}|{MUSIC}):")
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


def check_whole_prompt(line: str) -> None:
    """Refuses a line of a list that is only a later section of a structured prompt."""
    if section := _LATER_SECTION.match(line):
        raise H3Error(
            f"{section[1]} belongs to the prompt above it, but each line is a prompt of its own. "
            "Put each prompt on one line, or use JSONL."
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
