"""Which file is which, where it is, and whether its partition suits the shot."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.cli import main
from comfyui_h3.h3.weights import partition
from comfyui_h3.h3.weights.detection import kind_of
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.kinds import Kind
from comfyui_h3.h3.weights.opening import open_dit, open_text_encoder
from comfyui_h3.h3.weights.partition import Partition, check_partition, tell_partition
from comfyui_h3.harness.pictures import picture
from support import model_files as files
from support.command import h3, refusal


def copied(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, target)


def test_kinds_come_from_tensors_not_names(models, original, tiny, tmp_path):
    singles = {
        files.DIT: Kind.DIT,
        files.QWEN: Kind.TEXT_ENCODER,
        files.VIDEO_VAE: Kind.VIDEO_VAE,
        files.AUDIO_VAE: Kind.AUDIO_VAE,
    }
    for name, kind in singles.items():
        assert kind_of(copied(models / name, tmp_path / "flux.safetensors")) is kind
    shards = sorted(original.glob("FL2VA/transformer/*.safetensors"))
    assert [kind_of(shard) for shard in shards] == [Kind.DIT, None]
    assert open_dit(shards[1]).weights.path == shards[1].parent
    assert [kind_of(path) for path in (tiny / "vae", original / "FL2VA/video_vae")] == [Kind.VIDEO_VAE] * 2
    assert {kind_of(path) for path in (tiny, original, original / "Ref2VA", models)} == {Kind.FOLDER}
    assert {kind_of(path) for path in (tiny / "tokenizer", tiny / "model_index.json", tmp_path / "absent")} == {
        None
    }


def test_references_pick_ref2va_in_every_layout(models, original, tiny):
    for references, wanted in (False, Partition.FL2VA), (True, Partition.REF2VA):
        parts = [CheckpointFolder(root).dit(references) for root in (tiny, original, models)]
        assert {part.partition.known for part in parts} == {wanted}
        expected = files.read(models / (files.REFERENCE_DIT if references else files.DIT))[0]
        assert all(
            torch.equal(part.weights.read("condition_proj.bias"), expected["condition_proj.bias"])
            for part in parts
        )


def test_the_command_line_guards_the_partition(original, tmp_path):
    picture(64, 64).save(tmp_path / "cat.png")
    request = [
        "generate",
        "--prompt=A cat.",
        "--width=64",
        "--height=32",
        "--steps=1",
        "-o",
        tmp_path / "out.png",
    ]
    message = refusal(*request, "--model", original / "FL2VA", "--reference", tmp_path / "cat.png")
    assert "is FL2VA" in message and "needs Ref2VA" in message and "--allow-hybrid" in message
    assert "without references needs FL2VA" in refusal(*request, "--model", original / "Ref2VA")
    assert not (tmp_path / "out.png").exists()
    assert "as a hybrid" in h3(*request, "--model", original / "Ref2VA", "--allow-hybrid")["notes"][0]


def test_a_pruned_file_is_told_by_its_table(models, tmp_path, monkeypatch):
    path = files.rewrite(models / files.DIT, tmp_path / "renamed.safetensors", files.pruned)
    assert "may be FL2VA or Ref2VA" in check_partition(open_dit(path).partition, True)[0]
    stored = open_dit(path).weights.files.tensors["adaln_t_table"]
    digest = hashlib.sha256(path.read_bytes()[stored.offset :][:32_800]).hexdigest()
    monkeypatch.setitem(partition.TABLE_HASHES, digest, Partition.REF2VA)
    assert check_partition(open_dit(path).partition, True) == []
    loaded = open_dit(path).load(torch.device("cpu"), torch.bfloat16)
    with pytest.raises(H3Error, match="its time table says Ref2VA"):
        check_partition(tell_partition(table=loaded.adaln_t_table), False)

    signs = open_dit(path.rename(tmp_path / "H3_FL2VA.safetensors")).partition
    for references in True, False:
        assert "its time table says Ref2VA, its name says FL2VA" in check_partition(signs, references)[0]


@pytest.mark.parametrize(
    ("folders", "known"),
    [
        (["Ref2VA/transformer"], Partition.REF2VA),
        (["my-ref2va-copy/transformer"], None),
        (["my-ref2va-copy/transformer", "my-ref2va-copy/transformer_ref"], Partition.FL2VA),
        (["h3/dit"], None),
    ],
)
def test_folders_without_a_model_index(tmp_path, folders, known):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    assert tell_partition(tmp_path / folders[0]).known is known


def test_fastvideos_metadata_is_a_sign():
    assert tell_partition(metadata={"source": "transformer_ref"}).known is Partition.REF2VA


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_extra_model_paths(models, tmp_path, monkeypatch, encoding):
    root = tmp_path / "ComfyUI/models"
    root.mkdir(parents=True)
    dit = copied(models / files.DIT, tmp_path / "大 disk/dits/sub/a.safetensors")
    vae = copied(models / files.VIDEO_VAE, tmp_path / "ComfyUI/more/b.safetensors")
    copied(models / files.VIDEO_VAE, root / "vae/b.safetensors")
    monkeypatch.setenv("DISKS", str(tmp_path))
    text = "empty:\nbig:\n  base_path: $DISKS/大 disk\n  unet: |\n    none\n    dits\n"
    text += "own:\n  is_default: true\n  vae: more\n"
    (root.parent / "extra_model_paths.yaml").write_text(text, encoding, newline="\r\n")
    folder = CheckpointFolder(root)
    assert (folder.dit().weights.path, folder.video_vae().weights.path) == (dit, vae)


def test_a_damaged_extra_model_paths_is_named(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "extra_model_paths.yaml").write_text("a:\n\tvae: x\n")
    with pytest.raises(H3Error, match=r"extra_model_paths\.yaml at line 2"):
        CheckpointFolder(tmp_path / "models").video_vae()


def test_two_fitting_files_need_a_choice(models, tmp_path):
    for name in "fl2va_a", "fl2va_b", "ref2va":
        copied(models / files.DIT, tmp_path / f"diffusion_models/h3/{name}.safetensors")
    with pytest.raises(H3Error, match=r"h3/fl2va_a.safetensors, h3/fl2va_b.safetensors\. Pick one with --dit"):
        CheckpointFolder(tmp_path).dit()
    name = Path("h3/fl2va_b.safetensors")
    assert CheckpointFolder(tmp_path, {Kind.DIT: name}).dit().weights.path.name == name.name
    with pytest.raises(H3Error, match=r"--dit names absent\.safetensors"):
        CheckpointFolder(tmp_path, {Kind.DIT: Path("absent.safetensors")}).dit()


def test_a_single_file_borrows_the_vocabulary_of_the_comfyui_around_it(models, tmp_path):
    path = copied(models / files.QWEN, tmp_path / "ComfyUI/models/text_encoders/qwen.safetensors")
    with pytest.raises(H3Error, match="--tokenizer"):
        open_text_encoder(path)
    assert "no tokenizer" in h3("inspect", path)["problems"][0]
    shutil.copytree(models / files.TOKENIZER, tmp_path / "ComfyUI/comfy/text_encoders/qwen25_tokenizer")
    assert len(CheckpointFolder(tmp_path / "ComfyUI/models").text_encoder().processor.text_ids("<d>hi")) == 3


def test_another_models_tokenizer_is_refused(models, shared):
    with pytest.raises(H3Error, match=r"does not fit .* the id 151669"):
        open_text_encoder(models / files.QWEN, shared / "tokenizer")


def test_inspect_lists_a_folders_problems(original, tmp_path, capsys):
    root = shutil.copytree(
        original / "Ref2VA", tmp_path / "h3", ignore=shutil.ignore_patterns("*00002-of*", "text_encoder")
    )
    report = h3("inspect", root)
    assert (report["kind"], report["layout"]) == ("folder", "original")
    assert [part["kind"] for part in report["parts"]] == ["video_vae", "audio_vae"]
    assert "00002-of-00002.safetensors is missing" in report["problems"][0]
    assert "no text_encoder/ folder" in report["problems"][1]
    assert main(["inspect", str(root)]) == 0
    assert f"problem: {report['problems'][0]}" in capsys.readouterr().out
