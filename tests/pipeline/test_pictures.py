"""H3-Image through the command line, Python and batches: its files, its outputs and what it refuses."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.weights import parts
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.stored import Weights
from comfyui_h3.harness.media_files import tone, write_sound
from comfyui_h3.harness.pictures import picture, saved
from support import h3_image
from support import model_files as files
from support.command import h3, refusal
from support.compare import assert_matches, distance, told
from support.loras import merged, random_dit, random_lora, weight_changes, write_lora
from support.ranks import require_gloo

SMALL = {"width": 96, "height": 64, "callback": lambda event: None}
FLAGS = ["--prompt", "A kite.", "--width", 96, "--height", 64]


@pytest.fixture(autouse=True)
def _small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    h3_image.shrink(monkeypatch, area=128**2, edges=(64, 96))


@pytest.fixture
def folder(tiny, tmp_path_factory):
    return h3_image.folder_in(tiny, tmp_path_factory)


@pytest.fixture
def both(tmp_path_factory):
    return h3_image.both_in(tmp_path_factory)


@pytest.fixture
def no_weights(monkeypatch):
    """Makes the loading of any network, or the text encoder's reading, fail the test."""
    for owner, name in (parts, "_filled"), (Weights, "matrix"):
        monkeypatch.setattr(owner, name, lambda *given: pytest.fail("weights were read"))


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def test_the_single_files_the_folder_the_command_and_python_give_one_picture(folder, both):
    saved(picture(100, 70), reference := "in.png")
    result = h3("generate", "--model", folder, *FLAGS, "--reference", reference, "-o", "a.png")
    assert (result["width"], result["height"], result["frames"], result["steps"]) == (96, 64, 1, 6)
    assert told(result["notes"], "sampled at 160×96", "scaled to 96×64")
    assert not told(result["notes"], "never names") and not told(result["notes"], "FL2VA")
    pipe = H3Pipeline.from_pretrained(both)
    made, other = (
        pipe.generate("A kite.", num_frames=1, references=[reference], seed=n, **SMALL) for n in (0, 1)
    )
    assert_matches(next(made.frames()), pixels("a.png"), 1, next(other.frames()))
    assert (made.width, made.height, made.num_frames, made.health.frames) == (96, 64, 1, 1)
    with pytest.raises(H3Error, match="no sound"):
        _ = made.sound


@pytest.mark.slow
def test_a_folder_with_both_gives_h3_unless_a_picture_is_asked_for(both):
    still = h3("generate", "--model", both, *FLAGS, "--steps", 1, "-o", "a.png")
    assert (still["model"], still["frames"]) == (files.DIT.partition("/")[2], 5)
    for asking in ["--frames", 1], ["--dit", h3_image.DIT]:
        assert "image" in h3("generate", "--model", both, *FLAGS, *asking, "-o", "a.png")["model"]


def test_the_download_is_read_from_its_diffusers_parts(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "download")
    for part in "transformer", "vae":  # MiniMax's own, which have other tensors
        (root / part).mkdir()
        (root / part / "model.safetensors").write_bytes(b"")
    report = h3("inspect", root)
    assert report["problems"] == []
    assert [part.get("variant") for part in report["parts"]] == ["H3-Image", None, "H3-Image"]


@pytest.mark.slow
@pytest.mark.parametrize("change", [files.int8, files.w4a8, files.fp8, "gguf"])
def test_a_pruned_and_quantised_file_gives_the_picture_of_its_values(both, tmp_path, change):
    def latent(dit, seed=0):
        return H3Pipeline.from_pretrained(both, dit=dit).generate("A kite.", seed=seed, **SMALL).latents.video

    path = files.rewrite(both / h3_image.DIT, tmp_path / "pruned.safetensors", files.pruned)
    if change == "gguf":
        values = files.write_gguf(path, stored := tmp_path / "dit.gguf", types=("Q8_0",))
    else:
        part = open_dit(stored := files.rewrite(path, tmp_path / "dit.safetensors", change))
        values = {name: part.weights.plain(name) for name in part.build(torch.float32).state_dict()}
    plain = files.rewrite(path, tmp_path / "plain.safetensors", lambda own: own | values)
    assert_matches(latent(stored), latent(plain), 1e-3, latent(stored, seed=1))


@pytest.mark.slow
def test_a_lora_acts_as_its_merged_weights_and_one_for_clips_is_refused(both, tmp_path):
    def latent(**model):
        return (
            H3Pipeline.from_pretrained(both, **model).generate("A kite.", num_frames=1, **SMALL).latents.video
        )

    dit = open_dit(both / h3_image.DIT).load(torch.device("cpu"), torch.float32)
    lora = random_lora(random_dit(dit.config), only="blocks.")
    weights = merged(dit, weight_changes(lora)).state_dict()
    whole = files.rewrite(both / h3_image.DIT, tmp_path / "merged.safetensors", lambda own: own | weights)
    write_lora(path := tmp_path / "style.safetensors", lora)
    assert_matches(latent(loras=[path]), latent(dit=whole), 1e-3, latent())
    with pytest.raises(H3Error, match="made for H3's clips"):
        latent(loras=[path.rename(tmp_path / "minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16.safetensors")])


@pytest.mark.slow
def test_a_picture_starts_a_clip_and_two_pipelines_hold_one_text_encoder(both, folder, monkeypatch):
    read, matrix = [], Weights.matrix

    def counted(weights, layer):
        read.append(layer)
        return matrix(weights, layer)

    monkeypatch.setattr(Weights, "matrix", counted)
    monkeypatch.setattr("comfyui_h3.h3.models.text_encoder.kept_weights.spare_ram", lambda: 1 << 40)
    encoder = shutil.copytree(folder / "text_encoder", "encoder")  # which no earlier test holds
    shared = {"text_encoder": encoder, "tokenizer": folder / "tokenizer", "resume": False}
    pictures, clips = (H3Pipeline.from_pretrained(model, **shared) for model in (folder, both))
    first = pictures.generate("A kite.", **SMALL)
    assert sum("language_model" in layer for layer in read) == 7 * 50
    made, expected, other = (
        clips.generate("It flies.", first_frame=frame, num_frames=5, steps=1, **SMALL).latents
        for frame in (first, next(first.frames()), picture(96, 64))
    )
    assert_matches(made, expected, 0, other)
    assert sum("language_model" in layer for layer in read) == 7 * 50


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".jpeg", ".webp"])
def test_a_still_holds_its_settings_unless_told_not_to(folder, suffix):
    clip = H3Pipeline.from_pretrained(folder).generate("风筝", **SMALL)
    clip._film.settings["prompt"] = prompt = "风筝" * 8000  # more than one segment of a JPEG holds
    clip.save(path := f"a{suffix}")
    assert h3("check", path)["settings"]["prompt"] == prompt
    assert np.abs(pixels(path).mean(2) - next(clip.frames()).mean(2)).mean() < 12
    assert clip.save(path, metadata=False, size="48x32")["width"] == 48 and pixels(path).shape == (32, 48, 3)
    assert b"h3pack" not in Path(path).read_bytes()


def test_a_still_of_the_video_model_holds_its_settings_too(tiny):
    h3("generate", "--model", tiny, *FLAGS, "--steps", 1, "-o", "a.jpg")
    assert h3("check", "a.jpg")["settings"]["prompt"] == "A kite."


@pytest.mark.slow
def test_saved_latents_keep_the_size_without_the_settings_and_a_rerun_resumes(folder):
    command = ["generate", "--model", folder, *FLAGS, "-o", "a.png"]
    h3(*command, "--save-latents", "a.h3latent", "--no-metadata")
    h3("decode", "a.h3latent", "--model", folder, "-o", "b.png")
    assert np.array_equal(pixels("a.png"), pixels("b.png"))
    assert told(h3(*command)["notes"], "sampled before")


@pytest.mark.slow
def test_the_size_follows_the_first_reference_unless_a_shape_is_given(folder):
    def size(**asked):
        clip = pipe.generate("A kite.", callback=SMALL["callback"], **asked)
        return clip.width, clip.height, *(16 * side for side in clip.latents.video.shape[:2:-1])

    pipe, tall = H3Pipeline.from_pretrained(folder), [picture(64, 256), picture(64, 64)]
    assert size(references=tall) == (64, 256, 64, 256)
    assert size(references=tall, aspect_ratio="1:1") == (128, 128, 128, 128)
    assert size(aspect_ratio="1:1", preset="draft") == (64, 64, 64, 64)
    assert size(width=32, height=32, preset="fast", references=[picture(64, 64)] * 16) == (32, 32, 128, 128)


@pytest.mark.slow
def test_a_batch_gives_pictures_and_a_contact_sheet_and_keeps_them(folder, tmp_path):
    def batch(**asked):
        made = pipe.batch(
            [{"prompt": "A kite.", "references": ["in.png"]}], "out", seeds="0-1", **SMALL | asked
        )
        return [(clip.output.suffix, clip.status) for clip in made], made[0].output

    saved(picture(100, 70), "in.png")
    pipe = H3Pipeline.from_pretrained(folder)
    statuses, first = batch()
    assert statuses == [(".png", "made")] * 2 and len(list((tmp_path / "out").glob("*_seeds.png"))) == 1
    alone = pipe.generate("A kite.", references=["in.png"], **SMALL)
    assert np.array_equal(pixels(first), next(alone.frames()))
    assert batch()[0] == [(".png", "unchanged")] * 2
    assert batch(width=192, height=128)[0] == [(".png", "made")] * 2
    assert batch(width=192, height=128, format="webp")[0] == [(".webp", "rewritten")] * 2
    with pytest.raises(H3Error, match="H3-Image"):
        pipe.refine(first)


@pytest.mark.slow
def test_each_row_of_a_mixed_batch_gets_the_file_of_its_kind(both):
    rows = [{"prompt": "A kite.", "num_frames": 1}, {"prompt": "A kite.", "num_frames": 5, "steps": 1}]
    pipe = H3Pipeline.from_pretrained(both)
    for name, shared in ("plain", {}), ("pictures", {"num_frames": 1}):
        made = pipe.batch(rows, name, **SMALL, **shared)
        assert [(clip.output.suffix, clip.status) for clip in made] == [(".png", "made"), (".mp4", "made")]


@pytest.mark.slow
def test_a_pictures_report_has_its_one_frame_and_its_own_size(folder):
    flags = ["--fps", 60, "--loudness", -14, "--save-latents", "a.h3latent"]
    result = h3("generate", "--model", folder, *FLAGS, *flags, "-o", "a.png")
    assert (result["frames"], result["seconds"]) == (1, 1 / 24)
    assert told(result["notes"], "fps is not used") and told(result["notes"], "loudness is not used")
    listed = h3("clips", "a.h3latent")
    assert (listed["width"], listed["height"]) == (96, 64)


@pytest.mark.slow
def test_a_pipeline_edits_its_own_picture(folder):
    pipe = H3Pipeline.from_pretrained(folder)
    first = pipe.generate("A kite.", **SMALL)
    made, expected, other = (
        pipe.generate("In snow.", references=[reference], **SMALL).latents.video
        for reference in (first, next(first.frames()), picture(96, 64))
    )
    assert_matches(made, expected, 0, other)


@pytest.mark.slow
def test_two_ranks_give_the_picture_of_one(folder):
    require_gloo()

    def command(name, *flags):
        asked = [*FLAGS, "--preset", "draft", "--attention", "exact", "--no-resume", *flags]
        return [
            "generate",
            "--model",
            folder,
            *asked,
            "-o",
            f"{name}.png",
            "--save-latents",
            f"{name}.h3latent",
        ]

    def latent(name):
        return H3Pipeline.from_pretrained(folder).load(f"{name}.h3latent").latents.video

    h3(*command("one"))
    h3(*command("other", "--seed", 1))
    h3(*command("crew", "--devices", 2))
    assert_matches(latent("crew"), latent("one"), 1e-4, latent("other"))
    assert distance(pixels("crew.png"), pixels("one.png")) <= 1


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--frames", 124], "no frames or sound"),
        (["--seconds", 5], "no frames or sound"),
        (["-o", "a.mp4"], "not for a .mp4"),
        (["-o", "a.wav"], "not for a .wav"),
        (["-o", "a.otio"], "not for a .otio"),
        (["--exact-seconds", 1], "exact_seconds is for a clip"),
        (["--soundtrack", "in.wav"], "soundtrack is for a clip"),
        (["--first-frame", "in.png"], "first_frame is for a clip"),
        (["--guide", "in.png", 0], "A guide is for a clip"),
        (["--reference", "in.wav"], "takes only pictures"),
        (["--reference", "in.png"] * 17, "H3-Image takes 16"),
        (["--steps", 8], "6 fixed steps"),
        (["--sigmas", "1,0.5"], "6 fixed steps"),
        (["--shifts", 12, 3], "their shifts"),
        (["--solver", "adams"], "their solver"),
        (["--low-res-steps", 2], "one size throughout"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_only_a_clip_has_is_refused_before_any_weights(folder, tmp_path, flags, words):
    saved(picture(64, 64), "in.png")
    write_sound(tmp_path / "in.wav", tone(1))
    assert words in refusal("generate", "--model", folder, *FLAGS, "-o", "a.png", *flags)


@pytest.mark.usefixtures("no_weights")
def test_mixed_parts_are_refused_before_any_weights(folder, both, tiny):
    def generate(model, *flags):
        return refusal("generate", "--model", model, *FLAGS, "-o", "a.png", *flags)

    assert "belongs to H3's video model" in generate(folder, "--video-vae", both / files.VIDEO_VAE)
    assert told([generate(both, "--video-vae", h3_image.VAE)], "belongs to H3-Image", "--frames 1")
    assert "needs H3-Image" in generate(tiny, "--frames", 1)
    assert "no audio VAE" in generate(folder, "--audio-vae", both / files.AUDIO_VAE)


@pytest.mark.slow
def test_work_on_clips_refuses_the_model_and_its_pictures(folder, tiny, tmp_path):
    pictures, clips = (H3Pipeline.from_pretrained(model) for model in (folder, tiny))
    made, clip = (
        pictures.generate("A kite.", **SMALL),
        clips.generate("A.", num_frames=22, steps=1, allow_untrained_length=True, **SMALL),
    )
    for pipe, source in (pictures, clip), (clips, made):
        for method, more in (
            ("extend", ["A."]),
            ("edit", ["A."]),
            ("redo", [1]),
            ("refine", []),
            ("bridge", [source, "A."]),
        ):
            with pytest.raises(H3Error, match="H3-Image"):
                getattr(pipe, method)(source, *more, callback=SMALL["callback"])
    for work in (
        lambda: clip.joined(made),
        lambda: made.joined(clip),
        lambda: pictures.batch(["A."], "film.mp4"),
    ):
        with pytest.raises(H3Error, match="H3-Image"):
            work()
    made.save_latents("a.h3latent")
    assert "needs H3-Image" in refusal("decode", "a.h3latent", "--model", tiny, "-o", "a.png")
    (tmp_path / "prompts.txt").write_text("A kite.\n")
    assert "be trained" in refusal(
        "train", "--model", folder, "--data", "prompts.txt", "--reward", "sharpness", "--out", "run"
    )


@pytest.mark.usefixtures("no_weights")
def test_prunas_files_make_no_picture_under_any_name(both, tmp_path):
    """Its diffusion model has H3's tensors, and its VAE those of H3-Image's but for one axis."""

    def generate(*flags):
        return refusal("generate", "--model", both, "--frames", 1, *FLAGS, "-o", "a.png", *flags)

    def with_time_axis(own):
        return own | {"post_quant_conv.weight": own["post_quant_conv.weight"][:, :, None]}

    def with_connector(own):
        return own | {"text_connector.proj.weight": torch.zeros(2, 2)}

    dit = shutil.copy(both / files.DIT, tmp_path / "minimax_h3_image_pruned.safetensors")
    assert "belongs to H3's video model" in generate("--dit", dit)
    vae = files.rewrite(both / h3_image.VAE, tmp_path / "minimax_h3_image_vae.safetensors", with_time_axis)
    assert "Pruna's P-H3-Image" in generate("--video-vae", vae)
    qwen = files.rewrite(both / files.QWEN, tmp_path / "qwen3vl.safetensors", with_connector)
    assert "Pruna's P-H3-Image" in generate("--text-encoder", qwen)


def test_other_heads_and_prunas_folder_are_refused_by_name(both, tiny, tmp_path):
    grid = {"config": json.dumps({"transformer": {"pdd_sigmas": [1, 0.9, 0.8, 0.6, 0.4, 0.2, 0]}})}
    other = files.rewrite(both / h3_image.DIT, tmp_path / "other.safetensors", metadata=grid)
    assert "not its 6 steps' heads" in refusal("inspect", other)
    shutil.copytree(tiny / "transformer", tmp_path / "pruna/transformer")
    (tmp_path / "pruna/text_connector").mkdir()
    assert "Pruna's P-H3-Image" in refusal("generate", "--model", "pruna", *FLAGS, "-o", "a.png")
