"""Coverage-guided fuzzing of a list's way from its bytes to checked rows, which may only raise `H3Error`.

Linux only, and needs atheris: `python -m harness.fuzz_lists [--cpu-seconds 600] [FOLDER] [libFuzzer's flags]`.
The folder keeps the corpus, and any input that fails. An input's first byte picks its suffix, and its second
how often its marked part is repeated, so that short inputs also find what takes more than linear time.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

MOST_MIB = 1024  # for the process, of which PyTorch takes about half
MOST_CPU_SECONDS = 2  # for one input
HANG_SECONDS = 60  # on the clock, for an input that never returns
SUFFIXES = ".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".csv.txt", "typed"
MARK = b"\x01"  # on both sides of the part to repeat
MOST_REPEATED_BYTES = 200_000
_REPEATS = 1, 2, 3, 25, 120, 990, 5_000, 150_000
_SEEDS = [
    (".txt", "# Day one\r\n\x01A kite, red.\r\n\x01Old terminal, prompt, blinking cursor\r\n"),
    (".txt", "positive: A kite.\nnegative: blur\n-----\nA boat. --w 512\noverall_soundscape: Wind.\n"),
    (".txt", "subject_definitions: <Subject 1>\n\ndetailed_description:\n[Shot 2] At 00:03.500, rain"),
    (".txt", 'My shots\t\nPrompt\tSeed\n"A\x01\n\x01kite"\t1\n'),
    (".txt", "id, prompt, notes\n1, A kite., mine\n"),
    (".csv", '\ufeffprompt,seconds,seeds,output\n"A ""red"" kite.","5,5","1, 5\x01 \x01 8-11",kite.mp4\n'),
    (".csv", "sep=;\n;提示词;种子;aspect ratio;cut;widht\n0;风筝;1.2E+17;09:16:00;是;\x011\x01\nTotal;;;;;"),
    (".tsv", "prompt\treference\treference\tguide\nA.\ta.png;b.mp4\x01 \x01--start 1.5\t~/c.png\tp.png 40\n"),
    (".jsonl", '// Mine\n{"prompt": "A.", "frames": 124, "seconds": 1\x010\x01, "seeds": [1, 2.0]}\n'),
    (".ndjson", '{"text": "A.", "guide": [["a.png", 1]], "first_frame": "a\\\\b.png", "crf": 18, "lora": 1}'),
    (".json", '[\n"A kite.",\n\x01{"prompt": "B.", "name": "\\ud83d\\ude00", "steps": 8},\x01 {"seed": null}]'),
    (".csv.txt", "prompt|\x01notes|\x01solver|fit|trim_to|image\nA.|x|adams|crop|1e1|a.png\n\x1a"),
    (".jsonl", '{"prompt": "A.", "seed": \x01[\x01]}\n{"first_frame": "~a://b", "megapixels": 0.5}'),
    ("typed", "Prompts\nA kite.\r```"),
]
_WORDS = (
    *("\x01", "\ufeff", "\r\n", '""', "\\u0000", "\\ud800", "NaN", "-Infinity", "1e999", "true", "null", "[]"),
    *("{}", "~", "://", "--start ", "..", "COM¹", "%02d", "\u3000", "{\\rtf", "<html>", "PK\x03\x04", "```"),
)


def unpacked(data: bytes) -> tuple[str, bytes]:
    """Returns the suffix and the content of the list that a fuzzer's input stands for."""
    suffix, repeats = data[:2].ljust(2, b"\0")
    before, part, after = [*data[2:].split(MARK, 2), b"", b""][:3]
    # Most values mean once, because long inputs are slow.
    count = _REPEATS[repeats] if repeats < len(_REPEATS) else 1
    count = min(count, MOST_REPEATED_BYTES // max(len(part), 1))
    return SUFFIXES[suffix % len(SUFFIXES)], before + part * count + after


def check(folder: Path, suffix: str, content: bytes) -> None:
    """Reads a list, builds each row's request as a batch does, and words the faults."""
    from comfyui_h3.h3.base.reporting import H3Error, no_notes
    from comfyui_h3.h3.request import shot_list
    from comfyui_h3.h3.request.request import Delivery, NewRequest

    with suppress(H3Error):
        if suffix == "typed":
            text = content.decode(errors="surrogateescape")
            rows = shot_list.typed_shot_list(text, no_notes, ["prompt", "seed", "seeds", "output"])
        else:
            (folder / f"list{suffix}").write_bytes(content)
            rows = shot_list.read_shot_list(folder / f"list{suffix}", no_notes)
        shot_list.check_clip_count(rows, {})
        for row in rows[:3]:
            with suppress(H3Error):
                Delivery.among(row.over({}))
                NewRequest.among(row.over({}))
        shot_list.check_prompts(rows)


def _write_start(folder: Path) -> list[str]:
    """Writes the seeds and the dictionary, and returns libFuzzer's arguments for them."""
    from comfyui_h3.h3.request.shot_list import COLUMNS

    corpus, dictionary = folder / "corpus", folder / "words.dict"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (suffix, text) in enumerate(_SEEDS):
        for repeats in range(len(_REPEATS)):
            start = bytes([SUFFIXES.index(suffix), repeats])
            (corpus / f"seed{number}-{repeats}").write_bytes(start + text.encode())
    (corpus / "utf-16").write_bytes(b"\0\0" + "prompt\tseed\r\nA.\t1".encode("utf-16"))
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in (*_WORDS, *COLUMNS))
    dictionary.write_text("".join(f'"{word}"\n' for word in escaped))
    return [str(corpus), f"-dict={dictionary}", f"-artifact_prefix={folder}/"]


def main() -> None:
    import atheris

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--cpu-seconds", type=float, default=600)
    options, flags = parser.parse_known_args()
    folder = options.folder or Path(tempfile.mkdtemp(prefix="h3-fuzz-"))
    importlib.import_module("torch")  # beforehand, so that only the pack is instrumented
    with atheris.instrument_imports(include=["comfyui_h3"], enable_loader_override=False):
        importlib.import_module("comfyui_h3.h3.request.shot_list")
    began, runs, slowest = time.process_time(), 0, 0.0

    def run(data: bytes) -> None:
        nonlocal runs, slowest
        start = time.process_time()
        if start - began > options.cpu_seconds:
            print(
                f"{runs:,} inputs in {start - began:.0f} s of CPU; the slowest took {slowest:.2f} s.",
                flush=True,
            )
            os._exit(0)  # libFuzzer counts only the clock's time, and takes any other exit for a crash
        check(folder, *unpacked(data))
        runs, slowest = runs + 1, max(slowest, time.process_time() - start)
        if slowest > MOST_CPU_SECONDS:
            raise TimeoutError(f"This input took {slowest:.1f} s of CPU time.")

    limits = "-max_len=512", "-len_control=0", f"-rss_limit_mb={MOST_MIB}", f"-timeout={HANG_SECONDS}"
    favour_quick = "-entropic_scale_per_exec_time=1"
    atheris.Setup([sys.argv[0], *_write_start(folder), *limits, favour_quick, *flags], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
