"""Putting a finished English message into the canvas's words, by finding the templates that it was made from.

Notes reach the canvas as plain text, from ComfyUI's cache, its errors and other processes, and only the browser
knows the language. So messages are translated as they are shown, by the catalogues in `locales/`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from string import Formatter
from typing import NamedTuple

from .po_files import Entry, read_entries

LOCALES = Path(__file__).resolve().parents[2] / "locales"
ENGLISH = "en"  # its catalogue has only the messages that the canvas words differently, such as without a flag

# How the source joins its texts. These are in the catalogues too, for their punctuation.
_SENTENCES, _NAMED, _CLAUSE, _FULL_STOP = "{first} {rest}", "{first}: {rest}", "{first}{rest}", "{first}."
_LISTS = (
    *("{first}, {rest}", "{first}; {rest}", "{first}, and {rest}", "{first} and {rest}", "{first} or {rest}"),
    *("{first} with {rest}", "{first} ({rest})"),
)
JOINTS = (_SENTENCES, _NAMED, _FULL_STOP, *_LISTS, _CLAUSE)  # of two that fit equally well, the earlier wins

# These bound the work on one line, whatever it quotes.
_MOST_CHARACTERS_READ = 1_000_000
_LEAST_COST, _COST_OF_A_JOINT = 200, 5  # in characters, of a reading and of trying one place to split at
_MOST_SPLITS = 64
_MOST_JOINTS = 512  # most are dismissed at a glance
_MOST_DEPTH = 40

_WORD = re.compile(r"[A-Za-z]+")
_PROSE = re.compile(r"[A-Za-z] [a-z]{2}")
_PLAIN_WORD = re.compile(r"(?<![\w<./\\-])[A-Za-z][a-z]{2,}(?![\w./\\-])")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{1,11}$")
_PATH = re.compile(r"(/|[A-Z]:\\)(?!.*(: |\. ))")
_PUNCTUATION = re.compile(r"[.,;:]( |$)")
_PHRASE_START = re.compile(r"[ ,;]|$")
_HAN = re.compile(r"[\u3400-\u9fff]")
_WIDE = re.compile(r"[\u2018-\u201d\u2026\u3000-\u9fff\uff00-\uffef]")
_QUOTES = ("'", '"', "\u201c")
_QUOTATION = re.compile(r"'([^'\\]|\\.)*'|\"([^\"\\]|\\.)*\"|\u201c.*\u201d")
_INPUT_SLOTS = ("input", "missing")  # here `clip` is an input, and no piece of film


class Template:
    """One message of the catalogue: the fixed words around its slots, and what replaces it."""

    def __init__(self, entry: Entry) -> None:
        self.english, self.verbatim = entry.english, entry.verbatim
        self.fixed, self.slots = parts_of(entry.english)
        self._translation = parts_of(entry.translation or entry.english)
        self.words = _WORD.findall(" ".join(self.fixed))
        self.is_joint = entry.english in JOINTS
        has_own_stop = self.fixed[-1].endswith(".") and not self.is_joint
        self.letters = sum(map(len, self.words)) + has_own_stop
        # Whether its words tell it from any other text, as "a {role}" does not.
        opening = self.fixed[0]
        opens_a_sentence = opening[:1].isupper() and (opening.endswith(": ") or len(opening.split()) > 1)
        self.is_distinctive = len(self.words) > 2 or not self.slots or opens_a_sentence
        self.is_heading = self.fixed[-1] == "" and self.fixed[-2].endswith(": ")  # such as "Warning: {text}"
        is_open = not self.fixed[-1] and self.slots[-1] not in self.verbatim
        self.ends_in_a_phrase = is_open and not self.fixed[-2].endswith((": ", ". "))

    def splits(self, text: str) -> Iterator[list[str]]:
        """Yields each way to read `text` as this message, as the values of its slots."""
        if not self.slots:
            yield from [[]] if text == self.fixed[0] else []
            return
        if not (text.startswith(self.fixed[0]) and text.endswith(self.fixed[-1])):
            return
        # The last place at which each slot can end. Staying within these, no search is in vain.
        limits = [len(text) - len(self.fixed[-1])]
        for words in reversed(self.fixed[1:-1]):
            limits.insert(0, text.rfind(words, 0, max(limits[0], 0)))
        if limits[0] >= len(self.fixed[0]):
            yield from self._splits_from(text, len(self.fixed[0]), 0, limits)

    def _splits_from(self, text: str, start: int, slot: int, limits: list[int]) -> Iterator[list[str]]:
        if slot == len(self.slots) - 1:
            yield [text[start : limits[slot]]]
            return
        words = self.fixed[slot + 1]
        finder = re.compile(re.escape(words)) if words else _PHRASE_START
        for found in finder.finditer(text, start, limits[slot] + len(words)):
            for rest in self._splits_from(text, found.start() + len(words), slot + 1, limits):
                yield [text[start : found.start()], *rest]

    def fill(self, values: Iterable[str]) -> str:
        """Returns the translation with these in its slots, and the usual space between Chinese and the rest."""
        by_name = dict(zip(self.slots, values, strict=True))
        fixed, slots = self._translation
        text = fixed[0]
        for slot, words in zip(slots, fixed[1:], strict=True):
            for piece in by_name[slot], words:
                meeting = text[-1:] + piece[:1]
                if len(meeting.strip()) == 2 and _HAN.search(meeting) and len(_WIDE.findall(meeting)) == 1:
                    text += " "
                text += piece
        return text


def parts_of(template: str) -> tuple[list[str], list[str]]:
    """Splits a template into its fixed words, and the names of the slots between them."""
    fixed, slots = [""], []
    for words, slot, _, _ in Formatter().parse(template):
        fixed[-1] += words
        if slot is not None:
            slots.append(slot)
            fixed.append("")
    return fixed, slots


class Catalogue:
    """The messages of one language, and its labels of the nodes' inputs by their ids."""

    def __init__(self, entries: Iterable[Entry], labels: dict[str, str]) -> None:
        self.labels = labels
        self.joints: list[Template] = []
        self.predicates: set[str] = set()  # such as "is not a safetensors file", which follow a name
        self._by_word: dict[str, list[Template]] = defaultdict(list)
        for template in map(Template, entries):
            if template.is_joint:
                self.joints.append(template)
            else:
                self._by_word[max(template.words, key=len)].append(template)
            if not template.slots and len(template.words) > 2:
                self.predicates.add(template.english)

    def candidates(self, text: str) -> list[Template]:
        """Lists the templates that could match. Headings come first and then the wordiest, to win a tie."""
        words = dict.fromkeys(_WORD.findall(text))
        found = [
            each for word in words for each in self._by_word.get(word, ()) if text.startswith(each.fixed[0])
        ]
        return sorted(found, key=lambda each: (not each.is_heading, -sum(map(len, each.fixed))))

    def translate(self, message: str) -> str:
        """Returns a note or a refusal as the canvas shows it. Whatever is not ours stays as it came."""
        reader = _Reader(self)
        return "\n".join(reader.read_sentences(line, 0).text for line in message.split("\n"))


class _Reading(NamedTuple):
    text: str  # translated
    letters: int  # how many of the original's are accounted for
    is_whole: bool  # whether no unknown English is left


class _Reader:
    """Finds the reading of a text that accounts for most of it, going into the slots that hold our phrases."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._known: dict[str, _Reading] = {}
        self._budget = _MOST_CHARACTERS_READ

    def read_sentences(self, text: str, depth: int) -> _Reading:
        """Reads a text that may be anyone's. A lone word there is a name, even if it is one of our words."""
        if " " not in text.strip() and not text.endswith("."):
            return _Reading(text, 0, True)
        return self._read_phrase(text, depth)

    def _read_phrase(self, text: str, depth: int) -> _Reading:
        words = text.strip()
        if words not in self._known:
            self._budget -= max(len(words), _LEAST_COST)
            self._known[words] = self._best(words, depth)
        reading = self._known[words]
        if depth and reading.letters and _WIDE.search(reading.text):  # Chinese has no spaces to keep
            return reading
        return reading._replace(text=text.replace(words, reading.text))

    def _best(self, text: str, depth: int) -> _Reading:
        if _QUOTATION.fullmatch(text):
            return _Reading(text, len(text), True)
        best = _Reading(text, 0, not _is_prose(text))
        if self._budget < 0 or depth > _MOST_DEPTH:
            return best
        may_be_several = True
        for template in self._catalogue.candidates(text):
            for values in islice(template.splits(text), _MOST_SPLITS):
                reading = self._as_message(template, values, depth + 1)
                if reading is not None and reading.letters > best.letters:
                    best = reading
                    # A slot would also take the messages that stand beside this one.
                    may_be_several = not best.is_whole or any(map(_PUNCTUATION.search, values))
        if text in self._catalogue.labels and not best.letters:
            return _Reading(self._catalogue.labels[text], 1, True)
        several = self._as_several(text, depth + 1) if may_be_several else None
        if several is not None and (several.letters, several.is_whole) >= (best.letters, best.is_whole):
            return several
        return best

    def _as_several(self, text: str, depth: int) -> _Reading | None:
        best = None
        for joint in self._catalogue.joints:
            is_for_phrases = joint.english in (*_LISTS, _CLAUSE)
            if is_for_phrases and (text.endswith(".") or (". " in text and ";" not in joint.english)):
                continue
            for values in islice(joint.splits(text), _MOST_JOINTS):
                self._budget -= _COST_OF_A_JOINT
                if self._budget < 0:
                    return best
                reading = self._as_joined(joint, values, depth)
                if reading is not None and reading.letters > (best.letters if best else 0):
                    best = reading
        return best

    def _as_message(self, template: Template, values: list[str], depth: int) -> _Reading | None:
        """Reads the values of a template's slots. The fewer its own words, the more they must vouch for it."""
        if self._budget < 0:
            return None
        if not template.is_distinctive and template.ends_in_a_phrase:
            is_beyond_it = values[-1].endswith(".") or _is_file(values[-1])  # as in "a cut.png"
            if is_beyond_it:
                return None
        slots = zip(template.fixed, template.slots, values, strict=False)
        parts = [self._read_slot(template, *slot, depth) for slot in slots]
        reading = _joined(template, parts)
        if template.is_distinctive:
            return reading
        if any(not part.letters and _is_prose(part.text) for part in parts):
            return None
        leads_to_ours = ". " in template.english and parts[-1].letters
        if template.letters <= len("the") and not leads_to_ours and any(map(_is_strange, parts)):
            return None
        return reading if reading.is_whole else None

    def _read_slot(self, template: Template, before: str, slot: str, value: str, depth: int) -> _Reading:
        if slot in template.verbatim:
            # A quotation counts as more than read, so that no message of ours is looked for inside it.
            is_quoted = slot.startswith("prompt") or _QUOTATION.fullmatch(value) or before.endswith(_QUOTES)
            return _Reading(value, len(value) + 2 if is_quoted else 0, True)
        labels = self._catalogue.labels
        if slot in _INPUT_SLOTS and all(name in labels for name in value.split(" and ")):
            value = " and ".join(labels[name] for name in value.split(" and "))
        return self._read_phrase(value, depth)

    def _as_joined(self, joint: Template, values: list[str], depth: int) -> _Reading | None:
        """Reads texts that were joined. Beside a sentence of ours may stand another's, but not in a list."""
        first, last = values[0], values[-1]
        if not all(values):
            return None
        if joint.english == _FULL_STOP:
            return _joined(joint, [self._read_phrase(first, depth)])
        if joint.english == _SENTENCES and last in self._catalogue.predicates and first[-1] not in ".:,;":
            reading = _joined(joint, [self.read_sentences(value, depth) for value in values])
            return reading if reading.is_whole else None
        if joint.english == _SENTENCES and not first.endswith((".", "\u2026")):
            return None
        if joint.english in (_SENTENCES, _NAMED):
            return _joined(joint, [self.read_sentences(value, depth) for value in values])
        if _is_file(last) or (joint.english == _CLAUSE and not last.startswith((", ", "; "))):
            return None  # a file's name may have a comma or an "and"
        if not joint.words and not _WORD.search(last) and "," in joint.english:
            return None  # a row of numbers may be for pasting
        parts = []
        for value in values:
            parts.append(self._read_phrase(value, depth))
            if not parts[-1].is_whole or _is_strange(parts[-1]):
                return None
        return _joined(joint, parts)


def _joined(template: Template, parts: list[_Reading]) -> _Reading:
    letters = template.letters + sum(part.letters for part in parts)
    return _Reading(template.fill(part.text for part in parts), letters, all(part.is_whole for part in parts))


def _is_file(text: str) -> bool:
    return bool(_EXTENSION.search(text[-16:]))


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(text)) and not _is_file(text) and not _PATH.match(text)


def _is_strange(reading: _Reading) -> bool:
    """Says whether a text is words that are not ours, as against a number or a file's name."""
    return not reading.letters and bool(_PLAIN_WORD.search(reading.text)) and not _is_file(reading.text)


def languages() -> list[str]:
    return sorted(path.parent.name for path in LOCALES.glob("*/messages.po"))


def labels_of(language: str) -> dict[str, list[str]]:
    """Returns each input's labels by its id, from the file that the frontend takes them from."""
    path = LOCALES / language / "nodeDefs.json"
    nodes = json.loads(path.read_bytes()) if path.exists() else {}
    labels = defaultdict(list)
    for node in nodes.values():
        for name, texts in node.get("inputs", {}).items():
            labels[name].append(texts["name"])
    return dict(labels)


@cache
def catalogue_of(language: str) -> Catalogue:
    """Opens the catalogue of one of the `languages`."""
    translations = {own.english: own.translation for own in read_entries(LOCALES / language / "messages.po")}
    entries = [
        entry._replace(translation=translations.get(entry.english, ""))
        for entry in read_entries(LOCALES / "messages.pot")
    ]
    labels = {}
    for name, (label, *_) in labels_of(language).items():
        labels[name] = labels[name.replace("_", " ")] = label
    return Catalogue(entries, labels)
