"""`make bench`: every target beside the peers at hand, for the tables of docs/performance.md and their plot.

The methods are in `activations`, `forward_time`, `decode_memory`, `text_memory` and `traffic`. Resident weights
are calculated from the official bfloat16 DiT's tensor sizes, on the command line, with the AdaLN tables of 20
steps; the peers load the whole file. ComfyUI takes part if one is found (`COMFYUI_PATH`).
"""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from comfyui_h3.harness import activations, production, resident_weights
from comfyui_h3.harness.peers import COMFYUI, DIFFUSERS, LOW_MEMORY, OURS

from . import decode_memory, forecast, forward_time, less_work, text_memory, traffic

PLOT = Path(__file__).parents[1] / "docs" / "images" / "targets.png"
_COLOURS = {OURS: "tab:blue", COMFYUI: "tab:orange", DIFFUSERS: "tab:gray"}


@dataclass(frozen=True)
class Row:
    """`limit` bounds our figure, or with `against` its ratio to that peer's."""

    measure: str
    figures: dict[str, float]
    limit: float | None = None
    against: str | None = None

    def cells(self) -> list[str]:
        ours = self.figures[OURS]
        shown = [f"{ours:.3g}"]
        for peer in COMFYUI, DIFFUSERS:
            theirs = self.figures.get(peer)
            shown.append("" if theirs is None else f"{theirs:.3g} ({ours / theirs:.2f})")
        return [self.measure, *shown, *self._target()]

    def _target(self) -> tuple[str, str]:
        if self.limit is None:
            return "", ""
        if self.against is None:
            return f"≤ {self.limit:g}", "met" if self.figures[OURS] <= self.limit else "**missed**"
        target = f"ratio ≤ {self.limit:g} to {self.against}"
        if self.against not in self.figures:
            return target, f"no {self.against}"
        return target, "met" if self.figures[OURS] <= self.limit * self.figures[self.against] else "**missed**"


def activation_rows(kib: dict[str, float]) -> list[Row]:
    return [
        Row("DiT activations, KiB per row", kib, 44),
        Row("DiT activations in low-memory mode", kib | {OURS: kib[LOW_MEMORY]}, 34),
    ]


def time_rows(runs: dict[str, list[forward_time.Seconds]]) -> list[Row]:
    unit = COMFYUI if COMFYUI in runs else OURS
    ratios = {name: forward_time.ratio(times, runs[unit]) for name, times in runs.items()}
    return [
        Row(f"DiT forward time, {unit} = 1", ratios, 1, COMFYUI),
        Row("DiT forward time in low-memory mode", ratios | {OURS: ratios[LOW_MEMORY]}),
    ]


def decode_rows(rises: dict[str, dict[int, float]]) -> list[Row]:
    short, long = production.CLIP.frames, production.LONG_CLIP.frames
    at = {n: {name: rise[n] for name, rise in rises.items() if n in rise} for n in (short, long)}
    growth = {name: rise / at[short][name] for name, rise in at[long].items()}
    return [
        Row(f"Decode to MP4, {short} frames, GiB", at[short], 0.45, COMFYUI),
        Row(f"Decode to MP4, {long} frames, GiB", at[long], 0.2, COMFYUI),
        Row(f"Decode, {long} frames over {short}", growth, 1.1),
    ]


def weight_row(ours: float, whole: float) -> Row:
    return Row(
        "Resident DiT weights, GB (calculated)", {OURS: ours, COMFYUI: whole, DIFFUSERS: whole}, 0.63, COMFYUI
    )


def text_row(rises: dict[str, float]) -> Row:
    figures = {OURS: rises[OURS], DIFFUSERS: rises[text_memory.TRANSFORMERS]}  # which diffusers calls
    return Row("Text encoder, GiB", figures, 0.1, DIFFUSERS)


def table(rows: list[Row]) -> list[str]:
    heads = ["Measure", OURS, f"{COMFYUI} (ratio)", f"{DIFFUSERS} (ratio)", "Target", "Result"]
    return [f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *map(Row.cells, rows))]


def plot(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for slot, (name, colour) in enumerate(_COLOURS.items()):
        have = [(position, row.figures) for position, row in enumerate(rows) if name in row.figures]
        ratios = [each[name] / each.get(COMFYUI, each.get(DIFFUSERS, each[OURS])) for _, each in have]
        bars = axes.barh(
            [position + (slot - 1) * 0.28 for position, _ in have], ratios, 0.28, color=colour, label=name
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks(range(len(rows)), [row.measure.split(", GiB")[0] for row in rows], fontsize=9)
    axes.set_xlabel("share of ComfyUI's, else of diffusers' (CPU; less is better)", fontsize=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    traffic.main()
    print(flush=True)
    less_work.main()
    print(flush=True)
    runs = forward_time.figures()
    print(*forward_time.profile_table(runs), "", sep="\n", flush=True)
    rows = [
        *activation_rows(activations.figures()),
        *time_rows(runs),
        *decode_rows(decode_memory.figures()),
        weight_row(*resident_weights.figures()),
        text_row(text_memory.figures()),
    ]
    print(*table(rows), sep="\n")
    plot(rows, PLOT)
    print(flush=True)
    forecast.report()


if __name__ == "__main__":
    main()
