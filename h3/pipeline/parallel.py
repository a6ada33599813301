"""Samples and decodes on several ranks, which are sent each job and each window as a message."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..base.memory import release_memory
from ..base.reporting import Event, RankLost, Reporter
from ..diffusion.geometry import GROUP_FRAMES, STILL_FRAMES
from ..diffusion.latents import Latents, Masks, conditions_from_tensors, conditions_to_tensors
from ..diffusion.schedule import SamplerSettings
from ..distributed.crew import BLOB, Crew, Message
from ..distributed.joining import check_alike, meet
from ..distributed.launch import Team, TorchrunTeam, run_as_worker
from ..distributed.rank_info import RankInfo
from ..distributed.ranks import Ranks
from ..models.dit.network import Text
from ..weights.tensor_files import as_safetensors
from .components import Components
from .context import Context
from .deliver.decoding import DecodeFrames, film_frames
from .deliver.playback import Playback
from .model_options import ModelOptions
from .sample.denoiser import Job, Sampled
from .sampling import sample_here
from .vaes import frame_decoder, was_approximate

_SAMPLE, _DECODE, _REST = "sample", "decode", "rest"


def crew_of(components: Components, joined: bool) -> Crew:
    """Returns the pipeline's worker processes: `joined` to share each clip, or else to take whole clips."""
    crew = components.team
    if isinstance(crew, Crew):
        if crew.joined == joined:
            return crew
        crew.stop()
    components.team = Crew(serve, components.options.devices, joined)
    return components.team


def torchrun_team(
    components: Components, ranks: Ranks, has_references: bool, options: object, is_picture: bool = False
) -> TorchrunTeam:
    """Joins the components to torchrun's ranks, if all have the same files and sampling `options`."""
    dit, loras = components.dit(has_references, is_picture), components.lora_choices
    values = {
        **{f"--{name.replace('_', '-')}": value for name, value in vars(options).items()},
        "precision": components.context.dtype,
        "LoRA settings": [(choice.strength, choice.skip_adaln, choice.qkv_order) for choice in loras],
        "--qkv-order": dit.weights.layout.value,
    }
    files = {
        "diffusion model": dit.weights.files.paths,
        "video VAE": components.video_vae(is_picture).weights.files.paths,
        "LoRAs": [path for choice in loras for path in choice.files],
    }
    check_alike(ranks, values, files)
    components.join(ranks)
    return TorchrunTeam(ranks, partial(_answer, components))


def job_message(components: Components, context: Context, job: Job) -> Message:
    """Encodes a sampling job as the message that asks a worker process to run it."""
    tensors = {**job.text._asdict(), **job.given._asdict(), "colours": context.preview_colours}
    tensors |= {f"mask.{name}": mask for name, mask in job.masks._asdict().items()}
    tensors |= conditions_to_tensors(job.conditions)
    return _message(components, _SAMPLE, tensors, sampler=vars(job.sampler))


def read_sampled(reply: Message) -> Sampled:
    """Reads the sampled latents from a worker process's reply to `job_message`."""
    return Sampled(Latents(**_tensors(reply)), reply["settings"])


@contextmanager
def lending_device(team: Team, components: Components, context: Context) -> Iterator[None]:
    """Frees the first GPU for its worker process during a block.

    Otherwise the caller encodes and decodes there.
    """
    if isinstance(team, Crew) and context.networks is not None:
        context.networks.unload()
    try:
        yield
    except BaseException:
        team.stop()
        raise
    if not team.is_running:
        team.stop()
        return
    with suppress(RankLost):  # the work is done, and the next starts new ranks
        team.run([_message(components, _REST, {}, keeps=components.keeps_models)] * team.count, context.tell)


@contextmanager
def shared_decoder(components: Components, context: Context, played: Playback) -> Iterator[DecodeFrames | None]:
    """Gives a video decoder that spreads a film's decoding over several GPUs, or None to decode here."""
    team, film = components.team, played.film
    is_ready = team is not None and team.joined and team.is_running and not film.is_picture
    # Sol-H3-VAE has no windows to share out, and over a video only some are decoded.
    if team is None or not is_ready or components.video_vae().config.decoder.is_sol or film.footage:
        yield None
        return
    told: set[Event] = set()

    def tell_once(event: Event) -> None:
        if event not in told:
            told.add(event)
            context.tell(event)

    def decode_each(windows: Sequence[Tensor]) -> list[Message]:
        turn = [*windows, *[None] * (team.count - len(windows))]
        approximate = was_approximate(film)
        messages = [_message(components, _DECODE, {"latent": each}, approximate=approximate) for each in turn]
        return team.run(messages, tell_once, context.stop_if_cancelled)[: len(windows)]

    windows = iter(_windows_of(played))
    decoded: deque[Message] = deque()

    def next_window(latent: Tensor) -> Tensor:
        if not decoded:
            release_memory(context.device)  # which the first rank shares
            turn = list(islice(windows, team.count))
            torch.testing.assert_close(latent, turn[0], rtol=0, atol=0, equal_nan=True)
            decoded.extend(decode_each(turn))
        return _tensors(decoded.popleft())["pixels"].to(context.device)

    with lending_device(team, components, context):
        played.match_colours(lambda latent: _tensors(decode_each([latent])[0])["pixels"], context.note)
        yield next_window


def _windows_of(played: Playback) -> list[Tensor]:
    """Lists the pieces of latent that decoding a film will need, by a dry run on one-pixel frames."""
    windows = []

    def record(latent: Tensor) -> Tensor:
        windows.append(latent)
        return torch.zeros(GROUP_FRAMES + STILL_FRAMES, 1, 1, 3)

    deque(islice(film_frames(record, played.film), played.num_frames), maxlen=0)
    return windows


def serve(reporter: Reporter, message: Message) -> Message:
    """Does the sampling or decoding that a message asks for, inside a worker process."""
    info = RankInfo.as_worker()
    assert info is not None
    components = _open(json.dumps(message["model"]), message["state_dir"], info)
    if info.world_size == 1:
        return _answer(components, reporter, message)
    return run_as_worker(info, reporter, lambda _, own: lambda ranks: _answer(components, own, message))


@cache
def _open(model: str, state_dir: str | None, info: RankInfo) -> Components:
    options = ModelOptions(**json.loads(model) | {"devices": 1})
    components = Components(options, Path(state_dir) if state_dir else None, keep_models=True, info=info)
    if info.world_size > 1:
        components.join(meet(info))
    return components


def _answer(components: Components, reporter: Reporter, message: Message) -> Message:
    tensors = _tensors(message)
    with components.working(reporter) as context:
        if message["do"] == _SAMPLE:
            job = _read_job(message, tensors)
            context = replace(context, preview_colours=tensors.get("colours"))
            latents, settings = sample_here(components, context, job)
            if context.ranks.is_first:
                return {"settings": settings, BLOB: as_safetensors(latents._asdict())}
        if message["do"] == _DECODE and tensors:
            decode = frame_decoder(context, components.video_vae(), message["approximate"])
            return {BLOB: as_safetensors({"pixels": decode(tensors["latent"])})}
        if message["do"] == _REST and context.networks is not None:
            if not message["keeps"]:
                context.networks.unload()
            elif context.ranks.info.local_rank == 0:
                context.networks.leave_device()
        return {}


def _message(components: Components, do: str, tensors: Mapping[str, Tensor | None], **values: Any) -> Message:
    blob = as_safetensors({name: tensor for name, tensor in tensors.items() if tensor is not None})
    return {"model": components.rank_options, "state_dir": components.state_dir, "do": do, BLOB: blob, **values}


def _tensors(message: Message) -> dict[str, Tensor]:
    return safetensors.torch.load(message[BLOB])


def _read_job(message: Message, tensors: Mapping[str, Tensor]) -> Job:
    text, given = Text(tensors["states"], tensors["tags"]), Latents(tensors["video"], tensors["audio"])
    masks = Masks(*(tensors.get(f"mask.{name}") for name in Masks._fields))
    return Job(SamplerSettings(**message["sampler"]), text, conditions_from_tensors(tensors), given, masks)
