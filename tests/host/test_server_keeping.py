"""In real ComfyUI a render outlives a cancel and a restart, and a changed request never gets an old result."""

import os
import shutil
from datetime import date

import pytest
from safetensors.torch import save

from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.graphs import clip_graph, command_line_flags, node, saving_video, with_keyframes
from comfyui_h3.harness.server import start_server
from support import model_files as files
from support.command import h3
from support.compare import distance
from support.host import require_comfyui
from support.interface import KEPT
from support.model_files import SINGLE_FILES
from support.renders import probed_latents, saved_latents, server_latents

STEPS = 100


def stopping(action, after):
    def on_event(event):
        if event["type"] == "progress" and (event["data"]["node"], event["data"]["value"]) == (
            "sampler",
            after,
        ):
            action()

    return on_event


def test_a_cancelled_render_goes_on_to_the_same_bits(server):
    def graph(**settings):
        return clip_graph(sampler={"steps": STEPS, "seed": 201, "solver": "adams", **settings})

    done = []
    for after in 3, 25:
        run = server.watch(graph(), stopping(lambda: server.post("interrupt", {}), max([after, *done]) + 1))
        assert run.of_type("execution_interrupted")
        done += run.steps()
    run = server.watch(graph())
    assert "Resuming after step" in run.notes("sampler")
    assert len(set(done + run.steps())) == len(done + run.steps()) >= STEPS - 2
    unbroken = server.watch(graph(resume=False))
    assert len(unbroken.steps()) == STEPS
    assert distance(probed_latents(server, run), probed_latents(server, unbroken)) == 0


def test_a_cancelled_render_whose_seed_has_changed_says_which_would_go_on(server):
    def graph(seed):
        return clip_graph(
            shot={"width": 32, "height": 32, "num_frames": 5}, sampler={"steps": 60, "seed": seed}
        )

    left = 2**64 - 2
    cancelled = server.watch(graph(left), stopping(lambda: server.post("interrupt", {}), 1))
    assert cancelled.of_type("execution_interrupted")
    run = server.run(graph(1))
    assert f"unfinished with seed {left}" in run.notes("sampler")
    assert any(f"set it to {left}" in str(said["notes"]) for said in run.of_type("h3pack.notes"))  # as it runs
    notes = server.run(graph(left)).notes("sampler")
    assert "Resuming after step" in notes and "unfinished" not in notes


@pytest.mark.slow
def test_a_render_outlives_a_crash_of_the_server(models, tmp_path):
    require_comfyui()
    shutil.copytree(models, tmp_path / "models")
    stock = node("UNETLoader", unet_name=files.DIT.partition("/")[2], weight_dtype="default")
    long = clip_graph(sampler={"steps": STEPS})
    on_stock = clip_graph(stock=stock, sampler={"model": ["stock", 0]})
    with start_server(tmp_path) as server:
        finished = server_latents(server, on_stock)
        with pytest.raises(Exception, match=r"(?i)connection"):
            server.watch(long, stopping(server.process.kill, 5))
    with start_server(tmp_path) as server:
        run = server.run(long)
        assert "the text encoder was not run" in run.notes("text")
        assert run.steps()[0] > 5
        unbroken = server_latents(server, clip_graph(sampler={"steps": STEPS, "resume": False}))
        assert distance(probed_latents(server, run), unbroken) == 0
        again = server.run(on_stock)
        assert not again.steps() and distance(probed_latents(server, again), finished) == 0


@pytest.mark.parametrize(
    ("part", "tensor"),
    [(files.DIT, "blocks.0.norm1.weight"), (files.QWEN, "model.layers.0.input_layernorm.weight")],
)
def test_a_file_replaced_under_its_name_is_never_served_the_old_result(server, models, part, tensor):
    for name in "diffusion_models", "text_encoders", "vae":
        shutil.copytree(models / name, server.base / "models" / name / "plain", dirs_exist_ok=True)
    path = server.base / "models" / part.replace("/", "/plain/")
    graph = clip_graph(loader={name: f"plain{os.sep}{file}" for name, file in SINGLE_FILES.items()})
    before, status = server_latents(server, graph), path.stat()
    files.rewrite(path, path, lambda tensors: tensors | {tensor: -tensors[tensor]})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert distance(server_latents(server, graph), before) > 0.01


def test_saved_latents_open_exactly_here_and_on_the_command_line(server, tiny, tmp_path):
    saving = node("H3PackSaveLatent", samples=["sampler", 0], filename_prefix="潜 在/é")
    run = server.run(clip_graph(saving=saving))
    name = run.notes("saving").removeprefix("Saved as ")
    loading = {"load": node("H3PackLoadLatent", file=name), "probe": node("Probe", value=["load", 0])}
    assert distance(server_latents(server, loading), probed_latents(server, run)) == 0
    assert load_film(server.base / name).settings["seed"] == 7
    assert h3("decode", server.base / name, "--model", tiny, "-o", tmp_path / "clip.mp4")["frames"] == 22

    flags = [f"--output={tmp_path / 'still.png'}", f"--save-latents={server.base / name}"]
    h3("generate", f"--model={tiny}", *flags, *command_line_flags(seed=8))
    replaced = server_latents(server, loading)
    assert (
        distance(replaced, saved_latents(server.base / name))
        == 0
        < distance(replaced, probed_latents(server, run))
    )


@pytest.mark.parametrize("prefix", ["../up", "/root", "C:\\clip", "a/../../b", "", "what?"])
def test_latents_are_saved_only_in_the_output_folder(server, prefix):
    saving = node("H3PackSaveLatent", samples=["sampler", 0], filename_prefix=prefix)
    assert "output folder" in server.refusal(clip_graph(saving=saving, probe=None))


def test_a_prefix_can_hold_the_date(server):
    saving = node("H3PackSaveLatent", samples=["load", 0], filename_prefix="%date:yy%/two_%date:yyyy-MM-dd%")
    days = [date.today()]
    run = server.run({"load": node("H3PackLoadLatent", file="input/film.h3latent"), "saving": saving})
    days.append(date.today())
    assert run.notes("saving") in [f"Saved as output/{day:%y}/two_{day}_00001_.h3latent" for day in days]


def test_only_latents_are_offered_and_a_file_that_is_none_is_refused(server):
    shutil.copy(KEPT / "lora_v1.safetensors", server.base / "output")
    (server.base / "input/script.safetensors").write_bytes(save(random_latents()._asdict()))
    (server.base / "input/other.h3latent").write_bytes(save({}))
    offered = server.get("object_info/H3PackLoadLatent")["H3PackLoadLatent"]["input"]["required"]["file"]
    assert "input/script.safetensors" in str(offered) and "lora_v1" not in str(offered)
    loading = {
        "load": node("H3PackLoadLatent", file="input/other.h3latent"),
        "probe": node("Probe", value=["load", 0]),
    }
    assert "not an H3 latents file" in server.attempt(loading).error
    loading["load"]["inputs"]["file"] = "input/../../secret.safetensors"
    assert "not in" in server.refusal(loading)


def test_the_saved_video_carries_its_settings_and_the_node_its_health(server):
    run = server.run(clip_graph(**saving_video(), sampler={"seed": 202}))
    assert "looks like noise" in run.notes("decode")
    assert h3("check", server.saved(run, "save"))["settings"]["seed"] == 202
    log = (server.base / "log.txt").read_bytes()
    assert all(f"{stage} released".encode() in log for stage in ("Text encoding", "Sampling", "Decoding"))


@pytest.mark.parametrize(
    "sampler",
    [{"low_res_steps": 1}, pytest.param({"attention": "int8", "seed": 31}, marks=pytest.mark.slow)],
    ids=["low resolution first", "int8 attention"],
)
def test_a_render_leaves_no_tensor_for_the_garbage_collector(server, sampler):
    """That is why its stages can do without a collection. The planted tensor shows that one would be found."""
    # ComfyUI would otherwise drop earlier prompts' models between two nodes. It frees them by this run's end.
    server.post("free", {"free_memory": True})
    server.run({"empty": node("Garbage", value=str(sampler), stop=False)})
    graph = with_keyframes(
        before=node("Garbage", value=f"A kite, {sampler}.", stop=True),
        text={"prompt": ["before", 0]},
        shot={"width": 128, "height": 64},
        sampler=sampler,
        probe=node("Garbage", value=["decode", 0], stop=False, plant=True),
        decode=saving_video()["decode"],
    )
    assert server.run(graph).outputs["probe"]["shapes"] == [[3, 5]]
