"""The plan of a render, and the one loop that samples it, on the canvas and in the pipeline alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...base.identity import digest
from ...base.reporting import Note
from ...diffusion.latents import Condition, Masks
from ...diffusion.schedule import SamplerSettings
from ...media.film import LATENTS_DIGEST, Film
from ...models.dit.network import Text
from ...request.shot import Shot
from ..encode.media import Vaes, encode_conditions, with_small_pictures
from ..placements.new import Task
from ..placements.seams import Seams
from .denoiser import Job, Sampled


class Take(NamedTuple):
    """A shot whose prompt and media are encoded, and which is ready to be sampled."""

    task: Task
    prompt: str | None
    text: Text
    conditions: Sequence[Condition]
    masks: Masks | None = None  # in place of the task's
    record: dict[str, Any] | None = None  # of its task, media and weights, for the clip's settings


class Plan(NamedTuple):
    """The work list of a render: its encoded shots, and the film whose last clips they are sampled into."""

    film: Film
    takes: Sequence[Take]


# Samples one job of the take of this number with an engine. Its settings name the weights and the fast paths.
RunJob = Callable[[int, Job], Sampled]


def encode_shots(
    shots: Sequence[Shot], vaes: Vaes, also_small: bool = False
) -> tuple[Film, list[list[Condition]]]:
    """Encodes the media of a render's shots, and returns the film to be sampled and each shot's conditions."""
    encoders, progress = (vaes.encode_frames, vaes.encode_sound), vaes.watch("Encoding the media")
    conditions = [encode_conditions(shot, *encoders, progress) for shot in shots]
    if also_small:
        conditions = [
            with_small_pictures(*pair, vaes.encode_frames) for pair in zip(shots, conditions, strict=True)
        ]
    film = None
    for shot, own in zip(shots, conditions, strict=True):
        film, leading = Task.of(shot).film(shot, film, vaes)
        own[:0] = leading
    assert film is not None
    return film, conditions


def run_passes(plan: Plan, sampler: SamplerSettings, run: RunJob, log: Note) -> Film:
    """Samples each encoded shot of a render in turn, and returns the finished film.

    A job is all that decides its result, so after a stop the denoiser finds the finished ones in the store.
    """

    def sample(number: int, job: Job) -> Sampled:
        take = plan.takes[number]
        return recorded(run(number, job), take.prompt, job.sampler, take.record)

    film = plan.film
    first = len(film.segments) - len(plan.takes)
    for number, take in enumerate(plan.takes):
        index = take.task.segment(first + number)
        if len(plan.takes) > 1:
            log(f"Clip {index + 1} of {len(film.segments)}.")
        masks = take.task.masks(film, index) if take.masks is None else take.masks
        job = Job(sampler.of_pass(number), take.text, take.conditions, film.segments[index].latents, masks)
        if number and film.segments[index].continues:
            job = Seams.at(film, index).continuing(job, film.segments[index - 1].latents)
        film = take.task.passes(job, film, index, partial(sample, number), log)
    return film


def recorded(
    sampled: Sampled, prompt: str | None, sampler: SamplerSettings, record: dict[str, Any] | None
) -> Sampled:
    """Completes the settings that are saved with a clip. What actually ran wins over what was asked for."""
    asked = sampler.record() if prompt is None else {"prompt": prompt} | sampler.record()
    if record is not None:
        asked |= record | {LATENTS_DIGEST: digest(sampled.latents)[:16]}
    return sampled._replace(settings=asked | sampled.settings)
