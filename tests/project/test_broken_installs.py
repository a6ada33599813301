"""A package that does not fit the others is named, and the user's files are not blamed."""

import os
import subprocess
import sys

import pytest

TOO_NEW = {"tokenizers-99.0.dist-info/METADATA": "Name: tokenizers\nVersion: 99.0\n"}
FOR_ANOTHER_TORCH = {
    "torchvision/__init__.py": "raise RuntimeError('operator torchvision::nms does not exist')"
}
NO_LIBRARY = {"tokenizers/__init__.py": "raise ImportError('DLL load failed')"}
GENERATE = "generate --model {tiny} --prompt A. --width 32 --height 32 --frames 5 -o a.png"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "command", "package", "cause"),
    [
        (TOO_NEW, GENERATE, "transformers", "found tokenizers==99.0"),
        (TOO_NEW, "tiny new", "transformers", "found tokenizers==99.0"),
        (FOR_ANOTHER_TORCH, GENERATE, "torchvision", "torchvision::nms"),
        (NO_LIBRARY, GENERATE, "tokenizers", "DLL load failed"),
    ],
    ids=["too new", "too new for the tiny model", "for another PyTorch", "no library"],
)
def test_a_broken_install_is_named(tiny, tmp_path, files, command, package, cause):
    for name, text in files.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True)
        (tmp_path / "site" / name).write_text(text)
    words = [word.format(tiny=tiny) for word in command.split()]
    path = os.pathsep.join([str(tmp_path / "site"), os.environ["PYTHONPATH"]])
    ended = subprocess.run(
        [sys.executable, "-m", "comfyui_h3", *words],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 2, ended.stderr
    assert f"This Python's {package} is broken" in ended.stderr and cause in ended.stderr
