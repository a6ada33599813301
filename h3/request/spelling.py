"""Finds a prompt's labels and tags as people type them: in other words, other brackets, or Chinese.

The model knows one spelling of each. The prompt is never rewritten, so each note quotes it and gives that one.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .prompts import DESCRIPTION, MUSIC, REFERENCE_DESCRIPTION, RETENTION, SOUNDSCAPE, SUBJECTS

SUBJECT = "Subject"

# One character for one, so that a match in the plain text has the same place in the typed one.
_PLAIN: dict[int, int | str] = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # full-width ASCII
    **dict.fromkeys(map(ord, "\xa0\u2009\u202f\u3000"), " "),
    **dict.fromkeys(map(ord, "\u2039\u27e8\u3008\u300a\ufe64"), "<"),
    **dict.fromkeys(map(ord, "\u203a\u27e9\u3009\u300b\ufe65"), ">"),
    **str.maketrans("\u3010\u3011", "[]"),
}
_NUMERALS = "一二三四五六七八九"
_WORDS = {
    "Picture": "picture image photo img pic 图片 图像 照片 圖片 圖像 图 圖",
    "Video": "video 视频 影片 視頻",
    "Audio": "audio sound 音频 声音 音頻 音訊 聲音",
    SUBJECT: "subject 主体 主體",
}
_KINDS = {word: kind for kind, words in _WORDS.items() for word in words.split()}
_WORD = "|".join(_KINDS)
_NUMBER = rf"[0-9]{{1,4}}|[{_NUMERALS}]"
# What makes a number a quantity: "a video 5 seconds long", "image 16:9", "photo 35mm", "视频5秒", "声音一直".
_QUANTITY = r"[0-9a-z%×]|[.:,/][0-9]|-[a-z]| ?(?:sec|min|fps|times|frames|[秒分帧幀张張个個段次倍])"
_AFTER_A_NUMERAL = r"[\W中里裡的和与與是为為作]|$"
_MENTIONS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?P<mark>[<\[{{(] ?)(?:ref[a-z]*[ _]|参考)?(?P<word>{_WORD})[ _#-]*(?P<number>{_NUMBER}) ?[>\]}})]",
        rf"(?P<mark>[@<] ?)?(?<![a-z])(?P<word>{_WORD})[ _]?#?"
        rf"(?P<number>[0-9]{{1,2}}(?!{_QUANTITY})|[{_NUMERALS}](?={_AFTER_A_NUMERAL}))",
        rf"第(?P<number>{_NUMBER})[张張个個段幅条條]?(?:参考)?(?P<word>{_WORD})(?P<mark>)",
    )
)
_SECTIONS = SUBJECTS, RETENTION, DESCRIPTION, REFERENCE_DESCRIPTION, SOUNDSCAPE, MUSIC
_SPEECH_TAG = re.compile(r"(?:[<\[]|&lt;) ?(?P<closes>[/\\])? ?d ?(?:[>\]]|&gt;)", re.IGNORECASE)
_SHOT_MARK = re.compile(r"[\[<] ?(?:shot|镜头|鏡頭|分镜)[ _]?(?P<number>[0-9]{1,4}) ?[\]>]", re.IGNORECASE)
_SPEAKER = re.compile(r"\( ?s ?(?P<number>[0-9]{1,2}) ?\)", re.IGNORECASE)
_LANGUAGE = re.compile(r"(?<=<d>)\[(?P<name>[a-z]{2,20})\]", re.IGNORECASE)
_SECTION_NAME = re.compile(f"(?P<name>{'|'.join(_SECTIONS).replace('_', '[ _-]')}) ?:", re.IGNORECASE)


class Spelling(NamedTuple):
    typed: str
    right: str


def plain(prompt: str) -> str:
    """Returns a prompt with its full-width characters and other brackets replaced by ASCII ones."""
    return prompt.translate(_PLAIN)


def label_mentions(prompt: str, kinds: Collection[str]) -> list[Spelling]:
    """Finds all that a prompt means as a label, in order. Everyday words count only for the shot's `kinds`."""
    text, found = plain(prompt), {}
    for pattern in _MENTIONS:
        for match in pattern.finditer(text):
            word, number = match["word"], match["number"]
            kind, is_numeral = _KINDS.get(word.lower()), number in _NUMERALS
            is_everyday = not match["mark"] and (word.islower() or len(word) == 1 or is_numeral)
            if kind is not None and (kind in kinds or not is_everyday):
                right = f"<{kind} {_NUMERALS.index(number) + 1 if is_numeral else int(number)}>"
                found[match.start()] = Spelling(prompt[match.start() : match.end()], right)
        text = pattern.sub(lambda match: "\0" * len(match[0]), text)  # a later pattern would find it again
    return list(dict.fromkeys(found[start] for start in sorted(found)))


def misspelt_tags(prompt: str) -> Iterator[Spelling]:
    """Yields a prompt's first misspelt tag of each kind: speech, shot, speaker, language and section."""
    text = plain(prompt)
    for pattern in _SPEECH_TAG, _SHOT_MARK, _SPEAKER, _LANGUAGE, _SECTION_NAME:
        for match in pattern.finditer(text):
            spelling = Spelling(prompt[match.start() : match.end()], _right(match))
            if spelling.typed != spelling.right:
                yield spelling
                break


def speech_tags(prompt: str) -> list[str]:
    """Returns each speech tag in a prompt as `<d>` or `</d>`, however it was typed."""
    return [_right(match) for match in _SPEECH_TAG.finditer(plain(prompt))]


def _right(match: re.Match[str]) -> str:
    if match.re is _SPEECH_TAG:
        return "</d>" if match["closes"] else "<d>"
    if match.re is _SHOT_MARK:
        return f"[Shot {match['number']}]"
    if match.re is _SPEAKER:
        return f"(S{match['number']})"
    if match.re is _LANGUAGE:
        return f"[{match['name'].capitalize()}]"
    return f"{re.sub('[ -]', '_', match['name'].lower())}:"
