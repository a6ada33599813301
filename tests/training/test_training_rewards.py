"""Each reward ranks clips as its name says. The models are small random copies of the real classes."""

import json
import shutil
import string
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape, samples_in
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.training.grpo import built_in
from comfyui_h3.h3.training.grpo.rewards import DecodedClip, RewardChoice, parse_rewards
from comfyui_h3.h3.training.grpo.scoring import Scorer, open_reward
from comfyui_h3.harness.media_files import footage, tone
from support import model_files
from support.compare import assert_matches
from support.loras import noise
from support.networks import CPU

CONTEXT = Context(CPU, torch.float32)
SHAPE = ClipShape(Canvas(96, 64), 5)
SMOOTH = Latents(torch.ones(SHAPE.video_latent), torch.zeros(SHAPE.audio_latent))
CLIP = DecodedClip("a kite", {}, footage(5), tone(5 / 24), SMOOTH)
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_sharpness_and_motion():
    blurred = np.stack([Image.fromarray(frame).filter(ImageFilter.GaussianBlur(2)) for frame in CLIP.frames])
    assert built_in.sharpness(CLIP) > 5 * built_in.sharpness(replace(CLIP, frames=blurred))
    assert built_in.motion(replace(CLIP, frames=CLIP.frames[[0] * 5])) == 0
    fade = np.broadcast_to(np.arange(0, 255, 51, dtype=np.uint8)[:, None, None, None], CLIP.frames.shape)
    assert built_in.motion(replace(CLIP, frames=fade)) == pytest.approx(0.2)


@pytest.mark.parametrize(("level", "expected"), [(0.1, 0), (1, -1), (0.01, -1), (0, -5)])
def test_loudness_is_best_at_minus_20_db(level, expected):
    sound = np.full_like(CLIP.sound, level)
    assert built_in.loudness(replace(CLIP, sound=sound)) == pytest.approx(expected, abs=1e-5)


def test_sync_wants_the_sound_to_start_with_the_change():
    def with_bang_at(frame):
        sound = CLIP.sound.copy()
        sound[:, : samples_in(frame)] = 0
        return built_in.sync(replace(CLIP, frames=CLIP.frames[[0, 0, 1, 1, 1]], sound=sound))

    assert with_bang_at(2) > 0.99 and with_bang_at(3) < 0 and with_bang_at(5) == 0


def test_health_falls_with_each_fault():
    cells = np.random.default_rng(0).integers(0, 60, (5, 4, 6, 1), np.uint8).repeat(16, 1).repeat(16, 2)
    faults = [
        {"frames": CLIP.frames // 2 + cells},
        {"frames": 0 * CLIP.frames},
        {"sound": 20 * CLIP.sound},
        {"latents": SMOOTH._replace(video=noise("video", *SHAPE.video_latent))},
    ]
    assert built_in.health(CLIP) > -0.05
    assert all(built_in.health(replace(CLIP, **fault)) < -0.4 for fault in faults)


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["os.system"], "no reward called 'os.system'"),
        (["motion:much"], "Write a number"),
        (["motion:nan"], "Write a number"),
        (["motion=0.5"], "takes no model"),
        (["clip"], "needs a model"),
        (["clip=hub:../a"], "not the name of a model"),
        (["sync", "sync:2"], "twice"),
        (["sync:0"], "No reward has a weight"),
    ],
)
def test_a_bad_choice_is_refused(texts, words):
    with pytest.raises(H3Error, match=words):
        parse_rewards(texts)


def test_a_choice_survives_its_text_form():
    choices = parse_rewards([" motion : -2 ", r"clip:0.5=C:\models\a=b"])
    assert choices == [("motion", -2, ""), ("clip", 0.5, r"C:\models\a=b")]
    assert parse_rewards([str(choice) for choice in choices]) == choices


def test_an_installed_package_adds_a_reward_and_rewards_are_weighted(tmp_path, monkeypatch):
    (info := tmp_path / "wishes-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: wishes\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[h3pack.rewards]\nwished = wishes:make\ngone = wishes:gone\n")
    (tmp_path / "wishes.py").write_text("make = lambda folder, context: lambda clip: clip.fields['wish']")
    monkeypatch.syspath_prepend(tmp_path)
    scorer = Scorer(CONTEXT, None, parse_rewards(["wished:2", "motion:-1"]), [])
    motion = built_in.motion(CLIP)
    assert scorer.score(replace(CLIP, fields={"wish": 3})) == (6 - motion, {"wished": 3, "motion": motion})
    with pytest.raises(H3Error, match="wished gave nan"):
        scorer.score(replace(CLIP, fields={"wish": float("nan")}))
    with pytest.raises(H3Error, match="gone cannot be loaded"):
        open_reward(RewardChoice("gone"), CONTEXT)


def saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, model.eval(), processor


@pytest.fixture(scope="module")
def clip_model(tmp_path_factory):
    import transformers as t

    words = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {word: index for index, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    text = SMALL | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "max_position_embeddings": 20}
    config = t.CLIPConfig(
        text_config=text, vision_config=SMALL | {"image_size": 32, "patch_size": 8}, projection_dim=12
    )
    pictures = t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    torch.manual_seed(0)
    processor = t.CLIPProcessor(pictures, t.CLIPTokenizer(vocabulary, []))
    return saved(tmp_path_factory.mktemp("clip"), t.CLIPModel(config), processor)


@pytest.fixture(scope="module")
def clap_model(tmp_path_factory):
    import transformers as t

    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.ascii_lowercase]
    text = SMALL | {"vocab_size": len(words), "max_position_embeddings": 22}
    audio = {
        "spec_size": 64,
        "num_mel_bins": 16,
        "window_size": 4,
        "patch_embeds_hidden_size": 8,
        "hidden_size": 16,
    }
    audio |= {"depths": [1, 1], "num_attention_heads": [2, 2]}
    sounds = t.ClapFeatureExtractor(feature_size=16, max_length_s=1, truncation="rand_trunc")
    torch.manual_seed(0)
    model = t.ClapModel(t.ClapConfig(text_config=text, audio_config=audio, projection_dim=12))
    for name, weight in model.audio_model.named_parameters():  # as initialised, it barely hears
        weight.data = noise(name, *weight.shape) / weight[0].numel() ** 0.5 if weight.ndim > 1 else weight.data
    tokenizer = t.RobertaTokenizer({word: index for index, word in enumerate(words)}, [])
    return saved(tmp_path_factory.mktemp("clap"), model, t.ClapProcessor(sounds, tokenizer))


@pytest.mark.parametrize("name", ["clip", "pickscore"])
def test_the_picture_reward_is_the_models_own_logit_without_its_scale(clip_model, name):
    folder, model, processor = clip_model
    reward = open_reward(RewardChoice(name, source=str(folder)), CONTEXT)
    inputs = processor(text=["a kite"], images=list(map(Image.fromarray, CLIP.frames)), return_tensors="pt")
    expected = model(**inputs).logits_per_image.mean() / model.logit_scale.exp()
    assert_matches(reward(CLIP), expected, 1e-6, control=reward(replace(CLIP, prompt="a boat")))
    assert_matches(reward(CLIP), expected, 1e-6, control=reward(replace(CLIP, frames=255 - CLIP.frames)))
    structured = "integrated_multimodal_description: a kite\n\noverall_soundscape: wind"
    structured += "\n\nintegrated_multimodal_description: a boat"
    assert reward(replace(CLIP, prompt=structured)) == reward(CLIP)
    assert reward(replace(CLIP, prompt="a boat", fields={"picture_text": "a kite"})) == reward(CLIP)


def test_the_sound_reward_hears_the_sound_at_the_models_own_rate(clap_model):
    folder, model, processor = clap_model
    reward = open_reward(RewardChoice("clap", source=str(folder)), CONTEXT)

    def chord(rate, seconds=0.5):
        """Faded in and out, and with every band filled, so that any good resampler gives the same."""
        pitches = np.arange(40, 14_000, 97)
        tones = tone(seconds, rate, pitches) * np.where(pitches // 2000 % 2, 0.03, 3)[:, None]
        return (tones.mean(0) * np.hanning(tones.shape[1])).astype(np.float32)

    def expected(rate):
        features = processor.feature_extractor(chord(rate), sampling_rate=48_000, return_tensors="pt")
        logit = model(**features, **processor.tokenizer(["wind"], return_tensors="pt")).logits_per_audio
        return logit[0, 0] / model.logit_scale_a.exp()

    clip = replace(CLIP, prompt="a kite\noverall_soundscape: wind\nnon_diegetic_music: N/A")
    sides = np.array([[2], [0]], np.float32)
    ours = reward(replace(clip, sound=sides * chord(32_000)))
    assert_matches(ours, expected(48_000), 1e-4, control=expected(32_000))
    longer = replace(clip, sound=sides * chord(32_000, 2.5))
    assert reward(longer) == reward(longer) != ours


def test_a_long_text_is_cut_with_one_note(clip_model, clap_model):
    for name, (folder, *_) in ("clip", clip_model), ("clap", clap_model):
        notes = []
        reward = open_reward(RewardChoice(name, source=str(folder)), replace(CONTEXT, note=notes.append))
        assert reward(replace(CLIP, prompt="kite " * 50)) == reward(replace(CLIP, prompt="kite " * 60))
        assert len(notes) == 1 and "first 20 tokens" in notes[0]


def test_only_a_hub_name_downloads_and_never_a_pickle(clip_model, monkeypatch):
    asked = []

    def download(name, allow_patterns):
        asked.append((name, allow_patterns))
        return str(clip_model[0])

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(H3Error, match="not a folder"):
        open_reward(RewardChoice("clip", source="owner/name"), CONTEXT)
    assert -1 < open_reward(RewardChoice("clip", source="hub:owner/name"), CONTEXT)(CLIP) < 1
    assert asked == [("owner/name", ["config.json"]), ("owner/name", ["*.json", "*.txt", "*.safetensors"])]
    with pytest.raises(H3Error, match="holds a clip model"):
        open_reward(RewardChoice("clap", source="hub:owner/other"), CONTEXT)
    assert asked[2:] == [("owner/other", ["config.json"])]


def test_a_kernel_that_a_models_config_names_is_not_fetched(clip_model, tmp_path):
    folder = shutil.copytree(clip_model[0], tmp_path / "clip")
    config = json.loads((folder / "config.json").read_bytes())
    named = dict.fromkeys(("attn_implementation", "_attn_implementation"), "no_such_kernel")
    (folder / "config.json").write_text(json.dumps(config | named))
    plain, naming = (open_reward(RewardChoice("clip", source=str(f)), CONTEXT) for f in (clip_model[0], folder))
    assert naming(CLIP) == plain(CLIP)


def test_a_wrong_or_incomplete_model_is_refused(clip_model, tmp_path):
    def refused(name, words):
        with pytest.raises(H3Error, match=words):
            open_reward(RewardChoice(name, source=str(folder)), CONTEXT)

    folder = shutil.copytree(clip_model[0], tmp_path / "clip")
    weights = folder / "model.safetensors"
    refused("clap", "holds a clip model")
    tokenizer = (folder / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    refused("clip", "tokenizer")
    tokenizer.rename(folder / tokenizer.name)
    model_files.rewrite(
        weights, weights, lambda tensors: {n: t for n, t in tensors.items() if "visual" not in n}
    )
    refused("clip", "lacks 1 tensors")
    weights.unlink()
    torch.save(clip_model[1].state_dict(), folder / "pytorch_model.bin")
    refused("clip", "safetensors")
