"""The output folder of a training run, and the plots that are drawn for it."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw

from ..base.reporting import H3Error
from ..base.writing import OWN_STATE, make_folder, remove_abandoned_drafts, whole_file
from ..media.writer import write_frames
from ..weights.lora.adapter import Adapter
from ..weights.lora.files import save_lora
from .checkpoint import History
from .data.prompts import Row
from .grpo.iteration import Outcome
from .grpo.rewards import DecodedClip
from .plan import RolloutPlan

LOG_VERSION = 1
_STRIP_FRAMES, _STRIP_SIZE = 5, (720, 200)
_PLOT_SIZE = 720, 400
_LEFT, _TOP, _RIGHT, _BOTTOM = 90, 44, 690, 344
_TICKS = 4
_LINE, _BAND, _SECOND, _GRID, _INK = "#1f5fbf", "#d3e1f5", "#d9620f", "#e4e4e4", "#222222"
_LOSS_POINTS = 50  # a single clip's loss depends mostly on its timestep, so many are averaged for each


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
            remove_abandoned_drafts(self.path)
            yield
        finally:
            lock.release()

    def publish(self, adapter: Adapter, history: History, keep_every: int) -> list[str]:
        """Writes the LoRA, metrics and plot, which follow from the checkpoint. Returns any failures."""
        if keep_every and len(history) % keep_every == 0:
            save_lora(adapter, self.path / f"lora-{len(history):05}.safetensors")
        problems = []
        for write in (
            partial(save_lora, adapter, self.lora, is_precious=False),
            partial(_write_lines, self.metrics, history),
            partial(_write_picture, self.plot, self.draw_plot(history)),
        ):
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
        """Plots each iteration's mean reward, in a band of one standard deviation."""
        lows = [entry["reward"] - entry["reward_sd"] for entry in history]
        highs = [entry["reward"] + entry["reward_sd"] for entry in history]
        chart = _Chart(len(history), min(lows), max(highs))
        outline = [*enumerate(highs, start=1), *reversed(list(enumerate(lows, start=1)))]
        chart.draw.polygon([chart.point(*pair) for pair in outline], _BAND)
        chart.line({at: entry["reward"] for at, entry in enumerate(history, start=1)}, _LINE)
        chart.label(_LEFT, _TOP - 14, "Reward: mean and standard deviation of each iteration's clips", "ls")
        return chart.image

    def write_clip(self, plan: RolloutPlan, mp4: bytes) -> None:
        _write_clip(self.path / _clip_name(plan), mp4)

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
        _write_lines(self.path / "rollouts" / f"{plans[0].iteration}.jsonl", records)


class FinetuneFolder(RunFolder):
    PLOT = "loss.png"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.strip = path / "samples.png"

    def draw_plot(self, history: History) -> Image.Image:
        """Plots the training loss, averaged over runs of iterations, and the held-out loss by its iteration."""
        losses = [row["loss"] for row in history]
        held_out = {at: row["held_out_loss"] for at, row in enumerate(history, 1) if "held_out_loss" in row}
        span = min(len(losses), max(10, len(losses) // _LOSS_POINTS))
        means = {end: fmean(losses[end - span : end]) for end in range(len(losses), span - 1, -span)[::-1]}
        values = [*means.values(), *held_out.values()]
        chart = _Chart(len(losses), min(values), max(values))
        chart.line(means, _LINE)
        chart.label(_LEFT, _TOP - 14, f"Training loss (mean of {span})", "ls", _LINE)
        if held_out:
            chart.line(held_out, _SECOND)
            chart.label(_RIGHT, _TOP - 14, "Held-out loss", "rs", _SECOND)
        return chart.image

    def samples(self, iteration: int) -> list[Path]:
        return sorted((self.path / "samples").glob(f"{iteration:05}-*.mp4"))

    def write_samples(self, iteration: int, clips: Iterable[DecodedClip]) -> None:
        """Writes an iteration's sample clips, and a picture with a few frames of each."""
        strips = []
        for number, clip in enumerate(clips, start=1):
            _write_clip(self.path / "samples" / f"{iteration:05}-{number}.mp4", as_mp4(clip))
            picked = np.linspace(0, len(clip.frames) - 1, _STRIP_FRAMES).round().astype(int)
            strip = Image.fromarray(np.hstack(list(clip.frames[picked])))
            strip.thumbnail(_STRIP_SIZE)
            strips.append(np.asarray(strip))
        _write_picture(self.strip, Image.fromarray(np.vstack(strips)))


def as_mp4(clip: DecodedClip) -> bytes:
    file = io.BytesIO()
    write_frames(file, clip.latents.clip_shape().canvas, clip.frames, clip.sound)
    return file.getvalue()


def _clip_name(plan: RolloutPlan) -> str:
    return f"rollouts/{plan.iteration}/{plan.index}.mp4"


def _write_clip(path: Path, mp4: bytes) -> None:
    make_folder(path.parent)
    with whole_file(path, OWN_STATE) as file:
        file.write(mp4)


def _write_picture(path: Path, picture: Image.Image) -> None:
    with whole_file(path, OWN_STATE, is_precious=False) as file:
        picture.save(file, "PNG")


def _write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    lines = (json.dumps(record | {"version": LOG_VERSION}, ensure_ascii=False) for record in records)
    with whole_file(path, OWN_STATE, is_precious=False) as file:
        file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


class _Chart:
    """A line chart of values against the training iteration, which counts from 1."""

    def __init__(self, iterations: int, low: float, high: float) -> None:
        margin = 0.05 * (high - low) or 1
        self._iterations, self._low, self._high = iterations, low - margin, high + margin
        self.image = Image.new("RGB", _PLOT_SIZE, "white")
        self.draw = ImageDraw.Draw(self.image)
        for tick in range(_TICKS + 1):
            value = self._low + (self._high - self._low) * tick / _TICKS
            iteration = 1 + round((iterations - 1) * tick / _TICKS)
            x, y = self.point(iteration, value)
            self.draw.line([(_LEFT, y), (_RIGHT, y)], _GRID)
            self.label(_LEFT - 10, y, f"{value:.4g}", "rm")
            self.label(x, _BOTTOM + 8, str(iteration), "mt")
        self.label((_LEFT + _RIGHT) / 2, _BOTTOM + 30, "iteration", "mt")

    def point(self, iteration: int, value: float) -> tuple[float, float]:
        across = (iteration - 1) / (self._iterations - 1) if self._iterations > 1 else 0.5
        up = (value - self._low) / (self._high - self._low)
        return _LEFT + across * (_RIGHT - _LEFT), _BOTTOM + up * (_TOP - _BOTTOM)

    def line(self, values: Mapping[int, float], colour: str) -> None:
        points = [self.point(*pair) for pair in values.items()]
        self.draw.line(points, colour, width=2, joint="curve")
        x, y = points[-1]
        self.draw.ellipse((x - 4, y - 4, x + 4, y + 4), colour)

    def label(self, x: float, y: float, text: str, anchor: str, colour: str = _INK) -> None:
        self.draw.text((x, y), text, colour, anchor=anchor, font_size=15)
