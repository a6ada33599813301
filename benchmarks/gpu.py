"""H3 Pack on your GPU: `python benchmarks/gpu.py`, with ComfyUI's own Python. It needs no weights.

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
