"""The reward plot."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

_SIZE = 720, 400
_LEFT, _TOP, _RIGHT, _BOTTOM = 90, 44, 690, 344
_TICKS = 4
_LINE, _BAND, _GRID, _INK = "#1f5fbf", "#d3e1f5", "#e4e4e4", "#222222"


def reward_plot(means: Sequence[float], spreads: Sequence[float]) -> Image.Image:
    """Each iteration's mean reward, in a band of one standard deviation."""
    lows, highs = ([mean + side * sd for mean, sd in zip(means, spreads, strict=True)] for side in (-1, 1))
    margin = 0.05 * (max(highs) - min(lows)) or 1
    low, high = min(lows) - margin, max(highs) + margin

    def point(index: int, value: float) -> tuple[float, float]:
        across = index / (len(means) - 1) if len(means) > 1 else 0.5
        return _LEFT + across * (_RIGHT - _LEFT), _BOTTOM + (value - low) / (high - low) * (_TOP - _BOTTOM)

    image = Image.new("RGB", _SIZE, "white")
    draw = ImageDraw.Draw(image)

    def label(x: float, y: float, text: str, anchor: str) -> None:
        draw.text((x, y), text, _INK, anchor=anchor, font_size=15)

    for tick in range(_TICKS + 1):
        value, index = low + (high - low) * tick / _TICKS, round((len(means) - 1) * tick / _TICKS)
        x, y = point(index, value)
        draw.line([(_LEFT, y), (_RIGHT, y)], _GRID)
        label(_LEFT - 10, y, f"{value:.4g}", "rm")
        label(x, _BOTTOM + 8, str(index + 1), "mt")
    upper, lower, middle = ([point(*pair) for pair in enumerate(line)] for line in (highs, lows, means))
    draw.polygon(upper + lower[::-1], _BAND)
    draw.line(middle, _LINE, width=2, joint="curve")
    x, y = middle[-1]
    draw.ellipse((x - 4, y - 4, x + 4, y + 4), _LINE)
    label(_LEFT, _TOP - 14, "Reward: mean and standard deviation of each iteration's clips", "ls")
    label((_LEFT + _RIGHT) / 2, _BOTTOM + 30, "iteration", "mt")
    return image
