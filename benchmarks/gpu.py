"""H3 Pack on your GPU: `python benchmarks/gpu.py`, with ComfyUI's own Python. It needs no weights.

It runs the tests that need a card, and checks a production-width block, the text encoder, the video encoder,
the int8 decoder, the upscaler and widened weights against plain arithmetic. A block may miss float32 by 0.03
of the result's length. It times each of those in every way that it can run, each attention kernel and each
chunking. A whole step of 50 blocks with a LoRA, tuned as on the command line, is timed on the whole card beside
stock's calls, whose blocks are all resident and already merged, and then capped at 12 and 16 GiB. Low
resolution first is timed against eight times stock's step.

A case that should end after the seventh minute is left out. A card without bfloat16 runs in float32. Without a
card, `--device cpu` or `--device simulated` rehearses it.

This file only makes the clone importable, whatever its folder is called. `gpu_report` does the work.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location(
        "comfyui_h3", Path(__file__).absolute().parents[1] / "__init__.py"
    )
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if sys.argv[1:2] == ["--pytest"]:  # the report runs the tests through here
        sys.exit(importlib.import_module("pytest").main(sys.argv[2:]))
    sys.exit(importlib.import_module("comfyui_h3.harness.gpu_report").main())
