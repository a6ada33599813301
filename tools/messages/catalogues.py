"""Writes the catalogues, and says what is wrong with them."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from comfyui_h3.h3.base.po_files import VERBATIM, Entry, read_entries
from comfyui_h3.h3.base.translation import ENGLISH, labels_of, parts_of

from .finding import Message

# A flag or a command of `h3`. Those of pip and of the hub's client are for the user to type.
_COMMAND_LINE = re.compile(r"(?<![A-Za-z0-9-])--[a-z{]|(?<![A-Za-z0-9_/-])h3 [a-z]+")
_OTHER_PROGRAMS = re.compile(r"--(index-url|extra-index-url|local-dir|force-reinstall|upgrade)\b")
_ASIDE = re.compile(r" \((--[\w-]+( \w+)??( on the command line)?|h3 \w+)\)")
_INPUT_ID = re.compile(r"\b[a-z]+(?:_[a-z]+)+\b")
_HEADER = """msgid ""
msgstr ""
"Project-Id-Version: H3 Pack\\n"
"Language: {language}\\n"
"MIME-Version: 1.0\\n"
"Content-Type: text/plain; charset=UTF-8\\n"
"Content-Transfer-Encoding: 8bit\\n"
"""


def names_the_command_line(template: str, verbatim: frozenset[str] = frozenset()) -> bool:
    has_flag_slot = any("flag" in slot and slot not in verbatim for slot in parts_of(template)[1])
    return has_flag_slot or bool(_COMMAND_LINE.search(_OTHER_PROGRAMS.sub("", template)))


def write_template(path: Path, messages: Iterable[Message]) -> None:
    blocks = ["# Every message that the canvas can show. `make messages` writes this file."]
    blocks[0] += f"\n{_HEADER.format(language='')}"
    for message in messages:
        comment = f"{VERBATIM}{' '.join(sorted(message.verbatim))}\n" if message.verbatim else ""
        blocks.append(f"{comment}#: {message.source}\n{_block(message.english, '')}")
    path.write_text("\n".join(blocks), encoding="utf-8", newline="\n")


def update(path: Path, messages: Iterable[Message]) -> None:
    """Gives a language's catalogue an entry for each message and no other. Its opening comment stays.

    A translation outlives a change of its slots' names. English has only the entries that need other words.
    """
    language = path.parent.name
    earlier = {tuple(parts_of(entry.english)[0]): entry for entry in read_entries(path) if entry.translation}
    blocks = [path.read_text(encoding="utf-8").partition("msgid")[0] + _HEADER.format(language=language)]
    for english, verbatim, _ in messages:
        entry = earlier.get(tuple(parts_of(english)[0]))
        translation = "" if entry is None else _renamed(entry, english)
        if language == ENGLISH and not translation:
            if not names_the_command_line(english, verbatim):
                continue
            shorter = _ASIDE.sub("", english)
            translation = "" if names_the_command_line(shorter, verbatim) else shorter
        blocks.append(_block(english, translation))
    path.write_text("\n".join(blocks), encoding="utf-8", newline="\n")


def _renamed(entry: Entry, english: str) -> str:
    names = dict(zip(parts_of(entry.english)[1], parts_of(english)[1], strict=True))
    return re.sub(r"\{(\w+)\}", lambda slot: f"{{{names.get(slot[1], slot[1])}}}", entry.translation)


def _block(english: str, translation: str) -> str:
    msgid, msgstr = (json.dumps(text, ensure_ascii=False) for text in (english, translation))
    return f"msgid {msgid}\nmsgstr {msgstr}\n"


def faults(locales: Path, messages: Iterable[Message]) -> Iterator[str]:
    """Yields a line for each way in which the catalogues are behind these messages, or wrong."""
    wanted = {message.english: message.verbatim for message in messages}
    listed = {entry.english: entry.verbatim for entry in read_entries(locales / "messages.pot")}
    for english in sorted(wanted.keys() | listed.keys()):
        if wanted.get(english) != listed.get(english):
            yield f"messages.pot is out of date: {english}"
    for path in sorted(locales.glob("*/messages.po")):
        language = path.parent.name
        translations = {entry.english: entry.translation for entry in read_entries(path)}
        yield from (f"{language}: stale: {english}" for english in translations if english not in wanted)
        labels = labels_of(language)
        for english, verbatim in wanted.items():
            translation = translations.get(english, english if language == ENGLISH else "")
            for fault in _faults_of(Entry(english, translation, verbatim), labels):
                yield f"{language}: {fault}: {english}"


def _faults_of(entry: Entry, labels: dict[str, list[str]]) -> Iterator[str]:
    english, translation, verbatim = entry
    if not translation:
        yield "no translation"
        return
    fixed, slots = parts_of(english)
    own_fixed, own_slots = parts_of(translation)
    # The command line's own words may be left out, and a slot with them.
    is_cut = names_the_command_line(english, verbatim)
    if set(own_slots) - set(slots) or (set(slots) - set(own_slots) and not is_cut):
        yield "its slots differ"
    if names_the_command_line(translation, verbatim):
        yield "it names a flag or a command"
    for name in set(_INPUT_ID.findall(" ".join(fixed))) & labels.keys():
        if not any(label in " ".join(own_fixed) for label in labels[name]):
            yield f"it does not call {name} {labels[name][0]}"
