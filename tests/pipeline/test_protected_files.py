"""No result replaces a file of the model, or one that it was made from."""

import shutil
from pathlib import Path

import pytest

from comfyui_h3 import H3Error, H3Pipeline, Trim
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture
from support import model_files as files
from support.command import refusal
from support.embeddings import write_embedding
from support.links import make_link

STILL = {"width": 32, "height": 32, "num_frames": 5, "steps": 1}


@pytest.fixture(scope="module")
def root(models, tmp_path_factory):
    root = shutil.copytree(models, tmp_path_factory.mktemp("comfy") / "models")
    (root / "loras").mkdir()
    shutil.copy(root / files.AUDIO_VAE, root / "loras/turbo.safetensors")
    write_embedding(root / "embeddings/fire.safetensors")
    write_embedding(root.parent / "elsewhere/other.safetensors")
    (root / "vae/cut.safetensors").write_bytes(b"\0" * 5)
    (root.parent / "extra_model_paths.yaml").write_text("other:\n  loras: elsewhere\n")
    return root


@pytest.fixture(scope="module")
def clip(root):
    return H3Pipeline.from_pretrained(root, resume=False).generate("A kite.", **STILL)


@pytest.mark.parametrize(
    "name",
    [
        files.DIT,
        files.REFERENCE_DIT,
        files.QWEN,
        f"{files.TOKENIZER}/vocab.json",
        f"vae/../{files.VIDEO_VAE}",
        "vae/cut.safetensors",
        "loras/turbo.safetensors",
        "embeddings/fire.safetensors",
        "../elsewhere/other.safetensors",
        "../extra_model_paths.yaml",
    ],
)
def test_latents_never_replace_one(root, clip, tmp_path, monkeypatch, name):
    before = (root / name).read_bytes()
    monkeypatch.delattr(TextEncoder, "encode_group")  # it is refused before any work
    command = ["generate", "--model", root, "--prompt=A kite.", "-o", tmp_path / "out.mp4"]
    assert "overwrite" in refusal(*command, "--lora=turbo.safetensors", "--save-latents", root / name)
    with pytest.raises(H3Error, match="overwrite"):
        clip.save_latents(root / name)
    assert (root / name).read_bytes() == before


def test_a_checkpoints_configs_and_shards(tiny, tmp_path):
    root = shutil.copytree(tiny, tmp_path / "checkpoint")
    command = ["generate", "--model", root, "--prompt=A kite.", "-o", tmp_path / "out.mp4", "--save-latents"]
    assert "overwrite" in refusal(*command, root / "transformer/config.json")
    assert "overwrite" in refusal(*command, next((root / "transformer").glob("*.safetensors")))
    assert "as a shard" in refusal(*command, root / "vae/new.safetensors")


@pytest.mark.parametrize("link", [make_link, Path.hardlink_to], ids=["symbolic", "hard"])
def test_weights_under_a_clips_name(root, clip, tmp_path, link):
    link(tmp_path / "link.mp4", root / files.DIT)
    with pytest.raises(H3Error, match="overwrite"):
        clip.save(tmp_path / "link.mp4")


def test_earlier_results_in_the_model_folder_can_be_replaced(root, clip):
    for _ in range(2):
        clip.save_latents(root / "kite.safetensors")
        clip.save(root / "kite.png")
    assert H3Pipeline.from_pretrained(root).load(root / "kite.safetensors").num_frames == 5


@pytest.mark.parametrize("work", ["edit", "extend"])
def test_the_video_that_is_edited_or_extended(tiny, tmp_path, monkeypatch, work):
    monkeypatch.chdir(tmp_path)
    before = write_video(source := tmp_path / "v.mp4", footage(5, 32, 32)).read_bytes()
    picture(32, 32).convert("L").save("f_2.png")
    size = STILL | {"num_frames": 22, "allow_untrained_length": True}
    pipe = H3Pipeline.from_pretrained(tiny, resume=False)
    given = {"mask": "f_2.png"} if work == "edit" else {"guides": [(Trim("f_2.png", 0), -1)]}
    clip = getattr(pipe, work)("v.mp4", "A kite.", **size, **given)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    saves = [(clip.save, "../v.mp4"), (clip.save_latents, source), (clip.save, "../f_2.png")]
    saves += [(clip.save, "../f_%d.png"), (clip.save_latents, "../f_2.png")]
    if work == "extend":  # which names the video no more, and still reads it
        saves.append((pipe.extend(clip, "A boat.", **size, overlap=5).save, source))
    for save, name in saves:
        with pytest.raises(H3Error, match="overwrite"):
            save(name)
    assert source.read_bytes() == before
    clip.save("v.mp4")


def test_what_an_earlier_clip_was_made_from(tiny, tmp_path):
    before = write_sound(song := tmp_path / "song.wav", tone(2)).read_bytes()
    size = STILL | {"num_frames": 22, "allow_untrained_length": True}
    pipe = H3Pipeline.from_pretrained(tiny, resume=False)
    first = pipe.generate("A kite.", **size, soundtrack=song)
    for later in (
        pipe.extend(first, "A kite.", **size, cut=True),
        pipe.redo(first, 1, steps=1),
        pipe.refine(first, scale=1, steps=1),
        pipe.edit(first, "A kite.", **size, keep="sound"),
        first.joined(first).only_clip(2),
    ):
        with pytest.raises(H3Error, match="overwrite"):
            later.save(song)
    assert song.read_bytes() == before
    later.save(tmp_path / "other.wav")


def test_the_frames_of_a_mask(tiny, tmp_path):
    source, masks = write_video(tmp_path / "v.mp4", footage(5, 32, 32)), tmp_path / "masks"
    masks.mkdir()
    for number in range(5):
        picture(32, 32).convert("L").save(masks / f"{number}.png")
    size = STILL | {"num_frames": 22, "allow_untrained_length": True}
    clip = H3Pipeline.from_pretrained(tiny, resume=False).edit(source, "A kite.", **size, mask=masks)
    with pytest.raises(H3Error, match="overwrite"):
        clip.save(masks / "0.png")
    command = "edit", source, "--model", tiny, "--prompt=A kite.", "--mask", masks / "%d.png"
    assert "overwrite" in refusal(*command, "-o", masks / "%d.png")
