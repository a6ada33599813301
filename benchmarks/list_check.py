"""Whether a list of ten times the rows takes at most twelve times as long to check, in CPU time.

The reader gets lists as spreadsheets and scripts save them. A batch's whole check runs on the tiny checkpoint,
and a second row with the first's name stops it at its very end. Each figure is the better of two. A short list
is checked ten times in a row for its mean, so that both meet as many of Python's garbage collections.
"""

import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.base.reporting import no_notes
from comfyui_h3.h3.request.shot_list import check_prompts, read_shot_list
from comfyui_h3.h3.weights.tiny import write_tiny

READER_ROWS, BATCH_ROWS = 4_000, 200
TARGET_RATIO = 12
_PROMPT = "Kite number {} climbs over a beach, slowly, while gulls cry and the tide comes in."


def write_list(path: Path, rows: int, column: str = "seed") -> None:
    prompts = list(map(_PROMPT.format, range(rows)))
    if path.suffix == ".csv":
        lines = ["My shots;;", f"Prompt;{column};Name", *(f"{p};{n};kite {n}" for n, p in enumerate(prompts))]
    elif path.suffix == ".jsonl":
        lines = [json.dumps({"prompt": prompt, column: number}) for number, prompt in enumerate(prompts)]
    elif path.suffix == ".json":
        lines = [json.dumps([{"prompt": prompt} for prompt in prompts])]
    else:
        lines = prompts
    path.write_bytes("\r\n".join([*lines, ""]).encode("utf-8-sig"))


def cpu_seconds(check: Callable[[], object], fault: str, times: int) -> float:
    start = time.process_time()
    for _ in range(times):
        said = ""
        try:
            check()
        except H3Error as error:
            said = str(error)
        assert fault in said if fault else not said, said
    return (time.process_time() - start) / times


def reading(path: Path, rows: int, times: int, column: str = "seed", fault: str = "") -> float:
    write_list(path, rows, column)
    return cpu_seconds(lambda: check_prompts(read_shot_list(path, no_notes)), fault, times)


def checking(pipe: H3Pipeline, path: Path, rows: int, times: int) -> float:
    write_list(path, rows)
    with path.open("a") as file:
        file.write("The same name.;0;kite 0\n")
    size = {"width": 64, "height": 32, "num_frames": 5, "allow_untrained_length": True}
    check = partial(pipe.batch, path, path.with_name("out"), callback=lambda event: None, **size)
    return cpu_seconds(check, "is also the output of line 3", times)


def report(name: str, measure: Callable[[int, int], float], rows: int) -> None:
    pairs = [(measure(rows, 10), measure(10 * rows, 1)) for _ in range(2)]
    few, many = map(min, zip(*pairs, strict=True))
    print(f"| {name} | {rows:,} | {few:.3f} | {many:.3f} | {many / few:.1f} |", flush=True)


def main() -> None:
    print(f"| | rows | s | ten times the rows, s | ratio, at most {TARGET_RATIO} |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "shots.csv")
        for suffix in ".txt", ".csv", ".jsonl", ".json":
            report(f"Reading a {suffix}", partial(reading, table.with_suffix(suffix)), READER_ROWS)
        report("A misspelt column", partial(reading, table, column="widht", fault="Write width"), READER_ROWS)
        write_tiny(Path(folder, "tiny"))
        pipe = H3Pipeline.from_pretrained(Path(folder, "tiny"), device="cpu", resume=False)
        report("A batch's whole check", partial(checking, pipe, table), BATCH_ROWS)


if __name__ == "__main__":
    main()
