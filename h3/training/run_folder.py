"""The output folder of a training run, in which only a file that follows from the run's own is replaced."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..base.identity import digest
from ..base.reporting import H3Error, Note, no_notes
from ..base.writing import OWN_STATE, free_name, make_folder, move, remove_abandoned_drafts, whole_file
from ..media.writer import write_frames
from ..weights.lora.adapter import Adapter, comfy_tensors
from ..weights.lora.files import save_lora
from ..weights.tensor_files import open_file
from .checkpoint import History
from .data.prompts import Row
from .grpo.iteration import Outcome
from .grpo.rewards import DecodedClip
from .plan import RolloutPlan
from .plots import plot_losses, plot_rewards

LOG_VERSION = 1
_STRIP_FRAMES, _STRIP_SIZE = 5, (720, 200)
_PIXELS_KEY = "h3pack.pixels"  # a picture's digest of itself, which tells ours from a user's or an edited one


class RunFolder:
    """The files that every kind of training run writes: the LoRA, its checkpoint, metrics and a plot."""

    PLOT: str

    def __init__(self, path: Path, note: Note = no_notes) -> None:
        self.path, self._note = path, note
        self.lora = path / "lora.safetensors"
        self.plot = path / self.PLOT
        self.metrics = path / "metrics.jsonl"
        # Not .safetensors, which ComfyUI would list as a LoRA.
        self.checkpoint = path / "checkpoint.h3train"
        self.encoded = path / "encoded"
        self._lora_stamp: tuple[int, int] | None = None  # as this run left it

    def check(self) -> None:
        """Refuses a folder that holds a run's results without the checkpoint to go on from."""
        if self.checkpoint.exists():
            return
        for path in self._results():
            if path.exists():
                raise H3Error(f"Training would overwrite {path}, which has no checkpoint. Name another folder.")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks a training run's folder against other runs. The system frees the lock if the process dies."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise H3Error(f"Another run is training in {self.path}. Stop it, or name another folder.") from None
        except OSError as error:
            raise H3Error(f"Cannot write to the folder {self.path}: {error.strerror}.") from None
        try:
            self.check()
            remove_abandoned_drafts(self.path)
            yield
        finally:
            lock.release()

    def make_room(self, iteration: int) -> None:
        """Moves aside files that would pass for a training iteration's own, before its checkpoint is saved."""

    def publish(self, adapter: Adapter, history: History, keep_every: int) -> list[str]:
        """Writes a training run's LoRA, metrics and plot from its checkpoint. Returns any failures."""
        kept = self.path / f"lora-{len(history):05}.safetensors"
        if keep_every and len(history) % keep_every == 0 and not _holds_lora(adapter, kept):
            self._set_aside(kept)
            save_lora(adapter, kept)
        problems = []
        for write in (
            partial(self._write_lora, adapter),
            partial(self._write_metrics, history),
            partial(self._write_picture, self.plot, self.draw_plot(history)),
        ):
            try:
                write()
            except H3Error as error:  # on Windows, a viewer that has the file open is enough
                problems.append(str(error))
        return problems

    def draw_plot(self, history: History) -> Image.Image:
        raise NotImplementedError

    def _results(self) -> list[Path]:
        """Lists the result files of a training run, which it writes only once it has a checkpoint."""
        return [self.lora, self.plot, self.metrics, *_named(self.path, r"lora-\d{5,}\.safetensors")]

    def _set_aside(self, path: Path) -> None:
        """Renames an existing file out of the way of a training run's output, and tells the user."""
        spare = free_name(path)
        if spare == path:
            return
        try:
            move(path, spare)
        except OSError as error:
            raise H3Error(f"Cannot move {path} out of the way: {error.strerror}.") from None
        self._note(f"{path} was in the way, and is now {spare.name}.")

    def _write_lora(self, adapter: Adapter) -> None:
        # After an older checkpoint was restored, this may be the only copy of a later LoRA.
        if _stamp(self.lora) != self._lora_stamp and not _holds_lora(adapter, self.lora):
            self._set_aside(self.lora)
        self._lora_stamp = _stamp(self.lora)  # in case the write fails
        save_lora(adapter, self.lora, OWN_STATE, is_precious=False)
        self._lora_stamp = _stamp(self.lora)

    def _write_metrics(self, history: History) -> None:
        content = _as_lines(history)
        self._replace(self.metrics, content, partial(_is_start_of, content))

    def _write_picture(self, path: Path, picture: Image.Image) -> None:
        file, text = io.BytesIO(), PngInfo()
        pixels = digest(picture.tobytes())
        text.add_text(_PIXELS_KEY, pixels)
        picture.save(file, "PNG", pnginfo=text)
        self._replace(path, file.getvalue(), partial(_is_own_picture, pixels))

    def _replace(self, path: Path, content: bytes, is_own: Callable[[Path], bool]) -> None:
        """Writes a training report over the run's earlier one. Any other file of its name is set aside."""
        if not is_own(path):
            self._set_aside(path)
        with whole_file(path, OWN_STATE, is_precious=False) as file:
            file.write(content)

    def _keep(self, path: Path, content: bytes) -> None:
        """Writes a training output that is never overwritten. Any other content under its name is set aside."""
        with suppress(OSError):
            if path.read_bytes() == content:
                return
        make_folder(path.parent)
        self._set_aside(path)
        with whole_file(path) as file:
            file.write(content)


class RewardFolder(RunFolder):
    PLOT = "reward.png"

    def draw_plot(self, history: History) -> Image.Image:
        return plot_rewards(history)

    def begin_rollouts(self, iteration: int) -> None:
        """Sets aside the rollouts of an earlier try at an iteration, so that the two are never mixed."""
        for name in f"{iteration}", f"{iteration}.jsonl":
            self._set_aside(self.path / "rollouts" / name)

    def write_clip(self, plan: RolloutPlan, mp4: bytes) -> None:
        self._keep(self.path / _clip_name(plan), mp4)

    def write_rollouts(
        self, plans: Sequence[RolloutPlan], outcome: Outcome, rows: Sequence[Row], sigmas: Sequence[Any]
    ) -> None:
        """Logs an iteration's rollouts. The first five fields are verl's, so that its viewers read them."""
        records = []
        columns = plans, outcome.scores, outcome.advantages, outcome.log_probs
        for plan, score, advantage, log_probs in zip(*columns, strict=True):
            row = rows[plan.row]
            records.append(
                {
                    "input": row.prompt,
                    "output": _clip_name(plan),
                    "gts": row.fields.get("gts"),
                    "score": score.total,
                    "step": plan.iteration,
                    **{f"reward/{name}": value for name, value in score.parts.items()},
                    "task": row.task,
                    "group": plan.group,
                    "seed": plan.start_seed,
                    "window_seed": plan.seed,
                    "advantage": advantage,
                    "window": list(plan.window),
                    "log_probs": log_probs,
                    "sigmas": sigmas,
                }
            )
        self._keep(self.path / "rollouts" / f"{plans[0].iteration}.jsonl", _as_lines(records))

    def _results(self) -> list[Path]:
        # The first iteration's rollouts come before the first checkpoint.
        return [*super()._results(), *_named(self.path / "rollouts", r"([2-9]|\d\d+)(\.jsonl)?")]


class FinetuneFolder(RunFolder):
    PLOT = "loss.png"

    def __init__(self, path: Path, note: Note = no_notes) -> None:
        super().__init__(path, note)
        self.strip = path / "samples.png"

    def draw_plot(self, history: History) -> Image.Image:
        return plot_losses(history)

    def make_room(self, iteration: int) -> None:
        for path in self.samples(iteration):
            self._set_aside(path)

    def sample(self, iteration: int, number: int) -> Path:
        return self.path / "samples" / f"{iteration:05}-{number}.mp4"

    def samples(self, iteration: int) -> list[Path]:
        return _named(self.path / "samples", rf"{iteration:05}-\d+\.mp4")

    def write_samples(self, iteration: int, clips: Iterable[DecodedClip]) -> None:
        """Writes a picture with a few frames of each of an iteration's sample clips, and then the clips.

        In that order, so that a resumed run can tell from the clips alone whether all was written.
        """
        strips, videos = [], []
        for clip in clips:
            videos.append(as_mp4(clip))
            picked = np.linspace(0, len(clip.frames) - 1, _STRIP_FRAMES).round().astype(int)
            strip = Image.fromarray(np.hstack(list(clip.frames[picked])))
            strip.thumbnail(_STRIP_SIZE)
            strips.append(np.asarray(strip))
        try:
            self._write_picture(self.strip, Image.fromarray(np.vstack(strips)))
        except H3Error as error:  # on Windows, a viewer that has the file open is enough
            self._note(f"Warning: {error} Training goes on.")
        for number, video in enumerate(videos, start=1):
            self._keep(self.sample(iteration, number), video)

    def _results(self) -> list[Path]:
        return [*super()._results(), self.strip, *_named(self.path / "samples", r"\d{5,}-\d+\.mp4")]


def as_mp4(clip: DecodedClip) -> bytes:
    file = io.BytesIO()
    write_frames(file, clip.latents.clip_shape().canvas, clip.frames, clip.sound)
    return file.getvalue()


def _clip_name(plan: RolloutPlan) -> str:
    return f"rollouts/{plan.iteration}/{plan.index}.mp4"


def _named(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name))


def _as_lines(records: Iterable[dict[str, Any]]) -> bytes:
    lines = (json.dumps(record | {"version": LOG_VERSION}, ensure_ascii=False) for record in records)
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _holds_lora(adapter: Adapter, path: Path) -> bool:
    """Says whether a file holds exactly this trained LoRA, and so is safe to replace.

    Its bytes vary with its header's order.
    """
    with suppress(H3Error):
        stored = open_file(path)
        is_untagged = all(key.startswith(("format", "h3pack")) for key in stored.metadata)
        return is_untagged and digest(stored.read_all()) == digest(comfy_tensors(adapter))
    return False


def _is_start_of(metrics: bytes, path: Path) -> bool:
    """Says whether a metrics file is an earlier copy of this run's, and so is safe to replace.

    It may hold nothing but the first of these metrics. Its last row may have gained some since.
    """
    with suppress(OSError, ValueError, AttributeError):
        old, new = path.read_bytes().splitlines(), metrics.splitlines()
        return len(old) <= len(new) and all(
            was == now or json.loads(was).items() <= json.loads(now).items()
            for was, now in zip(old, new, strict=False)
        )
    return False


def _is_own_picture(new_pixels: str, path: Path) -> bool:
    """Says whether a plot or preview file is a training run's own, and so is safe to replace.

    It is as a run wrote it, or has the very pixels that are to replace it.
    """
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError), Image.open(path) as picture:
        return digest(picture.tobytes()) in (picture.info.get(_PIXELS_KEY), new_pixels)
    return False
