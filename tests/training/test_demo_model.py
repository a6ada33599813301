"""The demo model: that it is what its source builds, and what it has learned, judged from MP4 files."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.pipeline.store import Store
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.weights.demo import COLOURS, DEMO_MODEL, DemoScene
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness import demo_accuracy, training
from comfyui_h3.harness import demo_checks as checks
from comfyui_h3.harness.demo_judge import LARGEST_STEP, agreement, sight, watch
from comfyui_h3.tools.demo_model import dit, latent_space, video_vae
from comfyui_h3.tools.demo_model.build import Steps, build
from comfyui_h3.tools.demo_model.curriculum import Lesson, Prompts
from comfyui_h3.tools.demo_model.scenes import HELD_OUT, is_held_out
from comfyui_h3.tools.demo_model.vocabulary import Vocabulary
from support.command import h3
from support.compare import distance
from support.networks import CPU

FOLDER = CheckpointFolder(DEMO_MODEL)
PATH = demo_clips.straight_path(torch.tensor([0.3, 0.9]), "up", 22)


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    return checks.Studio(DEMO_MODEL, tmp_path_factory.mktemp("studio"))


@pytest.fixture(scope="module")
def prompts():
    return Prompts(Vocabulary(), DEMO_MODEL / "tokenizer")


def files(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def test_it_is_under_10_mb():
    assert 1e6 < sum(path.stat().st_size for path in files(DEMO_MODEL).values()) < 10e6


def test_the_judge_reads_the_world_and_is_not_fooled_by_stillness_or_a_jump():
    def seen(scene, path):
        frames = (255 * demo_clips.draw(COLOURS[scene.colour], scene.shape, path)).round().byte()
        return sight(frames.numpy(), demo_clips.play(path).numpy())

    scenes, generator = checks.spread_scenes(4), np.random.default_rng(0)
    paths = [
        demo_clips.straight_path(demo_clips.start_of(s.direction, generator), s.direction, 22) for s in scenes
    ]
    sightings = list(map(seen, scenes, paths))
    assert checks.Following.of(sightings, scenes) == (1, 1, 1, 1, 1) and min(agreement(sightings)) > 0.99
    assert max(checks.mismatched_sound(sightings)) < 0.5
    assert seen(scenes[0], PATH[:1].expand(22, 2)).direction is None
    assert not seen(scenes[0], torch.cat([PATH[:11], PATH[11:] - 0.2])).is_smooth


@torch.no_grad()
def test_the_vaes_carry_the_world_and_give_the_latents_that_training_computes():
    video, audio = FOLDER.video_vae().load(CPU), FOLDER.audio_vae().load(CPU)
    frames, latent = (
        demo_clips.draw(COLOURS["green"], "ball", PATH),
        latent_space.video_latent(COLOURS["green"], "ball", PATH),
    )
    assert distance(video.encode(frames, CPU), latent) < 0.3 < 4 < latent.max()
    decoded = torch.stack(list(decode_frames(video.decode_window, latent)))
    assert (decoded - frames).abs().mean() < 0.005 < 0.02 < (decoded - frames.flip(2)).abs().mean()

    sound, latent = demo_clips.play(PATH), latent_space.audio_latent(PATH)
    for shift in 0, 37:  # its phase does not matter
        assert (
            distance(audio.encode(sound.roll(shift, 1))[..., 1:-1], latent[..., 1:-1]) < 0.2 < 2 < latent.max()
        )
    assert distance(audio.decode(latent)[:, 800:28_000], sound[:, 800:28_000]) < 0.01 < 0.2 < sound.max()


def test_the_text_encoder_gives_the_states_that_training_looks_up(prompts):
    part, prompt = FOLDER.text_encoder(), "A Red ball, zib!"
    states = part.encoder.encode(
        part.processor.process(prompt, [Image.new("RGB", (128, 96), "red")]), CPU, torch.float32
    )
    assert torch.equal(states, prompts.states[prompts.tokens(prompt, 1).ids])


def test_training_has_every_kind_of_condition_and_no_held_out_scene(prompts, monkeypatch):
    scenes, prompt = [], DemoScene.prompt
    monkeypatch.setattr(
        DemoScene, "prompt", lambda scene, phrasing: scenes.append(scene) or prompt(scene, phrasing)
    )
    generator = np.random.default_rng(0)
    examples = [Lesson(prompts, 39, generator).example(text_weight=6) for _ in range(200)]
    assert len({scene[::2] for scene in scenes}) == 16 - len(HELD_OUT)
    assert not any(map(is_held_out, scenes))
    anchors = {
        (each.frame, each.video.shape[2]) for e in examples for each in e.conditions if each.video is not None
    }
    assert {(0, 1), (38, 1), (0, 7)} <= anchors and any(0 < frame < 38 for frame, _ in anchors)
    for stream in range(2):
        shares = {float(e.masks[stream].mean()) for e in examples if e.masks[stream] is not None}
        assert 0 in shares and any(0 < share < 1 for share in shares)


@pytest.mark.slow
def test_the_build_resumes_exactly_and_gives_the_shipped_files_but_for_training(tmp_path, monkeypatch):
    monkeypatch.setattr(video_vae, "_DRAWINGS", 10)
    for name, stops in {"straight": [(2, 2)], "resumed": [(1, 0), (2, 1), (2, 2)]}.items():
        for steps in stops:
            build(tmp_path / name, tmp_path / f"{name} work", print, Steps(*steps, decoder=2, upscaler=2))
    straight, resumed, shipped = map(files, (tmp_path / "straight", tmp_path / "resumed", DEMO_MODEL))
    assert straight.keys() == shipped.keys()
    for name, path in straight.items():
        assert path.read_bytes() == resumed[name].read_bytes()
        if name.endswith(".safetensors"):
            ours, theirs = load_file(path), load_file(shipped[name])
            is_trained = name.startswith(("transformer/", "vae/", "latent_upscale_models/"))
            assert all(ours[key].shape == theirs[key].shape for key in theirs)
            assert all(torch.allclose(ours[key], theirs[key], atol=2e-3) for key in theirs) != is_trained
        else:
            assert path.read_text() == shipped[name].read_text()
    assert FOLDER.dit().config == dit.CONFIG


def test_the_demo_shows_its_prompt_with_sound_that_follows_and_no_warning(tmp_path):
    result = h3("demo", "-o", tmp_path / "a.mp4")
    seen = watch(tmp_path / "a.mp4")
    assert result["prompt"] == DemoScene(seen.colour(), seen.shape, seen.direction).prompt()
    assert agreement([seen])[1] >= 0.9 and seen.is_smooth
    assert result["health"]["warnings"] == [] and "green, blue" in " ".join(result["notes"])


@pytest.mark.slow
def test_the_demo_takes_other_prompts_and_warns_of_words_that_it_lacks(tmp_path):
    result = h3("demo", "--prompt", "A kite moves up.", "--seed=1", "-o", tmp_path / "a.mp4")
    assert any("needs exactly one colour and one shape" in note for note in result["notes"])
    assert (result["prompt"], result["seed"]) == ("A kite moves up.", 1)


@pytest.mark.slow
def test_clips_follow_their_prompts_and_not_shuffled_ones(studio):
    """The first third of the benchmark's clips."""
    seen, warned = checks.from_prompts(studio, scenes := checks.spread_scenes(11))
    following, by_chance = checks.Following.of(seen, scenes), checks.Following.shuffled(seen, scenes)
    assert any(map(is_held_out, scenes)) and not warned
    assert min(following.both, following.shape) >= 0.9 and by_chance.both < 0.25
    assert min(agreement(seen)) >= 0.9 and max(checks.mismatched_sound(seen)) < 0.5


@pytest.mark.slow
def test_a_first_frame_decides_the_start_and_an_extension_does_not_jump(studio):
    assert max(checks.start_errors(studio, 3)) <= LARGEST_STEP < min(checks.start_errors(studio, 3, False))
    joins, cuts, _ = zip(*checks.join_steps(studio, 2), strict=True)
    assert max(joins) <= LARGEST_STEP < min(cuts)


@pytest.mark.slow
def test_a_lora_teaches_it_a_new_word_and_old_prompts_still_work(studio, tmp_path):
    taught = checks.Studio(DEMO_MODEL, tmp_path, [checks.learn_novelty(DEMO_MODEL, tmp_path)])
    assert checks.novelty_share(taught, 5) >= 0.8 and checks.novelty_share(studio, 5) <= 0.1
    seen, _ = checks.from_prompts(taught, scenes := checks.spread_scenes(4), checks.SHORT)
    assert checks.Following.of(seen, scenes).both == 1


@pytest.mark.slow
def test_a_reward_on_decoded_clips_rises_and_a_shuffled_one_does_not(tmp_path):
    networks, store = Networks.open(FOLDER, False), Store(tmp_path, print)
    scorer = training.frame_scores(networks, training.height)
    trained, control = (training.gain(networks, training.DEMO, scorer, store, each) for each in (False, True))
    assert abs(control.in_sd) < 1 < trained.in_sd


@pytest.mark.slow
def test_the_accuracy_benchmark_tells_more_steps_and_an_approximation():
    pytest.importorskip("comfy_kitchen")
    sampler = demo_accuracy.Sampler(DEMO_MODEL, 3, checks.SHORT)
    reference, usual, few = (sampler.sample(SamplerSettings(steps)) for steps in (100, 20, 8))
    near, far = (np.array(demo_accuracy.errors(clips, reference)) for clips in (usual, few))
    rounded = np.array(demo_accuracy.errors(sampler.sample(SamplerSettings(20), sampler.int8(False)), usual))
    assert (rounded > 0).all() and (rounded < near).all() and (near < far).all()
