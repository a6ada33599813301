"""Assembles a prompt in the structure that H3 was trained on, and checks a prompt against its shot."""

import re
from dataclasses import dataclass

from ..base.reporting import H3Error
from ..base.text_files import markup_of
from ..diffusion.geometry import FPS
from .embeddings import embedding_notes
from .prompt_form import speech_notes
from .prompts import DESCRIPTION, MUSIC, REFERENCE_DESCRIPTION, RETENTION, SOUNDSCAPE, SUBJECTS, check_prompt
from .shot import Shot
from .spelling import SUBJECT, label_mentions, misspelt_tags, plain, speech_tags

_LABEL = re.compile(r"<(?:Picture|Video|Audio) [0-9]+>")
_SHOT = re.compile(r"\[Shot ([0-9]{1,4})\]")
_CUT = re.compile(r"\[Shot [0-9]+\]\s*At ([0-9]+):([0-9]+(?:\.[0-9]+)?)", re.IGNORECASE)
_MARK = re.compile(r"aligns with the ([0-9]+\.[0-9]+)-second mark")
_FIRST_PICTURE = re.compile(r"Picture 1>? [^;\n]{0,30}aligns with the 0\.00-|at 0\.00 seconds into the target")
_LAST_PICTURE = re.compile(r"Picture 1>? [^;\n]{0,30}aligns with the (?!0\.00-)[0-9]")
_DEFINITIONS = re.compile(
    rf"{SUBJECTS}:(.*?)(?:summary:|{RETENTION}:|{REFERENCE_DESCRIPTION}:|{DESCRIPTION}:|$)", re.DOTALL
)
_DEFINING = r" ?(?:\(S[0-9]+\) ?)?(?:(?:is|are) (?:an?|the|my|our)\b|refers\b|[:=是为為指])"
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200c\u200d\u2060\ufeff"))
_MOST_LABEL_NOTES = 12
_ALIGNMENT = "How the reference pictures align with the target video — "


@dataclass(frozen=True)
class PromptFields:
    description: str
    soundscape: str = ""
    music: str = ""
    # The rest are for a shot with references.
    subjects: str = ""
    summary: str = ""
    retention: str = ""


def assemble_prompt(fields: PromptFields, shot: Shot) -> tuple[str, list[str]]:
    """Assembles a structured prompt from its fields, and returns it with notes. The user's words stay."""
    if shot.picture is not None:
        raise H3Error("H3-Image takes a prompt in plain words. Type it into H3 Text Encode, without H3 Prompt.")
    description = fields.description.strip()
    if not description:
        raise H3Error("The description is empty. Say what the clip shows.")
    if not _SHOT.search(description):
        description = f"[Shot 1] {description}"
    summary = fields.summary.strip()
    about_references = {
        SUBJECTS: fields.subjects.strip(),
        "summary": summary if not summary or summary.startswith("[") else f"[reference generation] {summary}",
        RETENTION: fields.retention.strip(),
    }
    notes = []
    if shot.references:
        parts = about_references | {REFERENCE_DESCRIPTION: description}
        if empty := [name for name, text in about_references.items() if not text]:
            notes.append(f"The prompt has no {' or '.join(empty)}, which H3 expects beside references.")
    else:
        parts = {DESCRIPTION: description}
        if any(about_references.values()):
            notes.append("Subjects, summary and retention are left out, because the shot has no references.")
    parts[SOUNDSCAPE] = fields.soundscape.strip()
    parts[MUSIC] = fields.music.strip() or "N/A"
    opening = _alignment_line(shot, last_shot=max(map(int, _SHOT.findall(description))))
    prompt = "\n\n".join(filter(None, [opening, *(f"{name}: {text}" for name, text in parts.items() if text)]))
    check_prompt(prompt)
    return prompt, notes


def _alignment_line(shot: Shot, last_shot: int) -> str:
    """Returns the model's own prompt sentence that places the shot's keyframes, or "" if there are none."""
    end = f"aligns with the {shot.end / FPS:.2f}-second mark of the target video."
    if shot.first_frame and shot.last_frame:
        return (
            f"{_ALIGNMENT}Picture 1 (from Shot 1) aligns with the 0.00-second mark of the target video; "
            f"Picture 2 (from Shot {last_shot}) {end}"
        )
    if shot.last_frame:
        return f"{_ALIGNMENT}<Picture 1> (from [Shot {last_shot}]) {end}"
    if shot.first_frame:
        return (
            "For the target video, at 0.00 seconds into the target video, <Picture 1> (from [Shot 1]) "
            "is fully referenced."
        )
    return ""


def review_request(prompt: str, shot: Shot) -> list[str]:
    """Refuses a prompt and shot that cannot work together, and returns notes on what is only doubtful."""
    check_prompt(prompt)
    shot.check_complete()
    return (
        _text_notes(prompt)
        + _label_notes(prompt, shot)
        + _tag_notes(prompt)
        + ([] if shot.shape.is_picture else speech_notes(prompt))
        + _timing_notes(prompt, shot)
        + embedding_notes(prompt)
    )


def _text_notes(prompt: str) -> list[str]:
    if not prompt.translate(_INVISIBLE).strip():
        return ["The prompt is empty, so the model will make up the clip. Say what is seen and heard."]
    if markup := markup_of(prompt):
        return [f"Warning: the prompt is {markup}, and the model reads its markup too. Save it as plain text."]
    return []


def _label_notes(prompt: str, shot: Shot) -> list[str]:
    existing = [label for labels in shot.labels.values() for label in labels]
    have = f"has only {', '.join(existing)}" if existing else "has no keyframes or references"
    if unknown := [label for label in _LABEL.findall(prompt) if label not in existing]:
        raise H3Error(f"The prompt names {unknown[0]}, but the shot {have}. Add it, or change the label.")
    kinds = [kind.value for item in shot.labels for kind in item.kinds]
    mentions = label_mentions(prompt, [*kinds, SUBJECT] if shot.references else kinds)
    meant = {mention.right for mention in mentions}
    # The model's own line for two keyframes has "Picture 1", without the brackets.
    bare = {labels[-1].strip("<>") for item, labels in shot.labels.items() if item.frame is not None}
    notes = []
    for typed, right in mentions:
        is_subject = right.startswith(f"<{SUBJECT}")
        if not is_subject and right not in existing:
            notes.append(f'The prompt says "{typed}", but the shot {have}. Add it, or change the prompt.')
        elif typed != right and typed not in bare:
            notes.append(f'"{typed}" is not a label, so it is read as plain words. Write {right}.')
        elif is_subject and not _is_defined(right, prompt):
            notes.append(
                f"The prompt names {right}, but never says who or what that is. Define it under {SUBJECTS} "
                f"(H3 Prompt's subjects), as in: {right} is the woman in <Picture 1>."
            )
        if len(notes) == _MOST_LABEL_NOTES:
            break
    if shot.picture is not None and len(shot.references) == 1:  # the one picture to edit needs no name
        return notes
    return notes + [
        f"The prompt never names {labels[-1]} ({item.name}), so the model may ignore it."
        for item, labels in shot.labels.items()
        if item.frame is None and not meant.intersection(labels)
    ]


def _is_defined(subject: str, prompt: str) -> bool:
    """Says whether a prompt defines a subject in its section of definitions.

    In a prompt without that section, "is" or the like counts, and so does a label in the subject's sentence.
    """
    text = plain(prompt)
    if section := _DEFINITIONS.search(text):
        return subject in section[1]
    return bool(re.search(rf"{subject}(?:{_DEFINING}|[^.!?\u3002\n]{{0,300}}?{_LABEL.pattern})", text))


def _tag_notes(prompt: str) -> list[str]:
    notes = [f'"{typed}" is not how H3 spells it. Write "{right}".' for typed, right in misspelt_tags(prompt)]
    unpaired = "".join(speech_tags(prompt)).replace("<d></d>", "")
    if "<d>" in unpaired:
        notes.append("The prompt has a <d> that is never closed. End each line of speech with </d>.")
    elif unpaired:
        notes.append("The prompt has a </d> with no <d> before it.")
    return notes


def _timing_notes(prompt: str, shot: Shot) -> list[str]:
    notes, seconds = [], shot.end / FPS
    cuts = [60 * float(minutes) + float(rest) for minutes, rest in _CUT.findall(plain(prompt))]
    if late := [cut for cut in cuts if cut >= seconds]:
        notes.append(f"The prompt has a cut at {late[0]:g} s, but the clip ends at {seconds:.2f} s.")
    marks = _MARK.findall(prompt)
    if shot.last_frame and marks and marks[-1] != f"{seconds:.2f}":
        notes.append(f"The prompt puts the last frame at {marks[-1]} s, but the clip ends at {seconds:.2f} s.")
    if shot.last_frame and not shot.first_frame and _FIRST_PICTURE.search(prompt):
        notes.append("The prompt puts Picture 1 at 0.00 s, but with no first frame it is the last frame.")
    if shot.first_frame and not shot.last_frame and _LAST_PICTURE.search(prompt):
        notes.append("The prompt puts Picture 1 at the clip's end, but it is the first frame.")
    return notes
