"""Packs this checkout and comfy-kitchen into one file, for a GPU machine that has PyTorch and no network.

There, `python h3-gpu.pyz` does all that `python benchmarks/gpu.py` does, and takes the same flags.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

CHECKOUT = Path(__file__).absolute().parents[1]
KITCHEN = "0.2.44"
_PARTS = "h3/**/*.py", "benchmarks/gpu.py", "harness/*.py", "tests/**/*.py", "__init__.py", "pyproject.toml"
_FOR_AMD = "comfy_kitchen/backends/hip/_C*"  # three quarters of the wheel
_MAIN = """import os, subprocess, sys, tempfile, zipfile

with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[0]) as pack:
    pack.extractall(folder)
    paths = filter(None, [os.path.join(folder, "packages"), os.environ.get("PYTHONPATH")])
    command = [sys.executable, os.path.join(folder, "checkout", "benchmarks", "gpu.py"), *sys.argv[1:]]
    status = subprocess.call(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
sys.exit(status)
"""


def download_kitchen(folder: Path, python: str, platform: str) -> Path:
    target = [f"--python-version={python}", f"--platform={platform}", "--only-binary=:all:", "--no-deps"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", *target, f"--dest={folder}"]
    subprocess.run([*command, f"comfy-kitchen=={KITCHEN}"], check=True)
    (wheel,) = folder.glob("*.whl")
    if wheel.name.endswith("none-any.whl"):
        sys.exit(f"comfy-kitchen {KITCHEN} has no kernels for Python {python} on {platform}.")
    return wheel


def write_pack(path: Path, wheel: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as pack, zipfile.ZipFile(wheel) as kitchen:
        pack.writestr("__main__.py", _MAIN, zipfile.ZIP_STORED)  # Python runs no LZMA by itself
        for file in sorted(file for pattern in _PARTS for file in CHECKOUT.glob(pattern)):
            pack.write(file, f"checkout/{file.relative_to(CHECKOUT).as_posix()}")
        for name in kitchen.namelist():
            if not fnmatch(name, _FOR_AMD):
                pack.writestr(f"packages/{name}", kitchen.read(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=CHECKOUT / "dist" / "h3-gpu.pyz")
    parser.add_argument("--python", default="3.12", help="that machine's; default %(default)s")
    parser.add_argument("--platform", default="manylinux_2_28_x86_64", help="or win_amd64; default %(default)s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_pack(options.output, download_kitchen(Path(folder), options.python, options.platform))
    size = options.output.stat().st_size / 2**20
    print(f"Wrote {options.output}, {size:.0f} MiB. On the GPU machine: python {options.output.name}")


if __name__ == "__main__":
    main()
