"""The plots of a training run's reward or loss."""

import math
from collections.abc import Mapping
from statistics import fmean

from PIL import Image, ImageDraw

from .checkpoint import History

_PLOT_SIZE = 720, 400
_LEFT, _TOP, _RIGHT, _BOTTOM = 90, 44, 690, 344
_TICKS = 4
_LINE, _BAND, _SECOND, _GRID, _INK = "#1f5fbf", "#d3e1f5", "#d9620f", "#e4e4e4", "#222222"
_MOST_POINTS = 200  # of the training loss's curve

# Values by their iteration, under the curve's name.
Curves = dict[str, dict[int, float]]


def reward_curves(history: History) -> Curves:
    """Returns each iteration's mean reward, and the edges of a band of one standard deviation around it."""
    rows = dict(enumerate(history, start=1))
    return {
        "reward": {at: row["reward"] for at, row in rows.items()},
        "low": {at: row["reward"] - row["reward_sd"] for at, row in rows.items()},
        "high": {at: row["reward"] + row["reward_sd"] for at, row in rows.items()},
    }


def loss_curves(history: History) -> Curves:
    """Returns the running mean of the training loss, and the held-out loss wherever it was measured."""
    losses = [row["loss"] for row in history]
    span, step = _loss_span(len(losses)), math.ceil(len(losses) / _MOST_POINTS)
    ends = reversed(range(len(losses), span - 1, -step))
    return {
        "loss": {end: fmean(losses[end - span : end]) for end in ends},
        "held_out": {at: row["held_out_loss"] for at, row in enumerate(history, 1) if "held_out_loss" in row},
    }


def _loss_span(iterations: int) -> int:
    """Returns how many losses each point averages, since one clip's depends mostly on its timestep.

    That is 10, or a fiftieth of a long run. A short run takes fewer, so that it has a curve.
    """
    return max(1, min(10, iterations // 4), iterations // 50)


def plot_rewards(history: History) -> Image.Image:
    """Plots each iteration's mean reward, in a band of one standard deviation."""
    curves = reward_curves(history)
    chart = _Chart(len(history), min(curves["low"].values()), max(curves["high"].values()))
    outline = [*curves["high"].items(), *reversed(curves["low"].items())]
    chart.draw.polygon([chart.point(*pair) for pair in outline], _BAND)
    chart.line(curves["reward"], _LINE)
    chart.label(_LEFT, _TOP - 14, "Reward: mean and standard deviation of each iteration's clips", "ls")
    return chart.image


def plot_losses(history: History) -> Image.Image:
    """Plots the running mean of the training loss, and the held-out loss."""
    curves = loss_curves(history)
    values = [*curves["loss"].values(), *curves["held_out"].values()]
    chart = _Chart(len(history), min(values), max(values))
    chart.line(curves["loss"], _LINE)
    chart.label(_LEFT, _TOP - 14, f"Training loss (mean of {_loss_span(len(history))})", "ls", _LINE)
    if curves["held_out"]:
        chart.line(curves["held_out"], _SECOND)
        chart.label(_RIGHT, _TOP - 14, "Held-out loss", "rs", _SECOND)
    return chart.image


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
