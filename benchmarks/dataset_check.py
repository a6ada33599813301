"""Whether checking a fine-tuning dataset of 500 clips takes at most twelve times as long as one of 50.

Each figure is the mean CPU time of a check. It covers reading the dataset and decoding each clip with its
sound, and not starting Python or opening the model, which would hide a difference.
"""

import json
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from comfyui_h3.h3.base.reporting import H3Error, no_notes, no_progress
from comfyui_h3.h3.training.data.buckets import Limits, sort_into_buckets
from comfyui_h3.h3.training.data.clips import read_clips
from comfyui_h3.harness.media_files import footage, tone, write_video

CLIPS = 50, 500
TARGET_RATIO = 12
# A fault that is noted lets the check go on, and one that is refused stops it at the first row.
FAULTS = "none", "noted", "refused"
_LEAST_SECONDS = 2


def write_folder(folder: Path, clip: Path, count: int, fault: str) -> Path:
    """Each clip has a caption, which is misnamed to be refused, or a mask and a stray caption to be noted."""
    folder.mkdir()
    for number in range(count):
        shutil.copy(clip, folder / f"{number}.mp4")
        if fault != "refused":
            (folder / f"{number}.txt").write_text(f"Kite number {number}.")
        if fault != "none":
            (folder / f"{number} (1).txt").write_text("A kite.")
            (folder / f"{number}-masklabel.png").touch()
    return folder


def write_list(folder: Path, clip: Path, count: int, fault: str) -> Path:
    """Each row names a missing file to be refused, or has an unknown field of its own to be noted."""
    write_folder(folder, clip, count, "none")
    rows = []
    for number in range(count):
        row = {"video_path": f"{number}.mp4", "caption": f"Kite number {number}."}
        faults = {"none": {}, "noted": {f"remark {number}": "?"}, "refused": {"audio_path": "gone.wav"}}
        rows.append(json.dumps(row | faults[fault]))
    (folder / "clips.jsonl").write_text("\n".join(rows))
    return folder / "clips.jsonl"


def check(dataset: Path) -> bool:
    """Says whether the dataset passes."""
    with suppress(H3Error):
        sort_into_buckets(read_clips(dataset), Limits(), "auto", no_notes, no_progress)
        return True
    return False


def milliseconds(dataset: Path) -> float:
    """The mean CPU time of as many checks as fill two seconds."""
    start, checks = time.process_time(), 0
    while time.process_time() - start < _LEAST_SECONDS:
        check(dataset)
        checks += 1
    return 1000 * (time.process_time() - start) / checks


def main() -> None:
    print(f"| Dataset | Fault in each row | {CLIPS[0]} clips, ms | {CLIPS[1]} clips, ms | ratio | target |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        clip = Path(scratch, "clip.mp4")
        write_video(clip, footage(5, 64, 32), sound=tone(0.25))
        for form, write in ("folder", write_folder), ("list", write_list):
            for fault in FAULTS:
                few, many = (write(Path(scratch, f"{form} {fault} {n}"), clip, n, fault) for n in CLIPS)
                assert check(few) == (fault != "refused")
                short, long = milliseconds(few), milliseconds(many)
                cells = f"{short:.1f} | {long:.1f} | {long / short:.1f} | at most {TARGET_RATIO}"
                print(f"| {form} | {fault} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
