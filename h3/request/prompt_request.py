"""The request to write a structured prompt, as H3 Prompt does on the canvas."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..base.options import Options, argument, option
from ..base.reporting import Callback
from ..media.files import MediaInput
from .request import NewRequest


def _as_for_a_clip(name: str) -> Any:
    """Declares an option as a new clip has it."""
    declared = NewRequest.__dataclass_fields__[name]
    return field(default=declared.default, metadata=declared.metadata)


@dataclass(frozen=True)
class PromptRequest(Options):
    """The fields of a prompt, with the media and the length of the clip that it is for."""

    description: str = argument(
        "what is seen and said, at length; speech is (S1) says <d>[English] Hello.</d>", metavar="DESCRIPTION"
    )
    _: KW_ONLY
    soundscape: str = option("", "the sounds of the place and the action", metavar="TEXT")
    music: str = option("", "music that only the audience hears; by default none", metavar="TEXT")
    subjects: str = option(
        "", "with references, who and what they show: <Subject 1> is the woman in <Picture 1>", metavar="TEXT"
    )
    summary: str = option("", "with references, the clip in a sentence or two", metavar="TEXT")
    retention: str = option("", "with references, what must stay the same about each", metavar="TEXT")
    first_frame: MediaInput = _as_for_a_clip("first_frame")
    last_frame: MediaInput = _as_for_a_clip("last_frame")
    references: Sequence[MediaInput] = _as_for_a_clip("references")
    soundtrack: MediaInput = _as_for_a_clip("soundtrack")
    num_frames: int | None = _as_for_a_clip("num_frames")
    seconds: float | None = _as_for_a_clip("seconds")
    exact_seconds: float | None = _as_for_a_clip("exact_seconds")
    allow_untrained_length: bool = _as_for_a_clip("allow_untrained_length")
    callback: Callback | None = _as_for_a_clip("callback")
