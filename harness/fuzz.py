"""Coverage-guided fuzzing of a model file's header, through `h3 inspect`. It needs atheris, on Linux.

    python -m harness.fuzz gguf|safetensors [--seconds 600] [--folder DIR]

Anything but an `H3Error` is a finding, and so is an input that passes a cap on time or memory.
"""

import argparse
import json
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

INPUT_SECONDS = 5  # of CPU time
INPUT_MEGABYTES = 512  # resident, beyond what the seeds took
ADDRESS_MEGABYTES = 2048  # which also catches memory that is asked for and never touched
INPUT_BYTES = 1 << 18
FILE_BYTES = 1 << 24
SMALL_TENSORS, SMALL_BYTES = 16, 1 << 16


class TooSlow(BaseException):
    """The end of an input's time. No handler in the pack can take it for a damaged file."""


def inspect(path, data):
    """Does what `h3 inspect` does with a file that starts with `data`, and then reads its small tensors."""
    from comfyui_h3.h3.base.reporting import H3Error
    from comfyui_h3.h3.weights.inspection import describe
    from comfyui_h3.h3.weights.tensor_files import open_file

    path.unlink(missing_ok=True)  # ext4 waits for the disk when a file is rewritten
    path.write_bytes(data)
    if len(data) % 16 != 15:  # one in 16 stays cut short, and one is read per head
        os.truncate(path, FILE_BYTES)
    report = None
    with suppress(H3Error):
        report = json.dumps(describe(path, "per-head" if len(data) % 16 == 14 else None), allow_nan=False)
    with suppress(H3Error):
        small = [stored for stored in open_file(path).tensors.values() if stored.size <= SMALL_BYTES]
        for stored in small[:SMALL_TENSORS]:
            assert stored.read().shape == stored.meta().shape
    return report


class Target:
    """The function that atheris calls. It keeps the first input to fail at each place, and goes on."""

    def __init__(self, path, seconds):
        self.path, self.end = path, time.process_time() + seconds
        self.runs, self.slowest, self.findings = 0, 0.0, set()
        signal.signal(signal.SIGPROF, self._stop)

    def __call__(self, data):
        start = time.process_time()
        if start > self.end:
            print(f"{self.runs} inputs, the slowest in {self.slowest:.2f} s: {len(self.findings)} findings.")
            sys.stdout.flush()
            os._exit(bool(self.findings))  # libFuzzer counts only wall-clock time, and never returns
        signal.setitimer(signal.ITIMER_PROF, INPUT_SECONDS)
        try:
            inspect(self.path, data)
        except (Exception, TooSlow) as error:
            self._keep(error, data)
        signal.setitimer(signal.ITIMER_PROF, 0)
        self.runs += 1
        self.slowest = max(self.slowest, time.process_time() - start)

    def _stop(self, *_):
        raise TooSlow

    def _keep(self, error, data):
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "/h3/" in frame.filename]
        place = "-".join([type(error).__name__, *(f"{frame.name}-{frame.lineno}" for frame in ours[-1:])])
        if place not in self.findings:
            self.findings.add(place)
            self.path.with_name(f"finding-{place}").write_bytes(data)
            traceback.print_exception(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("format", choices=["gguf", "safetensors"])
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time")
    parser.add_argument("--folder", type=Path, help="keeps the corpus and the findings")
    options = parser.parse_args()
    folder = options.folder or Path(tempfile.mkdtemp(prefix="h3-fuzz-"))
    corpus, path = folder / "corpus", folder / f"input.{options.format}"
    corpus.mkdir(parents=True, exist_ok=True)
    print(f"The corpus and any findings go to {folder}.", flush=True)
    sys.path.insert(0, str(Path(__file__).absolute().parents[2]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}

    import atheris
    import psutil

    with atheris.instrument_imports(include=["comfyui_h3"], exclude=["comfyui_h3.harness"]):
        import comfyui_h3.h3.weights.inspection  # noqa: F401
    from comfyui_h3.harness.fuzz_headers import FORMATS, changed, parsed, seeds

    sound = seeds(folder, options.format)
    for name, header in sound.items():
        data = FORMATS[options.format](header)
        data += bytes(-len(data) % 16)
        assert inspect(path, data), f"the seed {name} is refused"
        (corpus / name).write_bytes(data)

    def mutate(data, most_bytes, seed):
        """Mostly changes an entry and keeps the file sound around it, which changes to bytes seldom do."""
        rng = random.Random(seed)
        header, draw = None, rng.random()
        if draw < 0.25:  # libFuzzer favours small inputs, and would seldom come back to a whole network
            header = rng.choice(list(sound.values()))
        elif draw < 0.65:
            header = parsed(path, data)
        if header is None:
            return atheris.Mutate(data, most_bytes)
        return FORMATS[options.format](changed(header, rng))[:most_bytes]

    memory = psutil.Process().memory_info()
    resource.setrlimit(resource.RLIMIT_AS, (memory.vms + (ADDRESS_MEGABYTES << 20),) * 2)
    flags = {
        "max_len": INPUT_BYTES,
        "rss_limit_mb": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10) + INPUT_MEGABYTES,
        "timeout": 300,  # of wall-clock time, for a loop that never comes back to Python
        "entropic_scale_per_exec_time": 1,
        "artifact_prefix": f"{folder}/finding-",
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, Target(path, options.seconds), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
