"""Notes on a prompt that is valid, but is not in the form that H3 was trained on."""

import re

from .prompts import sections_of
from .spelling import plain

_VERBS = (
    r"\b(?:say(?:s|ing)?|said|ask(?:s|ed|ing)?|shout(?:s|ed|ing)?|whisper(?:s|ed|ing)?|repl(?:ies|ied)|"
    r"exclaim(?:s|ed)|sing(?:s|ing)|yell(?:s|ed|ing)|tells|answers|mutters|murmurs|speaks)\b|[说說问問喊唱]"
)
_QUOTED = r'["\u201c\u300c](?P<words>[^"\u201c\u201d\u300c\u300d<>\n]{1,300})["\u201d\u300d]'
_ASIDE = r'[^"\u201c\u201d\u300c\u300d<>.!?\u3002\n]'
_SPEECH = (
    re.compile(rf"(?P<verb>{_VERBS}){_ASIDE}{{0,40}}{_QUOTED}", re.IGNORECASE),
    re.compile(rf"{_QUOTED}(?<=[,!?].){_ASIDE}{{0,30}}?(?P<verb>{_VERBS})", re.IGNORECASE),
)
# What "says" a thing in writing, for which quotes are right.
_WRITTEN = re.compile(
    r"\b(?:sign|text|label|title|caption|banner|screen|shirt|poster|note|card|headline)s?\b[^.,]{0,20}$",
    re.IGNORECASE,
)
_TAGGED = re.compile(r"<d>[^<]*</d>")
_CHINESE = re.compile(r"[\u4e00-\u9fff]")


def bare_prompt_notes(prompt: str) -> list[str]:
    """Returns a note for a prompt of one line with none of the sections that H3 knows."""
    text = prompt.strip()
    if not text or "\n" in text or sections_of(plain(text)):
        return []
    return [
        "The prompt is one bare line. H3 was trained on long prompts in this form, which H3 Prompt (h3 prompt) "
        "writes: integrated_multimodal_description: [Shot 1] … overall_soundscape: … non_diegetic_music: N/A"
    ]


def speech_notes(prompt: str) -> list[str]:
    """Returns a note on the first speech that is only in quotes, with the same words in H3's tags."""
    text = _TAGGED.sub(lambda tagged: "<" * len(tagged[0]), plain(prompt))
    for pattern in _SPEECH:
        for match in pattern.finditer(text):
            if _WRITTEN.search(text[max(0, match.start("verb") - 40) : match.start("verb")]):
                continue
            words = prompt[match.start("words") : match.end("words")].rstrip(",")
            language = "Chinese" if _CHINESE.search(words) else "English"
            tagged = f"(S1) says <d>[{language}] {words}</d>"
            return [f"The prompt has speech in quotes. H3 was trained on speech in tags, like this: {tagged}"]
    return []
