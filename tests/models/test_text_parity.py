"""Qwen's layer-50 states, and their tags, against diffusers' text steps."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3.encoders import MiniMaxH3FL2VATextEncoderStep

from comfyui_h3.h3.media.pictures import Picture
from comfyui_h3.h3.models import runtime
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.encode.prompts import encode_text
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.pictures import picture
from support.compare import assert_matches, distance
from support.networks import CPU
from support.reference import pipeline

PROMPT = "[Shot 1] A kite.\n\n<d>[Chinese] 风筝</d> 🪁"


@pytest.fixture(scope="module")
def encode(tiny):
    part = CheckpointFolder(tiny).text_encoder()

    def run(prompt, pictures, size):
        keyframes = {
            name: Picture(name, p) for name, p in zip(("first_frame", "last_frame"), pictures, strict=False)
        }
        shot = plan_shot(width=size[0], height=size[1], **keyframes)
        return encode_text(Context(CPU, torch.float32), part, prompt, shot)

    return run


# Qwen's processor enlarges the smaller canvas, and leaves the larger as it is.
@pytest.mark.parametrize(("count", "size"), [(0, (96, 64)), (1, (96, 64)), (2, (352, 224))])
def test_states_and_tags(tiny, encode, count, size):
    pictures = [picture(*size, seed) for seed in range(count)]
    request = PipelineState()
    request.set("prompt", PROMPT)
    request.set("keyframes", pictures)
    _, expected = MiniMaxH3FL2VATextEncoderStep()(pipeline(tiny), request)

    text = encode(PROMPT, pictures, size)
    if pictures:
        control = encode(PROMPT, [*pictures[:-1], picture(*size, 9)], size)
    else:
        control = encode(PROMPT.replace("kite", "bird"), [], size)
    assert_matches(text.states, expected.get("prompt_embeds")[0], 1e-4, control.states)
    assert text.tags.tolist() == expected.get("text_token_tags").tolist()


def test_attention_needs_no_flash_kernel_to_stay_linear_in_memory(tiny, monkeypatch):
    """PyTorch's other fused kernel takes no grouped keys, and a mask would itself be rows × rows."""

    def spy(query, key, value, attn_mask=None, **options):
        calls.append((attn_mask is None and key.shape == query.shape, options.get("is_causal")))
        return attend(query, key, value, attn_mask, **options)

    part, calls, attend = CheckpointFolder(tiny).text_encoder(), [], F.scaled_dot_product_attention
    shown = part.processor.process("A kite.", [picture(64, 64)])
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    fused = part.encoder.encode(shown, torch.device("cpu"), torch.float32)
    assert calls == [(True, False)] * 3 + [(True, True)] * 50

    # With no fused kernel at all, a few queries go at a time.
    monkeypatch.setattr(runtime, "has_fused_attention", lambda *_: False)
    monkeypatch.setattr(runtime, "_QUERY_CHUNK", 32)
    assert distance(part.encoder.encode(shown, torch.device("cpu"), torch.float32), fused) < 1e-4
    assert len(calls) > 3 * 53
