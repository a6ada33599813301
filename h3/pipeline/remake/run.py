"""Makes a clip again from its file, pass by pass, and says whether it came out the same."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ...base.files import user_path
from ...base.options import options_of
from ...base.reporting import H3Error, Note, Reporter, no_notes
from ...diffusion.schedule import DEFAULT_STEPS
from ...media.film import LATENTS_DIGEST, Film
from ...request.request import Like, NewRequest, SaveRequest, TaskRequest, given_media, paths_in
from ...request.shot import Shot
from ...weights.kinds import Kind
from ...weights.lora.files import open_lora
from ..components import Components
from ..context import Context
from ..placements.media_record import FIRST_FRAME, LAST_FRAME, REFERENCE, unrecorded_media
from ..render import Render, prepare
from . import requests
from .media import OPTION_OF, MediaFinder
from .passes import Pass, each_pass, read_passes, reading
from .record import PACK_VERSION, REFINE, SOUNDTRACK, Entry, media_digest, pack_version
from .weights import Picked, are_recorded, differences, pick_weights, weights_of

# Samples a checked pass, which is the last if the flag is set.
MakePass = Callable[[Components, Context, Render, bool], Film]

_DELIVERY = "size", "fps", "loudness", "trim_to", "match_color"
_EVERY_PASS = "callback", "cancel", "previews", "low_memory", "allow_hybrid"  # these change no result


class Remake:
    """The plan to repeat a file's passes, with all their media and weights found before the first is sampled.

    What the user names changes the last pass that is no refinement. Any refinement after it follows suit.
    """

    def __init__(self, components: Components, request: NewRequest, reporter: Reporter) -> None:
        like = _like_of(request)
        self.path, self._components, self._reporter = user_path(like.file), components, reporter
        named = {*like.named, *request.changed()} & options_of(NewRequest).keys() - {"like"}
        given = {name: getattr(request, name) for name in named if getattr(request, name) is not None}
        self._usual = {name: given.pop(name) for name in _EVERY_PASS if name in given}
        self._upscaler = given.pop("upscaler", None)
        if given.keys() & {"previous", "new_part_only"}:
            raise H3Error("like starts from what made its own file. Remove previous and new_part_only.")
        # Beside the file, here, and in the input folder of a ComfyUI whose models these are.
        self._folders = [self.path.parent, Path.cwd(), components.folder.root.absolute().parent / "input"]
        self._finder = MediaFinder(self._folders, paths_in(given_media(request)))
        with reading(self.path):
            self.settings, self.passes = read_passes(self.path, reporter.note)
            start = max((index for index, one in enumerate(self.passes) if one.kind != REFINE), default=0)
            self._main, self._changing = self.passes[start], self.passes[start:]
            self._changes = self._without_known_media(given)
            self._pick_weights()
            self._find_media()

    @property
    def inputs(self) -> list[Path]:
        """The media that were found, which no output may replace."""
        return list(self._finder.found.values())

    @property
    def is_changed(self) -> bool:
        return bool(self._changes) or self._has_other_loras

    def run(self, make: MakePass, check_last: Callable[[Shot], None]) -> Film:
        """Has each pass checked and made in turn, and returns the last one's film."""
        count = sum(1 for _ in each_pass(self.passes))
        self._reporter.note(f"{self.path.name} is made again from its settings. Passes: {count}.")
        return self._replay(self.passes, make, check_last)

    def _without_known_media(self, given: dict[str, Any]) -> dict[str, Any]:
        """Leaves out given media that are the recorded ones: they only say where those files are now."""
        changes, entries = dict(given), requests.media_entries(self._main)
        for role in FIRST_FRAME, LAST_FRAME, REFERENCE, SOUNDTRACK:  # a guide also says where it goes
            option = OPTION_OF[role]
            media: Any = given.get(option, ()) if role == REFERENCE else [given.get(option)]
            if not all(isinstance(each, str | os.PathLike) for each in media):
                continue
            digests = [media_digest(user_path(each)) for each in media]
            recorded = [entry.get("digest") for entry in entries if entry["role"] == role]
            if digests == [each for each in recorded if each in digests]:
                changes.pop(option, None)
        return changes

    def _pick_weights(self) -> None:
        passes, choices = list(each_pass(self.passes)), self._components.lora_choices
        recorded = [entry for one in passes for entry in weights_of(one.settings, Kind.LORA)]
        self._has_other_loras = not are_recorded(choices, recorded, with_strength=True)
        # Steps belong to a few-step LoRA, whether it comes or goes.
        is_few_step = bool(recorded) and self._main.settings.get("steps", DEFAULT_STEPS) < DEFAULT_STEPS
        self._keeps_steps = are_recorded(choices, recorded, with_strength=False) or not (
            is_few_step or any(open_lora(choice.path).turbo for choice in choices)
        )
        if not self._keeps_steps:
            self._reporter.note("The LoRAs are not the recorded ones, so their own steps and solver are used.")
        self._picked = {
            id(one): pick_weights(
                self._components,
                one.settings,
                self._folders,
                self.path.name,
                keeps_loras=self._has_other_loras and self._is_changed(one),
            )
            for one in passes
        }

    def _is_changed(self, one: Pass) -> bool:
        """Says whether the user's changes reach a pass: it is the one that they are for, or finishes that."""
        return any(each is one for each in self._changing)

    def _kept_entries(self, one: Pass, film: Film | None = None) -> list[Entry]:
        """Lists the media of a pass that the user has not replaced."""
        entries = requests.media_entries(one, film)
        if not self._is_changed(one) or len(one.records) > 1:
            return entries
        size = {"size": self._changes["reference_size"]} if "reference_size" in self._changes else {}
        return [entry | size for entry in entries if OPTION_OF.get(entry["role"]) not in self._changes]

    def _find_media(self) -> None:
        passes = list(each_pass(self.passes))
        self._finder.find_all([entry for one in passes for entry in self._kept_entries(one)], self.path.name)
        for one in passes:
            is_given = one is self._main and self._changes.keys() & {"references", "first_frame", "last_frame"}
            if not is_given and (missing := unrecorded_media(one.settings)):
                raise H3Error(f"{self.path.name} was made with {missing}, which it does not name. Give them.")

    def _replay(self, passes: Sequence[Pass], make: MakePass, check_last: Callable[[Shot], None]) -> Film:
        seconds = {id(one): self._replay(one.second, make, check_last) for one in passes if one.second}
        film = None
        # Neighbours with the same weights share one loading of them.
        for model, alike in groupby(passes, lambda one: self._picked[id(one)].model):
            with (
                self._components.using(model) as components,
                components.working(self._reporter, goes_on=True) as context,
            ):
                for one in alike:
                    render = prepare(components, context, self._request(one, film, seconds.get(id(one))))
                    for line in differences(one.settings, render.weights, self.path.name):
                        context.note(line)
                    if one is self.passes[-1]:
                        check_last(render.shot)
                    film = make(components, context, render, one is self.passes[-1])
        assert film is not None
        return film

    def _request(self, one: Pass, film: Film | None, second: Film | None) -> TaskRequest:
        with reading(self.path):
            values, entries = self._options(one, self._picked[id(one)]), self._kept_entries(one, film)
            return requests.build_request(one, values, entries, self._finder, (film, second))

    def _options(self, one: Pass, picked: Picked) -> dict[str, Any]:
        values = requests.recorded_options(one) | {"upscaler": picked.upscaler}
        may_enlarge = one.kind == REFINE or values["low_res_steps"] or one is self.passes[-1]
        if self._upscaler is not None and may_enlarge:
            values["upscaler"] = self._upscaler
        values["allow_hybrid"] = picked.has_own_dit  # which was allowed then, if it is one
        if self._is_changed(one) and not self._keeps_steps:
            values = requests.without(values, *requests.STEPS)
        if one is self._main:
            values = requests.changed(values, self._changes)
        elif self._is_changed(one):
            values = requests.finish_changed(values, one, self._changes)
        return values | self._usual

    def compare(self, film: Film) -> None:
        """Tells the user whether a film that nothing was changed for has the latents of the file."""
        name, old = self.path.name, self.settings.get(LATENTS_DIGEST)
        if self.is_changed or old is None:
            return
        if _digests(film) == _digests(replace(film, settings=self.settings)):
            self._reporter.note(f"The latents are those of {name}, bit for bit.")
        elif self.settings.get(PACK_VERSION) != pack_version():
            self._reporter.note(
                f"The latents differ from those of {name}, which another version of the pack made."
            )
        else:
            self._reporter.note(
                f"The latents differ from those of {name}. Another card, precision or PyTorch changes details, "
                "and other weights, rearranged clips or another pack's nodes change more."
            )


def as_delivered(saving: SaveRequest, request: NewRequest, note: Note) -> SaveRequest:
    """Fills in the size, rate, loudness and trim that a file was saved with, for another of its kind."""
    like = _like_of(request)
    path = user_path(like.file)
    with reading(path):
        settings = read_passes(path, no_notes)[0]
        stored = {name: settings[name] for name in _DELIVERY if name in settings and name not in like.named}
        is_reshaped = like.named & {*requests.SIZE, *requests.LENGTH, "seconds", "preset"}
        if user_path(saving.path).suffix.lower() == path.suffix.lower() and not is_reshaped:
            return replace(saving, **stored)
    if stored:
        note(f"{path.name} was saved with {', '.join(stored)}, which this file has only if given again.")
    return saving


def _like_of(request: NewRequest) -> Like:
    assert request.like is not None
    return request.like if isinstance(request.like, Like) else Like(request.like)


def _digests(film: Film) -> list[object]:
    return [settings.get(LATENTS_DIGEST) for settings in (film.settings, *film.clip_settings)]
