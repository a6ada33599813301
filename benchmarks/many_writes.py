"""Whether a write to the store, or to a batch's record, costs more when there have been many.

Each figure is the best of three CPU times.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from comfyui_h3.h3.pipeline.batch.ledger import Ledger
from comfyui_h3.h3.pipeline.store import Store

WRITES = 100, 1000
TARGET_RATIO = 12


def fill_store(folder: Path, writes: int) -> None:
    for number in range(writes):
        Store(folder, print).write(str(number), {"x": torch.ones(100)})


def fill_record(folder: Path, writes: int) -> None:
    def write(number: int, draft: Path) -> None:
        draft.write_text(str(number))

    ledger = Ledger(folder, "list")
    with ledger.writing(None):
        for number in range(writes):
            ledger.write(folder / f"{number}.mp4", str(number), partial(write, number))


def seconds(fill: Callable[[Path, int], None], writes: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        fill(Path(folder), writes)
        return time.process_time() - start


def main() -> None:
    ratios = []
    for name, fill in ("The store", fill_store), ("A batch's record", fill_record):
        few, many = (min(seconds(fill, writes) for _ in range(3)) for writes in WRITES)
        ratios.append(many / few)
        print(f"{name}: {few:.3f} and {many:.3f} s for {WRITES[0]} and {WRITES[1]} writes, {ratios[-1]:.1f}×")
    raise SystemExit(int(max(ratios) > TARGET_RATIO))


if __name__ == "__main__":
    main()
