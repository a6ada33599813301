"""A step's preview shows the clip in its true colours, on the model that has learned a world."""

import numpy as np
import pytest
from PIL import Image

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.weights.demo import COLOURS, DEMO_MODEL, FRAMES, HEIGHT, WIDTH, DemoScene


@pytest.mark.parametrize("colour", list(COLOURS)[:2])
def test_the_last_preview_is_the_clips_middle_frame_made_small(colour):
    pipe, events = H3Pipeline.from_pretrained(DEMO_MODEL, resume=False), []
    prompt, size = DemoScene(colour, "ball", "right").prompt(), {"width": WIDTH, "height": HEIGHT}
    clip = pipe.generate(prompt, **size, num_frames=FRAMES, steps=4, previews=True, callback=events.append)
    previews = [event.preview for event in events if event.preview is not None]
    middle, first = (
        np.array(Image.fromarray(next(clip.frames(frame))).reduce(16), float)
        for frame in (FRAMES // 34 * 17, 0)
    )
    error, control = (np.abs(previews[-1] - frame).max() for frame in (middle, first))
    assert len(previews) == 4 and error < 20 < 60 < control, (error, control)
