"""The doctor on simulated cards: from an empty models folder to files that our loader takes and places."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import comfyui_h3
from comfyui_h3 import doctor
from comfyui_h3.h3.base import memory
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.models.working_memory import latent_decode_bytes
from comfyui_h3.h3.pipeline.doctor import hardware, kernels
from comfyui_h3.h3.pipeline.doctor.packages import check_packages
from comfyui_h3.h3.weights import downloads
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.residency import streamed_blocks, streamed_layers, weight_budget
from comfyui_h3.harness import production
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card
from comfyui_h3.harness.sparse_files import DEFAULT_SET, read_manifest, write_sparse
from support.kitchen import needs_newest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)
GB = 10**9
MANIFESTS = {Path(relative).name: manifest for manifest, relative in DEFAULT_SET.items()}


@pytest.fixture(autouse=True)
def _a_roomy_machine(monkeypatch):
    monkeypatch.setattr(memory, "_free_ram", lambda: 40 * GB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100 * GB))
    list(check_packages())  # transformers cannot be imported under the card


def on_card(*model):
    return doctor(*model, device="cuda:0", callback=lambda event: None)


def wrong(report):
    return [finding for finding in report.findings if finding.status != "ok"]


def follow(report, models, shared):
    """Puts a stand-in for each needed file where its command would put the file at its address."""
    for command in report.commands(needed=True):
        *_, flag, target, url = shlex.split(command)
        assert flag == "-o" and command in str(report)
        name = url.rpartition("/")[2]
        if name in MANIFESTS:
            write_sparse(read_manifest(shared, MANIFESTS[name]), models / target)
        else:
            (models / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(shared / "tokenizer" / name, models / target)


@needs_newest
@pytest.mark.slow
@pytest.mark.parametrize(("gigabytes", "capability"), [(8, (7, 5)), (12, (8, 6)), (16, (12, 0)), (24, (8, 9))])
def test_an_empty_folder_leads_to_files_that_load_and_fit(shared, tmp_path, gigabytes, capability):
    with simulated_card(gigabytes, capability) as card:
        report = on_card(tmp_path)
        assert card.tally.calls["sage_sdpa"] > 3 and report.figures["timing"]["is_full_size"]
    assert [finding.text for finding in wrong(report)] == ["Files that H3 needs are missing: 7."]
    timed = report.figures["timing"]
    assert timed["step_seconds"] == pytest.approx(50 * timed["seconds"], rel=0.01)
    assert "Community License" in str(report) and "40.1 GB in all" in str(report)

    follow(report, tmp_path, shared)
    for file in (wanted.file for wanted in report.downloads if wanted.is_needed):
        assert (tmp_path / file.target).stat().st_size == pytest.approx(file.size, rel=1e-4)
    folder = CheckpointFolder(tmp_path)
    dit, vae, _, _ = folder.dit(), folder.video_vae(), folder.audio_vae(), folder.text_encoder()
    assert dit.config == hardware.H3
    dtype = torch.bfloat16 if capability >= (8, 0) else torch.float32
    with simulated_card(gigabytes, capability):
        budget = weight_budget(dit, hardware.USUAL_ROWS, CUDA, dtype, hardware.TEXT_ROWS)
    resident = 50 - streamed_blocks(streamed_layers(dit, dtype, budget))
    assert resident > 0 and report.figures["blocks"]["on_device"] == pytest.approx(resident, abs=1)
    decoding = latent_decode_bytes(vae.config.decoder, production.CLIP.video_latent, *[torch.float16] * 2)
    assert vae.size(CUDA, "encoder") + decoding + memory.SPARE_BYTES < gigabytes * GB


@needs_newest
@pytest.mark.slow
def test_with_those_files_the_smallest_card_runs_the_forward(shared, tmp_path):
    follow(doctor(tmp_path), tmp_path, shared)
    CheckpointFolder(tmp_path).text_encoder()  # which imports more of transformers
    with simulated_card(8) as card:
        report = on_card(tmp_path)
        assert card.tally.calls["rms_rope"] > 50 * 7
    # This card has no numbers, so the doctor is right to doubt the weights.
    assert [finding.check for finding in wrong(report)] == ["forward"], str(report)
    assert "only zeros" in str(report)
    assert report.commands(needed=True) == []


@needs_newest
@pytest.mark.slow
def test_a_failed_trial_and_an_old_cuda_are_problems_and_a_healthy_card_has_none(monkeypatch):
    def broken(*_):
        raise OSError(r"C:\Users\Ada Lovelace\venv\_C.pyd: no kernel image")

    with simulated_card(12):
        assert on_card().healthy
    with simulated_card(12), monkeypatch.context() as patch:
        patch.setattr("comfy_kitchen.int8_attention", broken)
        report = on_card()
    (problem,) = (finding for finding in report.findings if finding.status == "problem")
    assert "int8_attention" in problem.text and "no kernel image" in problem.text and "driver" in problem.remedy
    assert "Lovelace" not in str(report.to_json()) and report.figures["timing"]["int8_seconds"] is None
    with simulated_card(12), monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "12.8")
        assert "the fast kernels need CUDA 13" in hardware.check_pytorch(CUDA).line


@needs_newest
def test_every_trial_in_the_source_is_run():
    sources = [path.read_text("utf-8") for path in (Path(comfyui_h3.__file__).parent / "h3").rglob("*.py")]
    declared = set(re.findall(r'@trial\("(.+?)"', "".join(sources)))
    with simulated_card(16, (12, 0)):
        assert set(kernels.try_kernels(CUDA, torch.bfloat16).values()) == {None}
        assert {name for name, *_ in kitchen._verdicts} == declared


@pytest.mark.kitchen
def test_a_comfy_kitchen_that_is_missing_or_old_is_one_finding_with_its_command():
    with simulated_card(16):
        findings = list(kernels.check_kernels(kernels.try_kernels(CUDA, torch.bfloat16)))
    expected = {None: ["problem"], kitchen.NEWEST: []}.get(kitchen.version(), ["warning"])
    faults = [finding for finding in findings if finding.status != "ok"]
    assert [finding.status for finding in faults] == expected, findings
    assert all(finding.commands == ("python -m pip install -U comfy-kitchen",) for finding in faults)


def test_little_ram_and_a_tiny_card_get_warnings(monkeypatch):
    def warnings(gigabytes):
        with simulated_card(gigabytes):
            findings = hardware.check_room(hardware.room_for(None, CUDA, torch.bfloat16))
        return " ".join(finding.line for finding in findings if finding.status == "warning")

    assert warnings(8) == "" and "too little free memory" in warnings(4)
    monkeypatch.setattr(memory, "_free_ram", lambda: 10 * GB)
    assert "read from its file" in warnings(8) and warnings(24) == ""


@pytest.mark.skipif(shutil.which("curl") is None, reason="needs curl")
def test_the_command_lands_its_file_and_goes_on_with_a_cut_one(tmp_path):
    (source := tmp_path / "published.safetensors").write_bytes(bytes(range(256)))
    (models := tmp_path / "my models").mkdir()
    file = downloads.Download("text_encoders/below", source.as_uri())
    subprocess.run(file.command, shell=True, cwd=models, check=True, capture_output=True)
    assert (models / file.target).read_bytes() == source.read_bytes()
    (models / file.target).write_bytes(b"begun")
    subprocess.run(file.command, shell=True, cwd=models, check=True, capture_output=True)
    assert (models / file.target).read_bytes() == b"begun" + source.read_bytes()[5:]
