"""Size, frame rate, loudness, metadata and timelines in commands and batches, on the tiny model."""

from pathlib import Path

import pytest
from PIL import Image

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.h3.pipeline.sample.local_engine import LocalEngine
from comfyui_h3.h3.request.request import Delivery, NewRequest
from comfyui_h3.harness.media_files import tone, write_sound
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.ffprobe import streams
from support.timelines import read_timeline

FLAGS = "--megapixels=0.002", "--frames=5", "--steps=1", "--no-resume"
SMALL = {"megapixels": 0.002, "num_frames": 5, "steps": 1, "callback": lambda event: None}
SECRETS = b"zebra", b"marmot", b"ocelot"  # of the prompt, and the names of media


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False, keep_models=True)


@pytest.fixture
def media():
    picture(64, 32).save("marmot.png")
    return {"first_frame": "marmot.png", "soundtrack": write_sound(Path("ocelot.wav"), tone(1))}


def telling(folder):
    """The names of the visible files in a folder that hold a secret."""
    files = [path for path in Path(folder).iterdir() if path.is_file()]
    assert files
    return {path.name for path in files if any(word in path.read_bytes().lower() for word in SECRETS)}


@pytest.mark.slow
def test_the_canvas_takes_the_shape_of_the_size_unless_it_has_one(tiny):
    def sampled(*flags):
        command = "generate", f"--model={tiny}", "--prompt=Rain.", *FLAGS, "--save-latents=a.h3latent"
        result = h3(*command, "--size=54x96", "-o", "a.png", *flags)
        assert Image.open("a.png").size == (result["width"], result["height"]) == (54, 96)
        return str(load_film(Path("a.h3latent")).canvas)

    assert (sampled(), sampled("--aspect-ratio=16:9")) == ("32×64", "64×32")
    assert "--size WxH" in refusal("generate", f"--model={tiny}", "--prompt=A.", "--height=720", "-o", "a.mp4")
    assert Delivery(size=(1000, 20)).shaping(NewRequest("A.")).aspect_ratio == "80:20"


def test_no_file_holds_the_prompt_without_metadata(pipe, media):
    lines = []
    clip = pipe.generate("A zebra.", **media, **SMALL | {"callback": lambda event: lines.append(event.text)})
    names = (
        "a.mp4",
        "a.mov",
        "a.mkv",
        "a.webm",
        "a.wav",
        "a.flac",
        "a.png",
        "a.jpg",
        "a.webp",
        "f%d.png",
        "a.otio",
    )
    for folder, metadata in ("with", True), ("without", False):
        Path(folder).mkdir()
        clip.save_latents(f"{folder}/a.h3latent", metadata=metadata)
        for name in names:
            clip.save(f"{folder}/{name}", metadata=metadata, trim_to=1 / 24)
    told = {Path(line.split()[1][:-1]).as_posix() for line in lines if "with the prompt inside" in line}
    assert told == {f"with/{name}" for name in names}
    assert telling("with") == {*names[:9], "f1.png", "a_shot001.mov", "a.h3latent"} and not telling("without")
    # An edit takes nothing along from its source's tags, even where it copies the picture.
    edited = pipe.edit("with/a.mp4", "A zebra.", keep="picture", allow_untrained_length=True, **SMALL)
    edited.save("without/b.mp4", metadata=False)
    assert not telling("without")


@pytest.mark.slow
def test_the_flag_reaches_the_saved_latents(tiny):
    Path("out").mkdir()
    command = "generate", f"--model={tiny}", "--prompt=A zebra.", *FLAGS, "--save-latents=out/a.h3latent"
    h3(*command, "--no-metadata", "-o", "out/a.mp4")
    assert not telling("out") and load_film(Path("out/a.h3latent")).frames == 5


@pytest.mark.slow
def test_a_batch_delivers_again_and_samples_nothing(pipe, media, monkeypatch):
    rows = [{"prompt": "A zebra.", "soundtrack": media["soundtrack"]}, {"prompt": "A zebra!", "size": "40x40"}]

    def run(**conversion):
        clips = pipe.batch(rows, "out", save_latents="out", **SMALL, **conversion)
        canvases = [str(load_film(clip.output.with_suffix(".h3latent")).canvas) for clip in clips]
        assert canvases == ["32×64", "32×32"]
        return [clip.status for clip in clips], streams(clips[0].output, "video")[0]

    assert run(size="54x96")[0] == ["made"] * 2 and len(telling("out")) == 5
    monkeypatch.delattr(LocalEngine, "run")
    statuses, picture = run(size="96x54", fps=50, loudness=-14, metadata=False)
    assert statuses == ["rewritten"] * 2 and (picture["width"], picture["r_frame_rate"]) == (96, "50/1")
    assert not telling("out")


@pytest.mark.slow
def test_a_batchs_film_as_a_timeline(pipe, media, monkeypatch):
    def run(*prompts):
        return [clip.status for clip in pipe.batch(prompts, "film.otio", soundtrack="ocelot.wav", **SMALL)]

    def shots():
        timeline = read_timeline(Path("film.otio"))
        return [clip.name for clip in timeline.video_tracks()[0]]

    assert run("Rain.", "Snow.") == ["made"] * 2 and shots() == ["film_shot001.mov", "film_shot002.mov"]
    monkeypatch.delattr(LocalEngine, "run")
    assert run("Rain.", "Snow.") == ["unchanged"] * 2
    Path("film_shot002.mov").unlink()
    assert run("Rain.", "Snow.") == ["rewritten"] * 2 and Path("film_shot002.mov").exists()
    assert run("Rain.") == ["rewritten"]
    assert {path.name for path in Path().glob("film*")} == {"film.otio", "film_shot001.mov", "film_song.wav"}
    assert Path(".h3batch/replaced/film_shot002.mov").exists() and not Path(".h3batch/scratch").exists()
    Path("film_shot001.mov").write_bytes(b"graded")
    with pytest.raises(H3Error, match=r"film_shot001\.mov would be replaced"):
        run("Rain.")
    with pytest.raises(H3Error, match="for a whole film"):
        pipe.batch(["Rain."], "folder", format="otio", **SMALL)
