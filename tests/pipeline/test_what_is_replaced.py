"""A result replaces only a file that the user named and that is of its kind. Older frames are kept."""

import errno
import shutil
from pathlib import Path

import pytest
from PIL import Image

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.pipeline.deliver.outputs import check_outputs
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture
from support.command import refusal
from support.stand_in_vaes import delivered

OLD, NEW = (Film((Segment(random_latents(seed=seed)),), settings={"seed": seed}) for seed in (1, 2))
OUTPUTS = {".mp4": "video", ".mov": "video", ".mkv": "video", ".webm": "video", ".png": "picture"}
OUTPUTS |= {".wav": "sound", ".flac": "sound"}


@pytest.fixture(scope="module")
def clip(tiny):
    pipe = H3Pipeline.from_pretrained(tiny, resume=False)
    return pipe.generate("A kite.", width=32, height=32, num_frames=5, steps=1)


@pytest.fixture(scope="module")
def samples(clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    clip.save_latents(folder / "a.h3latent")
    picture(32, 32).save(folder / "photo.jpg")
    picture(32, 32).save(folder / "a.png")
    (folder / "list.csv").write_text("prompt\nA kite.")
    write_video(folder / "a.mp4", footage(5, 32, 32))
    write_sound(folder / "a.wav", tone(1))
    (folder / "song.mp3").write_bytes(b"ID3\4" + bytes(200))
    (folder / "old.avi").write_bytes(b"RIFF\0\1\0\0AVI LIST" + bytes(200))
    kinds = {"a.h3latent": "latents", "a.png": "picture", "a.mp4": "video", "a.wav": "sound"}
    return {path: kinds.get(path.name) for path in folder.iterdir()}


def test_latents_replace_only_latents(tiny, clip, samples, tmp_path):
    command = "generate", "--model", tiny, "--prompt=A kite.", "-o", tmp_path / "out.mov", "--save-latents"
    for sample, kind in samples.items():
        path = Path(shutil.copy(sample, tmp_path))
        if kind == "latents":
            clip.save_latents(path)
            continue
        assert "a file that is not a latents file" in refusal(*command, path)
        with pytest.raises(H3Error, match="not a latents file"):
            clip.save_latents(path)
        assert path.read_bytes() == sample.read_bytes()
    assert len(list(tmp_path.iterdir())) == len(samples)


@pytest.mark.parametrize(("suffix", "own"), OUTPUTS.items())
def test_an_output_replaces_only_its_own_kind_whatever_the_name_says(clip, samples, tmp_path, suffix, own):
    path = tmp_path / f"out{suffix}"
    for sample, kind in samples.items():
        shutil.copy(sample, path)
        if kind == own:
            clip.save(path)
            clip.save(path)
        else:
            with pytest.raises(H3Error, match="would overwrite a file that is not"):
                clip.save(path)
        assert (path.read_bytes() != sample.read_bytes()) == (kind == own)


def test_an_empty_file_only_reserves_its_name(clip, tmp_path):
    for save, name in (clip.save, "a.mp4"), (clip.save_latents, "a.h3latent"):
        (tmp_path / name).touch()
        save(tmp_path / name)
        assert (tmp_path / name).stat().st_size


def test_a_file_that_arrives_during_the_render_stays_and_so_does_the_result(tmp_path, monkeypatch):
    def arrives(descriptor):
        (tmp_path / "a.mp4").write_text("mine")

    monkeypatch.setattr("os.fsync", arrives)
    with pytest.raises(H3Error, match=r"not a video.*The result is in"):
        delivered(NEW, tmp_path / "a.mp4")
    (result,) = tmp_path.glob("h3-*.mp4")
    assert (tmp_path / "a.mp4").read_text() == "mine" and b"ftyp" in result.read_bytes()


def test_only_a_png_is_numbered(tmp_path):
    with pytest.raises(H3Error, match=r"only a \.png can be numbered"):
        check_outputs(tmp_path / "shot_%02d.mov")
    check_outputs(tmp_path / "my%20dog.mov")


def frames_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.png")}


@pytest.mark.parametrize("name", ["IMG_0002.png", "IMG_4711.png"])
def test_numbered_frames_never_replace_the_users_photos(tmp_path, name):
    picture(32, 32).save(tmp_path / name)
    photos = frames_in(tmp_path)
    for write in check_outputs, lambda pattern: delivered(NEW, pattern):
        with pytest.raises(H3Error, match=f"also names {name}, which is not a frame that H3 Pack wrote"):
            write(tmp_path / "IMG_%04d.png")
    assert frames_in(tmp_path) == photos


@pytest.mark.parametrize("film", [OLD, Film(OLD.segments)], ids=["with settings", "without"])
def test_an_older_and_longer_set_of_frames_is_kept_whole_in_a_folder(tmp_path, film):
    delivered(film, tmp_path / "f_%03d.png")
    for aside in "h3-replaced", "h3-replaced.2":
        older = frames_in(tmp_path)
        assert str(tmp_path / aside) in delivered(NEW, tmp_path / "f_%03d.png", trim_to=0.25)
        assert frames_in(tmp_path / aside) == older and len(frames_in(tmp_path)) == 6


def test_a_scanner_that_holds_a_new_frame_costs_nothing(tmp_path, monkeypatch):
    def held(path, mode="r", *given, real=Path.open, **named):
        if mode == "r+b":
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        return real(path, mode, *given, **named)

    monkeypatch.setattr(Path, "open", held)
    delivered(NEW, tmp_path / "f_%03d.png")
    assert len(frames_in(tmp_path)) == 22


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize(("call", "after"), [("save", 7), ("replace", 7), ("replace", 29), ("replace", 43)])
def test_a_fault_while_frames_are_replaced_leaves_one_whole_set(tmp_path, monkeypatch, fault, call, after):
    owner, calls = Image.Image if call == "save" else Path, []

    def failing(*given, real=getattr(owner, call), **named):  # noqa: B008
        calls.append(given)
        if len(calls) == after + 1:
            raise fault
        return real(*given, **named)

    delivered(OLD, pattern := tmp_path / "f_%03d.png")
    older = frames_in(tmp_path)
    monkeypatch.setattr(owner, call, failing)
    with pytest.raises(KeyboardInterrupt if isinstance(fault, KeyboardInterrupt) else H3Error):
        delivered(NEW, pattern)
    assert frames_in(tmp_path) == older and len(older) == 22
    finished = [len(frames_in(folder)) for folder in tmp_path.iterdir() if folder.is_dir()]
    assert finished == ([] if call == "save" else [22])
