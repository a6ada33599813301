"""The output folder of a training run. Nothing else in training touches it."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from ..base.errors import H3Error
from ..base.files import whole_file
from ..media.writer import write_frames
from ..weights.lora.adapter import Adapter
from ..weights.lora.files import save_lora
from .checkpoint import History
from .iteration import Outcome
from .plan import Draw
from .plot import loss_plot, reward_plot
from .rewards import DecodedClip
from .rows import Row

LOG_VERSION = 1
_STRIP_FRAMES, _STRIP_SIZE = 5, (720, 200)


class RunFolder:
    """The files that every kind of training run writes: the LoRA, its checkpoint, metrics and a plot."""

    PLOT: str

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lora = path / "lora.safetensors"
        self.plot = path / self.PLOT
        self.metrics = path / "metrics.jsonl"
        # Not .safetensors, which ComfyUI would list as a LoRA.
        self.checkpoint = path / "checkpoint.h3train"
        self.encoded = path / "encoded"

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
            older = [path for path in (self.lora, self.plot, self.metrics) if path.exists()]
            if older and not self.checkpoint.exists():
                raise H3Error(
                    f"Training would overwrite {older[0]}, which has no checkpoint. Name another folder."
                )
            yield
        finally:
            lock.release()

    def publish(self, adapter: Adapter, history: History, keep_every: int) -> list[str]:
        """Writes the LoRA, metrics and plot, which follow from the checkpoint. Returns any failures."""
        if keep_every and len(history) % keep_every == 0:
            save_lora(adapter, self.path / f"lora-{len(history):05}.safetensors")
        lora = partial(save_lora, adapter, self.lora, is_precious=False)
        plot, problems = partial(_write_picture, self.plot, self.draw_plot(history)), []
        for write in lora, partial(_write_lines, self.metrics, history), plot:
            try:
                write()
            except H3Error as error:  # on Windows, a viewer that has the file open is enough
                problems.append(str(error))
        return problems

    def draw_plot(self, history: History) -> Image.Image:
        raise NotImplementedError


class RewardFolder(RunFolder):
    PLOT = "reward.png"

    def draw_plot(self, history: History) -> Image.Image:
        return reward_plot(*([entry[name] for entry in history] for name in ("reward", "reward_sd")))

    def write_clip(self, draw: Draw, mp4: bytes) -> None:
        _write_clip(self.path / _clip_name(draw), mp4)

    def write_rollouts(
        self,
        iteration: int,
        draws: Sequence[Draw],
        outcome: Outcome,
        rows: Sequence[Row],
        sigmas: Sequence[Any],
    ) -> None:
        """Logs an iteration's rollouts. The first five fields are verl's, so that its viewers read them."""
        records = []
        columns = draws, outcome.scores, outcome.advantages, outcome.log_probs
        for draw, score, advantage, log_probs in zip(*columns, strict=True):
            row = rows[draw.row]
            records.append(
                {
                    "input": row.prompt,
                    "output": _clip_name(draw),
                    "gts": row.fields.get("gts"),
                    "score": score.total,
                    "step": iteration,
                    **{f"reward/{name}": value for name, value in score.parts.items()},
                    "task": row.task,
                    "group": draw.group,
                    "seed": draw.start_seed,
                    "window_seed": draw.seed,
                    "advantage": advantage,
                    "window": list(draw.window),
                    "log_probs": log_probs,
                    "sigmas": sigmas,
                }
            )
        _write_lines(self.path / "rollouts" / f"{iteration}.jsonl", records)


class FinetuneFolder(RunFolder):
    PLOT = "loss.png"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.strip = path / "samples.png"

    def draw_plot(self, history: History) -> Image.Image:
        held_out = {at: row["held_out_loss"] for at, row in enumerate(history, 1) if "held_out_loss" in row}
        return loss_plot([row["loss"] for row in history], held_out)

    def samples(self, iteration: int) -> list[Path]:
        return sorted((self.path / "samples").glob(f"{iteration:05}-*.mp4"))

    def write_samples(self, iteration: int, clips: Iterable[DecodedClip]) -> None:
        """Writes an iteration's sample clips, and a picture with a few frames of each."""
        strips = []
        for number, clip in enumerate(clips, start=1):
            _write_clip(self.path / "samples" / f"{iteration:05}-{number}.mp4", as_mp4(clip))
            picked = np.linspace(0, len(clip.frames) - 1, _STRIP_FRAMES).round().astype(int)
            (strip := Image.fromarray(np.hstack(list(clip.frames[picked])))).thumbnail(_STRIP_SIZE)
            strips.append(np.asarray(strip))
        _write_picture(self.strip, Image.fromarray(np.vstack(strips)))


def as_mp4(clip: DecodedClip) -> bytes:
    file = io.BytesIO()
    write_frames(file, clip.latents.clip_shape().canvas, clip.frames, clip.sound)
    return file.getvalue()


def _clip_name(draw: Draw) -> str:
    return f"rollouts/{draw.iteration}/{draw.index}.mp4"


def _write_clip(path: Path, mp4: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise H3Error(f"Cannot write to the folder {path.parent}: {error.strerror}.") from None
    with whole_file(path) as file:
        file.write(mp4)


def _write_picture(path: Path, picture: Image.Image) -> None:
    with whole_file(path, is_precious=False) as file:
        picture.save(file, "PNG")


def _write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    lines = (json.dumps(record | {"version": LOG_VERSION}, ensure_ascii=False) for record in records)
    with whole_file(path, is_precious=False) as file:
        file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
