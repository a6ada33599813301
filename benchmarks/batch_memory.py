"""Whether `h3 batch` takes more memory for 200 rows than for 20, on the tiny checkpoint. Linux only.

Each row has a prompt and a first frame of its own, of 3 MB, so that anything kept of a row would show.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from comfyui_h3.h3.weights.tiny import write_tiny
from comfyui_h3.harness.pictures import picture

ROWS = 20, 200
TARGET_GROWTH = 0.02
_FLAGS = "--width=64", "--height=32", "--steps=1", "--format=png", "--device=cpu"


def peak_mib(folder: Path, rows: int) -> float:
    """The most RAM that the whole process held."""
    for row in range(rows):
        picture(1408, 704, row).save(folder / f"{row}.jpg")
    lines = (f"Kite number {row}.,{row}.jpg\n" for row in range(rows))
    (shots := folder / f"{rows}.csv").write_text("".join(["prompt,first_frame\n", *lines]))
    places = (
        f"--model={folder / 'tiny'}",
        f"--output={folder / str(rows)}",
        f"--state-dir={folder / 'state'}{rows}",
    )
    command = sys.executable, "-m", "comfyui_h3", "batch", str(shots), *places, *_FLAGS
    _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
    assert status == 0 and len(list((folder / str(rows)).glob("*.png"))) == rows
    return usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder, "tiny"))
        few, many = (peak_mib(Path(folder), rows) for rows in ROWS)
    print(
        f"{ROWS[0]} rows {few:.0f} MiB, {ROWS[1]} rows {many:.0f} MiB: {many / few - 1:+.1%}; "
        f"target within {TARGET_GROWTH:.0%}."
    )


if __name__ == "__main__":
    main()
