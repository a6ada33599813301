"""benchmarks/gpu.py and its pack, rehearsed without a card."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from comfyui_h3.h3.models.dit import block as dit_block
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.harness import gpu_pack, gpu_report, production
from comfyui_h3.harness.contenders import block_flops
from comfyui_h3.harness.meter import measure
from support.kitchen import needs_newest

ABSENT = ["av", "diffusers", "matplotlib", "comfy_cli", "xdist"]


@pytest.mark.slow
@needs_newest
def test_the_pack_runs_by_itself_without_peers_or_development_packages(tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "kitchen.whl", "w") as stand_in:
        stand_in.writestr("comfy_kitchen/backends/hip/_C.abi3.so", "for AMD cards")
        stand_in.writestr("sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    gpu_pack.write_pack(pack := tmp_path / "a folder" / "h3-gpu.pyz", wheel)
    assert not [name for name in zipfile.ZipFile(pack).namelist() if "hip" in Path(name).parts]

    quiet = {"COMFYUI_PATH": "", "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, pack, "--device", "cpu"]
    done = subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "h3-gpu-report.md").read_text(encoding="utf-8")
    assert "Peers: none found" in report and "Nothing failed" in report and " passed" in report
    assert "with 6 at low resolution | " in report
    assert report.count("In use: ") == 3 and report.count("| 22 | ") >= 9


def test_it_fails_on_a_wrong_kernel_and_keeps_to_its_time(monkeypatch, tmp_path):
    def parity_then_no_time(bench, peers):
        yield from parity_table(bench, peers)
        bench.deadline = 0

    parity_table = gpu_report.gpu_blocks.parity_table
    monkeypatch.setattr(gpu_report.gpu_blocks, "parity_table", parity_then_no_time)
    monkeypatch.setattr(gpu_report, "_find_peers", lambda bench: [])
    monkeypatch.setattr(gpu_report, "TESTS", tmp_path / "absent")
    monkeypatch.setattr(dit_block, "fuses_rotation", lambda *_: True)
    monkeypatch.setattr(dit_block, "norm_and_rotate_", lambda *_: None)
    assert gpu_report.main(["--device", "cpu", "--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    timed = report.partition("## Exact attention")[2].splitlines()
    cases = [line for line in timed if line.startswith("| ") and "H3 Pack" in line]
    assert (
        "FAILED: H3 Pack is" in report and len(cases) > 6 and all("left out for time" in line for line in cases)
    )


def test_a_blocks_flops_are_the_counted_ones():
    with torch.device("meta"):
        block, x = dit_block.Block(production.DIT.block, torch.nn, torch.float32), torch.empty(999, 5376)
    counted = measure(lambda: block([x], [dit_block.Chunk(slice(None), 0)], Runtime()))
    assert block_flops(production.DIT, len(x)) == counted.flops
