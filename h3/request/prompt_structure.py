"""The structure that H3's prompts were written in: assembling it, and checking a prompt against its shot."""

import re
from dataclasses import dataclass

from ..base.errors import H3Error
from ..diffusion.geometry import FPS
from .embeddings import embedding_notes
from .prompts import DESCRIPTION, MUSIC, REFERENCE_DESCRIPTION, SOUNDSCAPE, check_prompt
from .shot import Shot

_LABEL = re.compile(r"<(?:Picture|Video|Audio) [0-9]+>")
_LIKE_A_LABEL = re.compile(r"(?i)[<\uff1c]\s?(?:picture|image|video|audio|sound)[\s_]?\d+\s?[>\uff1e]")
_SHOT = re.compile(r"\[Shot ([0-9]{1,4})\]")
_CUT = re.compile(r"\[Shot [0-9]+\]\s*At ([0-9]+):([0-9]+(?:\.[0-9]+)?)", re.IGNORECASE)
_MARK = re.compile(r"aligns with the ([0-9]+\.[0-9]+)-second mark")
_SPEECH_TAG = re.compile(r"</?d>")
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
    """The prompt, and notes on it. The user's words stay as they are."""
    description = fields.description.strip()
    if not description:
        raise H3Error("The description is empty. Say what the clip shows.")
    if not _SHOT.search(description):
        description = f"[Shot 1] {description}"
    summary = fields.summary.strip()
    about_references = {
        "subject_definitions": fields.subjects.strip(),
        "summary": summary if not summary or summary.startswith("[") else f"[reference generation] {summary}",
        "retention_analysis": fields.retention.strip(),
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
    parts |= {
        SOUNDSCAPE: fields.soundscape.strip(),
        MUSIC: fields.music.strip() or "N/A",
    }
    opening = alignment_line(shot, last_shot=max(map(int, _SHOT.findall(description))))
    prompt = "\n\n".join(filter(None, [opening, *(f"{name}: {text}" for name, text in parts.items() if text)]))
    check_prompt(prompt)
    return prompt, notes


def alignment_line(shot: Shot, last_shot: int) -> str:
    """The model's own sentence for these keyframes; without any, nothing."""
    end = f"aligns with the {shot.shape.frames / FPS:.2f}-second mark of the target video."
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
    """Refuses a prompt and shot that cannot work together; gives notes on what is only doubtful."""
    check_prompt(prompt)
    shot.check_complete()
    return (
        _label_notes(prompt, shot)
        + _speech_notes(prompt)
        + _timing_notes(prompt, shot)
        + embedding_notes(prompt)
    )


def _label_notes(prompt: str, shot: Shot) -> list[str]:
    existing = [label for labels in shot.labels.values() for label in labels]
    used = dict.fromkeys(_LABEL.findall(prompt))
    if unknown := [label for label in used if label not in existing]:
        have = f"has only {', '.join(existing)}" if existing else "has no keyframes or references"
        raise H3Error(f"The prompt names {unknown[0]}, but the shot {have}. Add it, or change the label.")
    notes = [
        f"The prompt never names {labels[-1]} ({item.name}), so the model may ignore it."
        for item, labels in shot.labels.items()
        if item.frame is None and not used.keys() & labels
    ]
    if misspelt := [text for text in _LIKE_A_LABEL.findall(prompt) if text not in used]:
        notes.append(f"{misspelt[0]} is not a label. Labels are spelt <Picture 1>, <Video 1> and <Audio 1>.")
    return notes


def _speech_notes(prompt: str) -> list[str]:
    unpaired = "".join(_SPEECH_TAG.findall(prompt)).replace("<d></d>", "")
    if "<d>" in unpaired:
        return ["The prompt has a <d> that is never closed. End each line of speech with </d>."]
    return ["The prompt has a </d> with no <d> before it."] if unpaired else []


def _timing_notes(prompt: str, shot: Shot) -> list[str]:
    notes, seconds = [], shot.shape.frames / FPS
    cuts = [60 * float(minutes) + float(rest) for minutes, rest in _CUT.findall(prompt)]
    if late := [cut for cut in cuts if cut >= seconds]:
        notes.append(f"The prompt has a cut at {late[0]:g} s, but the clip ends at {seconds:.2f} s.")
    marks = _MARK.findall(prompt)
    if shot.last_frame and marks and marks[-1] != f"{seconds:.2f}":
        notes.append(f"The prompt puts the last frame at {marks[-1]} s, but the clip ends at {seconds:.2f} s.")
    return notes
