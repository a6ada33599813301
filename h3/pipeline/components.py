"""What a pipeline keeps between calls: its opened files, its loaded networks and its device."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..base.devices import current_device
from ..base.files import AnyPath, user_path
from ..base.identity import file_stamp, path_identity
from ..base.memory import OUT_OF_MEMORY, is_out_of_memory
from ..base.options import check_choice, number
from ..base.reporting import Event, H3Error, OutOfMemory, Reporter, stop_if_set
from ..diffusion.schedule import AUTO, NO_UPSCALER
from ..distributed.joining import use_device
from ..distributed.launch import Team
from ..distributed.rank_info import ALONE, RankInfo
from ..distributed.ranks import Ranks
from ..weights.folders import CheckpointFolder
from ..weights.kinds import QKV_ORDERS, Kind
from ..weights.lora.stack import Base, LoraChoice, LoraStack, open_stack
from ..weights.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart
from ..weights.upscaler import UpscalerPart, upscalers_in
from .context import Context
from .model_options import ModelOptions
from .network_cache import NetworkCache
from .store import Store

Opened = TypeVar("Opened")
_TICK_SECONDS = 0.1


class Components:
    """A pipeline's model files, networks and devices. A file is opened at first use, and again if changed."""

    def __init__(
        self,
        options: ModelOptions,
        state_dir: Path | None,
        keep_models: bool = False,
        info: RankInfo = ALONE,
        keep_text_encoder: bool = False,
    ) -> None:
        """Opens the model folder and picks the device. Keeping the text encoder pays only if prompts follow."""
        self.options, self.keeps_models = options, keep_models
        self.state_dir = None if info.rank else state_dir  # of joined ranks, only the first keeps its steps
        self.folder = options.open_folder()
        self.lora_choices = _lora_choices(options, self.folder)
        self.context = options.open_context(info)
        if keep_models and options.devices == 1:  # else the ranks keep theirs, and need the room
            networks = NetworkCache(
                self.context.device, keep_text_encoder, self.context.ram_budget, info.local_world_size
            )
            self.context = replace(self.context, networks=networks)
        self.team: Team | None = None
        self.cancelled = threading.Event()
        self._opened: dict[Hashable, tuple[Any, list[str]]] = {}
        self._lock, self._calls = threading.RLock(), 0
        if self.context.networks is not None:
            self.context.networks.yield_when_idle(self._lock)

    @property
    def rank_options(self) -> dict[str, Any]:
        """The options with which a worker process opens the same model files, from any working directory."""
        loras = [(choice.path, choice.strength, choice.qkv_order) for choice in self.lora_choices]
        embedding = self.lora_choices[0].time_embedding if loras else None
        return vars(ModelOptions.among(vars(self.options) | {"loras": loras, "lora_time_embedding": embedding}))

    def join(self, ranks: Ranks) -> None:
        """Makes this process one of several ranks that share each forward."""
        use_device(ranks, self.context.device)
        self.context = replace(self.context, ranks=ranks)

    def dit(self, has_references: bool, is_picture: bool = False) -> DiTPart:
        name = Kind.DIT, has_references and not is_picture, is_picture
        return self._open(name, lambda: self.folder.dit(has_references, is_picture))

    @cached_property
    def has_only_h3_image(self) -> bool:
        """Whether the model is H3-Image alone, so that a request with no length is for a picture."""
        return self.folder.has_only_h3_image()

    def text_encoder(self) -> TextEncoderPart:
        return self._open(Kind.TEXT_ENCODER, self.folder.text_encoder)

    def video_vae(self, is_picture: bool = False) -> VideoVaePart:
        return self._open((Kind.VIDEO_VAE, is_picture), lambda: self.folder.video_vae(is_picture))

    def audio_vae(self) -> AudioVaePart:
        return self._open(Kind.AUDIO_VAE, self.folder.audio_vae)

    def upscaler(self, name: AnyPath) -> UpscalerPart | None:
        """Opens the latent upscaler that an option names. Of several at hand, `auto` takes the first."""
        if name == AUTO:
            name = next(iter(upscalers_in(self.folder.upscaler_folders()).values()), NO_UPSCALER)
        if name == NO_UPSCALER:
            return None
        return self.folder.upscaler(user_path(name))

    def loras(self, dit: DiTPart) -> LoraStack:
        """Opens the LoRAs, and checks them against the DiT. Their weights are read with the DiT's."""
        choices = self.lora_choices
        if not choices:
            return LoraStack()
        return self._open(
            (Kind.LORA, dit.config),
            lambda: open_stack(choices, Base.of(dit.build(torch.float32))),
            lambda stack: [path for choice in choices for path in choice.files],
        )

    @contextmanager
    def working(self, reporter: Reporter, goes_on: bool = False) -> Iterator[Context]:
        """Locks the pipeline for one piece of work, and gives its context, while other threads wait.

        An earlier `H3Pipeline.cancel` is forgotten, unless this `goes_on` with work that had begun.
        """

        def stop_if_cancelled() -> None:
            stop_if_set(self.cancelled, reporter.cancel)

        def tell(event: Event) -> None:
            reporter(event)
            if event.kind == "progress":
                stop_if_cancelled()

        device = self.context.device
        with (
            self._turn(reporter.cancel, goes_on),
            current_device(device),
            torch.inference_mode(False),  # a caller's would spoil the kept networks for later calls
            torch.no_grad(),
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            torch.autocast(device.type, enabled=False),  # a caller's would change the result
        ):
            stop_if_cancelled()
            try:
                yield replace(
                    self.context,
                    watch=Reporter(tell).watch,
                    note=reporter.note,
                    log=reporter.log,
                    store=None if self.state_dir is None else Store(self.state_dir, reporter.note),
                    stop_if_cancelled=stop_if_cancelled,
                    tell=tell,
                )
            except (RuntimeError, MemoryError) as error:
                if isinstance(error, H3Error) or not is_out_of_memory(error):
                    raise
                self.unload()
                raise OutOfMemory(OUT_OF_MEMORY) from None

    @contextmanager
    def keeping_networks(self) -> Iterator[None]:
        """Keeps networks loaded until the block ends, even without `keep_models`, for a run of like work."""
        with self._lock:
            before = self.context
            networks = before.networks or NetworkCache(
                before.device, sharers=before.ranks.info.local_world_size
            )
            self.context = replace(before, networks=networks)
            try:
                yield
            finally:
                if before.networks is None:
                    networks.unload()
                self.context = before

    @contextmanager
    def using(self, model: ModelOptions) -> Iterator["Components"]:
        """Gives components for another choice of weights, in place of these, whose memory they take over."""
        if model.picked == self.options.picked and _lora_choices(model, self.folder) == self.lora_choices:
            yield self
            return
        with self._lock:
            self.unload()
            other = Components(model, self.state_dir)
            other.cancelled = self.cancelled
            try:
                with other.keeping_networks():
                    yield other
            finally:
                other.unload()

    def unload(self) -> None:
        with self._lock:
            if self.context.networks is not None:
                self.context.networks.unload()
            if self.team is not None:
                self.team.stop()

    def unload_soon(self) -> None:
        """Unloads the networks without waiting, since a finaliser may run in a thread that the work awaits."""
        if not self._lock.acquire(blocking=False):
            threading.Thread(target=self.unload, name="h3-unload", daemon=True).start()
            return
        try:
            self.unload()
        finally:
            self._lock.release()

    @contextmanager
    def _turn(self, cancel: threading.Event | None, goes_on: bool) -> Iterator[None]:
        while not self._lock.acquire(timeout=_TICK_SECONDS):
            stop_if_set(cancel)
        self._calls += 1
        try:
            if self._calls == 1 and not goes_on:
                self.cancelled.clear()
            yield
        finally:
            self._calls -= 1
            self._lock.release()

    def _open(
        self,
        name: Hashable,
        open_it: Callable[[], Opened],
        paths: Callable[[Any], Iterable[Path]] = lambda part: [part.weights.path],
    ) -> Opened:
        def stamps(opened: object) -> list[str]:
            return [path_identity(path, file_stamp) for path in paths(opened)]

        opened, before = self._opened.get(name, (None, []))
        if opened is None or stamps(opened) != before:  # its tensors may lie elsewhere now
            opened = open_it()
            self._opened[name] = opened, stamps(opened)
        return opened


def _lora_choices(options: ModelOptions, folder: CheckpointFolder) -> list[LoraChoice]:
    embedding = None
    if not options.loras and (options.lora_time_embedding or options.lora_skip_adaln):
        raise H3Error("--lora-time-embedding and --lora-skip-adaln do nothing without --lora. Name a LoRA.")
    if options.lora_time_embedding is not None:
        embedding = folder.resolved(
            Kind.LORA, user_path(options.lora_time_embedding), "--lora-time-embedding"
        ).absolute()
    choices = []
    for entry in options.loras:
        given: Any = entry if isinstance(entry, tuple | list) and len(entry) in (2, 3) else (entry, 1.0)
        name, strength = given[:2]
        order = given[2] if len(given) == 3 else None
        if order is not None:
            check_choice("QKV order", order, QKV_ORDERS)
        path = folder.resolved(Kind.LORA, user_path(name)).absolute()
        strength = number(f"The strength of {name}", strength)
        choices.append(LoraChoice(path, strength, embedding, options.lora_skip_adaln, order))
    return choices
