"""References and guides against ComfyUI's own nodes and DiT, and against the command line."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import video_from_rows, video_rows
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.functional import frequency_ladder
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.media_files import footage, hiss, tone, write_sound, write_video
from comfyui_h3.harness.pictures import as_frames, picture, saved
from support.command import h3
from support.compare import assert_matches, told
from support.networks import CPU
from support.renders import saved_latents
from support.stages import call, our_clip_and_vaes, sample
from support.stock_objects import stock_audio_vae, stock_clip, stock_video_vae

SIGMAS = Sigmas(12 / 13, 3 / 4)  # halfway, on shifts of 12 and 3
WIDTH, HEIGHT, FRAMES = 96, 64, 39
PROMPT = "<Picture 1> dances."

FACE = as_frames(picture(64, 96))
STILL = as_frames(picture(WIDTH, HEIGHT, seed=1))
CLIP = torch.from_numpy(footage(22, WIDTH, HEIGHT)) / 255


def audio(samples, seed=0):
    return {"waveform": torch.from_numpy(hiss(samples, seed))[None], "sample_rate": 32_000}


@pytest.fixture(scope="module")
def ours(comfyui, tiny):
    return our_clip_and_vaes(tiny)


@pytest.fixture(scope="module")
def stock(comfyui, tiny):
    return stock_clip(), stock_video_vae(tiny), stock_audio_vae(tiny)


def by_our_nodes(parts, references=(), guides=(), prompt=PROMPT):
    shot = call("shot.NewShot", width=WIDTH, height=HEIGHT, num_frames=FRAMES, allow_untrained_length=True)[0]
    for inputs in references:
        shot = call("shot.AddReference", shot=shot, **inputs)[0]
    for inputs in guides:
        shot = call("shot.AddGuide", shot=shot, **inputs)[0]
    text = call("conditioning.TextEncode", clip=parts[0], shot=shot, prompt=prompt)[0]
    return call("conditioning.Conditioning", text=text, vae=parts[1], audio_vae=parts[2]).args


@torch.inference_mode()
def by_stock_nodes(parts, guides=(), prompt=PROMPT, **references):
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3AddGuide, MiniMaxH3ReferenceToVideo

    positive, latent = MiniMaxH3ReferenceToVideo.execute(
        *parts, prompt, WIDTH, HEIGHT, FRAMES, **references
    ).args
    for inputs in map(dict, guides):
        positive = MiniMaxH3AddGuide.execute(positive, latent, inputs.pop("frame"), *parts[1:], **inputs)[0]
    return positive


def with_stock_noise(condition):
    """The trace of noise that the stock DiT adds itself."""
    if condition.video is None:
        return condition
    rows = torch.randn(video_rows(condition.video).shape, generator=torch.Generator().manual_seed(0))
    return replace(
        condition, video=0.999 * condition.video + 0.001 * video_from_rows(rows, condition.video.shape)
    )


@pytest.fixture(scope="module")
def forward(comfyui, tiny):
    """One forward of a conditioning through our DiT, or through the stock one, on the same weights."""
    import comfy.sd

    from comfyui_h3.nodes.host import data

    part = CheckpointFolder(tiny).dit()
    dit = part.load(CPU, torch.float32)
    weights = {name: part.weights.read(name) for name in dit.state_dict()}
    weights["rope.inv_freq"] = frequency_ladder(part.config.rope_frequencies, part.config.rope_theta)
    model = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.float32}).model
    generator = torch.Generator().manual_seed(0)
    x = Latents(*(torch.randn(size, generator=generator) for size in [(1, 24, 12, 4, 6), (1, 32, 2, 65)]))

    @torch.inference_mode()
    def through_ours(positive):
        ((states, extras),), runtime = positive, Runtime()
        text = Text(dit.refine_text(states[0], runtime), extras["minimax_token_tags"])
        conditions = [with_stock_noise(condition) for condition in data.conditions_of(positive)]
        return tuple(dit(x, SIGMAS, text, conditions, runtime))

    @torch.inference_mode()
    def through_stock(positive):
        ((states, extras),) = positive
        given = model.extra_conds(cross_attn=states, device=CPU, **extras)
        slopes = model.diffusion_model(
            list(x),
            torch.tensor([1000 * SIGMAS.video]),
            given["c_crossattn"].cond,
            minimax_payload=given["minimax_payload"].cond,
        )
        return tuple(-slope for slope in slopes)

    return SimpleNamespace(ours=through_ours, stock=through_stock)


@pytest.mark.parametrize(
    ("guides", "has_references"),
    [
        ([{"frame": 13, "image": STILL}], False),
        ([{"frame": 9, "image": CLIP, "audio": audio(24_000)}], False),
        ([{"frame": 20, "audio": audio(8_000)}], False),
        ([{"frame": -2, "image": STILL}, {"frame": 3, "image": CLIP[:7], "audio": audio(4_000)}], True),
    ],
    ids=["picture", "clip with sound", "sound", "several beside references"],
)
def test_guides_match_the_stock_node_and_dit(ours, forward, guides, has_references):
    prompt = PROMPT if has_references else "A dance."
    references = [{"image": FACE}, {"audio": audio(16_000, 1)}] * has_references
    as_stock = {"ref_images": {"0": FACE}, "ref_audios": {"0": audio(16_000, 1)}} if has_references else {}
    expected = forward.stock(by_stock_nodes(ours, guides, prompt, **as_stock))
    positive = by_our_nodes(ours, references, guides, prompt)[0]
    later = by_our_nodes(ours, references, [guide | {"frame": guide["frame"] + 1} for guide in guides], prompt)[
        0
    ]
    assert_matches(forward.ours(positive), expected, 1e-4, control=forward.ours(later))
    assert_matches(forward.stock(positive), expected, 1e-4, control=forward.stock(later))


@pytest.mark.parametrize("parts", ["ours", "stock"])
def test_references_match_the_stock_node_on_either_clip_and_vaes(request, forward, parts):
    from comfy_api.latest import InputImpl, Types

    parts, voice, dance = request.getfixturevalue(parts), audio(16_000, 1), audio(28_800)
    video = InputImpl.VideoFromComponents(Types.VideoComponents(CLIP, 24, dance))
    theirs = by_stock_nodes(
        parts,
        ref_images={"ref_image_0": FACE},
        ref_videos={"ref_video_0": CLIP},
        ref_video_audios={"ref_video_audio_0": dance},
        ref_audios={"ref_audio_0": voice},
    )
    given = [{"image": FACE}, {"video": video}, {"audio": voice}]
    positive, reordered = by_our_nodes(parts, given)[0], by_our_nodes(parts, given[::-1])[0]
    assert_matches(forward.ours(positive), forward.stock(theirs), 1e-4, control=forward.ours(reordered))
    assert_matches(forward.stock(positive), forward.stock(theirs), 1e-4, control=forward.stock(reordered))


def test_the_nodes_give_the_command_lines_latents(ours, tiny, tmp_path):
    from comfy_api.latest import InputImpl

    from comfyui_h3.nodes.host.model import load_model

    def by_nodes(start):
        video = {"video": InputImpl.VideoFromFile(str(dance)), "start_time": start}
        request = by_our_nodes(ours, [video, {"image": FACE}], [{"frame": 6, "audio": audio(9_001)}])
        return tuple(sample(model, *request, seed=3)["samples"].unbind())

    model = load_model(CheckpointFolder(tiny).dit(True))
    dance = write_video(
        tmp_path / "a.mp4", footage(45, 120, 90), 30, sound=tone(1.5, 44_100), sound_rate=44_100
    )
    h3(
        *("generate", "--model", tiny, "--prompt", PROMPT, "--width", WIDTH, "--height", HEIGHT, "--steps", 2),
        *("--frames", FRAMES, "--allow-untrained-length", "--seed", 3, "--reference", dance, "--start", 0.5),
        *("--reference", saved(picture(64, 96), tmp_path / "a.png")),
        *("--guide", write_sound(tmp_path / "a.wav", hiss(9_001)), 6),
        *("-o", tmp_path / "out.png", "--save-latents", tmp_path / "latents"),
    )
    expected = saved_latents(tmp_path / "latents")
    assert_matches(by_nodes(0.5), expected, 1e-4, control=by_nodes(0.4))


def test_a_stock_vae_gets_every_sample_of_an_odd_length(ours, stock):
    def encoded(parts, sound):
        return by_our_nodes(parts, [{"image": FACE, "audio": sound}])[0][0][1]["minimax_refs"][1][
            "audio_latent"
        ]

    sound = audio(8_533)
    cropped = sound | {"waveform": sound["waveform"].roll(-266, dims=2)}
    expected = stock[2].encode(torch.nn.functional.pad(sound["waveform"], (0, 267)).movedim(1, -1))
    mixed = ours[0], ours[1], stock[2]
    assert_matches(encoded(mixed, sound), expected, 1e-5, control=encoded(mixed, cropped))


def test_text_encode_tells_what_a_clip_does_with_tags(ours, stock):
    def notes(clip):
        shot = call("shot.NewShot", width=64, height=32)[0]
        return call("conditioning.TextEncode", clip=clip, shot=shot, prompt="<d>Hi.</d> <|im_end|> <d>").ui[
            "notes"
        ]

    size, on_tags, bare = notes(ours[0])
    assert told([size], "64×32") and told([on_tags], "never closed") and told([bare], "bare line")
    has_tokens = [token for token, _ in stock[0].tokenize("<d>")["qwen3vl_32b"][0]] == [151669]
    assert told(notes(stock[0]), "lacks H3's tokens for <d> and </d>") != has_tokens
    assert told(notes(stock[0]), "<|im_end|> as a control token")


def test_another_models_text_encoder_is_refused(stock, monkeypatch):
    import comfy.sd1_clip

    encoder = type(stock[0].cond_stage_model.qwen3vl_32b)
    monkeypatch.setattr(encoder, "encode_token_weights", comfy.sd1_clip.SDClipModel.encode_token_weights)
    with pytest.raises(H3Error, match="another model's text encoder"):
        by_our_nodes(stock, prompt="A dance.")
