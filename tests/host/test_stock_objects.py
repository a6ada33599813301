"""Our stages take ComfyUI's own CLIP and VAE objects."""

import pytest
import torch

from comfyui_h3.harness.pictures import as_frames, picture
from support.compare import assert_matches, distance
from support.stages import call, condition, our_clip_and_vaes, our_model, sample
from support.stock_objects import stock_audio_vae, stock_clip, stock_video_vae


@pytest.fixture(scope="module")
def stock(comfyui, tiny):
    return stock_clip(), stock_video_vae(tiny), stock_audio_vae(tiny)


def test_conditioning_equals_the_stock_nodes(stock, tiny):
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3ImageToVideo

    def ours(first, last):
        positive, latent = condition(*stock, first_frame=first, last_frame=last)
        return tuple(sample(model, positive, latent)["samples"].unbind())

    model = our_model(tiny)
    first, last = (as_frames(picture(96, 64, seed)) for seed in (1, 2))
    with torch.inference_mode():
        theirs = MiniMaxH3ImageToVideo.execute(stock[0], stock[1], "A kite.", 96, 64, 22, first, last).args
    assert_matches(
        ours(first, last), tuple(sample(model, *theirs)["samples"].unbind()), 1e-5, ours(last, first)
    )


def test_stock_vaes_stream_to_the_clip_that_ours_give(stock, tiny):
    clip, vae, audio_vae = our_clip_and_vaes(tiny)
    model = our_model(tiny)
    samples, other = (
        sample(model, *condition(clip, vae, audio_vae, num_frames=39, width=64, height=32), seed=seed)
        for seed in (1, 2)
    )

    def frame(latent, decoder, number):
        return call("decode.DecodeImage", samples=latent, vae=decoder, frame=number)[0]

    for number in 0, 16, 22, 38:
        assert_matches(
            frame(samples, stock[1], number), frame(samples, vae, number), 1e-4, frame(other, vae, number)
        )
    video, sound = call("decode.Decode", samples=samples, vae=stock[1], audio_vae=stock[2]).args
    assert video.get_components().images.shape == (39, 32, 64, 3)
    expected = call("decode.Decode", samples=samples, vae=vae, audio_vae=audio_vae)[1]["waveform"]
    assert distance(sound["waveform"], expected) < 1e-4 * expected.abs().max()
