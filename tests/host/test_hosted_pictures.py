"""H3-Image's labels with ComfyUI's own tokenizer, which may know only H3's."""

import pytest

from comfyui_h3.h3.media.pictures import Picture
from comfyui_h3.h3.request.media import Reference
from comfyui_h3.h3.request.shot import plan_picture
from comfyui_h3.harness.pictures import picture
from support import h3_image
from support.stock_objects import stock_clip


@pytest.mark.slow
def test_a_stock_clip_gets_the_labels_without_brackets(comfyui, monkeypatch):
    from comfyui_h3.nodes.host.clip import _tokenize

    def shape(tokens):
        return ["picture" if isinstance(token, dict) else token for token, _ in tokens["qwen3vl_32b"][0]]

    h3_image.shrink(monkeypatch)
    clip, asked = stock_clip(), {"width": 0, "height": 0, "megapixels": 0, "aspect_ratio": "1:1"}
    shot = plan_picture(asked, True, None).with_references(
        *(Reference(Picture(name, picture(64, 64))) for name in "AB")
    )
    block = [151652, "picture", 151653]  # Qwen's vision_start and vision_end
    first, second, prompt = (
        shape(clip.tokenize(text)) for text in ("Picture 1: ", "Picture 2: ", "<Picture 2>")
    )
    assert shape(_tokenize(clip, "<Picture 2>", shot)) == first + block + second + block + prompt
