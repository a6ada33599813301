"""Writes a structured prompt for Python and the command line, and checks it against the clip's media."""

from dataclasses import fields

from ..base.reporting import H3Error, Note, no_notes
from ..request.prompt_request import PromptRequest
from ..request.prompt_structure import PromptFields, assemble_prompt, review_request
from ..request.request import NewRequest
from .reading import read_shot


def write_prompt(request: PromptRequest, note: Note) -> str:
    """Returns the prompt that H3 Prompt would write from the same fields and shot."""
    texts = {field.name: getattr(request, field.name) for field in fields(PromptFields)}
    for name, text in texts.items():
        if not isinstance(text, str):
            raise H3Error(f"{name} is {text!r:.80}; it must be text.")
    shot = read_shot(NewRequest.among(vars(request) | {"prompt": ""}), no_notes, is_made=True).shot
    prompt, notes = assemble_prompt(PromptFields(**texts), shot)
    for line in notes + review_request(prompt, shot):
        note(line)
    return prompt
