"""What a pipeline keeps between calls: its opened files, its loaded networks and its device."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..base.arguments import listed, number
from ..base.devices import current_device
from ..base.errors import Cancelled, H3Error, OutOfMemory
from ..base.files import user_path
from ..base.identity import file_stamp, path_identity
from ..base.memory import OUT_OF_MEMORY, is_out_of_memory
from ..base.progress import Progress, Reporter
from ..distributed.rank_info import ALONE, RankInfo
from ..weights.folders import CheckpointFolder
from ..weights.kinds import Kind
from ..weights.lora.stack import Base, LoraChoice, LoraStack, open_stack
from ..weights.parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart
from .context import Context
from .deliver.protected import check_no_model_file
from .model_options import ModelOptions
from .network_cache import NetworkCache
from .store import Store

Opened = TypeVar("Opened")


class Components:
    """A pipeline's model files, networks and device. Each file is opened at first use, and again if changed."""

    def __init__(
        self,
        options: ModelOptions,
        state_dir: Path | None,
        keep_models: bool = False,
        info: RankInfo = ALONE,
        keep_text_encoder: bool = False,
    ) -> None:
        """Opens the model folder and picks the device. Keeping the text encoder pays only if prompts follow."""
        self._folder, self._state_dir = options.open_folder(), state_dir
        self.lora_choices = _lora_choices(options, self._folder)
        context = options.open_context(info)
        networks = NetworkCache(context.device, keep_text_encoder, context.ram_budget)
        self.context = replace(context, networks=networks if keep_models else None)
        self._opened: dict[Hashable, tuple[Any, list[str]]] = {}
        self._lock, self.cancelled = threading.RLock(), threading.Event()

    def dit(self, has_references: bool) -> DiTPart:
        return self._open((Kind.DIT, has_references), lambda: self._folder.dit(has_references))

    def text_encoder(self) -> TextEncoderPart:
        return self._open(Kind.TEXT_ENCODER, self._folder.text_encoder)

    def video_vae(self) -> VideoVaePart:
        return self._open(Kind.VIDEO_VAE, self._folder.video_vae)

    def audio_vae(self) -> AudioVaePart:
        return self._open(Kind.AUDIO_VAE, self._folder.audio_vae)

    def loras(self, dit: DiTPart) -> LoraStack:
        """Opens the LoRAs, and checks their headers against the DiT. Their weights are read with the DiT's."""
        if not (choices := self.lora_choices):
            return LoraStack()
        return self._open(
            (Kind.LORA, dit.config),
            lambda: open_stack(choices, Base.of(dit.build(torch.float32))),
            lambda stack: [path for choice in choices for path in choice.files],
        )

    def check_output(self, path: Path) -> None:
        check_no_model_file(path, self._folder)

    @contextmanager
    def working(self, reporter: Reporter, low_memory: bool = False, goes_on: bool = False) -> Iterator[Context]:
        """Gives the context for one piece of work, holding a lock so that other threads wait their turn.

        An earlier cancel is forgotten, unless this `goes_on` with work that had begun.
        """

        def watch(stage: str) -> Progress:
            def advance(done: int, total: int) -> None:
                reporter.watch(stage)(done, total)
                self.stop_if_cancelled()

            return advance

        device = self.context.device
        with (
            self._lock,
            current_device(device),
            torch.inference_mode(False),  # a caller's would spoil the kept networks for later calls
            torch.no_grad(),
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            torch.autocast(device.type, enabled=False),  # a caller's would change the result
        ):
            if not goes_on:
                self.cancelled.clear()
            try:
                yield replace(
                    self.context,
                    watch=watch,
                    note=reporter.note,
                    log=reporter.log,
                    store=None if self._state_dir is None else Store(self._state_dir, reporter.note),
                    low_memory=low_memory,
                    stop_if_cancelled=self.stop_if_cancelled,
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
            self.context = replace(before, networks=before.networks or NetworkCache(before.device))
            try:
                yield
            finally:
                if before.networks is None:
                    self.unload()
                self.context = before

    def unload(self) -> None:
        with self._lock:
            if self.context.networks is not None:
                self.context.networks.unload()

    def unload_soon(self) -> None:
        """Unloads the networks without waiting, since a finaliser may run in a thread that the work awaits."""
        if not self._lock.acquire(blocking=False):
            threading.Thread(target=self.unload, name="h3-unload", daemon=True).start()
            return
        try:
            self.unload()
        finally:
            self._lock.release()

    def stop_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled("Cancelled. The same call again goes on from any work that was kept.")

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
    entries, embedding = listed("loras", options.loras), None
    if not entries and (options.lora_time_embedding or options.lora_skip_adaln):
        raise H3Error("--lora-time-embedding and --lora-skip-adaln do nothing without --lora. Name a LoRA.")
    if options.lora_time_embedding is not None:
        embedding = folder.resolved(
            Kind.LORA, user_path(options.lora_time_embedding), "--lora-time-embedding"
        ).absolute()
    choices = []
    for entry in entries:
        name, strength = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, 1.0)
        path, strength = (
            folder.resolved(Kind.LORA, user_path(name)),
            number(f"The strength of {name}", strength),
        )
        choices.append(LoraChoice(path.absolute(), strength, embedding, options.lora_skip_adaln))
    return choices
