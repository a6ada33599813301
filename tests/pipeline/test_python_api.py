"""`H3Pipeline` and its `Clip`, as a Python user meets them."""

import inspect
import pydoc
import re
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest
import torch
from PIL import Image

from comfyui_h3 import Cancelled, Clip, H3Error, H3Pipeline, Trim
from comfyui_h3.h3.cli.parser import build_parser
from comfyui_h3.h3.models.dit.block import Block
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.weights.parts import DiTPart
from comfyui_h3.h3.weights.tiny import write_tiny
from comfyui_h3.harness.graphs import PROMPT, command_line_flags
from comfyui_h3.harness.media_files import footage, tone, write_sound
from comfyui_h3.harness.pictures import picture, saved
from support.command import h3, refusal
from support.compare import assert_matches, distance, told
from support.loras import random_lora, write_lora
from support.networks import dit
from support.renders import SMALL_CLIP, command_line_latents

STILL = {"width": 64, "height": 32, "num_frames": 5, "steps": 2}


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


def still(pipe, prompt="A kite.", **changes):
    return pipe.generate(prompt, **STILL | changes)


def test_it_gives_the_command_lines_latents_settings_and_file(tiny, tmp_path):
    lora = write_lora(tmp_path / "style.safetensors", random_lora(dit(tiny)))
    first = saved(picture(150, 90), tmp_path / "first.png")
    flags = command_line_flags(lora=f"{lora}:0.5", first_frame=first, solver="adams")
    result = h3(
        "generate", f"--model={tiny}", *flags, "-o", tmp_path / "a.mp4", "--save-latents", tmp_path / "a"
    )

    pipe = H3Pipeline.from_pretrained(str(tiny), loras=[(lora, 0.5)], resume=False)
    clip, other = (pipe.generate(PROMPT, **SMALL_CLIP, first_frame=f, solver="adams") for f in (first, None))
    assert_matches(clip.latents, pipe.load(tmp_path / "a").latents, 0, control=other.latents)
    clip.save(tmp_path / "b.mp4")
    assert (tmp_path / "b.mp4").read_bytes() == (tmp_path / "a.mp4").read_bytes()
    assert result.items() >= clip.settings.items() and clip.settings["loras"] == [["style.safetensors", 0.5]]
    assert (clip.notes, clip.health.to_json()) == (result["notes"], result["health"])


def test_every_flag_of_extend_has_a_keyword_with_the_same_default():
    flags = vars(build_parser().parse_args(["extend", "a", "--model=m", "--prompt=", "-o=a.mp4"]))
    keywords = {
        name: parameter.default
        for method in (H3Pipeline.from_pretrained, H3Pipeline.generate, Clip.save)
        for name, parameter in inspect.signature(method).parameters.items()
    }
    assert flags.keys() - keywords.keys() == {"save_latents", "json", "run", "untrimmed", "typed", "dry_run"}
    differing = {name for name in flags.keys() & keywords.keys() if flags[name] != keywords[name]}
    assert differing == {"previous", "model", "prompt", "loras", "path"} and not flags["loras"]


def test_the_clip_gives_what_its_files_hold(pipe, tmp_path):
    clip = pipe.generate(PROMPT, **SMALL_CLIP)
    assert (clip.width, clip.height, clip.num_frames, clip.seconds) == (96, 64, 22, 22 / 24)
    frames, unsaved_health = np.stack(list(clip.frames())), clip.health
    assert frames.shape == (22, 64, 96, 3) and frames.dtype == np.uint8
    assert clip.sound.shape == (2, round(22 * clip.sample_rate / clip.fps)) and clip.sound.any()
    clip.save(tmp_path / "a.png")
    assert np.array_equal(Image.open(tmp_path / "a.png"), frames[0]) and told(clip.notes, "first of 22 frames")
    clip.save(str(tmp_path / "a.mp4"), crf=1)
    assert clip.health is not unsaved_health and clip.health == unsaved_health
    with av.open(tmp_path / "a.mp4") as file:
        assert sum(1 for _ in file.decode(video=0)) == 22
    clip.settings["seed"] = 99
    clip.save_latents(tmp_path / "a.h3latent")
    assert pipe.load(tmp_path / "a.h3latent").settings["seed"] == 7


def test_frames_are_decoded_as_they_are_asked_for_and_leave_the_callers_modes_alone(pipe, monkeypatch):
    clip, decode, windows = still(pipe, num_frames=56, allow_untrained_length=True), VideoVae.decode_window, []
    monkeypatch.setattr(VideoVae, "decode_window", lambda *given: windows.append(None) or decode(*given))
    next(frames := clip.frames())
    assert len(windows) == 1 and torch.is_grad_enabled()
    assert sum(1 for _ in frames) == 55 and len(windows) == 3


def test_a_callers_autocast_and_inference_mode_change_nothing(pipe, tiny):
    fresh = H3Pipeline.from_pretrained(tiny, resume=False, device=torch.device("cpu"), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        within = still(fresh)
    assert_matches(within.latents, still(pipe).latents, 0, control=still(pipe, seed=1).latents)
    assert not within.latents.video.is_inference()


def test_a_clip_its_file_and_the_command_line_extend_alike(pipe, tiny, tmp_path):
    command_line_latents(tiny, tmp_path)
    outputs = "-o", tmp_path / "film.mp4", "--save-latents", tmp_path / "film"
    h3("extend", tmp_path / "latents", f"--model={tiny}", *command_line_flags(), "--overlap=5", *outputs)
    expected, control = (
        pipe.load(tmp_path / "film"),
        pipe.extend(still(pipe, width=96, height=64), PROMPT, **SMALL_CLIP),
    )
    for previous in pipe.generate(PROMPT, **SMALL_CLIP), tmp_path / "latents":
        film = pipe.extend(previous, PROMPT, **SMALL_CLIP, overlap=5)
        assert_matches(film.latents, expected.latents, 0, control.latents)
        assert film.num_frames == 39
    video = (footage(30), 30)
    assert pipe.extend(video, PROMPT, **SMALL_CLIP, overlap=5, new_part_only=True).num_frames == 17


def test_media_in_memory_give_their_files_latents(pipe, tmp_path):
    image, sound = picture(64, 32), tone(1)
    files = saved(image, tmp_path / "a.png"), write_sound(tmp_path / "a.wav", sound)

    def latents(image, sound, start=0.5):
        return still(pipe, references=[image, Trim(sound, start)], guides=[(image, -1)]).latents

    given = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, (sound.T, 32_000)
    assert_matches(latents(*given), latents(*files), 0, control=latents(*files, start=0.5004))


def test_numpy_numbers_serve_as_numbers(pipe):
    clip = still(pipe, width=np.int64(64), seed=np.uint32(3), steps=torch.tensor(2))
    assert distance(clip.latents, still(pipe, seed=3).latents) == 0 and type(clip.settings["seed"]) is int


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"prompt": None}, "either a prompt"),
        ({"prompt": ["A.", "B."]}, "as one string"),
        ({"prompt_file": "a.txt"}, "either a prompt"),
        ({"width": "64"}, "width is '64'; it must be a whole number"),
        ({"num_frames": 120}, "use 107 .* or 124"),
        ({"num_frames": 5.0}, "num_frames is 5.0"),
        ({"seconds": 5}, "both set the length"),
        ({"megapixels": "1"}, "must be a number"),
        ({"aspect_ratio": (16, 9)}, "such as 16:9"),
        ({"steps": 0}, "0 steps is out of range"),
        ({"seed": -1}, "seed of -1"),
        ({"seed": None}, "seed is None"),
        ({"solver": "dpm"}, "use auto, euler, adams or renoise"),
        ({"attention": "flash"}, "use auto, exact, int8, sparse or dense"),
        ({"fit": "squash"}, "no fit called 'squash'"),
        ({"references": "a.png"}, r"references=\[…\]"),
        ({"references": ["absent.png"]}, "Reference absent.png: cannot read"),
        ({"references": [Trim(picture(64, 32), 1)]}, "Reference 1 is a picture"),
        ({"guides": ["a.png"]}, "Guide 1 is not a pair"),
        ({"first_frame": 7}, "The first frame is .*int"),
        ({"soundtrack": tone(1)}, "no sample rate"),
        ({"previous": picture(64, 32)}, "not a video or a latents file"),
        ({"callback": "print"}, "callback"),
        ({"cancel": True}, "threading.Event"),
        ({"allow_untrained_length": "no"}, "True or False"),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_a_mistake_in_a_request_is_an_h3_error(pipe, mistake, words):
    with pytest.raises(H3Error, match=words):
        still(pipe, **mistake)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"model": "MiniMaxAI/MiniMax-H3"}, "does not exist"),
        ({"model": None}, "None is not a path"),
        ({"loras": "a.safetensors"}, r"loras=\[…\]"),
        ({"loras": ["absent.safetensors"]}, "names absent.safetensors, which does not exist"),
        ({"loras": [(__file__, "1")]}, "must be a number"),
        ({"dtype": torch.float16}, "use bfloat16 or float32"),
        ({"device": "gpu"}, "not available"),
        ({"qkv_order": "fused"}, "use stacked or per-head"),
        ({"weight_memory": "8GB"}, "must be a number"),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_a_mistake_in_opening_is_an_h3_error_at_once(tiny, mistake, words):
    with pytest.raises(H3Error, match=words):
        H3Pipeline.from_pretrained(**{"model": tiny} | mistake)


def test_a_bad_output_is_refused_and_the_clip_can_still_be_saved(pipe, tmp_path):
    clip = still(pipe)
    for path, crf, words in (
        ("a.gif", 18, "must end in .mp4"),
        ("no/a.mp4", 18, "not exist"),
        ("a.mp4", 0, "crf"),
    ):
        with pytest.raises(H3Error, match=words):
            clip.save(tmp_path / path, crf=crf)
    clip.save(tmp_path / "a.mp4")
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_the_wrong_partition_is_found_before_the_text_encoder_runs(tiny):
    pipe, events = H3Pipeline.from_pretrained(tiny, dit="transformer_ref"), []
    with pytest.raises(H3Error, match="needs FL2VA"):
        still(pipe, callback=events.append)
    assert not [event for event in events if event.kind == "progress"]


def test_a_callback_gets_everything_in_place_of_stderr(pipe, tmp_path, capsys):
    clip = still(pipe, first_frame=picture(150, 90), callback=(events := []).append)
    clip.save(tmp_path / "a.mp4")
    assert capsys.readouterr() == ("", "")
    stages = dict.fromkeys(event.text for event in events if event.kind == "progress")
    assert [stage for stage in stages if "Loading" not in stage] == [
        "Reading the prompt",
        "Encoding the media",
        "Sampling",
        "Decoding",
    ]
    assert [(e.done, e.total) for e in events if e.text == "Sampling"] == [(0, 2), (1, 2), (2, 2)]
    assert [event.text for event in events if event.kind == "note"] == clip.notes and told(clip.notes, "150×90")
    still(pipe, first_frame=picture(150, 90))
    assert "150×90" in capsys.readouterr().err


def test_a_cancel_from_another_thread_stops_within_a_block_and_the_same_call_resumes(pipe, tiny, monkeypatch):
    resuming, forward, blocks = H3Pipeline.from_pretrained(tiny), Block.forward, []

    def counted(block, *given):
        if block.adaln_proj is not None:
            blocks.append(block)
            if len(blocks) == 3:  # the first of the second step's two
                (thread := threading.Thread(target=resuming.cancel)).start()
                thread.join()
        return forward(block, *given)

    monkeypatch.setattr(Block, "forward", counted)
    with pytest.raises(Cancelled):
        still(resuming, steps=3)
    assert len(blocks) == 3
    resuming.cancel()  # with nothing under way
    clip = still(resuming, steps=3)
    assert told(clip.notes, "Resuming after step 1 of 3")
    assert_matches(clip.latents, still(pipe, steps=3).latents, 0, control=still(pipe).latents)


def test_a_calls_own_cancel_lasts_until_its_save_and_stops_no_other_call(pipe, tmp_path):
    clip, other = still(pipe, cancel=(cancel := threading.Event())), still(pipe, cancel=threading.Event())
    cancel.set()  # with nothing under way
    other.save(tmp_path / "other.png")
    for work in (
        lambda: clip.save(tmp_path / "a.png"),
        lambda: next(clip.frames()),
        lambda: still(pipe, cancel=cancel),
    ):
        with pytest.raises(Cancelled):
            work()
    clip.save_latents(tmp_path / "a")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "other.png"]
    cancel.clear()
    clip.save(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "other.png").read_bytes()


def test_a_call_that_waits_for_its_turn_can_be_cancelled_while_the_other_goes_on(pipe):
    cancel = threading.Event()

    def cancel_another(event):
        if event.text == "Sampling" and event.done == 1:
            with ThreadPoolExecutor(1) as pool:
                waiting = pool.submit(still, pipe, cancel=cancel)
                cancel.set()
                assert isinstance(waiting.exception(60), Cancelled)

    assert distance(still(pipe, callback=cancel_another).latents, still(pipe).latents) == 0 and cancel.is_set()


def test_help_shows_every_parameter_and_no_private_one():
    text = pydoc.render_doc(H3Pipeline, renderer=pydoc.plaintext)
    for method in "from_pretrained", "generate", "extend", "edit", "redo", "refine", "batch":
        parameters = inspect.signature(getattr(H3Pipeline, method)).parameters.values()
        for parameter in (each for each in parameters if each.name != "self"):
            assert parameter.kind is not parameter.VAR_KEYWORD and not parameter.name.startswith("_")
            assert f"    {parameter.name}: " in getattr(H3Pipeline, method).__doc__
    assert "edit(self, source, prompt=None, *, seed=0," in " ".join(text.replace("|", "").split()).replace(
        "( ", "("
    )
    assert not re.search(r"[(, ]_[a-z]\w*[=:]", text)


def test_a_cancelled_save_leaves_no_file(pipe, tmp_path):
    clip = still(pipe, callback=lambda event: event.text == "Decoding" and pipe.cancel())
    with pytest.raises(Cancelled):
        clip.save(tmp_path / "a.mp4")
    assert not any(tmp_path.iterdir()) and len(list(clip.frames())) == 5


@pytest.mark.parametrize("layout", ["tiny", "models"])
def test_a_second_generate_opens_no_weight_file_but_the_text_encoders(
    request, tiny, tmp_path, layout, monkeypatch
):
    folder = shutil.copytree(request.getfixturevalue(layout), tmp_path / "models")
    (folder / "loras").mkdir(exist_ok=True)
    write_lora(folder / "loras" / "a.safetensors", random_lora(dit(tiny)))
    pipe = H3Pipeline.from_pretrained(
        folder, loras=["a.safetensors" if layout == "models" else "loras/a.safetensors"]
    )
    reads, open_path = [], Path.open

    class Watched:
        def __init__(self, path, file):
            self.path, self.file = path, file

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def __getattr__(self, name):
            if name.startswith("read"):
                reads.append((self.path, self.file.tell()))
            return getattr(self.file, name)

    def watched(path, *given, **named):
        file = open_path(path, *given, **named)
        return Watched(path, file) if path.suffix == ".safetensors" else file

    def render(prompt):
        reads.clear()
        still(pipe, prompt, first_frame=picture(64, 32), soundtrack=(tone(1), 32_000)).save(tmp_path / "a.mp4")
        return {path for path, position in reads if not position}, {path.parent.name for path, _ in reads}

    monkeypatch.setattr(Path, "open", watched)
    headers, folders = render("A kite.")
    assert len(headers) >= 5 and len(folders) >= 4
    assert render("A boat.") == (set(), {"text_encoders" if layout == "models" else "text_encoder"})
    pipe.unload()
    assert render("A fox.") == (set(), folders)


def test_without_keep_models_each_call_loads_the_model(tiny, monkeypatch):
    pipe, load, loads = H3Pipeline.from_pretrained(tiny, keep_models=False, resume=False), DiTPart.load, []
    monkeypatch.setattr(DiTPart, "load", lambda *given: loads.append(None) or load(*given))
    assert distance(still(pipe).latents, still(pipe).latents) == 0 and len(loads) == 2


def test_files_that_change_between_calls_are_opened_again(tiny, tmp_path):
    folder, lora = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "a.safetensors"
    write_lora(lora, random_lora(dit(tiny)))
    pipe = H3Pipeline.from_pretrained(folder, loras=[lora])

    def check(before):
        afresh = H3Pipeline.from_pretrained(folder, loras=[lora], resume=False)
        clip, expected = still(pipe), still(afresh)
        assert_matches(clip.latents, expected.latents, 0, control=before.latents)
        assert np.array_equal(next(clip.frames()), next(expected.frames()))
        return clip

    next((clip := still(pipe)).frames())
    write_lora(lora, random_lora(dit(tiny), "fc2", seed=1))
    clip = check(clip)
    shutil.rmtree(folder)
    write_tiny(folder, seed=1)
    check(clip)


def test_running_out_of_memory_in_decoding_is_an_h3_error_and_loses_nothing(pipe, tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    clip = still(pipe)
    with monkeypatch.context() as patch, pytest.raises(H3Error, match="Ran out of memory"):
        patch.setattr(VideoVae, "decode_window", fail)
        clip.save(tmp_path / "a.mp4")
    clip.save(tmp_path / "a.mp4")
    assert clip.health.frames == 5


def test_a_cancel_stops_the_frames_that_are_being_read(pipe):
    next(frames := still(pipe).frames())
    pipe.cancel()
    with pytest.raises(Cancelled):
        next(frames)


def test_a_clip_that_outlives_its_pipeline_keeps_no_dit_and_still_decodes(tiny, monkeypatch):
    load, dits = DiTPart.load, weakref.WeakSet()
    monkeypatch.setattr(DiTPart, "load", lambda *given: dits.add(network := load(*given)) or network)
    clip = still(pipe := H3Pipeline.from_pretrained(tiny, resume=False))
    assert len(dits) == 1
    del pipe
    assert not dits and len(list(clip.frames())) == 5


def test_a_change_of_directory_or_of_the_default_device_changes_nothing(pipe, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    relative = H3Pipeline.from_pretrained(tiny.name, dit=f"{tiny.name}/transformer")
    monkeypatch.chdir(tmp_path)
    with torch.device("meta"):
        clip = still(relative)
    assert distance(clip.latents, still(pipe).latents) == 0


def test_the_command_line_names_a_lack_of_memory_outside_a_render_too(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("comfyui_h3.h3.pipeline.pipeline.load_film", Mock(side_effect=MemoryError))
    assert "Ran out of memory" in refusal("decode", tmp_path / "a", f"--model={tiny}", "-o", tmp_path / "a.png")
