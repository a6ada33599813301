"""The health report of an edit that keeps the video's own sound."""

import numpy as np
import pytest

from comfyui_h3 import H3Pipeline
from comfyui_h3.harness.media_files import footage, tone, write_video


@pytest.mark.parametrize(("gain", "loudness"), [(1, -15.05), (0, -120), (None, None)])
def test_it_gives_that_sounds_loudness_and_blames_the_model_for_none_of_it(tiny, tmp_path, gain, loudness):
    sound = None if gain is None else gain * tone(20 / 24)  # shorter than the clip, whose padding is no silence
    source = write_video(tmp_path / "in.mp4", footage(20, 64, 32), sound=sound)
    pipe = H3Pipeline.from_pretrained(tiny, resume=False)
    options = {"width": 64, "height": 32, "num_frames": 22, "allow_untrained_length": True, "steps": 1}
    clip = pipe.edit(source, "A kite.", mask=np.ones((32, 64), bool), callback=lambda event: None, **options)
    clip.save(tmp_path / "out.mp4")
    assert [part.loudness for part in clip.health.segments] == [pytest.approx(loudness, abs=0.2)]
    assert not [warning for warning in clip.health.warnings if "sound" in warning]
