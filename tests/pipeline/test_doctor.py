"""The doctor on a CPU: what it finds in packages and files, and what its report keeps to itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from comfyui_h3 import doctor
from comfyui_h3.h3.cli import main
from comfyui_h3.h3.models import kitchen
from comfyui_h3.h3.pipeline.doctor import kernels, timing
from comfyui_h3.h3.pipeline.doctor.privacy import impersonal
from comfyui_h3.h3.weights import downloads
from comfyui_h3.h3.weights.kinds import Kind
from support import model_files as files
from support.command import h3, refusal
from support.kitchen import needs_kitchen, use_kernels

TIME_BLOCK = timing.time_block


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(timing, "time_block", lambda *_: timing.BlockTime(False, 0.1, None, 1e4))


@pytest.fixture
def own_models(models, tmp_path, monkeypatch):
    """The tiny files in the home folder of a user, below a folder that is named for her client."""
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "Ada Lovelace"))
    monkeypatch.setenv("LOGNAME", "ada")
    return shutil.copytree(models, tmp_path / "Ada Lovelace" / "Babbage (secret)" / "models")


def wrong(report, check):
    return [finding for finding in report.findings if finding.check == check and finding.status != "ok"]


def test_whole_files_are_usable_and_run_and_a_block_is_timed(models, monkeypatch):
    monkeypatch.setattr(timing, "time_block", TIME_BLOCK)
    result = h3("doctor", "--model", models)
    by_check = {finding["check"]: finding for finding in result["findings"]}
    assert by_check["forward"]["status"] == "ok" and "fl2va_tiny" in by_check["forward"]["text"]
    assert result["report"].count("is usable.") == 5
    assert [file["folder"] for file in result["downloads"]] == ["loras", "latent_upscale_models", "vae_approx"]
    assert not any(file["needed"] for file in result["downloads"])
    assert result["timing"]["step_seconds"] > 1e5 * result["timing"]["seconds"] > 0
    assert all(finding["remedy"] for finding in result["findings"] if finding["status"] != "ok")


def test_a_checkpoint_is_checked_and_gets_no_commands_that_would_spoil_it(tiny, tmp_path):
    report = doctor(tiny, dit="transformer_ref")
    assert not wrong(report, "files") and "A small forward of transformer_ref ran" in str(report)
    report = doctor(shutil.copytree(tiny, tmp_path / "cut", ignore=shutil.ignore_patterns("audio_vae")))
    assert "no usable audio VAE" in wrong(report, "files")[0].text and not report.downloads


@pytest.mark.parametrize(
    ("cuda", "words", "has_commands"), [(None, "CPU-only build", True), ("13.0", "finds none", False)]
)
def test_a_cpu_only_pytorch_is_told_from_a_missing_driver(monkeypatch, cuda, words, has_commands):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", None)
    for owner in torch.cuda, torch.accelerator:
        monkeypatch.setattr(owner, "is_available", lambda: False)
    (finding,) = wrong(report := doctor(), "pytorch")
    assert finding.status == "problem" and words in finding.text and not report.healthy
    assert ("download.pytorch.org/whl/cu130" in str(report)) == has_commands


@needs_kitchen
def test_a_missing_comfy_kitchen_is_one_problem(monkeypatch):
    assert not wrong(doctor(), "kitchen")
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    monkeypatch.setattr(kitchen, "version", kitchen.version.__wrapped__)
    report = doctor()
    (finding,) = wrong(report, "kitchen") + wrong(report, "kernels")
    assert finding.status == "problem" and finding.commands == ("python -m pip install -U comfy-kitchen",)


def test_a_kernel_that_gives_another_result_is_a_problem(monkeypatch):
    def problems():
        monkeypatch.setattr(kitchen, "_verdicts", {})
        findings = kernels.check_kernels(kernels.try_kernels(torch.device("cpu"), torch.float32))
        return [finding.text for finding in findings if finding.status == "problem"]

    use_kernels(monkeypatch)
    real = kitchen.obstacle
    monkeypatch.setattr(
        kitchen, "obstacle", lambda on, name, *_, **__: real(on, name) if name == "rms_adaln" else "not here"
    )
    monkeypatch.setattr(kitchen, "unloaded", lambda: None)
    assert problems() == []
    monkeypatch.setattr("comfy_kitchen.rms_adaln", lambda x, *_: x)
    (text,) = problems()
    assert "norm_modulation" in text and "it gave another result" in text


@needs_kitchen
def test_the_product_of_another_format_is_tried_for_those_who_have_such_a_file(own_models):
    assert "float8_e4m3fn_linear" not in doctor(own_models).figures["kernels"]
    files.rewrite(own_models / files.DIT, own_models / files.DIT, files.fp8)
    assert "float8_e4m3fn_linear" in doctor(own_models).figures["kernels"]


def test_a_broken_package_is_reported_in_place_of_a_traceback(monkeypatch, tmp_path):
    (tmp_path / "av.py").write_text("raise ImportError(f'DLL load failed while importing {__file__}')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "av")
    problem, _ = wrong(doctor(), "packages")
    assert (
        problem.text
        == "The package av cannot be imported (ImportError: DLL load failed while importing <path>)."
    )


@pytest.mark.slow
def test_the_command_names_a_package_without_which_it_cannot_even_start(tmp_path):
    (tmp_path / "av.py").write_text("raise ImportError(f'DLL load failed while importing {__file__}')")
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "comfyui_h3", "doctor"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert done.returncode == 2 and b"The package av cannot be imported" in done.stderr
    assert b"Traceback" not in done.stderr and tmp_path.name.encode() not in done.stderr


def test_damaged_and_misplaced_files_have_their_remedies_and_no_paths(own_models, capsys):
    vae, sound = (own_models / downloads.USUAL_PARTS[kind].target for kind in (Kind.VIDEO_VAE, Kind.AUDIO_VAE))
    vae.write_bytes((own_models / files.VIDEO_VAE).read_bytes()[:-100])
    (own_models / files.VIDEO_VAE).unlink()
    (own_models / files.AUDIO_VAE).rename(own_models / "text_encoders" / sound.name)
    (own_models / "diffusion_models/h3_ada_merge.safetensors").write_text("<!DOCTYPE html>")
    assert main(["doctor", "--model", str(own_models)]) == 0
    out, err = capsys.readouterr()
    assert f"Problem: {vae.name} is truncated" in out and downloads.USUAL_PARTS[Kind.VIDEO_VAE].command in out
    assert f"Problem: {sound.name} is in the wrong folder. Move it to models/vae." in out
    assert downloads.USUAL_PARTS[Kind.AUDIO_VAE].url not in out
    assert "Warning: h3_<user>_merge.safetensors is" in out
    for private in "_ada", "Lovelace", "Babbage", str(own_models.parents[2]), sys.prefix:
        assert private not in out + err


@pytest.mark.parametrize(("value", "words"), [(torch.nan, "NaN"), (0, "only zeros")])
def test_weights_that_are_whole_in_size_alone_fail_the_forward(own_models, value, words):
    def spoilt(tensors):
        return tensors | {name: torch.full_like(tensors[name], value) for name in tensors if "_out." in name}

    files.rewrite(own_models / files.DIT, own_models / files.DIT, spoilt)
    (finding,) = wrong(doctor(own_models, callback=lambda event: None), "forward")
    assert words in finding.text


def test_a_check_that_fails_is_quoted_without_its_paths_and_the_others_go_on(own_models, monkeypatch):
    monkeypatch.setattr(timing, "time_block", lambda *_: (own_models / "absent.dll").read_bytes())
    report = doctor(own_models, callback=lambda event: None)
    assert "FileNotFoundError" in wrong(report, "speed")[0].text and "A small forward of" in str(report)
    assert not any(word in json.dumps(report.to_json()) for word in ("Lovelace", "Babbage", "absent"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"Error loading 'C:\Users\Jo O'Neil\My Films (2)\c10.dll'.", "Error loading '<path>'."),
        (r"OSError(2, 'D:\\秘密 项目\\Bob\'s cut.mp4')", "OSError(2, '<path>')"),
        (r"no \\nas\acme films\x.bin", "no <path>"),
        ("off (/opt/acme films/_C.so: undefined symbol)", "off (<path>: undefined symbol)"),
        ("in D:/acme/new film\nsee ../acme/b", "in <path> see <path>"),
        ("at file:///srv/acme/x", "at <path>"),
        ("denied for Comfy on comfy-kitchen", "denied for <user> on comfy-kitchen"),
        ("1.5 GB/s, 12 / 3, models/vae, https://pytorch.org/get-started", None),
    ],
)
def test_paths_of_every_system_are_hidden_whole(monkeypatch, text, expected):
    monkeypatch.setenv("LOGNAME", "comfy")
    assert impersonal(text) == (expected or text)


def test_on_windows_the_commands_hold_nothing_that_a_shell_reads(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    commands = [file.command for file in (*downloads.PUBLISHED.values(), *downloads.TOKENIZER)]
    monkeypatch.undo()
    for command in commands:
        assert command.startswith("curl.exe ") and command.isascii()
        assert not set(command) & set("\"'`$%&|<>^(){}[];,@#!?*\\\n")


def test_a_wrong_folder_is_refused_with_the_right_one(own_models):
    assert "does not exist" in refusal("doctor", "--model", own_models / "absent")
    assert refusal("doctor", "--model", own_models.parent).endswith(f"{Path(own_models)}.")
